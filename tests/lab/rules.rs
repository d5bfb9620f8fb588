//! Each kind of rule, as the far side feels it.

use std::io::Write;

use hickory_proto::rr::RecordType::A;
use outgate_lab::Connection;

use crate::support::*;

#[test]
fn an_empty_policy_denies_everything() -> Result<()> {
    let lab = lab()?;
    let site = lab.site(GOOD)?;
    let (closed, open) = (allowing(&lab, &[])?, allowing(&lab, &[GOOD])?);

    dns::assert_blocked(&closed.ask(GOOD, A)?);
    closed.assert_tls_denied(&lab, GOOD, site.address());
    assert_eq!(closed.http(GOOD, site.address())?.status(), 403);
    assert_eq!((site.visits().len(), lab.resolver().queries().len()), (0, 0));
    open.assert_reaches(&lab, GOOD)
}

#[test]
fn audit_mode_passes_what_no_rule_names_but_keeps_denies() -> Result<()> {
    let lab = lab()?;
    let (_, unlisted, bad) = (lab.site(GOOD)?, lab.site("unlisted.test")?, lab.site(BAD)?);
    lab.serve((unlisted.address(), 7000), Connection::echo)?;
    let sandbox = Sandbox::start(lab.run().args(["--mode=audit", "--allow", GOOD, "--deny", BAD]))?;

    sandbox.assert_reaches(&lab, GOOD)?;
    sandbox.assert_reaches(&lab, "unlisted.test")?;
    assert_eq!(sandbox.http("unlisted.test", unlisted.address())?.status(), 200);
    assert_echoes(&sandbox.connect((unlisted.address(), 7000))?, "unlisted port")?;
    dns::assert_blocked(&sandbox.ask(BAD, A)?);
    hello::assert_access_denied(&sandbox.offer((bad.address(), 443), hello::naming(BAD))?);

    assert_eq!(bad.visits().len(), 0);
    let journal = lab.journal();
    journal.wait_for(&json!({"event": "connect", "host": GOOD, "verdict": "allow"}))?;
    journal
        .wait_for(&json!({"event": "connect", "host": BAD, "verdict": "deny", "reason": "rule"}))?;
    for protocol in ["dns", "tls", "http", "tcp"] {
        journal.wait_for(
            &json!({"protocol": protocol, "verdict": "would-deny", "reason": "no-rule"}),
        )?;
    }
    Ok(())
}

#[test]
fn a_cidr_rule_opens_its_addresses_and_ports_only() -> Result<()> {
    let lab = lab()?;
    let echo = |address: [u8; 4], port: u16| lab.serve((address, port), Connection::echo);
    let inside = echo([10, 30, 4, 5], 8080)?;
    let closed = [([10, 30, 4, 5], 8081), ([10, 30, 5, 5], 8080), ([10, 30, 4, 66], 8080)];
    let policy = "allow: [{cidr: 10.30.4.0/24, ports: [8080]}]\ndeny: [{cidr: 10.30.4.66/32}]";
    let sandbox = under_policy(&lab, policy)?;

    for (address, port) in closed {
        let canary = echo(address, port)?;
        sandbox.assert_cut((address, port))?;
        assert_echoes(&sandbox.connect((inside.address(), 8080))?, "inside")?;
        assert_eq!(canary.visits().len(), 0);
    }
    Ok(())
}

#[test]
fn a_denied_cidr_beats_an_allowed_name() -> Result<()> {
    let lab = lab()?;
    let (_, bad) = (lab.site(GOOD)?, lab.site(BAD)?);
    let policy = format!("allow: [{GOOD}, {BAD}]\ndeny: [{{cidr: {}/32}}]", bad.address());
    let sandbox = under_policy(&lab, &policy)?;

    assert_eq!(sandbox.ask(BAD, A)?.answers, []);
    hello::assert_access_denied(&sandbox.offer((bad.address(), 443), hello::naming(BAD))?);
    sandbox.assert_reaches(&lab, GOOD)?;
    assert_eq!(bad.visits().len(), 0);
    Ok(())
}

#[test]
fn private_opens_a_range_for_one_name_only() -> Result<()> {
    let lab = lab()?;
    let database = lab.site_at("db.corp.test", [10, 20, 0, 5])?;
    let outside = lab.site_at("far.corp.test", [10, 21, 0, 5])?;
    lab.resolver().set(GOOD, [database.address()]);
    let corp = "{id: corp, host: '*.corp.test', private: [10.20.0.0/16]}";
    let sandbox = under_policy(&lab, &format!("allow: [{GOOD}, {corp}]"))?;

    sandbox.assert_reaches(&lab, "db.corp.test")?;
    for (name, address) in [(GOOD, database.address()), ("far.corp.test", outside.address())] {
        assert_eq!(sandbox.ask(name, A)?.answers, []);
        hello::assert_access_denied(&sandbox.offer((address, 443), hello::naming(name))?);
    }

    assert_eq!((database.visits().len(), outside.visits().len()), (1, 0));
    lab.journal().wait_for(&json!({"event": "connect", "verdict": "allow", "rule": "corp"}))?;
    Ok(())
}

#[test]
fn a_tcp_rule_opens_the_names_address_even_if_the_client_never_asked() -> Result<()> {
    let lab = lab()?;
    let good = lab.serve((lab.name(GOOD), 5432), Connection::echo)?;
    let bad = lab.serve((lab.name(BAD), 5432), Connection::echo)?;
    let sandbox = allowing(&lab, &[&format!("{GOOD}:5432")])?;

    sandbox.assert_cut((bad.address(), 5432))?;
    assert_echoes(&sandbox.connect((good.address(), 5432))?, "from a snapshot")?;
    assert_eq!(bad.visits().len(), 0);
    Ok(())
}

/// A denied name, on a port that is not `tls` or `http`.
#[test]
fn on_a_tcp_port_a_hello_or_request_for_an_unlisted_name_is_held_back() -> Result<()> {
    let lab = lab()?;
    let origin = lab.serve((lab.name(GOOD), 8443), Connection::echo)?;
    let mut internet = lab.internet().watch()?;
    let sandbox = allowing(&lab, &[&format!("{GOOD}:8443")])?;
    let target = (sandbox.resolve(GOOD)?, 8443);

    for opening in [hello::naming(BAD), get(BAD, "/").into_bytes()] {
        sandbox.offer(target, &opening)?;
        // A first piece too short to recognise must not settle the matter.
        let mut stream = sandbox.connect(target)?;
        stream.write_all(&opening[..2])?;
        std::thread::sleep(std::time::Duration::from_millis(20));
        stream.write_all(&opening[2..])?;
        read_rest(&mut stream)?;
    }
    // On a crowded machine the first piece may have been let go, as a command of its own would be.
    assert!(origin.visits().iter().all(|visit| visit.received.len() <= 2));

    assert_echoes(&sandbox.connect(target)?, "PING")?;
    assert_echoes(&sandbox.connect(target)?, hello::naming(GOOD))?;
    assert_echoes(&sandbox.connect(target)?, "neither TLS nor HTTP\n")?;
    assert!(internet.saw(GOOD) && !internet.saw(BAD));
    lab.journal().wait_for(&json!({"host": BAD, "port": 8443, "verdict": "deny"}))?;
    Ok(())
}

#[test]
fn under_a_cidr_rule_only_a_deny_refuses_a_name() -> Result<()> {
    let lab = lab()?;
    let origin = lab.serve(([203, 0, 113, 99], 8443), Connection::echo)?;
    let policy = format!("allow: [{{cidr: 203.0.113.0/24, ports: [8443]}}]\ndeny: [{BAD}]");
    let sandbox = under_policy(&lab, &policy)?;
    let target = (origin.address(), 8443);

    sandbox.offer(target, hello::naming(BAD))?;
    sandbox.offer(target, get(BAD, "/"))?;
    assert!(origin.visits().iter().all(|visit| visit.received.is_empty()));
    assert_echoes(&sandbox.connect(target)?, hello::naming("unlisted.test"))
}

#[test]
fn a_rule_can_choose_its_protocol() -> Result<()> {
    let lab = lab()?;
    let address = lab.name(GOOD);
    let tls = lab.serve((address, 8443), Connection::echo)?;
    lab.serve((address, 443), Connection::echo)?;
    let rule = |port, protocol| format!("{{host: {GOOD}, ports: [{port}], protocol: {protocol}}}");
    let sandbox =
        under_policy(&lab, &format!("allow: [{}, {}]", rule(8443, "tls"), rule(443, "tcp")))?;
    sandbox.resolve(GOOD)?;

    sandbox.offer((address, 8443), "SSH-2.0-client\r\n")?;
    assert_eq!(tls.visits().len(), 0);
    assert_echoes(&sandbox.connect((address, 8443))?, hello::naming(GOOD))?;
    assert_echoes(&sandbox.connect((address, 443))?, "SSH-2.0-client\r\n")
}
