//! Makes the TCP sockets that are dialled. A connection that ends leaves one ready for the thread's
//! next, whose first byte then does not wait for those system calls.

use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::{Domain, Protocol, Socket, TcpKeepalive, Type};

/// Returns an unconnected socket of `peer`'s family, with the options that every dial needs.
pub(super) fn take(peer: SocketAddr) -> io::Result<Socket> {
    let domain = Domain::for_address(peer);
    let is_same_family = LAST_DOMAIN.replace(domain) == domain;
    SPARE.take().filter(|_| is_same_family).map_or_else(|| open(domain), Ok)
}

/// Makes the spare socket, unless the thread has it.
pub(crate) fn replenish() {
    // If this fails, the next dial meets the same error and reports it.
    SPARE.set(SPARE.take().or_else(|| open(LAST_DOMAIN.get()).ok()));
}

fn open(domain: Domain) -> io::Result<Socket> {
    let socket = Socket::new(domain, Type::STREAM.nonblocking(), Some(Protocol::TCP))?;
    // A crash must reset the connection, or the origin would take a partial upload for a whole one.
    socket.set_linger(Some(Duration::ZERO))?;
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    // A port in TIME_WAIT can be bound only if both the old socket and the new one have this.
    socket.set_reuse_address(true)?;
    Ok(socket)
}

thread_local! {
    static SPARE: Cell<Option<Socket>> = const { Cell::new(None) };
    static LAST_DOMAIN: Cell<Domain> = const { Cell::new(Domain::IPV4) };
}

/// The client's own keepalives stop at the gateway, so ours must keep NATs from dropping a silent
/// stream.
const KEEPALIVE: Duration = Duration::from_secs(60);
