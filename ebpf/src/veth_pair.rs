//! A veth for an engine that moves one end into a container itself.

use rtnetlink::LinkUnspec;
use rtnetlink::packet_route::RouteNetlinkMessage as Message;

use crate::error::{Error, Step};
use crate::interface::Link;
use crate::namespace::Namespace;
use crate::netlink::Netlink;

/// The names of a veth's two ends, both of which start in the calling thread's namespace.
pub struct VethPair {
    /// The end that stays, and is to be guarded.
    pub outer: String,
    /// The end for the container.
    pub inner: String,
}

impl VethPair {
    /// Makes it, with the outer end up and without any address, link-local ones included.
    pub fn create(&self) -> Result<(), Error> {
        let host = Namespace::current()?;
        let netlink = Netlink::open(&host)?;
        let outer = netlink.add_veth(&self.outer, &self.inner, &host, MTU).step("make a veth")?;
        host.tune(&[(&format!("ipv6/conf/{}/disable_ipv6", self.outer), "1")])?;
        netlink.set_up(Link::from(outer).index, true).step("bring the veth up")
    }

    /// Deletes it, if it exists. This takes tens of milliseconds.
    pub fn delete(&self) -> Result<(), Error> {
        let link = LinkUnspec::new_with_name(&self.outer).build();
        match Netlink::open(&Namespace::current()?)?.change(Message::DelLink(link)) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(()),
            other => other.step("delete the veth"),
        }
    }
}

const MTU: u32 = 1500;
