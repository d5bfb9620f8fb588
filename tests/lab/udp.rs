//! UDP rules.

use std::io::ErrorKind;
use std::net::{IpAddr, UdpSocket};

use crate::support::*;

#[test]
fn a_name_opens_its_address_and_port_only_and_the_flow_is_recorded() -> Result<()> {
    let lab = lab()?;
    let (good, bad) = (lab.name(GOOD), lab.name(BAD));
    for echo in [(good, 123), (good, 124), (bad, 123)] {
        lab.echo_udp(echo)?;
    }
    let mut internet = lab.internet().watch()?;
    let rule = format!("allow: [{{host: {GOOD}, ports: [123], protocol: udp}}]");
    let mut sandbox = under_policy(&lab, &rule)?;

    let socket = sandbox.network().udp((sandbox.resolve(GOOD)?, 123))?;
    for _ in 0..3 {
        assert_returns(&socket, b"tick")?;
    }
    assert_refused(&sandbox.network().udp((good, 124))?)?;
    assert_refused(&sandbox.network().udp((bad, 123))?)?;
    sandbox.assert_cut((good, 123))?;
    sandbox.finish()?;

    assert!(internet.saw("tick") && !internet.saw(MARK));
    let journal = lab.journal();
    let opened = json!({"event": "connect", "protocol": "udp", "verdict": "allow", "host": GOOD});
    assert_eq!(journal.count(&opened), 1);
    journal.wait_for(&json!({"event": "close", "host": GOOD, "bytes_out": 12, "bytes_in": 12}))?;
    journal.wait_for(&json!({"protocol": "udp", "verdict": "deny", "address": bad}))?;
    Ok(())
}

#[test]
fn a_range_opens_its_addresses_in_both_families() -> Result<()> {
    let lab = lab_with_ipv6()?;
    let sandbox = under_policy(&lab, RANGES)?;
    let mut internet = lab.internet().watch()?;
    for pair in [["203.0.113.5", "203.0.113.200"], ["2001:db8:1::5", "2001:db8:2::5"]] {
        let (inside, outside) = (pair[0].parse::<IpAddr>()?, pair[1].parse::<IpAddr>()?);
        lab.echo_udp((inside, 5001))?;
        lab.echo_udp((outside, 5001))?;
        assert_refused(&sandbox.network().udp((outside, 5001))?)?;
        let socket = sandbox.network().udp((inside, 5001))?;
        for size in [0, 1, 1400] {
            assert_returns(&socket, &payload(size))?;
        }
        // Nothing listens there, and the sandbox hears so.
        let closed = sandbox.network().udp((inside, 5002))?;
        closed.send(b"anyone?")?;
        assert_eq!(closed.recv(&mut [0]).map_err(|e| e.kind()), Err(ErrorKind::ConnectionRefused));
    }
    assert!(!internet.saw(MARK));
    Ok(())
}

#[test]
fn flows_count_against_the_connection_limit() -> Result<()> {
    let (lab, echo) = (lab()?, ([203, 0, 113, 5], 5001));
    lab.echo_udp(echo)?;
    let sandbox = under_policy(&lab, &format!("{RANGES}limits: {{connections: 2}}"))?;
    let open = [sandbox.network().udp(echo)?, sandbox.network().udp(echo)?];
    open.iter().try_for_each(|socket| assert_returns(socket, b"tick"))?;

    assert_refused(&sandbox.network().udp(echo)?)?;
    lab.journal().wait_for(&json!({"protocol": "udp", "reason": "connection-limit"}))?;
    open.iter().try_for_each(|socket| assert_returns(socket, b"tock"))
}

#[test]
fn a_reply_larger_than_the_link_arrives_whole() -> Result<()> {
    let lab = lab_with_ipv6()?;
    let sandbox = under_policy(&lab, RANGES)?;
    for address in ["203.0.113.5".parse::<IpAddr>()?, "2001:db8:1::5".parse()?] {
        lab.echo_udp((address, 5001))?;
        let origin = lab.internet().enter(|| UdpSocket::bind((address, 5002)))??;
        origin.set_read_timeout(Some(outgate_lab::PATIENCE))?;
        let socket = sandbox.network().udp((address, 5002))?;
        socket.send(b"more")?;
        let proxy = origin.recv_from(&mut [0; 4])?.1;
        for size in [1473, 2456, 9216] {
            origin.send_to(&payload(size), proxy)?;
            assert_receives(&socket, &payload(size))?;
        }
    }
    Ok(())
}

fn assert_returns(socket: &UdpSocket, datagram: &[u8]) -> Result<()> {
    socket.send(datagram)?;
    assert_receives(socket, datagram)
}

fn assert_receives(socket: &UdpSocket, datagram: &[u8]) -> Result<()> {
    let mut reply = vec![0; 1 << 16];
    let size = socket.recv(&mut reply).with_context(|| format!("no {} bytes", datagram.len()))?;
    assert!(reply[..size] == *datagram, "the datagram differs");
    Ok(())
}

fn assert_refused(socket: &UdpSocket) -> Result<()> {
    socket.send(MARK)?;
    assert_eq!(socket.recv(&mut [0]).map_err(|e| e.kind()), Err(ErrorKind::ConnectionRefused));
    Ok(())
}

const MARK: &[u8] = b"stowaway";
const RANGES: &str = "allow:
  - {cidr: 203.0.113.0/25, ports: [5000-5010], protocol: udp}
  - {cidr: '2001:db8:1::/48', ports: [5000-5010], protocol: udp}
";
