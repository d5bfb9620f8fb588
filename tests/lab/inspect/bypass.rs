//! No other rule leads to an inspected host unread.

use super::*;

#[test]
fn a_rule_for_its_address_does_not_open_an_inspected_host() -> Result<()> {
    let range = "allow: [{cidr: 203.0.113.0/24, ports: [443], protocol: tcp}, ";
    let rig = Rig::new(&OPEN.replace("allow: [", range))?;
    let (origin, neighbour) = (rig.lab.site(GOOD)?, rig.lab.site(BAD)?);
    let address = rig.guest.resolve(GOOD)?;

    let nameless = hello::record(&hello::message(&[]));
    for hello in [nameless, hello::naming(BAD)] {
        hello::assert_access_denied(&rig.guest.offer((address, 443), hello)?);
    }
    rig.guest.assert_cut((address, 443))?;
    let by_address = rig.guest.offer((address, 443), get(&address.to_string(), "/shut"))?;
    assert!(by_address.starts_with(b"HTTP/1.1 403"));
    assert!(origin.visits().is_empty());
    rig.lab.journal().wait_for(&json!({"event": "connect", "reason": "restricted"}))?;

    assert_eq!(rig.guest.https(&rig.lab, BAD, neighbour.address())?, greeting(BAD));
    assert_eq!(ask(&mut rig.connect(443)?, get(GOOD, "/open/a"))?.status(), 200);
    Ok(())
}

#[test]
fn tls_and_http_on_a_tcp_port_are_read_and_other_protocols_pass() -> Result<()> {
    let rig = Rig::new(&format!(
        "allow: [{{host: {GOOD}, ports: [7000-7002]}}]\n\
         deny: [{{host: {GOOD}, http: [{{path: /shut}}]}}]\n"
    ))?;
    let page = |client: Connection| client.answer(|_| Response::new(200, "page"));
    let secure = rig.serve(7000, page)?;
    let address = rig.guest.resolve(GOOD)?;
    let plain = rig.lab.serve((address, 7001), page)?;
    let echo = rig.lab.serve((address, 7002), Connection::echo)?;

    let mut stream = rig.connect(7000)?;
    assert_eq!(ask(&mut stream, get(GOOD, "/a"))?.status(), 200);
    assert_eq!(ask(&mut stream, get(GOOD, "/shut"))?.status(), 403);
    let nameless = hello::record(&hello::message(&[]));
    hello::assert_access_denied(&rig.guest.offer((address, 7000), nameless)?);

    let replies = rig.guest.offer((address, 7001), get(GOOD, "/a") + &get(GOOD, "/shut"))?;
    assert_contains(&String::from_utf8_lossy(&replies), "pageHTTP/1.1 403");
    assert_eq!([targets(&secure), targets(&plain)], [["/a"], ["/a"]]);
    for unread in [&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], b"\x15\x03\x03\x00\x02\x01\x5a"] {
        assert_eq!(rig.guest.offer((address, 7002), unread)?, b"");
    }
    assert!(echo.visits().iter().all(|visit| visit.received.is_empty()));
    assert_echoes(&rig.guest.connect((address, 7002))?, "SSH-2.0-client\r\n")
}
