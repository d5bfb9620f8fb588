//! How a connection to a published port is handed to the worker, which judges and relays it.
//!
//! Root connects to [`SOCKET`], and sends one [`InboundRequest`] with the client's socket over a
//! [channel](crate::channel). The worker sends one [`InboundReply`]. The listening socket outlives
//! the worker and passes to a daemon that takes over, so callers only queue meanwhile.

use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::SetStruct;
use nix::{libc, setsockopt_impl};
use outgate_policy::{Guard, Ingress, Judge, Peer, Policy};
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, SockFilter, SockRef, Socket, Type};

/// The name of the worker's socket, beside that of the control API.
pub const SOCKET: &str = "inbound.sock";

/// The most bytes in either message.
pub const MAX_MESSAGE_BYTES: usize = 4096;

/// Where a client wants to go. It comes with the client's socket.
#[derive(Debug, Serialize, Deserialize)]
pub struct InboundRequest {
    /// The sandbox's name.
    pub sandbox: String,
    /// Its id, if the caller may outlast it, so that a successor of that name gets no client.
    pub id: Option<String>,
    /// The sandbox's port.
    pub port: u16,
    /// The worker dials the sandbox. Otherwise the caller is sent a socket to carry there.
    pub is_direct: bool,
}

/// The connection is allowed and recorded, or else why it was reset.
pub type InboundReply = Result<(), String>;

/// Ends the server's side of a stream from [`Client::inbound`](crate::client::Client::inbound)
/// cleanly, like `shutdown(Write)`. Dropping the stream then delivers all that was written.
pub fn finish(stream: &impl AsFd) -> io::Result<()> {
    let socket = SockRef::from(stream);
    socket.set_linger(None)?;
    socket.shutdown(std::net::Shutdown::Write)
}

/// Whether the ceiling lets this client reach a published port. One that `is_local` runs on this
/// machine. No range stands for the loopback addresses.
pub fn admits(ceiling: Option<&Policy>, client: IpAddr, is_local: bool, port: u16) -> bool {
    has_way_in(ceiling, port, |from| match from {
        Peer::Host => is_local,
        Peer::Net(range) => !client.is_loopback() && range.contains(&client),
    })
}

/// Whether the ceiling [admits] any client that could connect to a listener on this address.
pub fn admits_any(ceiling: Option<&Policy>, listener: IpAddr, port: u16) -> bool {
    let listener = listener.to_canonical();
    has_way_in(ceiling, port, |from| match (from, listener) {
        (Peer::Host, _) => true,
        (Peer::Net(_), _) if listener.is_loopback() => false,
        // Such a listener takes both families.
        (Peer::Net(_), IpAddr::V6(v6)) if v6.is_unspecified() => true,
        (Peer::Net(range), _) => range.addr().is_ipv4() == listener.is_ipv4(),
    })
}

/// Connects to the worker of the gateway that has this folder. It fails where an ordinary connect
/// would block the caller's thread until the queue had room.
pub(crate) fn connect(folder: &Path) -> io::Result<Socket> {
    // A socket's address has no room for a long path.
    let folder = File::open(folder)?;
    let address = SockAddr::unix(format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()))?;
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    socket.connect(&address).map(|()| socket)
}

/// Makes a client's socket fit to be given to the worker. Whoever closes it last resets the client.
///
/// The socket was made outside the worker's cgroup, and so escapes the connect filter. A locked
/// filter drops every SYN for it, so that a subverted worker cannot connect it to anything else.
pub(crate) fn prepare_client(client: &impl AsFd) -> io::Result<()> {
    const LOAD_BYTE: u16 = 0x30;
    const JUMP_IF_SET: u16 = 0x45;
    const KEEP_BYTES: u16 = 0x06;
    const TCP_FLAGS: u32 = 13;
    const SYN: u32 = 2;
    let socket = SockRef::from(client);
    socket.set_linger(Some(Duration::ZERO))?;
    socket.set_nonblocking(true)?;
    socket.attach_filter(&[
        SockFilter::new(LOAD_BYTE, 0, 0, TCP_FLAGS),
        SockFilter::new(JUMP_IF_SET, 0, 1, SYN),
        SockFilter::new(KEEP_BYTES, 0, 0, 0),
        SockFilter::new(KEEP_BYTES, 0, 0, u32::MAX),
    ])?;
    Ok(setsockopt(client, LockFilter, &1)?)
}

fn has_way_in(ceiling: Option<&Policy>, port: u16, fits: impl Fn(Peer) -> bool) -> bool {
    ceiling.is_none_or(|policy| {
        let (guard, now) = (&Guard::default(), Timestamp::now());
        let rules = Judge { policy, ceiling: None, guard, now }.ingress();
        rules.iter().any(|Ingress { from, ports }| ports.contains(&port) && fits(*from))
    })
}

#[derive(Clone, Copy)]
struct LockFilter;
setsockopt_impl!(LockFilter, libc::SOL_SOCKET, libc::SO_LOCK_FILTER, u32, SetStruct<u32>);

#[cfg(test)]
mod tests {
    use outgate_policy::Source;

    use super::*;

    fn ceiling(from: &str) -> Policy {
        let text = format!("ingress: [{{from: '{from}', ports: [80]}}]");
        Policy::compile(&[Source::file("ceiling", text.as_bytes()).unwrap()]).unwrap()
    }

    #[test]
    fn a_client_needs_a_rule_for_its_place_and_port() {
        for (from, client, is_local, port, expected) in [
            ("host", "127.0.0.1", true, 80, true),
            ("host", "127.0.0.1", true, 81, false),
            ("host", "192.0.2.1", false, 80, false),
            ("0.0.0.0/0", "127.0.0.1", true, 80, false),
            ("192.0.2.0/24", "192.0.2.1", false, 80, true),
            ("192.0.2.0/24", "192.0.3.1", false, 80, false),
        ] {
            let client = client.parse().unwrap();
            assert_eq!(admits(Some(&ceiling(from)), client, is_local, port), expected, "{from}");
            assert!(admits(None, client, is_local, port));
        }
    }

    #[test]
    fn a_listener_needs_a_rule_for_some_client() {
        for (from, listener, expected) in [
            ("host", "127.0.0.1", true),
            ("host", "0.0.0.0", true),
            ("0.0.0.0/0", "127.0.0.1", false),
            ("0.0.0.0/0", "::ffff:127.0.0.1", false),
            ("192.0.2.0/24", "0.0.0.0", true),
            ("192.0.2.0/24", "::", true),
            ("2001:db8::/32", "0.0.0.0", false),
        ] {
            let found = admits_any(Some(&ceiling(from)), listener.parse().unwrap(), 80);
            assert_eq!(found, expected, "{from} and {listener}");
        }
    }
}
