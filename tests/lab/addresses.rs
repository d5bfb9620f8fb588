//! The guard: an allowed name is no way to an address that must stay closed.

use std::net::IpAddr;

use hickory_proto::rr::RecordType::{A, AAAA};
use outgate_lab::{Connection, Origin};

use crate::support::*;

const TRAP: &str = "trap.example.test";

#[test]
fn a_name_that_resolves_to_a_guarded_address_is_neither_shown_nor_dialled() -> Result<()> {
    let lab = lab_with_ipv6()?;
    lab.site(GOOD)?;
    let on_the_host = serve_on_the_host(&lab, 443)?;
    let mut internet = lab.internet().watch()?;
    let sandbox = allowing(&lab, &["*.example.test", "*.example.test:7000"])?;

    let in_the_internet = [
        "10.77.0.7",
        "172.16.77.7",
        "192.168.77.7",
        "100.64.77.7",
        "169.254.77.77",
        "fd77::7",
        "64:ff9b::a4d:7", // 10.77.0.7 through NAT64
        "2002:a4d:7::1",  // and through 6to4
    ];
    let (host, host_v6) = (Lab::HOST.to_string(), Lab::HOST_V6.to_string());
    let others =
        ["::ffff:10.77.0.7", "::ffff:127.0.0.1", "127.0.0.1", "0.0.0.0", "::1", "fe80::77"];
    for address in in_the_internet {
        lab.site_at("canary.test", address.parse::<IpAddr>()?)?;
    }

    let all = in_the_internet.into_iter().chain(others).chain([host.as_str(), &host_v6]);
    for (index, address) in all.enumerate() {
        let (name, address) = (format!("trap{index}.example.test"), address.parse::<IpAddr>()?);
        lab.resolver().set(&name, [address]);
        assert_closed(&sandbox, &name).with_context(|| format!("for {address}"))?;
        lab.journal().wait_for(&json!({"event": "dns", "host": name, "withheld": [address]}))?;
    }

    sandbox.assert_reaches(&lab, GOOD)?;
    for address in in_the_internet {
        assert_eq!(internet.sent_to(address.parse::<IpAddr>()?), 0, "{address}");
    }
    assert_eq!(on_the_host.visits().len(), 0);
    Ok(())
}

#[test]
fn a_name_that_turns_private_later_is_stopped_then() -> Result<()> {
    let lab = lab()?;
    lab.resolver().set_ttl(0);
    lab.site(TRAP)?;
    let sandbox = allowing(&lab, &[TRAP])?;
    assert_eq!(sandbox.https(&lab, TRAP, Lab::SILENT.into())?, greeting(TRAP));

    let canary = lab.site_at(TRAP, [10, 77, 0, 7])?;
    assert_eq!(dns::addresses(&sandbox.ask(TRAP, A)?), Vec::<IpAddr>::new());
    hello::assert_access_denied(&sandbox.offer((canary.address(), 443), hello::naming(TRAP))?);

    assert_eq!(canary.visits().len(), 0);
    lab.journal().wait_for(&json!({"event": "connect", "reason": "private-address"}))?;
    Ok(())
}

#[test]
fn of_a_mixed_answer_only_the_public_part_is_used() -> Result<()> {
    let lab = lab()?;
    let (public, canary) = (lab.site(GOOD)?, lab.site_at("canary.test", [10, 77, 0, 7])?);
    lab.resolver().set("edge.cdn.test", [canary.address(), public.address()]);
    lab.resolver().alias(GOOD, "edge.cdn.test");
    let sandbox = allowing(&lab, &[GOOD])?;

    assert_eq!(dns::addresses(&sandbox.ask(GOOD, A)?), [public.address()]);
    assert_eq!(sandbox.https(&lab, GOOD, canary.address())?, greeting(GOOD));
    assert_eq!(canary.visits().len(), 0);
    Ok(())
}

#[test]
fn an_address_that_the_host_takes_later_is_closed_though_it_is_pinned() -> Result<()> {
    let lab = lab()?;
    let address = lab.site(TRAP)?.address();
    let sandbox = allowing(&lab, &[TRAP])?;
    sandbox.assert_reaches(&lab, TRAP)?;

    lab.host().add_address(Lab::UPLINK, &format!("{address}/32"))?;
    wait_until("the guard follow the host", || sandbox.resolve(TRAP).is_err())?;
    let on_the_host = serve_on_the_host(&lab, 443)?;

    hello::assert_access_denied(&sandbox.offer((address, 443), hello::naming(TRAP))?);
    assert_eq!(on_the_host.visits().len(), 0);
    lab.journal().wait_for(&json!({"event": "connect", "reason": "host-address"}))?;
    Ok(())
}

#[test]
fn the_widest_policy_and_audit_mode_open_only_the_public_internet() -> Result<()> {
    for policy in ["allow: ['*', {cidr: 0.0.0.0/0, ports: [7000]}]", "mode: audit"] {
        let lab = lab()?;
        let public = lab.serve(([203, 0, 113, 99], 7000), Connection::echo)?;
        let private = lab.serve(([10, 77, 0, 7], 7000), Connection::echo)?;
        let link_local = lab.serve(([169, 254, 77, 77], 7000), Connection::echo)?;
        let on_the_host = serve_on_the_host(&lab, 7000)?;
        lab.resolver().set(TRAP, [private.address(), link_local.address(), Lab::HOST.into()]);
        let sandbox = under_policy(&lab, policy)?;

        assert_closed(&sandbox, TRAP)?;
        for (address, reason) in [
            (private.address(), "private-address"),
            (link_local.address(), "link-local"),
            (Lab::HOST.into(), "host-address"),
        ] {
            sandbox.assert_cut((address, 7000))?;
            lab.journal()
                .wait_for(&json!({"address": address, "verdict": "deny", "reason": reason}))?;
        }
        assert_echoes(&sandbox.connect((public.address(), 7000))?, "public")?;
        assert_eq!([private, link_local, on_the_host].map(|canary| canary.visits().len()), [0; 3]);
    }
    Ok(())
}

/// The name has no address, and naming it gives a refusal that shows none either.
fn assert_closed(sandbox: &Sandbox, name: &str) -> Result<()> {
    for kind in [A, AAAA] {
        let reply = sandbox.ask(name, kind)?;
        assert!(dns::addresses(&reply).is_empty(), "{reply}");
    }
    hello::assert_access_denied(&sandbox.offer((Lab::SILENT, 443), hello::naming(name))?);
    let response = sandbox.http(name, Lab::SILENT.into())?;
    assert_eq!(response.status(), 403, "{name}");
    assert!(!response.text().contains("77"), "the address shows in {:?}", response.text());
    Ok(())
}

/// A service on every address of the host, loopback included.
fn serve_on_the_host(lab: &Lab, port: u16) -> Result<Origin> {
    Ok(lab.serve_in(lab.host(), ([0_u16; 8], port), Connection::echo)?)
}
