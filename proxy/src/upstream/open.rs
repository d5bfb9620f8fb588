//! Opens a socket in the host's namespace, on a port that is counted against the sandbox.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use outgate_policy::{Protocol, Reason};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpSocket, TcpStream, UdpSocket};
use tracing::warn;

use crate::flow::Flow;
use crate::flow::sockets::UpstreamSocket;
use crate::host::{PortChoice, PortLease, PortPool, TimeWait};
use crate::socket::{self, SocketBuffers, options};

pub(super) enum OpenError {
    /// There is no port for the socket. That has been logged, and is still to be recorded.
    NoPort(Reason),
    Io(io::Error),
}

impl From<io::Error> for OpenError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

/// Reserves a port. This comes before the flow's record, so that a refusal is recorded only as one.
pub(super) fn lease(flow: &Flow, pool: PortPool) -> Result<PortLease, OpenError> {
    let lease = flow.shared().ports.lease(flow.sandbox.sockets.ports, pool);
    lease.ok_or_else(|| no_port(flow, Reason::PortLimit))
}

/// Connects to `peer`, for which `port` was leased.
pub(super) async fn tcp(
    flow: &Flow,
    peer: SocketAddr,
    mut port: PortLease,
) -> Result<UpstreamSocket, OpenError> {
    for _ in 0..MAX_PORTS_TRIED {
        let buffers = flow.sockets.client.for_upstream();
        let error = match connect(flow, peer, port.choice, &buffers).await {
            Ok(stream) => return Ok(UpstreamSocket::new(stream, buffers, port)?),
            Err(error) => error,
        };
        match (port.choice, error.kind()) {
            // Another program shares the port, or the old connection has not finished closing.
            (PortChoice::Reuse(_), ErrorKind::AddrInUse | ErrorKind::AddrNotAvailable) => {
                port.leave_in(TimeWait::NotReusable);
                port = lease(flow, PortPool::Tcp(peer))?;
            }
            (_, ErrorKind::AddrNotAvailable) if has_source_address(peer) => break,
            _ => return Err(error.into()),
        }
    }
    Err(no_port(flow, Reason::PortsExhausted))
}

pub(super) async fn udp(flow: &Flow, peer: SocketAddr) -> Result<UdpSocket, OpenError> {
    let socket = match UdpSocket::bind(socket::any_local(peer)).await {
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            return Err(no_port(flow, Reason::PortsExhausted));
        }
        socket => socket?,
    };
    socket.connect(peer).await?;
    Ok(socket)
}

async fn connect(
    flow: &Flow,
    peer: SocketAddr,
    port: PortChoice,
    buffers: &SocketBuffers,
) -> io::Result<TcpStream> {
    let socket = if peer.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    let settings = SockRef::from(&socket);
    // A crash must reset the connection, or the origin would take a partial upload for a whole one.
    settings.set_linger(Some(Duration::ZERO))?;
    settings.set_tcp_nodelay(true)?;
    if flow.protocol() == Protocol::Tcp {
        settings.set_out_of_band_inline(true)?;
    } else {
        // The client's first bytes are at hand, and can carry the handshake's last ACK.
        settings.set_tcp_quickack(false)?;
    }
    settings.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    buffers.prepare(&socket)?;
    // A port in TIME_WAIT can be bound only if both the old socket and the new one have this.
    settings.set_reuse_address(true)?;
    match port {
        PortChoice::Any => {}
        PortChoice::AtLeast(lowest) => options::set_lowest_port(&socket, lowest)?,
        PortChoice::Reuse(port) => socket.bind((socket::any_local(peer).ip(), port).into())?,
    }
    socket.connect(peer).await
}

/// `connect` gives the same error for want of a port and for want of an address to send from.
/// Connecting a UDP socket tells them apart, and sends nothing.
fn has_source_address(peer: SocketAddr) -> bool {
    let probe = std::net::UdpSocket::bind(socket::any_local(peer)).and_then(|it| it.connect(peer));
    !probe.is_err_and(|error| error.kind() == ErrorKind::AddrNotAvailable)
}

fn no_port(flow: &Flow, reason: Reason) -> OpenError {
    thread_local!(static LATEST: Cell<Option<Instant>> = const { Cell::new(None) });
    if LATEST.get().is_none_or(|latest| latest.elapsed() > super::LOG_INTERVAL) {
        LATEST.set(Some(Instant::now()));
        let (config, destination) = (flow.sandbox.config.load(), flow.destination);
        let (sandbox, cause) = (&config.identity.name, reason.message());
        warn!(%sandbox, %destination, %reason, cause, "a connection got no port");
    }
    OpenError::NoPort(reason)
}

/// Each port that turns out not to be reusable costs a few system calls, and is not tried again.
const MAX_PORTS_TRIED: usize = 64;
/// The client's own keepalives stop at the gateway, so ours must keep NATs from dropping a silent
/// stream.
const KEEPALIVE: Duration = Duration::from_secs(60);
