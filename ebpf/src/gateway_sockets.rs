//! Makes the TCP sockets by which the worker reaches into a sandbox. None is in the host's namespace.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};

use crate::error::{Error, Step};
use crate::gateway::Gateway;
use crate::namespace::Namespace;
use crate::netlink::Netlink;
use crate::routes::LOOPBACK;

/// Its sockets do not block, and reset their connections when they are closed.
pub struct GatewaySockets {
    gateway: Namespace,
    /// It is made when the first pair is.
    loopback: Mutex<Option<Loopback>>,
}

/// A namespace with nothing in it but a listener on its loopback. The gateway namespace would not
/// do, because every connection there is steered to the worker.
struct Loopback {
    namespace: Namespace,
    listener: TcpListener,
}

impl GatewaySockets {
    /// For the namespace of `gateway`, which it keeps alive.
    pub fn of(gateway: &Gateway) -> Result<Self, Error> {
        let copy = gateway.namespace.as_fd().try_clone_to_owned();
        let gateway = copy.and_then(|it| Namespace::from_file(it.into()));
        Ok(Self {
            gateway: gateway.step("share the gateway namespace")?,
            loopback: Mutex::default(),
        })
    }

    /// A socket that can dial a sandbox's alias. The sandbox sees the connection come from `source`.
    pub fn bound_to(&self, source: Ipv4Addr) -> Result<OwnedFd, Error> {
        let socket = self.gateway.enter(new_socket)?;
        let bind = || {
            socket.set_freebind_v4(true)?;
            // The port is chosen with the destination, so each destination has all the ports.
            setsockopt(&socket, sockopt::IpBindAddressNoPort, &true)?;
            socket.bind(&SocketAddr::from((source, 0)).into())?;
            finish(socket)
        };
        bind().step("bind a socket in the gateway namespace")
    }

    /// Two sockets that are connected to each other. Unlike a pair of Unix sockets, they tell a
    /// reset from a clean end.
    pub fn pair(&self) -> Result<[OwnedFd; 2], Error> {
        let mut kept = self.loopback.lock().unwrap_or_else(PoisonError::into_inner);
        let Loopback { namespace, listener } = match &mut *kept {
            Some(loopback) => loopback,
            None => kept.insert(Loopback::new()?),
        };
        let first = namespace.enter(new_socket)?;
        let connect = || {
            first.connect_timeout(&listener.local_addr()?.into(), PAIR_DEADLINE)?;
            let address = first.local_addr()?.as_socket();
            loop {
                // A pair that failed part-way may have left a connection in the queue.
                let (second, from) = listener.accept()?;
                if Some(from) == address {
                    return io::Result::Ok([finish(first)?, finish(second.into())?]);
                }
            }
        };
        connect().step("connect a pair of sockets")
    }
}

impl Loopback {
    fn new() -> Result<Self, Error> {
        let namespace = Namespace::new()?;
        namespace.tune(&[("ipv4/tcp_max_tw_buckets", "0")])?;
        Netlink::open(&namespace)?.set_up(LOOPBACK, true).step("bring a loopback up")?;
        let socket = namespace.enter(new_socket)?;
        let listen = || {
            // This limits how long `accept` waits.
            socket.set_read_timeout(Some(PAIR_DEADLINE))?;
            socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
            socket.listen(BACKLOG)
        };
        listen().step("listen on a loopback")?;
        Ok(Self { namespace, listener: socket.into() })
    }
}

fn new_socket() -> Result<Socket, Error> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).step("open a socket")?;
    // These links neither queue nor lose, so pacing only costs.
    socket.set_tcp_congestion(b"reno").step("set up a socket")?;
    Ok(socket)
}

fn finish(socket: Socket) -> io::Result<OwnedFd> {
    // An accepted socket has the listener's, which would end a silent connection.
    socket.set_read_timeout(None)?;
    socket.set_linger(Some(Duration::ZERO))?;
    socket.set_tcp_nodelay(true)?;
    socket.set_out_of_band_inline(true)?;
    socket.set_nonblocking(true)?;
    Ok(socket.into())
}

/// A handshake on a loopback ends before `connect` returns, unless the kernel is overloaded.
const PAIR_DEADLINE: Duration = Duration::from_secs(2);
const BACKLOG: i32 = 16;
