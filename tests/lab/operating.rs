//! What the daemon shows to those who run it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::Ipv4Addr;
use std::os::unix::net::{UnixDatagram, UnixStream};

use outgate_lab::PATIENCE;
use rustix::process::Signal;
use serde_json::Value;

use crate::support::live::*;
use crate::support::*;

#[test]
fn metrics_count_what_happened_pass_promtool_and_hold_nothing_that_a_sandbox_chose() -> Result<()> {
    let lab = lab()?;
    let (_good, bad) = (echo(&lab, GOOD)?, lab.site(BAD)?);
    let daemon = lab.daemon(&[])?;
    let guest = guarded(&lab, "chosen", 0, &format!("allow: [{RAW}, {OTHER}]"))?;
    let _stream = open(&guest, GOOD)?;
    guest.assert_unresolved(BAD)?;
    guest.assert_tls_denied(&lab, BAD, bad.address());
    let request = format!("CHOSEN /chosen HTTP/1.1\r\nHost: {BAD}\r\n\r\n");
    assert_eq!(guest.send_http(bad.address(), request)?.status(), 403);
    guest.udp((bad.address(), 9))?.send(b"chosen")?;
    lab.journal().wait_for(&json!({"event": "packet"}))?;

    for (series, value) in [
        (r#"verdicts_total{protocol="tcp",reason="rule",verdict="allow"}"#, 1),
        (r#"verdicts_total{protocol="dns",reason="no-rule",verdict="deny"}"#, 1),
        (r#"verdicts_total{protocol="tls",reason="no-rule",verdict="deny"}"#, 1),
        (r#"verdicts_total{protocol="http",reason="no-rule",verdict="deny"}"#, 1),
        (r#"kernel_drops_total{reason="udp"}"#, 1),
        (r#"sandboxes{state="active"}"#, 1),
        ("attach_seconds_count", 1),
        ("dial_seconds_count", 1),
        ("commit_seconds_count", 1),
        ("journal_writable", 1),
    ] {
        assert_eq!(metric(&daemon, &format!("outgate_{series}"))?, value, "{series}");
    }
    for series in [r#"bytes_total{direction="out"}"#, r#"bytes_total{direction="in"}"#] {
        assert!(metric(&daemon, &format!("outgate_{series}"))? >= 6, "{series}");
    }

    let text = daemon.call("GET", "/metrics", "")?.text();
    for chosen in ["chosen", "example", "203.0.113", "10.200"] {
        assert!(!text.to_lowercase().contains(chosen), "{chosen} is in:\n{text}");
    }
    fs::write(lab.path("metrics"), text)?;
    let path = format!("{}:{}/target/tools", std::env::var("PATH")?, env!("CARGO_MANIFEST_DIR"));
    let promtool = lab.host().command("promtool").env("PATH", path).args(["check", "metrics"]);
    let metrics = File::open(lab.path("metrics"))?;
    promtool.with(|it| it.stdin(metrics)).read().context("scripts/setup installs promtool")?;
    Ok(())
}

#[test]
fn the_metrics_address_serves_the_probes_and_nothing_else() -> Result<()> {
    let lab = lab()?;
    let daemon = lab.daemon(&["--metrics=127.0.0.1:9090"])?;
    let _guest = guarded(&lab, "box", 0, "allow: []")?;
    let status = |method: &str, path: &str| {
        let mut stream = lab.host().connect((Ipv4Addr::LOCALHOST, 9090))?;
        write!(stream, "{method} {path} HTTP/1.1\r\nHost: outgate\r\n\r\n")?;
        anyhow::Ok(Response::read(&mut BufReader::new(stream))?.status())
    };

    for probe in ["/metrics", "/healthz", "/readyz"] {
        assert_eq!([status("GET", probe)?, daemon.call("GET", probe, "")?.status()], [200; 2]);
    }
    let description: Value =
        serde_json::from_slice(&daemon.call("GET", "/v1/openapi.json", "")?.body)?;
    let paths = description["paths"].as_object().context("no paths")?.keys();
    let paths: Vec<_> = paths.filter(|path| path.starts_with("/v1/")).collect();
    assert!(!paths.is_empty());
    for path in paths {
        for method in ["GET", "PUT", "POST", "DELETE"] {
            assert_eq!(status(method, &path.replace("{name}", "box"))?, 404, "{method} {path}");
        }
    }
    assert_eq!(show(&daemon, "box")?["quarantined"], false);
    Ok(())
}

#[test]
fn events_carry_the_journals_lines_as_they_are_written() -> Result<()> {
    let lab = lab()?;
    echo(&lab, GOOD)?;
    let _daemon = lab.daemon(&[])?;
    let guest = guarded(&lab, "box", 0, &echoes(&[GOOD]))?;
    let neighbour = guarded(&lab, "next", 1, "allow: []")?;
    let mut socket = UnixStream::connect(lab.path("run/control.sock"))?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.write_all(get("outgate", "/v1/events?sandbox=box&denied=true").as_bytes())?;
    let mut lines = BufReader::new(socket).lines().map_while(Result::ok);
    assert_eq!(lines.next().as_deref(), Some("HTTP/1.1 200 OK"));

    open(&guest, GOOD)?;
    neighbour.assert_unresolved(OTHER)?;
    guest.assert_unresolved(BAD)?;

    let event =
        lines.find_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
    assert_eq!(event, Some(lab.journal().wait_for(&json!({"host": BAD}))?));
    Ok(())
}

#[test]
fn logs_are_plain_text_or_one_json_object_a_line() -> Result<()> {
    let log_in = |format: &str| {
        let lab = lab()?;
        let mut daemon = lab.daemon(&["--log-format", format])?;
        let _guest = guarded(&lab, "box", 0, "allow: []")?;
        write_policy(&lab, lab.path("policies/box.yaml"), "alow: []")?;
        assert_eq!(daemon.call("POST", "/v1/reload", "")?.status(), 422);
        daemon.process().signal(Signal::TERM)?;
        daemon.wait()?;
        anyhow::Ok(daemon.log())
    };

    assert_contains(&log_in("text")?, r#"INFO attached sandbox="box" uid=0"#);

    let lines =
        log_in("json")?.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    assert!(lines.iter().all(|line| line["timestamp"].is_string()));
    assert!(lines.iter().any(|line| line["message"] == "attached" && line["sandbox"] == "box"));
    assert!(
        lines.iter().any(|it| it["level"] == "ERROR" && it["error"].to_string().contains("alow"))
    );
    Ok(())
}

#[test]
fn systemd_is_told_when_the_daemon_is_ready_and_when_it_stops() -> Result<()> {
    let lab = lab()?;
    let systemd = UnixDatagram::bind(lab.path("notify"))?;
    systemd.set_read_timeout(Some(PATIENCE))?;
    let next = || {
        let mut bytes = [0; 256];
        let length = systemd.recv(&mut bytes)?;
        anyhow::Ok(String::from_utf8_lossy(&bytes[..length]).into_owned())
    };

    let daemon = lab.daemon_with(|command| command.env("NOTIFY_SOCKET", lab.path("notify")))?;
    assert_eq!(next()?, "READY=1\n");
    assert!(is_ready(&daemon));

    daemon.process().signal(Signal::TERM)?;
    assert_eq!(next()?, "STOPPING=1\n");
    Ok(())
}
