//! The network of a sandbox that we start ourselves.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;

use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::address::AddressHeaderFlags;
use rtnetlink::{AddressMessageBuilder, RouteMessageBuilder};

use crate::error::{Error, Step};
use crate::interface::{Interface, Link};
use crate::namespace::{self, Namespace};
use crate::netlink::Netlink;
use crate::routes::LOOPBACK;

/// A veth between two new namespaces, or a tap in one. The outer namespace has no address and no
/// uplink, so the network leads nowhere until its outer end is attached. It goes when nothing holds it.
#[derive(Debug)]
pub struct SandboxNetwork {
    inside: Namespace,
    outside: Namespace,
    /// The index of the inner end of a veth.
    eth0: Option<u32>,
}

impl SandboxNetwork {
    /// The name of the end to attach, in [`Self::outside`].
    pub const INTERFACE: &str = "sandbox";
    /// The sandbox's IPv4 address, and its router's.
    pub const V4: (Ipv4Addr, Ipv4Addr) = (OWN_V4, ROUTER_V4);
    /// The same for IPv6.
    pub const V6: (Ipv6Addr, Ipv6Addr) = (OWN_V6, ROUTER_V6);
    /// The sandbox's resolver and router.
    pub const RESOLVER: IpAddr = IpAddr::V4(ROUTER_V4);

    /// Makes the namespaces, and gives the inner end its addresses and routes.
    pub fn new() -> Result<Self, Error> {
        let network = Self { inside: Namespace::new()?, outside: Namespace::new()?, eth0: None };
        network.inside.tune(INSIDE_SYSCTLS)?;
        network.outside.tune(&[("ipv6/conf/default/disable_ipv6", "1")])?;
        let outside = Netlink::open(&network.outside)?;
        let add_link = || {
            let link =
                Link::from(outside.add_veth(Self::INTERFACE, "eth0", &network.inside, MTU)?);
            outside.set_up(link.index, true).map(|()| link.peer)
        };
        let network = Self { eth0: add_link().step("make the sandbox's veth")?, ..network };
        network.add_addresses().map(|()| network)
    }

    /// Gives the inner end of a veth its addresses and routes. gVisor's own network stack takes them
    /// away, so they must be added again before it boots a second time.
    pub fn add_addresses(&self) -> Result<(), Error> {
        let (inside, eth0) = (Netlink::open(&self.inside)?, self.eth0.unwrap_or_default());
        let set_up = || {
            inside.set_up(LOOPBACK, true)?;
            inside.set_up(eth0, true)?;

            let address = AddressMessageBuilder::<Ipv4Addr>::new().address(OWN_V4, 29);
            inside.put(Message::NewAddress(address.index(eth0).build()))?;
            let route = RouteMessageBuilder::<Ipv4Addr>::new().gateway(ROUTER_V4);
            inside.put(Message::NewRoute(route.build()))?;
            if namespace::has_ipv6() {
                let address = AddressMessageBuilder::<Ipv6Addr>::new().address(OWN_V6, 64);
                let mut address = address.index(eth0).build();
                address.header.flags = AddressHeaderFlags::Nodad;
                inside.put(Message::NewAddress(address))?;
                let route = RouteMessageBuilder::<Ipv6Addr>::new().gateway(ROUTER_V6);
                inside.put(Message::NewRoute(route.output_interface(eth0).build()))?;
            }
            std::io::Result::Ok(())
        };
        set_up().step("set up the sandbox's network")
    }

    /// Makes one namespace with a tap in it, for a VMM to open by name. The guest gives itself its
    /// addresses. The namespace is both [`Self::inside`] and [`Self::outside`].
    pub fn tap() -> Result<Self, Error> {
        let outside = Namespace::new()?;
        outside.tune(&[("ipv6/conf/default/disable_ipv6", "1")])?;
        outside.enter(|| {
            let mut config = tun::Configuration::default();
            config.tun_name(Self::INTERFACE).layer(tun::Layer::L2).up();
            let tap = tun::create(&config).and_then(|mut tap| tap.persist());
            tap.map_err(std::io::Error::from).step("make a tap through /dev/net/tun")
        })?;
        Ok(Self { inside: outside.enter(Namespace::current)?, outside, eth0: None })
    }

    /// Whether `interface` is [`Self::INTERFACE`] of a namespace that is named as [`Self::outside`] does.
    pub(crate) fn has(interface: &Interface) -> bool {
        let is_descriptor = |path: &PathBuf| {
            path.starts_with("/proc") && path.parent().is_some_and(|it| it.ends_with("fd"))
        };
        interface.link.name == Self::INTERFACE && interface.path.as_ref().is_some_and(is_descriptor)
    }

    /// The sandbox's namespace, valid while the network lives.
    pub fn inside(&self) -> PathBuf {
        self.inside.path()
    }

    /// The namespace of the end to attach, valid while the network lives.
    pub fn outside(&self) -> PathBuf {
        self.outside.path()
    }
}

// 192.0.0.0/29 is reserved for links inside one host (RFC 7335), so it hides no destination that a
// policy might name.
const OWN_V4: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 2);
const ROUTER_V4: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);
const OWN_V6: Ipv6Addr = Ipv6Addr::new(0xfd6f, 0x7574, 0, 0, 0, 0, 0, 2);
const ROUTER_V6: Ipv6Addr = Ipv6Addr::new(0xfd6f, 0x7574, 0, 0, 0, 0, 0, 1);
const MTU: u32 = 1500;

/// Without capabilities, a sandbox could otherwise neither ping nor listen on its own port 80.
const INSIDE_SYSCTLS: &[(&str, &str)] = &[
    ("ipv4/ping_group_range", "0 2147483647"),
    ("ipv4/ip_unprivileged_port_start", "0"),
    // Its connections end at the gateway, over a link that has nothing to pace for.
    ("ipv4/tcp_congestion_control", "reno"),
    ("ipv6/conf/all/disable_ipv6", "0"),
    ("ipv6/conf/default/accept_dad", "0"),
];
