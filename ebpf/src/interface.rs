//! Finding a sandbox's host-side interface, and deciding whether it can be guarded.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rtnetlink::LinkUnspec;
use rtnetlink::packet_route::address::{AddressAttribute, AddressMessage};
use rtnetlink::packet_route::link::{
    InfoKind, LinkAttribute, LinkInfo, LinkLayerType, LinkMessage, LinkXdp, XdpAttached,
};
use serde::{Deserialize, Serialize};

use crate::entry;
use crate::error::{Error, Step};
use crate::namespace::Namespace;
use crate::netlink::Netlink;

/// A veth or a tap that can be guarded.
#[derive(Debug)]
pub struct Interface {
    pub(crate) namespace: Arc<Namespace>,
    /// How the namespace was named, unless it is our own.
    pub(crate) path: Option<PathBuf>,
    pub(crate) link: Link,
}

/// What we need to know of a link.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Link {
    pub(crate) index: u32,
    pub(crate) name: String,
    pub(crate) mac: [u8; 6],
    pub(crate) mtu: u32,
    /// The index of a veth's other end.
    pub(crate) peer: Option<u32>,
    /// This namespace's number for the one that holds the other end, if that is another.
    pub(crate) peer_namespace: Option<i32>,
}

impl Interface {
    /// Looks `name` up in the namespace at `path`, or else in the calling thread's.
    pub fn find(path: Option<&Path>, name: &str) -> Result<Self, Error> {
        let namespace = path.map_or_else(Namespace::current, Namespace::open)?;
        if name.is_empty() || name.len() >= libc::IFNAMSIZ || name.contains('\0') {
            return Err(Error::NoInterface(name.into()));
        }
        let message = match Netlink::open(&namespace)?.link(LinkUnspec::new_with_name(name).build())
        {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => {
                return Err(Error::NoInterface(name.into()));
            }
            other => other.step("look the interface up")?,
        };
        if let Some(reason) = objection(&message) {
            return Err(Error::Unguardable { interface: name.into(), reason });
        }
        let path = path.map(Path::to_owned);
        Ok(Self { namespace: Arc::new(namespace), path, link: Link::from(message) })
    }

    /// Finds the interface that had this [key](Self::key), if it still has an entry program. One that has
    /// merely taken its place has none.
    pub fn find_guarded(path: Option<&Path>, key: (u64, u32)) -> Option<Self> {
        let namespace = path.map_or_else(Namespace::current, Namespace::open).ok()?;
        let link = Netlink::open(&namespace).ok()?.link(LinkUnspec::new_with_index(key.1).build());
        let interface = Self::find(path, &Link::from(link.ok()?).name).ok()?;
        let has_entry_program = namespace.enter(|| entry::is_attached(key.1)).ok()?;
        (interface.key() == key && has_entry_program).then_some(interface)
    }

    /// Tells this interface from any other that exists now.
    pub fn key(&self) -> (u64, u32) {
        (self.namespace.id, self.link.index)
    }

    /// The global addresses of a veth's other end, at this moment.
    pub fn peer_addresses(&self) -> Result<Vec<IpAddr>, Error> {
        let Some(peer) = self.link.peer else { return Ok(Vec::new()) };
        let mut filter = AddressMessage::default();
        filter.header.index = peer;
        filter.attributes.extend(self.link.peer_namespace.map(AddressAttribute::TargetNetNsId));
        let addresses = Netlink::open(&self.namespace)?.addresses(filter);
        let mut addresses = addresses.step("list the sandbox's addresses")?;
        addresses
            .retain(|address| !matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local()));
        Ok(addresses)
    }

    /// Removes Outgate's programs, whoever attached them, which leaves the interface unguarded.
    pub fn open(&self) -> Result<(), Error> {
        self.namespace.enter(|| entry::detach_all(self.link.index))
    }
}

impl From<LinkMessage> for Link {
    fn from(message: LinkMessage) -> Self {
        let mut link = Self { index: message.header.index, ..Self::default() };
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::Address(mac) => link.mac = mac.try_into().unwrap_or_default(),
                LinkAttribute::Mtu(mtu) => link.mtu = mtu,
                LinkAttribute::Link(peer) => link.peer = Some(peer),
                LinkAttribute::LinkNetNsId(id) => link.peer_namespace = Some(id),
                _ => {}
            }
        }
        link
    }
}

/// Why the link cannot be guarded, if it cannot.
fn objection(link: &LinkMessage) -> Option<String> {
    let mut kind = None;
    for attribute in &link.attributes {
        match attribute {
            LinkAttribute::LinkInfo(infos) => {
                kind = infos.iter().find_map(|info| match info {
                    LinkInfo::Kind(kind) => Some(kind),
                    _ => None,
                });
            }
            LinkAttribute::Xdp(xdp) if xdp.iter().any(is_attached) => {
                return Some("an XDP program on it would see packets before ours".into());
            }
            _ => {}
        }
    }
    let what = match kind {
        Some(InfoKind::Veth) => return None,
        Some(InfoKind::Tun) if link.header.link_layer_type == LinkLayerType::Ether => return None,
        Some(InfoKind::Tun) => "it is a tun device, which carries no Ethernet frames".into(),
        Some(InfoKind::Bridge) => "it is a bridge, whose ports reach each other past it".into(),
        Some(other) => format!("it is a {other} device, which has no host-side end of its own"),
        None => "it is a physical or loopback device".to_owned(),
    };
    Some(format!("{what}; attach the host's end of a veth, or a tap"))
}

fn is_attached(xdp: &LinkXdp) -> bool {
    matches!(xdp, LinkXdp::Attached(mode) if *mode != XdpAttached::None)
}
