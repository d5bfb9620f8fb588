//! Follows the host's own addresses, and whether it has IPv6.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::{AsFd, BorrowedFd};

use rtnetlink::packet_route::address::AddressMessage;
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteType};
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage as Message};

use crate::error::{Error, Step};
use crate::namespace::{self, Namespace};
use crate::netlink::{Monitor, Netlink};

/// The host's network, at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Host {
    /// The addresses of all its interfaces.
    pub addresses: BTreeSet<IpAddr>,
    /// It has an IPv6 route beyond the link.
    pub ipv6: bool,
}

/// Readable when the [`Host`] may have changed.
pub struct HostWatch {
    monitor: Monitor,
    netlink: Netlink,
}

impl HostWatch {
    /// Watches the calling thread's namespace.
    pub fn new() -> Result<Self, Error> {
        let here = Namespace::current()?;
        let groups = libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR | libc::RTMGRP_IPV6_ROUTE;
        Ok(Self { monitor: Monitor::open(&here, groups)?, netlink: Netlink::open(&here)? })
    }

    /// The host as it is now.
    pub fn read(&self) -> Result<Host, Error> {
        // First, so that a change during the dumps makes us readable again.
        self.monitor.drain();
        let addresses = self.netlink.addresses(AddressMessage::default());
        let addresses = addresses.step("list the host's addresses")?.into_iter().collect();
        let mut routes = RouteMessage::default();
        routes.header.address_family = AddressFamily::Inet6;
        routes.header.kind = RouteType::Unicast;
        let ipv6 = namespace::has_ipv6() && {
            let routes = self.netlink.dump(Message::GetRoute(routes));
            routes.step("list the host's routes")?.iter().any(leaves_the_link)
        };
        Ok(Host { addresses, ipv6 })
    }
}

impl AsFd for HostWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.monitor.as_fd()
    }
}

fn leaves_the_link(message: &Message) -> bool {
    let Message::NewRoute(route) = message else { return false };
    let is_local =
        |to: &Ipv6Addr| to.is_unicast_link_local() || to.is_multicast() || to.is_loopback();
    route.header.kind == RouteType::Unicast
        && !route.attributes.iter().any(|attribute| {
            matches!(attribute, RouteAttribute::Destination(RouteAddress::Inet6(to)) if is_local(to))
        })
}
