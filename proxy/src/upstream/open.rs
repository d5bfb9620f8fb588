//! Opens a socket in the host's namespace, on a port that is counted against the sandbox.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use outgate_policy::{Protocol, Reason};
use rustix::io::Errno;
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::Instant;
use tracing::warn;

use super::{is_log_due, spare};
use crate::flow::Flow;
use crate::flow::sockets::UpstreamSocket;
use crate::host::{PortChoice, PortLease, PortPool, TimeWait};
use crate::socket::{self, SocketBuffers, options};

/// Reserves a port. This comes before the flow's record, so that a refusal is recorded only as one.
pub(super) fn lease(flow: &Flow, pool: PortPool) -> Result<PortLease, Reason> {
    let lease = flow.shared().ports.lease(flow.sandbox.sockets.ports, pool);
    lease.ok_or(Reason::PortLimit).inspect_err(|reason| log_no_port(flow, reason.message()))
}

/// The same, for a flow that has been recorded as allowed, and so can only fail.
pub(super) fn lease_again(flow: &Flow, peer: SocketAddr) -> Result<PortLease, String> {
    lease(flow, PortPool::Tcp(peer)).map_err(|reason| reason.message().into())
}

/// Connects to `peer`, for which `port` was leased. An error is its cause, as records give it.
pub(super) async fn tcp(
    flow: &Flow,
    peer: SocketAddr,
    mut port: PortLease,
) -> Result<UpstreamSocket, String> {
    for _ in 0..MAX_PORTS_TRIED {
        let buffers = flow.sockets.client.for_upstream();
        let error = match connect(flow, peer, port.choice, &buffers).await {
            Ok(stream) => return UpstreamSocket::new(stream, buffers, Some(port)).map_err(cause),
            Err(error) => error,
        };
        match (port.choice, error.kind()) {
            // Another program shares the port, or the old connection has not finished closing.
            (PortChoice::Reuse(_), ErrorKind::AddrInUse | ErrorKind::AddrNotAvailable) => {
                port.leave_in(TimeWait::NotReusable);
                port = lease_again(flow, peer)?;
            }
            (_, ErrorKind::AddrNotAvailable) if has_source_address(peer) => break,
            _ => return Err(cause(error)),
        }
    }
    Err(exhausted(flow))
}

pub(super) async fn udp(flow: &Flow, peer: SocketAddr) -> Result<UdpSocket, String> {
    let socket = match UdpSocket::bind(socket::any_local(peer)).await {
        Err(error) if error.kind() == ErrorKind::AddrInUse => return Err(exhausted(flow)),
        socket => socket.map_err(cause)?,
    };
    socket.connect(peer).await.map_err(cause)?;
    Ok(socket)
}

pub(super) fn cause(error: io::Error) -> String {
    error.kind().to_string()
}

async fn connect(
    flow: &Flow,
    peer: SocketAddr,
    port: PortChoice,
    buffers: &SocketBuffers,
) -> io::Result<TcpStream> {
    let socket = spare::take(peer)?;
    if flow.protocol() == Protocol::Tcp {
        socket.set_out_of_band_inline(true)?;
    } else {
        // The client's first bytes are at hand, and can carry the handshake's last ACK.
        socket.set_tcp_quickack(false)?;
    }
    buffers.prepare(&socket)?;
    match port {
        PortChoice::Any => {}
        PortChoice::AtLeast(lowest) => options::set_lowest_port(&socket, lowest)?,
        PortChoice::Reuse(port) => {
            socket.bind(&SocketAddr::new(socket::any_local(peer).ip(), port).into())?;
        }
    }
    match rustix::net::connect(&socket, &peer) {
        Ok(()) | Err(Errno::INPROGRESS) => {}
        Err(error) => return Err(error.into()),
    }
    let stream = TcpStream::from_std(socket.into())?;
    // With an origin on the same machine, the handshake is over before `connect` returns.
    if stream.peer_addr().is_err() {
        stream.writable().await?;
        stream.take_error()?.map_or(Ok(()), Err)?;
    }
    buffers.connected(&stream);
    Ok(stream)
}

/// `connect` gives the same error for want of a port and for want of an address to send from.
/// Connecting a UDP socket tells them apart, and sends nothing.
fn has_source_address(peer: SocketAddr) -> bool {
    let probe = std::net::UdpSocket::bind(socket::any_local(peer)).and_then(|it| it.connect(peer));
    !probe.is_err_and(|error| error.kind() == ErrorKind::AddrNotAvailable)
}

fn exhausted(flow: &Flow) -> String {
    let cause = "the host has no free port for this destination";
    log_no_port(flow, cause);
    cause.into()
}

fn log_no_port(flow: &Flow, cause: &str) {
    thread_local!(static LATEST: Cell<Option<Instant>> = const { Cell::new(None) });
    if LATEST.with(is_log_due) {
        let (sandbox, destination) = (&flow.sandbox.config.load().identity.name, flow.destination);
        warn!(%sandbox, %destination, cause, "a connection got no port");
    }
}

/// Each port that turns out not to be reusable costs a few system calls, and is not tried again.
const MAX_PORTS_TRIED: usize = 64;
