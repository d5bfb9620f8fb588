//! Real sockets on both sides. Unlike a test run, they follow the redirects, and leave checksums
//! to be finished by offload.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};

use super::entry::{PATIENCE, guard};
use super::frames::{FAMILIES, Family, V4};
use super::rig::{alias, usual};
use crate::namespace::Namespace;
use crate::{Event, Refusal, SandboxNetwork, Settings};

pub(super) fn inside<T>(network: &SandboxNetwork, work: impl FnOnce() -> T) -> T {
    Namespace::open(&network.inside()).unwrap().enter(|| Ok(work())).unwrap()
}

pub(super) fn connect(network: &SandboxNetwork, to: SocketAddr) -> std::io::Result<TcpStream> {
    inside(network, || TcpStream::connect_timeout(&to, PATIENCE))
}

/// Sends a datagram to a closed port, and returns the error that comes back.
pub(super) fn try_quic(network: &SandboxNetwork, family: Family) -> ErrorKind {
    let any = if family.own.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
    let socket = inside(network, || UdpSocket::bind(any)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.connect((family.remote, 443)).unwrap();
    socket.send(&[7; 1200]).unwrap();
    socket.recv(&mut [0]).unwrap_err().kind()
}

#[test]
fn a_connection_reaches_the_listener_until_quarantine_resets_it() {
    let network = SandboxNetwork::new().unwrap();
    let (mut gateway, id) = guard(&network);
    for (family, listeners) in FAMILIES.into_iter().zip(gateway.listen(1).unwrap().remove(0)) {
        gateway.configure(id, usual()).unwrap();
        let listener = TcpListener::from(listeners.tcp);
        listener.set_nonblocking(false).unwrap();
        let target = SocketAddr::new(family.remote, 8443);
        let mut client = connect(&network, target).unwrap();
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        let (mut server, source) = listener.accept().unwrap();
        assert_eq!((source.ip(), server.local_addr().unwrap()), (alias(id, family, 0), target));

        let (sent, mut received) = ([0xa5; 10_000], [0; 10_000]);
        server.write_all(&sent).unwrap();
        client.read_exact(&mut received).unwrap();
        assert_eq!(received, sent);

        gateway.configure(id, Settings { quarantined: true, ..usual() }).unwrap();
        let talk = client.write_all(b"secret").and_then(|()| client.read(&mut received));
        assert_eq!(talk.unwrap_err().kind(), ErrorKind::ConnectionReset);
        assert_eq!(connect(&network, target).unwrap_err().kind(), ErrorKind::ConnectionRefused);
        server.set_nonblocking(true).unwrap();
        assert_eq!(server.read(&mut received).unwrap_err().kind(), ErrorKind::WouldBlock);
    }
}

#[test]
fn a_refused_datagram_fails_at_once() {
    let network = SandboxNetwork::new().unwrap();
    let _gateway = guard(&network);
    for family in FAMILIES {
        assert_eq!(try_quic(&network, family), ErrorKind::ConnectionRefused);
    }
}

#[test]
fn each_counted_refusal_is_collected_once() {
    let network = SandboxNetwork::new().unwrap();
    let (mut gateway, _) = guard(&network);
    for _ in 0..2 {
        for _ in 0..100 {
            try_quic(&network, V4);
        }
        let mut events = Vec::new();
        gateway.collect(&mut |id, event| events.push((id, event)));
        let events = events.into_iter();
        let counts = events.map(|(_, event)| match event {
            Event::Refused(refused) if refused.refusal == Refusal::Udp => 1,
            Event::Unreported(Refusal::Udp, count) => count,
            other => panic!("{other:?}"),
        });
        assert_eq!(counts.sum::<u64>(), 100);
    }
}
