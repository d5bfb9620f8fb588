//! `outgate reload` applies the config, and leaves open connections alone.

use std::net::Ipv4Addr;

use outgate_lab::Connection;

use super::*;
use crate::chaining::{PASSWORD, Squid, url};

#[test]
fn an_exporter_is_added_given_a_new_token_and_removed() -> Result<()> {
    let lab = lab()?;
    let siem = lab.web(lab.name("siem.example.test"), |_| Response::new(200, ""))?;
    let (_good, daemon) = (echo(&lab, GOOD)?, lab.daemon(&[])?);
    let guest = guarded(&lab, "box", 0, &echoes(&[GOOD]))?;
    let stream = open(&guest, GOOD)?;

    let export = json!({"to": format!("http://{}/in", siem.address()), "token_file": "token"});
    write_config(&lab, json!({"export": [export]}))?;
    for token in ["first", "second"] {
        fs::write(lab.path("token"), token)?;
        assert_contains(&cli(&lab, "reload")?, "export");
        open(&guest, GOOD)?;
        let sent = Some(format!("Bearer {token}"));
        let has_it =
            || siem.requests().iter().any(|it| it.header("authorization") == sent.as_deref());
        wait_until(token, has_it)?;
    }
    assert_eq!(cli(&lab, "reload")?, "nothing changed\n");

    let exporter = daemon.process().child("__exporter")?;
    write_config(&lab, "version: 1")?;
    cli(&lab, "reload")?;
    wait_until("it exit", || !exporter.is_alive())?;
    assert_echoes(&stream, "still here\n")
}

#[test]
fn a_service_keeps_its_address_beside_new_ones_and_its_removal_resets_it() -> Result<()> {
    let lab = lab()?;
    let serve = |port| lab.serve_in(lab.host(), (Ipv4Addr::LOCALHOST, port), Connection::echo);
    let (cache, _mirror, _daemon) = (serve(3141)?, serve(3142)?, lab.daemon(&[])?);
    let guest = guarded(&lab, "box", 0, &echoes(&["cache.test", "a.test"]))?;
    let offer = |services: &[(&str, u16)]| {
        let all = services.iter().map(|(name, port)| format!("{name}:{ECHO}=127.0.0.1:{port}"));
        write_config(&lab, json!({"service": Vec::from_iter(all)}))?;
        cli(&lab, "reload")
    };

    assert_contains(&offer(&[("cache.test", 3141)])?, "service");
    let (address, stream) = (guest.resolve("cache.test")?, open(&guest, "cache.test")?);
    offer(&[("a.test", 3142), ("cache.test", 3141)])?;
    let other = open(&guest, "a.test")?;
    open_at(&guest, address)?;
    assert_eq!(cache.visits().len(), 2);
    assert_echoes(&stream, "still here\n")?;

    offer(&[("a.test", 3142)])?;
    assert_reset(&stream, &cache);
    assert_echoes(&other, "still here\n")
}

#[test]
fn the_resolver_and_the_upstream_proxy_change_for_what_comes_next() -> Result<()> {
    let lab = lab()?;
    let (good, _other) = (echo(&lab, GOOD)?, echo(&lab, OTHER)?);
    let squid = Squid::start(&lab, "acl wanted dst all")?;
    write_config(&lab, json!({"resolver": [Lab::RESOLVER]}))?;
    let _daemon = lab.daemon_with(|it| it.with(|it| it.env_remove("OUTGATE_RESOLVER")))?;
    let guest = guarded(&lab, "box", 0, &echoes(&[GOOD, OTHER]))?;
    let stream = open(&guest, GOOD)?;

    let second = Ipv4Addr::LOCALHOST;
    let _server = lab.resolver().listen(lab.host(), (second, 53))?;
    let mut internet = lab.internet().watch()?;
    write_config(&lab, json!({"resolver": [second], "upstream_proxy": url(PASSWORD)}))?;
    assert_eq!(cli_json(&lab, "reload")?["config"], json!(["resolver", "upstream_proxy"]));

    guest.resolve(OTHER)?;
    assert_eq!(internet.sent_to(Lab::RESOLVER), 0);
    open(&guest, GOOD)?;
    squid.wait_for(&format!("{}:{ECHO} gate 200", good.address()))?;
    assert_echoes(&stream, "still here\n")
}

#[test]
fn a_config_with_a_fault_is_not_taken_in_part() -> Result<()> {
    let lab = lab()?;
    write_policy(&lab, lab.path("ceiling.yaml"), echoes(&[GOOD]))?;
    write_config(&lab, "ceiling: ceiling.yaml")?;
    let (_good, other, _daemon) = (echo(&lab, GOOD)?, echo(&lab, OTHER)?, lab.daemon(&[])?);
    let guest = guarded(&lab, "box", 0, &echoes(&[GOOD, OTHER]))?;

    // Each would also lift the ceiling.
    for (config, cause) in [
        ("ceilng: ceiling.yaml", "ceilng"),
        ("", "is empty"),
        ("# The first line\n", "is empty"),
        ("export: [{to: 'https://siem.example.test', token: hunter2}]", "token"),
        ("ceiling: absent.yaml", "absent.yaml"),
        ("export: [{to: 'https://siem.example.test', token_file: absent}]", "absent"),
    ] {
        write_config(&lab, config)?;
        assert_contains(&refusal(&lab, "reload")?, cause);
        let records = lab.journal().find(&json!({"action": "reject", "uid": 0}));
        assert_contains(&json!(records.last()).to_string(), cause);
        assert_refused(&guest, &other)?;
        open(&guest, GOOD)?;
    }
    assert!(!lab.journal().lines().concat().contains("hunter2"));

    write_config(&lab, "version: 1")?;
    name_policy(&lab, "spare", "alow: []")?;
    assert_contains(&refusal(&lab, "reload")?, "were taken: ceiling");
    open(&guest, OTHER).map(drop)
}

#[test]
fn what_it_cannot_change_is_named_each_time() -> Result<()> {
    let lab = lab()?;
    let _daemon = lab.daemon(&[])?;
    write_config(&lab, "{node: east, max_sandboxes: 7, drain: 3s}")?;

    let said = cli_json(&lab, "reload")?;
    let keys = ["config", "needs_take_over", "needs_restart"].map(|it| &said[it]);
    assert_eq!(json!(keys), json!([["drain"], ["node"], ["max_sandboxes"]]));
    let again = cli(&lab, "reload")?;
    assert_contains(&again, "--take-over`: node");
    assert_contains(&again, "restart: max_sandboxes");
    assert!(!again.contains("nothing changed"));

    write_config(&lab, "{node: east}")?;
    cli(&lab, "reload")?;
    write_config(&lab, "")?;
    assert_contains(&refusal(&lab, "reload")?, "is empty");
    Ok(())
}
