//! The operator's ceiling, and `outgate run` under a daemon.

use std::fs;

use outgate_lab::Daemon;
use rustix::process::Signal;

use crate::support::guests::*;
use crate::support::*;

#[test]
fn no_policy_mode_or_grant_exceeds_the_ceiling() -> Result<()> {
    let lab = lab()?;
    let (_good, bad) = (lab.site(GOOD)?, lab.site(BAD)?);
    let (guest, address) = (lab.guest("veth0", 0)?, [10, 200, 0, 2]);
    let ingress = "ingress: [{from: host, ports: [8080, 9090]}]";
    name_policy(&lab, "wide", &format!("mode: audit\nallow: ['*']\n{ingress}"))?;
    mirror(&lab, &guest, (address, 8080))?;
    let canary = mirror(&lab, &guest, (address, 9090))?;
    let _daemon = daemon_under_ceiling(&lab)?;
    cli(&lab, "attach --name a --interface veth0 --policy wide")?;
    lab.outgate().args(["grant", "a", BAD, "--for", "1h"]).output()?;

    guest.assert_reaches(&lab, GOOD)?;
    guest.assert_unresolved(BAD)?;
    guest.assert_tls_denied(&lab, BAD, bad.address());
    lab.journal().wait_for(&json!({"host": BAD, "verdict": "deny", "reason": "ceiling"}))?;
    seen_as(lab.host(), (address, 8080))?;
    knock(lab.host(), (address, 9090))?;
    lab.journal().wait_for(&json!({"reason": "inbound", "port": 9090}))?;
    assert!(bad.visits().is_empty() && canary.visits().is_empty());
    Ok(())
}

#[test]
fn a_run_is_under_the_ceiling_of_the_daemon_or_else_of_the_config_file() -> Result<()> {
    let lab = lab()?;
    let (_good, bad) = (lab.site(GOOD)?, lab.site(BAD)?);
    let check = || {
        let mut sandbox = allowing(&lab, &[GOOD, BAD])?;
        sandbox.assert_reaches(&lab, GOOD)?;
        sandbox.assert_tls_denied(&lab, BAD, bad.address());
        sandbox.finish()?;
        assert_contains(&sandbox.stderr(), "ceiling");
        assert!(!sandbox.stderr().contains("--allow"), "no flag would allow it");
        anyhow::Ok(())
    };
    let daemon = daemon_under_ceiling(&lab)?;
    check()?;
    drop(daemon);
    fs::write(lab.path("config.yaml"), "ceiling: ceiling.yaml")?;
    check()?;
    assert!(bad.visits().is_empty());
    Ok(())
}

#[test]
fn a_run_uses_the_daemon_and_prints_its_own_denials_only() -> Result<()> {
    let lab = lab()?;
    lab.site(GOOD)?;
    let _daemon = lab.daemon(&[])?;
    let mut job = Sandbox::start(lab.run().args(["--name=job", "--allow", GOOD]))?;
    let other = allowing(&lab, &[])?;
    assert_eq!(cli_json(&lab, "ps")?[0]["name"], "job");

    job.assert_reaches(&lab, GOOD)?;
    other.assert_unresolved(GOOD)?;
    job.assert_unresolved(BAD)?;
    let twin = lab.run().args(["--name=job", "--", "true"]).output()?;
    assert_eq!(twin.status.code(), Some(125));
    assert!(job.finish()?.success());

    let line = format!("outgate: denied {BAD}: no rule allows it; allow it with --allow {BAD}\n");
    assert_eq!(job.stderr(), line);
    assert_eq!(cli_json(&lab, "ps")?.as_array().map(Vec::len), Some(1));
    Ok(())
}

#[test]
fn a_run_refuses_options_that_the_daemon_does_not_have() -> Result<()> {
    let lab = lab()?;
    let _daemon = lab.daemon(&[])?;
    live::write_policy(&lab, lab.path("own.yaml"), "")?;
    for (flag, value) in [
        ("--resolver", "192.0.2.53"),
        ("--public-range", "10.0.0.0/8"),
        ("--policy-dir", "/elsewhere"),
        ("--service", "cache.test:80=127.0.0.1:3142"),
        ("--ceiling", &lab.path("own.yaml").to_string_lossy()),
    ] {
        let output = lab.run().args([flag, value, "--", "echo", "started"]).output()?;
        assert_eq!((output.status.code(), output.stdout), (Some(125), Vec::new()), "{flag}");
        assert_contains(&String::from_utf8(output.stderr)?, flag);
    }
    assert_eq!(script(&lab, "echo started").read()?, "started\n");
    Ok(())
}

#[test]
fn the_daemon_forgets_a_run_that_was_killed() -> Result<()> {
    let lab = lab()?;
    let _daemon = lab.daemon(&[])?;
    let job = Sandbox::start(lab.run().arg("--name=job"))?;

    job.client().signal(Signal::KILL)?;
    wait_until("the workload end", || !job.workload().is_alive())?;
    lab.journal().wait_for(&json!({"sandbox": "job", "action": "detach"}))?;
    assert_eq!(cli_json(&lab, "ps")?, json!([]));
    assert_eq!(lab.run().args(["--name=job", "--", "echo", "again"]).read()?, "again\n");
    Ok(())
}

fn daemon_under_ceiling(lab: &Lab) -> Result<Daemon> {
    let file = lab.path("ceiling.yaml");
    live::write_policy(
        lab,
        &file,
        format!("allow: [{GOOD}]\ningress: [{{from: host, ports: [8080]}}]"),
    )?;
    Ok(lab.daemon(&["--ceiling", &file.to_string_lossy()])?)
}
