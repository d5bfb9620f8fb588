//! The links, addresses and routes of a namespace, by netlink.

use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};

use ipnet::IpNet;
use rtnetlink::packet_route::address::{AddressAttribute, AddressFlags};
use rtnetlink::packet_route::link::{InfoData, InfoVeth};
use rtnetlink::{
    Handle, LinkBridge, LinkMessageBuilder, LinkUnspec, LinkVeth, RouteMessageBuilder,
};

use crate::error::{Cause, Error, Result, Step};
use crate::namespace::Namespace;

impl Namespace {
    /// Joins this namespace to `far` with a veth, and brings both ends up.
    pub fn veth(&self, name: &str, far: &Namespace, far_name: &str) -> Result<()> {
        self.veth_at(0, name, far, far_name)
    }

    /// Like [`Self::veth`], with this ifindex at the near end. With 0 the kernel chooses.
    pub fn veth_at(&self, index: u32, name: &str, far: &Namespace, far_name: &str) -> Result<()> {
        let peer = LinkUnspec::new_with_name(far_name).setns_by_fd(far.as_fd().as_raw_fd());
        let peer = InfoData::Veth(InfoVeth::Peer(peer.build()));
        let veth = LinkVeth::new(name, far_name).set_info_data(peer).index(index).up().build();
        self.netlink(format!("add the veth {name}"), async |netlink| {
            Ok(netlink.link().add(veth).execute().await?)
        })?;
        far.set_up(far_name, true)
    }

    /// Adds a bridge and brings it up.
    pub fn bridge(&self, name: &str) -> Result<()> {
        self.netlink(format!("add the bridge {name}"), async |netlink| {
            Ok(netlink.link().add(LinkBridge::new(name).up().build()).execute().await?)
        })
    }

    /// Makes `link` a port of `bridge`.
    pub fn join_bridge(&self, link: &str, bridge: &str) -> Result<()> {
        let bridge = self.index(bridge)?;
        self.change(link, |link| link.controller(bridge))
    }

    /// Deletes a link, and with a veth its peer.
    pub fn delete_link(&self, link: &str) -> Result<()> {
        let index = self.index(link)?;
        self.netlink(format!("delete {link}"), async |netlink| {
            Ok(netlink.link().del(index).execute().await?)
        })
    }

    /// Brings a link up or down.
    pub fn set_up(&self, link: &str, up: bool) -> Result<()> {
        self.change(link, |link| if up { link.up() } else { link.down() })
    }

    /// Sets a link's MTU.
    pub fn set_mtu(&self, link: &str, mtu: u32) -> Result<()> {
        self.change(link, |link| link.mtu(mtu))
    }

    /// Sets a link's MAC address.
    pub fn set_mac(&self, link: &str, mac: [u8; 6]) -> Result<()> {
        self.change(link, |link| link.address(mac.to_vec()))
    }

    /// Switches checksum and segmentation offloads. Needs `ethtool`.
    pub fn set_offloads(&self, link: &str, on: bool) -> Result<()> {
        let state = if on { "on" } else { "off" };
        let features = ["rx", "tx", "sg", "tso", "gso", "gro"].map(|feature| [feature, state]);
        self.command("ethtool").args(["-K", link]).args(features.as_flattened()).read().map(drop)
    }

    /// Adds an address such as `10.0.0.1/24`, usable at once. Adding it twice is no error.
    pub fn add_address(&self, link: &str, address: &str) -> Result<()> {
        let index = self.index(link)?;
        self.netlink(format!("add {address} to {link}"), async |netlink| {
            let net: IpNet = address.parse()?;
            let mut add = netlink.address().add(index, net.addr(), net.prefix_len()).replace();
            add.message_mut().attributes.push(AddressAttribute::Flags(AddressFlags::Nodad));
            Ok(add.execute().await?)
        })
    }

    /// Adds or replaces the route to a range such as `0.0.0.0/0`.
    pub fn add_route(&self, range: &str, via: impl Into<IpAddr>) -> Result<()> {
        let via = via.into();
        self.netlink(format!("route {range} via {via}"), async |netlink| {
            let net: IpNet = range.parse()?;
            let route = RouteMessageBuilder::<IpAddr>::new()
                .destination_prefix(net.addr(), net.prefix_len())?
                .gateway(via)?;
            Ok(netlink.route().add(route.build()).replace().execute().await?)
        })
    }

    /// A link's ifindex.
    pub fn index(&self, link: &str) -> Result<u32> {
        self.enter(|| nix::net::if_::if_nametoindex(link))?.step(format!("find the link {link}"))
    }

    fn change(&self, link: &str, edit: impl FnOnce(LinkChange) -> LinkChange) -> Result<()> {
        let change = edit(LinkUnspec::new_with_index(self.index(link)?)).build();
        self.netlink(format!("change {link}"), async |netlink| {
            Ok(netlink.link().set(change).execute().await?)
        })
    }

    fn netlink(
        &self,
        step: String,
        request: impl AsyncFnOnce(Handle) -> std::result::Result<(), Cause>,
    ) -> Result<()> {
        let outcome = self.enter(|| {
            tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
                let (connection, handle, _) = rtnetlink::new_connection()?;
                tokio::spawn(connection);
                request(handle).await
            })
        })?;
        outcome.map_err(|cause| Error::new(step, cause))
    }
}

type LinkChange = LinkMessageBuilder<LinkUnspec>;
