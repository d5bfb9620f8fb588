//! Raw frames: watching them pass, and sending them by hand.

use std::io::{self, ErrorKind, Read};
use std::net::IpAddr;
use std::os::fd::AsRawFd;

use socket2::{Domain, Protocol, Socket, Type};

use crate::error::{Result, Step};
use crate::namespace::Namespace;

/// Sees every frame on every link of a namespace, in both directions.
///
/// The kernel queues a frame for it before any socket can answer that frame, so it needs no
/// settling time. The queue holds 64 MiB: do not watch bulk transfers.
pub struct Watcher {
    socket: Socket,
    seen: Vec<Packet>,
}

/// A frame that a [`Watcher`] saw.
#[derive(Clone, Debug)]
pub struct Packet {
    /// The frame, from its Ethernet header on.
    pub frame: Vec<u8>,
}

/// Sends hand-made frames out of one link.
pub struct Injector {
    socket: Socket,
    mac: [u8; 6],
}

impl Namespace {
    /// Starts watching.
    pub fn watch(&self) -> Result<Watcher> {
        let open = || {
            let socket =
                Socket::new(Domain::PACKET, Type::RAW.nonblocking(), Some(every_protocol()))?;
            rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, QUEUE_BYTES)?;
            Ok(Watcher { socket, seen: Vec::new() })
        };
        self.attempt(open).step("watch a namespace's packets")
    }

    /// Opens `link` for hand-made frames.
    pub fn injector(&self, link: &str) -> Result<Injector> {
        let open = || {
            let address = nix::ifaddrs::getifaddrs()?
                .filter(|entry| entry.interface_name == link)
                .find_map(|entry| entry.address?.as_link_addr().copied())
                .ok_or(ErrorKind::NotFound)?;
            let socket = Socket::new(Domain::PACKET, Type::RAW, None)?;
            nix::sys::socket::bind(socket.as_raw_fd(), &address)?;
            Ok(Injector { socket, mac: address.addr().unwrap_or_default() })
        };
        self.attempt(open).step(format!("open {link} for raw frames"))
    }
}

impl Watcher {
    /// Every frame so far.
    pub fn packets(&mut self) -> &[Packet] {
        let mut frame = vec![0; 1 << 16];
        while let Ok(length) = self.socket.read(&mut frame) {
            self.seen.push(Packet { frame: frame[..length].to_vec() });
        }
        &self.seen
    }

    /// Every frame so far, which it then forgets. A long watch must call it often.
    pub fn take(&mut self) -> Vec<Packet> {
        self.packets();
        std::mem::take(&mut self.seen)
    }

    /// How many packets so far were addressed to `address`.
    pub fn sent_to(&mut self, address: impl Into<IpAddr>) -> usize {
        let address = Some(address.into());
        self.packets().iter().filter(|packet| packet.destination() == address).count()
    }

    /// Whether any frame so far held these bytes.
    pub fn saw(&mut self, bytes: impl AsRef<[u8]>) -> bool {
        let bytes = bytes.as_ref();
        self.packets().iter().any(|packet| packet.frame.windows(bytes.len()).any(|at| at == bytes))
    }
}

impl Packet {
    /// The destination of an IPv4 or IPv6 packet.
    pub fn destination(&self) -> Option<IpAddr> {
        match self.field(12)? {
            [0x08, 0x00] => self.field::<4>(30).map(IpAddr::from),
            [0x86, 0xdd] => self.field::<16>(38).map(IpAddr::from),
            _ => None,
        }
    }

    fn field<const N: usize>(&self, offset: usize) -> Option<[u8; N]> {
        self.frame.get(offset..)?.first_chunk().copied()
    }
}

impl Injector {
    /// Sends a frame from the link's own MAC address.
    pub fn send(&self, to: [u8; 6], ether_type: u16, payload: &[u8]) -> io::Result<()> {
        let frame = [&to[..], &self.mac, &ether_type.to_be_bytes(), payload].concat();
        match self.socket.send(&frame) {
            // A veth tells the sender when the far end drops a frame. It was sent all the same.
            Err(error) if error.raw_os_error() != Some(nix::libc::ENOBUFS) => Err(error),
            _ => Ok(()),
        }
    }
}

/// `ETH_P_ALL`, in network byte order.
fn every_protocol() -> Protocol {
    i32::from(3_u16.to_be()).into()
}

const QUEUE_BYTES: usize = 64 << 20;
