//! The guest's addresses and routes, set over netlink.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use super::{patiently, sys};
use crate::plan::Addresses;

/// Gives `eth0` what a container's has.
pub(super) fn configure(Addresses { v4, v6 }: &Addresses) -> io::Result<()> {
    let eth0 = patiently(|| fs::read_to_string("/sys/class/net/eth0/ifindex"))?;
    let eth0 = eth0.trim().parse().map_err(io::Error::other)?;
    let has_ipv6 = Path::new("/proc/sys/net/ipv6").exists();
    for (name, value) in SYSCTLS.iter().filter(|(name, _)| has_ipv6 || name.starts_with("ipv4")) {
        fs::write(format!("/proc/sys/net/{name}"), value)?;
    }

    let mut netlink = Netlink(sys::route_netlink()?);
    netlink.set_up(LOOPBACK)?;
    netlink.set_up(eth0)?;
    netlink.connect(eth0, AF_INET, (&v4.0.octets(), 29), &v4.1.octets())?;
    if has_ipv6 {
        netlink.connect(eth0, AF_INET6, (&v6.0.octets(), 64), &v6.1.octets())?;
    }
    Ok(())
}

struct Netlink(File);

impl Netlink {
    fn set_up(&mut self, link: u32) -> io::Result<()> {
        // struct ifinfomsg: family and type, index, flags, and which flags to change.
        self.request(RTM_SETLINK, [0, link, IFF_UP, IFF_UP].map(u32::to_ne_bytes).as_flattened())
    }

    /// Adds an address and a default route.
    fn connect(&mut self, link: u32, family: u8, own: (&[u8], u8), via: &[u8]) -> io::Result<()> {
        let (address, prefix) = own;
        let ifaddrmsg = [[family, prefix, 0, 0], link.to_ne_bytes()].concat();
        self.request(RTM_NEWADDR, &[ifaddrmsg, attribute(IFA_LOCAL, address)].concat())?;
        let rtmsg = vec![family, 0, 0, 0, RT_TABLE_MAIN, RTPROT_BOOT, 0, RTN_UNICAST, 0, 0, 0, 0];
        self.request(RTM_NEWROUTE, &[rtmsg, attribute(RTA_GATEWAY, via)].concat())
    }

    fn request(&mut self, kind: u16, body: &[u8]) -> io::Result<()> {
        let length = u32::try_from(16 + body.len()).map_err(io::Error::other)?.to_ne_bytes();
        let header = [&length[..], &kind.to_ne_bytes(), &CREATE_AND_ACK.to_ne_bytes(), &[0; 8]];
        self.0.write_all(&[&header.concat(), body].concat())?;
        // The error number follows the answer's header; the rest of the datagram is dropped.
        let mut answer = [0; 20];
        self.0.read_exact(&mut answer)?;
        let [.., a, b, c, d] = answer;
        match i32::from_ne_bytes([a, b, c, d]) {
            0 => Ok(()),
            code => Err(io::Error::from_raw_os_error(-code)),
        }
    }
}

/// An attribute that holds an address, and so needs no padding.
fn attribute(kind: u16, address: &[u8]) -> Vec<u8> {
    let length = address.iter().fold(4_u16, |length, _| length + 1);
    [&length.to_ne_bytes(), &kind.to_ne_bytes(), address].concat()
}

/// Let an ordinary user ping and listen on port 80, and make the IPv6 address usable at once.
const SYSCTLS: [(&str, &str); 4] = [
    ("ipv4/ping_group_range", "0 2147483647"),
    ("ipv4/ip_unprivileged_port_start", "0"),
    ("ipv6/conf/eth0/accept_dad", "0"),
    ("ipv6/conf/eth0/accept_ra", "0"),
];

const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;
/// `NLM_F_REQUEST`, `NLM_F_ACK` and `NLM_F_CREATE`.
const CREATE_AND_ACK: u16 = 0x405;
const IFA_LOCAL: u16 = 2;
const IFF_UP: u32 = 1;
const LOOPBACK: u32 = 1;
const RT_TABLE_MAIN: u8 = 254;
const RTA_GATEWAY: u16 = 5;
const RTM_NEWADDR: u16 = 20;
const RTM_NEWROUTE: u16 = 24;
const RTM_SETLINK: u16 = 19;
const RTN_UNICAST: u8 = 1;
const RTPROT_BOOT: u8 = 3;
