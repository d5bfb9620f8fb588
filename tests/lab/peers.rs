//! Neighbours: sandboxes on one network, which reach each other where a `peer` rule allows it.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, Shutdown};

use hickory_proto::op::ResponseCode;
use hickory_proto::rr::RecordType;
use outgate_lab::{Connection, Namespace, Origin};
use rustix::process::Signal;

use crate::support::guests::{cli, mirror, name_policy, refusal, seen_as};
use crate::support::live::*;
use crate::support::*;

#[test]
fn a_neighbour_is_reached_by_name_with_the_usual_records() -> Result<()> {
    let lab = lab()?;
    let daemon = lab.daemon(&[])?;
    let (app, (_db, server)) = (member(&lab, "app", 0, TO_DB)?, database(&lab, 1)?);

    let address = app.resolve("db")?;
    assert!(address.to_string().starts_with("192.88.99."));
    dns::assert_empty(&app.ask("db", RecordType::AAAA)?, ResponseCode::NoError);
    let mut stream = open_at(&app, address)?;
    assert_echoes(&stream, payload(50_000))?;
    stream.write_all(b"last")?;
    stream.shutdown(Shutdown::Write)?;
    let mut rest = Vec::new();
    stream.read_to_end(&mut rest)?;
    assert_eq!(rest, b"last");

    let journal = lab.journal();
    journal.wait_for(&json!({"event": "dns", "sandbox": "app", "host": "db", "peer": "db",
        "verdict": "allow", "answers": [address]}))?;
    let opened = journal.wait_for(&json!({"event": "connect", "sandbox": "app", "host": "db",
        "peer": "db", "direction": "out", "verdict": "allow", "reason": "rule", "port": ECHO}))?;
    journal.wait_for(&json!({"event": "close", "flow": opened["flow"], "peer": "db",
        "ended": "closed", "bytes_out": 50_010, "bytes_in": 50_010}))?;
    assert_eq!((server.visits().len(), lab.resolver().queries().len()), (1, 0));
    assert_eq!(show(&daemon, "app")?["network"], "task");
    Ok(())
}

#[test]
fn nothing_else_opens_even_in_audit_mode() -> Result<()> {
    let lab = lab()?;
    let _daemon = lab.daemon(&[])?;
    let policy = "mode: audit\nallow: [{peer: db, ports: [7000, 7002]}]";
    let (app, db) = (member(&lab, "app", 0, policy)?, member(&lab, "db", 1, "mode: audit")?);
    let server = lab.serve_in(&db, (address_of(1), ECHO), Connection::echo)?;
    let closed = [
        lab.serve_in(&db, (address_of(1), 7001), Connection::echo)?,
        lab.serve_in(&db, (Ipv4Addr::LOCALHOST, 7002), Connection::echo)?,
        lab.serve_in(&app, (address_of(0), ECHO), Connection::echo)?,
    ];
    let elsewhere = attach(&lab, "elsewhere", 2, TO_DB, json!({"name": "other"}))?;
    let alone = guarded(&lab, "alone", 3, TO_DB)?;
    let (address, journal, mut inside) = (app.resolve("db")?, lab.journal(), db.watch()?);

    app.assert_cut((address, 7001))?;
    journal.wait_for(&json!({"event": "connect", "peer": "db", "port": 7001, "verdict": "deny",
        "reason": "no-rule", "remedy": "grant",
        "allow_with": outgate_policy::peer_rule(&"db".parse()?, 7001)}))?;
    app.assert_cut((address, 7002))?;
    journal.wait_for(&json!({"event": "close", "port": 7002, "ended": "unreachable"}))?;
    for to in [address, address_of(1)] {
        app.udp((to, ECHO))?.send(b"a datagram")?;
        journal.wait_for(&json!({"protocol": "udp", "address": to, "verdict": "deny"}))?;
    }
    db.assert_cut((address_of(0), ECHO))?;
    journal.wait_for(&json!({"sandbox": "db", "peer": "app", "verdict": "deny"}))?;
    for (name, guest) in [("elsewhere", &elsewhere), ("alone", &alone)] {
        guest.assert_unresolved("db")?;
        journal.wait_for(&json!({"event": "dns", "sandbox": name, "reason": "no-peer"}))?;
        guest.assert_cut((address, ECHO))?;
        guest.assert_cut((address_of(1), ECHO))?;
        journal.wait_for(&json!({"sandbox": name, "reason": "sandbox-address"}))?;
    }

    open_at(&app, address)?;
    assert!(closed.iter().all(|it| it.visits().is_empty()) && !inside.saw("a datagram"));
    assert_eq!((server.visits().len(), lab.resolver().queries().len()), (1, 0));
    Ok(())
}

#[test]
fn a_name_that_no_rule_allows_reveals_nothing() -> Result<()> {
    let lab = lab()?;
    let _daemon = lab.daemon(&[])?;
    let (app, _db) = (member(&lab, "app", 0, "allow: []")?, database(&lab, 1)?);
    let [present, absent] = ["db", "xy"].map(|name| app.ask(name, RecordType::A));
    let [mut present, absent] = [present?, absent?];
    (present.metadata.id, present.queries) = (absent.metadata.id, absent.queries.clone());
    assert_eq!(present, absent);
    lab.journal().wait_for(&json!({"host": "db", "peer": "db", "reason": "no-rule"}))?;

    outgate(&lab, &["grant", "app", RULE, "--for=1h"])?;
    open(&app, "db").map(drop)
}

#[test]
fn an_alias_and_the_real_address_are_judged_by_the_same_rule() -> Result<()> {
    let lab = lab()?;
    let _daemon = lab.daemon(&[])?;
    let app = member(&lab, "app", 0, TO_DB)?;
    let db = attach(&lab, "task-db-1", 1, "{}", json!({"name": "task", "aliases": ["db"]}))?;
    let [server, closed] = [ECHO, 7001].map(|port| mirror(&lab, &db, (address_of(1), port)));

    for address in [address_of(1), app.resolve("db")?] {
        assert_eq!(seen_as(&app, (address, ECHO))?, address_of(0));
        lab.journal().wait_for(&json!({"event": "connect", "verdict": "allow", "host": "db",
            "peer": "task-db-1", "address": address}))?;
        app.assert_cut((address, 7001))?;
    }
    app.assert_unresolved("task-db-1")?;
    let explain = |target: String, flags: &[&str]| {
        let command = lab.outgate().args(["policy", "explain", "--allow", RULE]).args(flags);
        anyhow::Ok(String::from_utf8(command.arg(format!("{target}:{ECHO}")).output()?.stdout)?)
    };
    for target in ["db".to_owned(), address_of(1).to_string()] {
        assert_contains(&explain(target.clone(), &[])?, "allow peer:db");
        assert_contains(&explain(target, &["--deny", "peer:task-db-1"])?, "deny peer:task-db-1");
    }
    name_policy(&lab, "app", &format!("{TO_DB}\ndeny: [{{peer: task-db-1}}]"))?;
    cli(&lab, "reload")?;
    for address in [address_of(1), app.resolve("db")?] {
        app.assert_cut((address, ECHO))?;
    }
    assert_eq!((server?.visits().len(), closed?.visits().len()), (2, 0));
    Ok(())
}

#[test]
fn a_change_on_either_side_resets_open_connections() -> Result<()> {
    let lab = lab()?;
    let _daemon = lab.daemon(&[])?;
    let (app, (_db, server)) = (member(&lab, "app", 0, "allow: []")?, database(&lab, 1)?);
    let grant = || outgate(&lab, &["grant", "app", RULE, "--for=1h"]);
    grant()?;
    let address = app.resolve("db")?;

    for (change, reason) in [
        (&["quarantine", "db"][..], "quarantine"),
        (&["quarantine", "app"], "quarantine"),
        (&["revoke", "app", RULE], "no-rule"),
        (&["detach", "db"], "no-peer"),
    ] {
        cli(&lab, "release app")?;
        cli(&lab, "release db")?;
        grant()?;
        let stream = open_at(&app, address)?;
        let ended = json!({"event": "close", "peer": "db", "ended": "revoked", "reason": reason});
        let (visits, before) = (server.visits().len(), lab.journal().count(&ended));
        outgate(&lab, change)?;
        wait_until("the closing record", || lab.journal().count(&ended) > before)?;
        assert_reset(&stream, &server);
        assert!(open_at(&app, address).is_err(), "{change:?}");
        assert_eq!(server.visits().len(), visits, "{change:?}");
    }
    lab.journal().wait_for(&json!({"event": "connect", "host": "db", "reason": "no-peer"}))?;

    // The address stands for the name, and so for the next sandbox that has it.
    lab.host().delete_link("db")?;
    let (_db, successor) = database(&lab, 2)?;
    open_at(&app, address)?;
    assert_eq!((app.resolve("db")?, successor.visits().len()), (address, 1));
    Ok(())
}

#[test]
fn neighbours_survive_a_take_over_and_a_restart() -> Result<()> {
    let lab = lab()?;
    let mut daemon = lab.daemon(&[])?;
    let (app, (_db, server)) = (member(&lab, "app", 0, TO_DB)?, database(&lab, 1)?);
    let address = app.resolve("db")?;
    let stream = open_at(&app, address)?;

    take_over(&lab, &mut daemon)?;
    assert_echoes(&stream, "still here\n")?;
    open_at(&app, address)?;
    cli(&lab, "quarantine db")?;
    lab.journal().wait_for(&json!({"event": "close", "ended": "revoked"}))?;
    assert_reset(&stream, &server);
    cli(&lab, "release db")?;

    daemon.process().signal(Signal::KILL)?;
    daemon.wait()?;
    let _daemon = lab.daemon(&[])?;
    open_at(&app, address).map(drop)
}

#[test]
fn silent_guests_behind_taps_may_share_one_address() -> Result<()> {
    let lab = lab()?;
    let _daemon = lab.daemon(&[])?;
    name_policy(&lab, "both", TO_DB)?;
    let guest = |name: &str| {
        let (jail, guest) = (Namespace::new()?, Namespace::new()?);
        let cable = jail.tap("tap0", &guest, "eth0")?;
        let flags = "--interface tap0 --address 192.0.0.2 --network task --policy both";
        cli(&lab, &format!("attach --name {name} --netns {} {flags}", jail.path().display()))?;
        guest.add_address("eth0", "192.0.0.2/29")?;
        guest.add_route("0.0.0.0/0", GATEWAY)?;
        anyhow::Ok((guest, cable, jail))
    };
    let (app, db) = (guest("app")?, guest("db")?);
    mirror(&lab, &db.0, ([192, 0, 0, 2], ECHO))?;
    assert_eq!(seen_as(&app.0, (app.0.resolve("db")?, ECHO))?, IpAddr::from([192, 88, 99, 254]));
    Ok(())
}

#[test]
fn a_guest_on_two_networks_answers_on_each_and_joins_neither_to_the_other() -> Result<()> {
    let lab = lab()?;
    let _daemon = lab.daemon(&[])?;
    let policy = "allow: [{peer: '*', ports: [7000]}]";
    let (app, (db, _server)) = (member(&lab, "app", 0, policy)?, database(&lab, 1)?);
    // Its second interface has no default route, as on one of Docker's internal networks.
    let backup = attach(&lab, "backup", 2, policy, json!({"name": "back"}))?;
    lab.host().veth("db-back", &db, "eth1")?;
    db.add_address("eth1", "10.200.2.3/24")?;
    cli(&lab, "attach --name db-back --interface db-back --network back")?;
    let behind = mirror(&lab, &db, ([10, 200, 2, 3], ECHO))?;

    assert_eq!(seen_as(&backup, (behind.address(), ECHO))?, address_of(2));
    open(&app, "db")?;
    app.assert_unresolved("db-back")?;
    app.assert_cut((behind.address(), ECHO))?;
    assert_eq!(behind.visits().len(), 1);
    Ok(())
}

#[test]
fn a_search_suffix_does_not_send_a_neighbours_name_upstream() -> Result<()> {
    let lab = lab()?;
    std::fs::write(lab.path("resolv.conf"), "search corp.test\n")?;
    let _daemon = lab.with_host_file("resolv.conf", || lab.daemon(&[]))??;
    let policy = "allow: [{peer: db, ports: [7000]}, '*.corp.test']";
    let (app, _db) = (member(&lab, "app", 0, policy)?, database(&lab, 1)?);
    lab.name("db.corp.test");
    lab.name("wiki.corp.test");

    dns::assert_empty(&app.ask("db.corp.test", RecordType::A)?, ResponseCode::NXDomain);
    lab.journal().wait_for(&json!({"host": "db.corp.test", "reason": "search-suffix"}))?;
    open(&app, "db")?;
    app.resolve("wiki.corp.test")?;
    assert_eq!(lab.resolver().names_asked(), ["wiki.corp.test"]);
    Ok(())
}

#[test]
fn a_network_needs_a_plain_name() -> Result<()> {
    let lab = lab()?;
    let (_daemon, _guest) = (lab.daemon(&[])?, lab.guest("veth0", 0)?);
    assert_contains(&refusal(&lab, "attach --name a --interface veth0 --network a/b")?, "network");
    cli(&lab, "attach --name a --interface veth0 --network a.b").map(drop)
}

/// A sandbox on the network `task`.
fn member(lab: &Lab, name: &str, subnet: u8, yaml: &str) -> Result<Namespace> {
    attach(lab, name, subnet, yaml, json!({"name": "task"}))
}

fn attach(
    lab: &Lab,
    name: &str,
    subnet: u8,
    yaml: &str,
    network: serde_json::Value,
) -> Result<Namespace> {
    let guest = lab.guest(name, subnet)?;
    name_policy(lab, name, yaml)?;
    let body = json!({"interface": name, "policy": [{"name": name}], "network": network});
    let response = lab.call("PUT", &format!("/v1/sandboxes/{name}"), &body.to_string())?;
    assert_eq!(response.status(), 200, "{}", response.text());
    Ok(guest)
}

/// The member `db`, which has an echo server and has sent no packet.
fn database(lab: &Lab, subnet: u8) -> Result<(Namespace, Origin)> {
    let guest = member(lab, "db", subnet, "allow: []")?;
    let server = lab.serve_in(&guest, (address_of(subnet), ECHO), Connection::echo)?;
    Ok((guest, server))
}

fn address_of(subnet: u8) -> IpAddr {
    [10, 200, subnet, 2].into()
}

const RULE: &str = "{peer: db, ports: [7000]}";
const TO_DB: &str = "allow: [{peer: db, ports: [7000]}]";
