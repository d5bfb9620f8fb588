//! One sandbox cannot take the journal from the others.

use std::io::{BufReader, Write};
use std::net::IpAddr;

use hickory_proto::op::ResponseCode;
use hickory_proto::rr::RecordType;
use outgate_lab::{Connection, Namespace};

use crate::support::guests::cli;
use crate::support::live::{guarded, metric};
use crate::support::*;

#[test]
fn a_sandbox_past_its_share_is_refused_and_its_neighbour_keeps_its_records() -> Result<()> {
    outlasts_a_flood("journal_size: 2MB")
}

#[test]
fn nor_does_it_stop_its_neighbour_while_the_siem_is_down() -> Result<()> {
    let export = format!("export: [{{name: siem, to: 'http://{}:9/'}}]", Lab::HOST);
    outlasts_a_flood(&format!("journal_size: 2MB\n{export}"))
}

#[test]
fn direct_flows_have_a_share_too() -> Result<()> {
    let lab = lab()?;
    let daemon = lab.daemon(&["--journal-share", "50kB"])?;
    let service = lab.serve_in(lab.host(), (Lab::HOST, 8080), Connection::echo)?;
    let (noisy, quiet) = (lab.guest("noisy", 0)?, lab.guest("quiet", 1)?);
    for name in ["noisy", "quiet"] {
        let passthrough = format!("--passthrough {}:8080", Lab::HOST);
        cli(&lab, &format!("attach --name {name} --interface {name} {passthrough}"))?;
    }
    let echo = |guest: &Namespace| assert_echoes(&guest.connect((Lab::HOST, 8080))?, "ping");

    wait_until("a refusal", || echo(&noisy).is_err())?;
    let served = service.visits().len();
    assert_fails(echo(&noisy), "refused");
    assert_eq!(service.visits().len(), served);
    echo(&quiet)?;
    let drops = r#"outgate_kernel_drops_total{reason="journal-share"}"#;
    wait_until("the metric", || metric(&daemon, drops).is_ok_and(|count| count == 2))?;
    cli(&lab, "detach noisy")?;
    let journal = lab.journal();
    assert_eq!(journal.count(&json!({"sandbox": "noisy", "reason": "journal-share"})), 2);
    assert_eq!(journal.count(&json!({"sandbox": "noisy", "event": "close"})), served as u64);
    Ok(())
}

fn outlasts_a_flood(config: &str) -> Result<()> {
    let lab = lab()?;
    std::fs::write(lab.path("config.yaml"), config)?;
    let (daemon, site) = (lab.daemon(&[])?, lab.site(GOOD)?);
    let policy = format!("allow: [{GOOD}]");
    let (noisy, quiet) = (guarded(&lab, "noisy", 0, &policy)?, guarded(&lab, "quiet", 1, &policy)?);
    quiet.assert_reaches(&lab, GOOD)?;

    let (passed, refusal) = flood(&noisy, site.address())?;
    assert_eq!(refusal.status(), 429);
    assert_contains(&refusal.text(), "its share of the audit journal");
    assert!((100..1000).contains(&passed), "{passed} requests passed");
    // Its denials cannot write on in their place.
    for n in 0..1500 {
        noisy.offer((site.address(), 443), hello::naming(format!("{n}.example.test")))?;
    }
    assert_eq!(noisy.ask(GOOD, RecordType::A)?.metadata.response_code, ResponseCode::ServFail);
    noisy.assert_tls_denied(&lab, GOOD, site.address());
    assert_eq!(site.requests().len(), 1 + passed);

    quiet.assert_reaches(&lab, GOOD)?;
    let refused =
        r#"outgate_verdicts_total{protocol="http",reason="journal-share",verdict="deny"}"#;
    assert_eq!(metric(&daemon, refused)?, 1);
    cli(&lab, "detach noisy")?;
    let journal = lab.journal();
    assert_eq!(journal.count(&json!({"sandbox": "noisy", "verdict": "deny"})), 1503);
    assert_eq!(journal.count(&json!({"sandbox": "quiet", "action": "attach"})), 1);
    assert!(journal.lines().concat().len() < 650_000);
    Ok(())
}

/// Sends long requests until one is refused. Returns how many passed, and the refusal.
fn flood(guest: &Namespace, address: IpAddr) -> Result<(usize, Response)> {
    let mut stream = BufReader::new(guest.connect((address, 80))?);
    for passed in 0..5000 {
        stream.get_mut().write_all(get(GOOD, &format!("/{}", "a".repeat(1000))).as_bytes())?;
        let response = Response::read(&mut stream)?;
        if response.status() != 200 {
            return Ok((passed, response));
        }
    }
    anyhow::bail!("no request was refused")
}
