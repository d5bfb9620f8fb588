//! Routing inside the gateway namespace: every address is local, except the aliases.
//!
//! All routes are in the main table, so the longest prefix wins.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use rtnetlink::RouteMessageBuilder;
use rtnetlink::packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState,
};
use rtnetlink::packet_route::route::{
    RouteAttribute, RouteMessage, RouteMetric, RouteScope, RouteType,
};
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage as Message};

use crate::error::{Error, Step};
use crate::namespace::{self, Namespace};
use crate::netlink::Netlink;
use crate::sandbox_id::SandboxId;

pub(crate) struct Routes {
    pub(crate) netlink: Netlink,
    ipv6: bool,
}

impl Routes {
    /// Sets up a new gateway namespace.
    pub(crate) fn new(gateway: &Namespace) -> Result<Self, Error> {
        gateway.tune(SYSCTLS)?;
        let routes = Self::open(gateway)?;
        let local_v4 = v4(Ipv4Addr::UNSPECIFIED, 0).kind(RouteType::Local).scope(RouteScope::Host);
        let local_v6 = v6(Ipv6Addr::UNSPECIFIED, 0).kind(RouteType::Local);
        let set_up = || {
            routes.netlink.set_up(LOOPBACK, true)?;
            routes.put(
                local_v4.output_interface(LOOPBACK).build(),
                local_v6.output_interface(LOOPBACK).build(),
            )?;
            // Without this, what is sent to a sandbox that has gone would come back to us.
            routes.put(
                v4(SandboxId::NOBODY.alias(), 4).kind(RouteType::Unreachable).build(),
                v6(SandboxId::NOBODY.alias_v6(), 100).kind(RouteType::Unreachable).build(),
            )
        };
        set_up().step("set up the gateway's routes")?;
        Ok(routes)
    }

    /// For a gateway namespace that has been set up.
    pub(crate) fn open(gateway: &Namespace) -> Result<Self, Error> {
        Ok(Self { netlink: Netlink::open(gateway)?, ipv6: namespace::has_ipv6() })
    }

    /// Gives a gateway veth the one neighbour that all its aliases are routed through. Otherwise each alias
    /// would take an entry of the neighbour table, which the whole machine shares.
    pub(crate) fn add_gateway_veth(&self, gateway_veth: u32) -> io::Result<()> {
        let on_link = v4(NEXT_HOP_V4, 32).scope(RouteScope::Link).output_interface(gateway_veth);
        self.netlink.put(Message::NewRoute(on_link.priority(gateway_veth).build()))?;
        self.netlink.put(neighbour(gateway_veth, NEXT_HOP_V4.into()))?;
        if self.ipv6 {
            self.netlink.put(neighbour(gateway_veth, NEXT_HOP_V6.into()))?;
        }
        Ok(())
    }

    /// Routes a sandbox's aliases to its gateway veth. The MTU keeps our segments within its link's.
    pub(crate) fn add_sandbox(&self, id: SandboxId, gateway_veth: u32, mtu: u32) -> io::Result<()> {
        let [v4, v6] = aliases(id, gateway_veth).map(|mut route| {
            route.attributes.push(RouteAttribute::Metrics(vec![RouteMetric::Mtu(mtu)]));
            route
        });
        self.put(v4, v6)
    }

    pub(crate) fn remove_sandbox(&self, id: SandboxId, gateway_veth: u32) {
        for route in aliases(id, gateway_veth) {
            // It may never have been added, or have gone with its gateway veth.
            let _ = self.netlink.change(Message::DelRoute(route));
        }
    }

    fn put(&self, v4: RouteMessage, v6: RouteMessage) -> io::Result<()> {
        self.netlink.put(Message::NewRoute(v4))?;
        if self.ipv6 {
            self.netlink.put(Message::NewRoute(v6))?;
        }
        Ok(())
    }
}

fn aliases(id: SandboxId, gateway_veth: u32) -> [RouteMessage; 2] {
    [
        v4(id.alias(), 28).gateway(NEXT_HOP_V4).output_interface(gateway_veth).build(),
        v6(id.alias_v6(), 124).gateway(NEXT_HOP_V6).output_interface(gateway_veth).build(),
    ]
}

fn v4(to: Ipv4Addr, prefix: u8) -> RouteMessageBuilder<Ipv4Addr> {
    RouteMessageBuilder::<Ipv4Addr>::new().destination_prefix(to, prefix)
}

fn v6(to: Ipv6Addr, prefix: u8) -> RouteMessageBuilder<Ipv6Addr> {
    RouteMessageBuilder::<Ipv6Addr>::new().destination_prefix(to, prefix)
}

fn neighbour(gateway_veth: u32, address: IpAddr) -> Message {
    let mut message = NeighbourMessage::default();
    let (family, address) = match address {
        IpAddr::V4(v4) => (AddressFamily::Inet, NeighbourAddress::Inet(v4)),
        IpAddr::V6(v6) => (AddressFamily::Inet6, NeighbourAddress::Inet6(v6)),
    };
    message.header.family = family;
    message.header.ifindex = gateway_veth;
    message.header.state = NeighbourState::Permanent;
    // Any MAC will do: the gateway veth's program replaces it.
    let mac = NeighbourAttribute::LinkLayerAddress(vec![2, 0, 0, 0, 0, 1]);
    message.attributes = vec![NeighbourAttribute::Destination(address), mac];
    Message::NewNeighbour(message)
}

pub(crate) const LOOPBACK: u32 = 1;
const NEXT_HOP_V4: Ipv4Addr = Ipv4Addr::new(240, 0, 0, 1);
const NEXT_HOP_V6: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1);

/// A new namespace inherits some of these from the host, so each is set even to its default.
const SYSCTLS: &[(&str, &str)] = &[
    ("ipv4/ip_forward", "0"),
    ("ipv4/conf/all/rp_filter", "0"),
    ("ipv4/conf/default/rp_filter", "0"),
    ("ipv6/conf/all/forwarding", "0"),
    ("ipv6/conf/all/disable_ipv6", "0"),
    ("ipv6/conf/default/addr_gen_mode", "1"),
    // All sandboxes share the listeners' queues. A half-open handshake is forgotten after three
    // seconds, and cookies keep the others connecting through one sandbox's flood.
    ("core/somaxconn", "65535"),
    ("ipv4/tcp_synack_retries", "1"),
    ("ipv4/tcp_syncookies", "1"),
    ("ipv4/tcp_no_metrics_save", "1"),
    // An accepted socket keeps the mark of its SYN, which names the process behind it.
    ("ipv4/tcp_fwmark_accept", "1"),
    // No packet lingers on a sandbox's link, so TIME_WAIT has nothing to wait for.
    ("ipv4/tcp_max_tw_buckets", "0"),
];
