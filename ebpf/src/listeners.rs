//! The proxy's sockets in the gateway namespace.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::Duration;

use aya::maps::{MapData, SockMap};
use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::RcvMark;
use rustix::net::sockopt;
use socket2::{Domain, Protocol, Socket, TcpKeepalive, Type};

use crate::error::{Error, Step};
use crate::namespace;

/// The sockets of one address family for one thread of the proxy. All are non-blocking.
#[derive(Debug)]
pub struct Listeners {
    /// Accepts TCP to every address and port.
    pub tcp: OwnedFd,
    /// Receives UDP to port 53 of every address.
    pub dns: OwnedFd,
    /// Receives all other UDP that the programs let through.
    pub udp: OwnedFd,
    /// Sends whole IP packets, so that a reply can come from any address and port.
    pub raw: OwnedFd,
}

/// Opens each thread's sockets, one set for each family, in the calling thread's namespace.
pub(crate) fn open(
    threads: usize,
    steering: &mut SockMap<MapData>,
) -> Result<Vec<Vec<Listeners>>, Error> {
    let v6 = namespace::has_ipv6().then_some(IpAddr::from(Ipv6Addr::UNSPECIFIED));
    let families = || [IpAddr::from(Ipv4Addr::UNSPECIFIED)].into_iter().chain(v6);
    let sets = (0..threads)
        .map(|_| families().map(Listeners::open).collect())
        .collect::<io::Result<Vec<Vec<_>>>>()
        .step("open the proxy's sockets")?;
    // The kernel spreads what is steered to one socket over all that share its port.
    for (family, set) in (0..).zip(sets.first().into_iter().flatten()) {
        steering.set(family, &set.tcp, 0).step("register the TCP listener")?;
        steering.set(2 + family, &set.udp, 0).step("register the UDP listener")?;
    }
    Ok(sets)
}

impl Listeners {
    /// Its sockets, in the order in which a worker is given them.
    pub fn into_sockets(self) -> [OwnedFd; 4] {
        [self.tcp, self.dns, self.udp, self.raw]
    }

    fn open(any: IpAddr) -> io::Result<Self> {
        let tcp = bind(Type::STREAM, SocketAddr::new(any, CATCH_ALL_PORT))?;
        // Accepted sockets inherit these. The linger makes a crash reset them, where an ordinary
        // close would pass a cut reply off as a whole one.
        tcp.set_linger(Some(Duration::ZERO))?;
        tcp.set_tcp_nodelay(true)?;
        // The link to a sandbox neither queues nor loses, so pacing, as BBR does it, only costs.
        tcp.set_tcp_congestion(b"reno")?;
        tcp.set_out_of_band_inline(true)?;
        tcp.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
        tcp.listen(i32::MAX)?;
        // The answer to a ClientHello can carry its ACK. `listen` would undo this.
        tcp.set_tcp_quickack(false)?;
        let domain = Domain::for_address(SocketAddr::new(any, 0));
        let raw =
            Socket::new(domain, Type::RAW.nonblocking(), Some(Protocol::from(libc::IPPROTO_RAW)))?;
        Ok(Self {
            tcp: tcp.into(),
            dns: datagrams(SocketAddr::new(any, 53))?,
            udp: datagrams(SocketAddr::new(any, CATCH_ALL_PORT))?,
            raw: raw.into(),
        })
    }
}

fn datagrams(address: SocketAddr) -> io::Result<OwnedFd> {
    let socket = bind(Type::DGRAM, address)?;
    sockopt::set_socket_recv_buffer_size_force(&socket, DATAGRAM_BUFFER)?;
    // The mark names the process behind a datagram.
    setsockopt(&socket, RcvMark, &true)?;
    Ok(socket.into())
}

fn bind(kind: Type, address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.set_reuse_port(true)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

/// Any will do: `sk_lookup` brings every port here.
const CATCH_ALL_PORT: u16 = 1;
/// Finds connections that a rebooted guest forgot, without troubling one that is merely paused.
const KEEPALIVE: Duration = Duration::from_secs(30 * 60);
/// Holds several sandboxes' whole bursts, so that one cannot crowd out the rest.
const DATAGRAM_BUFFER: usize = 16 << 20;
