//! The config's exporters: the daemon runs them, and every recorder keeps what they lack.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, io};

use outgate_lab::Origin;
use rustix::process::Signal;

use crate::delivery::write_stream;
use crate::support::live::*;
use crate::support::*;

#[test]
fn an_unprivileged_child_delivers_past_an_outage_and_its_own_death() -> Result<()> {
    let lab = lab()?;
    let (siem, is_up) = receiver(&lab)?;
    configure(&lab, &siem, "2GB")?;
    echo(&lab, GOOD)?;
    let mut daemon = lab.daemon(&[])?;
    let value =
        |name: &str| metric(&daemon, &format!(r#"outgate_export_{name}{{exporter="siem"}}"#));
    let rises = |name: &str| {
        wait_until(name, || value(name).is_ok_and(|it| it > 0)).with_context(|| daemon.log())
    };

    let guest = guarded(&lab, "one", 0, &echoes(&[GOOD]))?;
    rises("failures_total")?;
    open(&guest, GOOD)?;
    assert!(value("lag_bytes")? > 0 && value("delivered_total")? == 0);

    let exporter = daemon.process().child("__exporter")?;
    assert!(exporter.status("Uid").is_some_and(|uid| uid.starts_with("60703")));
    assert_eq!(exporter.status("Groups").as_deref().map(str::trim), Some("60703"));
    assert_eq!(exporter.status("CapEff").as_deref(), Some("0000000000000000"));
    assert_eq!(exporter.status("Seccomp").as_deref(), Some("2"));
    exporter.signal(Signal::KILL)?;
    rises("restarts_total")?;
    is_up.store(true, Ordering::SeqCst);
    rises("delivered_total")?;
    wait_until("it catch up", || value("lag_bytes").is_ok_and(|it| it == 0))?;

    daemon.process().signal(Signal::TERM)?;
    assert!(daemon.wait()?.success());
    assert!(!daemon.log().contains("hunter2"));
    let rest = outgate(&lab, &["log", "export", "--name", "siem", "--json"])?;
    assert_contains(&rest, r#""missing":0"#);
    let requests = siem.requests();
    assert!(requests.iter().all(|it| it.header("authorization") == Some("Bearer hunter2")));
    let bodies: String = requests.iter().map(|it| String::from_utf8_lossy(&it.body)).collect();
    lab.journal().lines().iter().for_each(|line| assert_contains(&bodies, line));
    Ok(())
}

#[test]
fn every_record_is_delivered_across_take_overs() -> Result<()> {
    let lab = lab()?;
    let (siem, is_up) = receiver(&lab)?;
    is_up.store(true, Ordering::SeqCst);
    configure(&lab, &siem, "2GB")?;
    let (_good, mut daemon) = (echo(&lab, GOOD)?, lab.daemon(&[])?);
    let guest = guarded(&lab, "one", 0, &echoes(&[GOOD]))?;
    for _ in 0..3 {
        let stream = open(&guest, GOOD)?;
        take_over(&lab, &mut daemon)?;
        drop(stream);
    }

    wait_until("their ends", || lab.journal().count(&json!({"event": "close"})) == 3)?;
    let lines = lab.journal().lines();
    Ok(wait_until("every record arrive", || {
        let requests = siem.requests();
        let bodies: String = requests.iter().map(|it| String::from_utf8_lossy(&it.body)).collect();
        lines.iter().all(|line| bodies.contains(line))
    })?)
}

#[test]
fn confined_exporters_resolve_names_and_speak_tls_side_by_side() -> Result<()> {
    let lab = lab()?;
    let tls = lab.authority().server(rustls::crypto::ring::ALL_KX_GROUPS)?;
    let https = lab.serve_in(lab.host(), (Ipv4Addr::LOCALHOST, 8443), move |client| {
        client.tls(tls.clone())?.answer(|_| Response::new(200, ""))
    })?;
    let syslog = lab.serve_in(lab.host(), (Ipv4Addr::LOCALHOST, 1514), |mut client| {
        io::copy(&mut client, &mut io::sink()).map(drop)
    })?;
    let config = json!({"export": [
        {"to": "https://localhost:8443/in", "ca": lab.shared().join("ca.pem")},
        {"to": "syslog+tcp://localhost:1514"},
    ]});
    fs::write(lab.path("config.yaml"), config.to_string())?;
    write_stream(&lab, 1, 1, 1..=3)?;
    let daemon = lab.daemon(&[])?;
    let both_have_records =
        || !https.requests().is_empty() && syslog.visits().iter().any(|it| !it.received.is_empty());
    wait_until("both have records", both_have_records).with_context(|| daemon.log())
}

#[test]
fn a_full_journal_refuses_connections_until_the_exporter_has_it() -> Result<()> {
    let lab = lab()?;
    let (siem, is_up) = receiver(&lab)?;
    configure(&lab, &siem, "256kB")?;
    let origin = echo(&lab, GOOD)?;
    let daemon = lab.daemon(&[])?;
    let guest = guarded(&lab, "one", 0, &echoes(&[GOOD]))?;
    open(&guest, GOOD)?;

    let why = || daemon.call("GET", "/readyz", "").map(|it| it.text()).unwrap_or_default();
    let held = write_stream(&lab, 1, 1, 1..=3000)?;
    wait_until("it say why", || {
        // The recorder measures the folder when it writes and finds no tally.
        let _ = fs::remove_file(lab.path("state/audit/.tally"));
        let _ = open_at(&guest, origin.address());
        why().contains("the exporter siem has not delivered")
    })?;
    assert_refused(&guest, &origin)?;
    assert!(held.exists());

    is_up.store(true, Ordering::SeqCst);
    wait_until("there be room", || is_ready(&daemon))?;
    wait_until("connections pass", || open(&guest, GOOD).is_ok())?;
    assert!(!held.exists());
    Ok(())
}

#[test]
fn private_runs_keep_the_journal_until_the_exporter_leaves_the_config() -> Result<()> {
    let lab = lab()?;
    let (siem, _) = receiver(&lab)?;
    configure(&lab, &siem, "256kB")?;
    let held = write_stream(&lab, 1, 1, 1..=3000)?;
    let site = lab.site(GOOD)?;
    let fetch = || script(&lab, &format!("curl -fsS http://{GOOD}/"));

    let refused = fetch().output()?;
    assert!(!refused.status.success());
    assert_contains(&String::from_utf8_lossy(&refused.stderr), "the exporter siem");
    fs::write(lab.path("other.yaml"), "journal_size: 256kB\n")?;
    assert!(!fetch().env("OUTGATE_CONFIG", lab.path("other.yaml")).output()?.status.success());
    assert!(held.exists() && site.requests().is_empty());

    fs::write(lab.path("config.yaml"), "journal_size: 256kB\n")?;
    assert_contains(&fetch().read()?, &greeting(GOOD));
    assert!(!held.exists());
    Ok(())
}

/// It answers 503 until the flag is set.
fn receiver(lab: &Lab) -> Result<(Origin, Arc<AtomicBool>)> {
    let is_up = Arc::new(AtomicBool::new(false));
    let flag = Arc::clone(&is_up);
    let status = move || if flag.load(Ordering::SeqCst) { 200 } else { 503 };
    Ok((lab.web(lab.name("siem.example.test"), move |_| Response::new(status(), ""))?, is_up))
}

fn configure(lab: &Lab, siem: &Origin, journal_size: &str) -> Result<()> {
    fs::write(lab.path("token"), "hunter2\n")?;
    let to = format!("http://{}/in", siem.address());
    let export = json!({"name": "siem", "to": to, "token_file": "token", "no_gzip": true});
    let config = json!({"journal_size": journal_size, "export": [export]});
    Ok(fs::write(lab.path("config.yaml"), config.to_string())?)
}
