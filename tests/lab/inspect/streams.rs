//! Bodies and tunnels pass as they come, within the sandbox's budgets.

use super::*;

#[test]
fn an_event_arrives_while_its_stream_is_open() -> Result<()> {
    let rig = Rig::new(OPEN)?;
    rig.serve(443, stream_or_switch)?;
    let mut stream = rig.connect(443)?;

    send(&mut stream, get(GOOD, "/open/events"))?;
    assert_contains(&read_until(&mut stream, "first\n")?, "200 OK");
    Ok(())
}

#[test]
fn a_websocket_opens_only_on_a_listed_path_and_no_other_upgrade_does() -> Result<()> {
    let rig = Rig::new(OPEN)?;
    let origin = rig.serve(443, stream_or_switch)?;

    let mut stream = rig.connect(443)?;
    send(&mut stream, upgrade("/open/chat", "websocket"))?;
    assert_contains(&read_until(&mut stream, "first\n")?, "101");
    send(&mut stream, "second\n")?;
    read_until(&mut stream, "second\n")?;

    assert_eq!(ask(&mut rig.connect(443)?, upgrade("/shut", "websocket"))?.status(), 403);
    for protocol in ["SPDY/3.1", "websocket, SPDY/3.1"] {
        let refusal = ask(&mut rig.connect(443)?, upgrade("/open/chat", protocol))?;
        assert_eq!(refusal.status(), 403);
        assert_contains(&refusal.text(), "WebSocket");
    }
    // Any server may decline this one, so its client goes on without.
    let mut stream = rig.connect(443)?;
    send(&mut stream, upgrade("/open/chat", "h2c"))?;
    assert_contains(&read_until(&mut stream, "first\n")?, "200 OK");
    let requests = origin.requests();
    let upgrades: Vec<_> = requests.iter().map(|request| request.header("upgrade")).collect();
    assert_eq!(upgrades, [Some("websocket"), None]);
    Ok(())
}

#[test]
fn a_large_body_passes_each_way_until_the_budget_is_spent() -> Result<()> {
    let rig = Rig::new(&format!("{OPEN}limits: {{upload: 5 MB}}\n"))?;
    let origin = rig.serve(443, |client| client.answer(|it| Response::new(200, &*it.body)))?;
    let (sent, echoed) = (rig.lab.path("sent"), rig.lab.path("echoed"));
    fs::write(&sent, payload(3_000_000))?;
    let flags = ["-T", &sent.to_string_lossy(), "-o", &echoed.to_string_lossy()];

    assert_eq!(rig.curl(&flags, "/open/a")?.read()?, "200 1.1");
    assert!(fs::read(&echoed)? == payload(3_000_000), "the echo differs");

    // The reset meets curl while it sends (55) or while it receives (56).
    let status = rig.curl(&flags, "/open/b")?.output()?.status.code();
    assert!(matches!(status, Some(55 | 56)), "{status:?}");
    rig.lab.journal().wait_for(&json!({"ended": "revoked", "reason": "upload-limit"}))?;
    assert_eq!(targets(&origin), ["/open/a"]);
    Ok(())
}

#[test]
fn a_body_that_the_origin_cuts_short_does_not_look_whole() -> Result<()> {
    let rig = Rig::new(OPEN)?;
    rig.serve(443, |mut client| {
        client.request()?;
        client.write_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n")
    })?;

    assert_fails(rig.curl(&[], "/open/a")?.read(), "curl: (18)");
    rig.lab.journal().wait_for(&json!({"event": "close", "ended": "reset"}))?;
    Ok(())
}
