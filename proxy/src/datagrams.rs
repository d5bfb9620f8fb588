//! UDP with sandboxes, which may send to any address and port and expect the reply to come from it.

use std::io::{self, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::Rc;
use std::sync::atomic::{AtomicU32, Ordering};

use etherparse::icmpv4::DestUnreachableHeader;
use etherparse::icmpv6::DestUnreachableCode;
use etherparse::{
    Icmpv4Type, Icmpv6Type, IpFragOffset, IpHeaders, IpNumber, IpPayloadSlice, PacketBuilder,
    PacketBuilderStep,
};
use nix::sys::socket::{
    ControlMessageOwned, MsgFlags, SockaddrIn, SockaddrIn6, SockaddrStorage, recvmsg, setsockopt,
    sockopt,
};
use rustix::io::Errno;
use rustix::net::SendFlags;
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::net::UdpSocket;

/// The two ends of a datagram from a sandbox.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct AddressPair {
    /// The sandbox's address, which is its alias.
    pub(crate) source: SocketAddr,
    pub(crate) destination: SocketAddr,
}

/// A datagram from a sandbox.
pub(crate) struct Datagram<'a> {
    pub(crate) ends: AddressPair,
    /// The datapath's number for the process that sent it, or 0.
    pub(crate) mark: u32,
    pub(crate) payload: &'a [u8],
}

pub(crate) struct DatagramSocket {
    socket: UdpSocket,
    /// Sends whole IP packets into the gateway namespace.
    raw: Rc<OwnedFd>,
}

impl DatagramSocket {
    pub(crate) fn new(socket: OwnedFd, raw: Rc<OwnedFd>) -> io::Result<Self> {
        let socket = UdpSocket::from_std(socket.into())?;
        if socket.local_addr()?.is_ipv4() {
            setsockopt(&socket, sockopt::Ipv4OrigDstAddr, &true)?;
        } else {
            setsockopt(&socket, sockopt::Ipv6OrigDstAddr, &true)?;
        }
        Ok(Self { socket, raw })
    }

    /// Names the socket, to any process that has it.
    pub(crate) fn inode(&self) -> Option<u64> {
        rustix::fs::fstat(&self.socket).ok().map(|status| status.st_ino)
    }

    /// Returns the next datagram that fits in `buffer`.
    pub(crate) async fn receive<'a>(&self, buffer: &'a mut [u8]) -> Datagram<'a> {
        loop {
            let received = self.socket.async_io(Interest::READABLE, || self.try_receive(buffer));
            if let Ok(Some((ends, mark, size))) = received.await {
                return Datagram { ends, mark, payload: buffer.get(..size).unwrap_or_default() };
            }
        }
    }

    /// Replies from the address that the sandbox sent to.
    pub(crate) fn reply(&self, ends: AddressPair, payload: &[u8]) {
        let Some(packet) = datagram(ends.destination, ends.source, payload) else { return };
        let to = ends.source.ip();
        if self.send(&packet, to) == Err(Errno::MSGSIZE) {
            let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
            let _ = fragments(&packet, id).iter().try_for_each(|piece| self.send(piece, to));
        }
    }

    /// Answers with ICMP "port unreachable".
    pub(crate) fn refuse(&self, ends: AddressPair) {
        let quoted = datagram(ends.source, ends.destination, &[]);
        let Some((quoted, ip)) = quoted.zip(ip(ends.destination.ip(), ends.source.ip())) else {
            return;
        };
        let mut packet = Vec::new();
        let written = if ends.source.is_ipv4() {
            let error = Icmpv4Type::DestinationUnreachable(DestUnreachableHeader::Port);
            ip.icmpv4(error).write(&mut packet, &quoted)
        } else {
            let error = Icmpv6Type::DestinationUnreachable(DestUnreachableCode::Port);
            ip.icmpv6(error).write(&mut packet, &quoted)
        };
        if written.is_ok() {
            let _ = self.send(&packet, ends.source.ip());
        }
    }

    fn try_receive(&self, buffer: &mut [u8]) -> io::Result<Option<(AddressPair, u32, usize)>> {
        let mut control = [0; 128];
        let mut buffers = [IoSliceMut::new(buffer)];
        let fd = self.socket.as_raw_fd();
        let message =
            recvmsg::<SockaddrStorage>(fd, &mut buffers, Some(&mut control), MsgFlags::empty())?;
        let source = message.address.and_then(|address| {
            let v4 = address.as_sockaddr_in().map(|&v4| v4.into());
            v4.or(address.as_sockaddr_in6().map(|&v6| v6.into()))
        });
        let (mut destination, mut mark) = (None, 0);
        for control in message.cmsgs()? {
            use ControlMessageOwned::{Ipv4OrigDstAddr, Ipv6OrigDstAddr, SoMark};
            match control {
                Ipv4OrigDstAddr(v4) => destination = Some(SockaddrIn::from(v4).into()),
                Ipv6OrigDstAddr(v6) => destination = Some(SockaddrIn6::from(v6).into()),
                SoMark(number) => mark = number,
                _ => {}
            }
        }
        let ends = source
            .zip(destination)
            .map(|(source, destination)| AddressPair { source, destination });
        Ok(ends
            .filter(|_| !message.flags.contains(MsgFlags::MSG_TRUNC))
            .map(|ends| (ends, mark, message.bytes)))
    }

    /// Sends a packet, or drops it if the socket cannot take it now.
    fn send(&self, packet: &[u8], to: IpAddr) -> Result<(), Errno> {
        let to = SocketAddr::new(to, 0);
        rustix::net::sendto(&*self.raw, packet, SendFlags::DONTWAIT, &to).map(drop)
    }
}

/// Splits a packet into fragments that any IPv6 link can carry. A raw socket does not do that.
fn fragments(packet: &[u8], id: u32) -> Vec<Vec<u8>> {
    let Ok((headers, IpPayloadSlice { payload, .. })) = IpHeaders::from_slice(packet) else {
        return Vec::new();
    };
    let piece = |(index, bytes): (usize, &[u8])| {
        let start = index * FRAGMENT_BYTES;
        let offset = IpFragOffset::try_new((start / 8).try_into().ok()?).ok()?;
        let more = start + bytes.len() < payload.len();
        let header = match headers.clone() {
            IpHeaders::Ipv4(mut ip, _) => {
                // The kernel would give each piece with id 0 an id of its own.
                ip.identification = u16::try_from(id % 0xffff + 1).ok()?;
                (ip.dont_fragment, ip.more_fragments, ip.fragment_offset) = (false, more, offset);
                ip.set_payload_len(bytes.len()).ok()?;
                ip.header_checksum = ip.calc_header_checksum();
                ip.to_bytes().to_vec()
            }
            IpHeaders::Ipv6(mut ip, _) => {
                // etherparse 0.19 writes this header's offset and flag into the wrong bits.
                let [high, low] = (offset.value() << 3 | u16::from(more)).to_be_bytes();
                let fragment = [[ip.next_header.0, 0, high, low], id.to_be_bytes()].concat();
                ip.next_header = IpNumber::IPV6_FRAGMENTATION_HEADER;
                ip.set_payload_length(fragment.len() + bytes.len()).ok()?;
                [&ip.to_bytes()[..], &fragment].concat()
            }
        };
        Some([&header, bytes].concat())
    };
    payload.chunks(FRAGMENT_BYTES).enumerate().filter_map(piece).collect()
}

fn datagram(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Option<Vec<u8>> {
    let builder = ip(from.ip(), to.ip())?.udp(from.port(), to.port());
    let mut packet = Vec::with_capacity(builder.size(payload.len()));
    builder.write(&mut packet, payload).ok()?;
    Some(packet)
}

fn ip(from: IpAddr, to: IpAddr) -> Option<PacketBuilderStep<IpHeaders>> {
    const HOPS: u8 = 64;
    match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            Some(PacketBuilder::ipv4(from.octets(), to.octets(), HOPS))
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            Some(PacketBuilder::ipv6(from.octets(), to.octets(), HOPS))
        }
        (IpAddr::V4(_), IpAddr::V6(_)) | (IpAddr::V6(_), IpAddr::V4(_)) => None,
    }
}

/// Tells one datagram's fragments from another's.
static NEXT_ID: AtomicU32 = AtomicU32::new(0);
/// With its headers, a fragment then has the 1,280 bytes that every IPv6 link carries.
const FRAGMENT_BYTES: usize = 1232;
