//! The addresses of every sandbox that we start. A microVM's init, which can use no crate, compiles
//! this file too.
//!
//! 192.0.0.0/29 is set aside for links inside one host (RFC 7335), so it hides no destination that a
//! policy might name.

use std::net::{Ipv4Addr, Ipv6Addr};

pub(super) const OWN_V4: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 2);
pub(super) const ROUTER_V4: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);
pub(super) const OWN_V6: Ipv6Addr = Ipv6Addr::new(0xfd6f, 0x7574, 0, 0, 0, 0, 0, 2);
pub(super) const ROUTER_V6: Ipv6Addr = Ipv6Addr::new(0xfd6f, 0x7574, 0, 0, 0, 0, 0, 1);
