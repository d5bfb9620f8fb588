//! No record, no connection; and what the records say.

use std::collections::HashMap;
use std::io::{BufRead, Read, Write};
use std::net::Shutdown;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use outgate_lab::{Connection, PATIENCE};
use rustix::process::Signal;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::support::*;

#[test]
fn the_record_is_in_the_journal_before_the_first_byte_arrives() -> Result<()> {
    let lab = lab()?;
    let address = lab.name(GOOD);
    let sandbox = allowing(&lab, &[GOOD, RAW])?;
    sandbox.resolve(GOOD)?;

    for (port, opening) in openings() {
        let (journal, (report, reports)) = (lab.journal(), mpsc::channel());
        lab.serve((address, port), move |mut client| {
            client.fill_buf()?;
            let records = journal.count(&json!({"event": "connect", "port": port}));
            report.send(records).map_err(std::io::Error::other)
        })?;
        for connections in 1..=20 {
            let mut stream = sandbox.connect((address, port))?;
            stream.write_all(&opening)?;
            assert_eq!(reports.recv_timeout(PATIENCE)?, connections, "on port {port}");
        }
    }
    Ok(())
}

#[test]
fn while_the_recorder_is_stopped_no_payload_leaves() -> Result<()> {
    let lab = lab()?;
    let address = lab.name(GOOD);
    let sandbox = allowing(&lab, &[GOOD, RAW])?;
    let recorder = sandbox.supervisor(&lab)?.child("__recorder")?;
    sandbox.resolve(GOOD)?;
    let (mut origins, mut streams) = (Vec::new(), Vec::new());
    for (port, _) in openings() {
        origins.push(lab.serve((address, port), Connection::echo)?);
    }
    let heard = || {
        let visits = origins.iter().flat_map(|origin| origin.visits());
        visits.filter(|visit| !visit.received.is_empty()).count()
    };

    recorder.signal(Signal::STOP)?;
    wait_until("it stop", || recorder.status("State").is_some_and(|state| state.starts_with('T')))?;
    for (port, opening) in openings() {
        let mut stream = sandbox.connect((address, port))?;
        stream.write_all(&opening)?;
        streams.push(stream);
    }
    // Nothing marks the moment at which bytes did not arrive, so give them ample time to.
    thread::sleep(Duration::from_millis(500));
    let heard_while_stopped = heard();
    recorder.signal(Signal::CONT)?;

    assert_eq!(heard_while_stopped, 0);
    Ok(wait_until("the held bytes arrive", || heard() == streams.len())?)
}

#[test]
fn a_flow_is_recorded_from_lookup_to_close() -> Result<()> {
    let lab = lab()?;
    let origin = lab.serve((lab.name(GOOD), 7000), |mut client| {
        std::io::copy(&mut client, &mut std::io::sink())?;
        write!(client, "{}", client.socket().peer_addr()?)
    })?;
    let flags = ["--name", "build-17", "--label", "team=data", "--allow", RAW];
    let sandbox = Sandbox::start(lab.run().args(flags))?;

    let (mut stream, mut our_end) =
        (sandbox.connect((sandbox.resolve(GOOD)?, 7000))?, String::new());
    stream.write_all(&payload(123_456))?;
    stream.shutdown(Shutdown::Write)?;
    stream.read_to_string(&mut our_end)?;

    let journal = lab.journal();
    journal.wait_for(&json!({"event": "dns", "host": GOOD, "answers": [origin.address()]}))?;
    let connect = journal.wait_for(&json!({
        "v": 1, "event": "connect", "direction": "out", "sandbox": "build-17",
        "labels": {"team": "data"}, "verdict": "allow", "reason": "rule", "rule": RAW,
        "protocol": "tcp", "host": GOOD, "address": origin.address(), "port": 7000,
    }))?;
    assert!(connect["policy"].as_str().is_some_and(|hash| hash.starts_with("sha256:")));
    assert!(connect["flow"].is_string() && connect["sandbox_id"].is_string());
    journal.wait_for(&json!({
        "event": "close", "flow": connect["flow"], "ended": "closed",
        "bytes_out": 123_456, "bytes_in": our_end.len(),
        "upstream_local": our_end, "upstream_remote": format!("{}:7000", origin.address()),
    }))?;
    Ok(())
}

#[test]
fn requests_are_recorded_without_queries_headers_bodies_or_arguments() -> Result<()> {
    let lab = lab()?;
    lab.site(GOOD)?;
    let urls = format!("http://{GOOD}/one?key=hunter2 http://{GOOD}/two");
    script(&lab, &format!("curl -fsS -H 'X-Key: hunter2' -d hunter2 {urls}")).read()?;

    let journal = lab.journal();
    let flow = &journal.wait_for(&json!({"event": "connect", "protocol": "http"}))?["flow"];
    for path in ["/one", "/two"] {
        let request = json!({"event": "request", "flow": flow, "method": "POST", "path": path, "status": 200});
        assert_eq!(journal.count(&request), 1, "{:#?}", journal.lines());
    }
    assert_eq!(journal.count(&json!({"event": "close", "flow": flow})), 1);
    assert_eq!(journal.count(&json!({"event": "command", "action": "exit", "exit_status": 0})), 1);
    assert!(!journal.lines().concat().contains("hunter2"));
    Ok(())
}

#[test]
fn each_stream_is_a_hash_chain_without_holes() -> Result<()> {
    let lab = lab()?;
    lab.site(GOOD)?;
    for _ in 0..2 {
        script(&lab, &format!("curl -s https://{BAD}/ || curl -fsS https://{GOOD}/")).read()?;
    }

    let mut heads: HashMap<String, (u64, String)> = HashMap::new();
    let lines = lab.journal().lines();
    for line in &lines {
        let record: Value = serde_json::from_str(line)?;
        let head = (record["seq"].as_u64().context("no seq")?, hex::encode(Sha256::digest(line)));
        if let Some((seq, hash)) = heads.insert(record["stream"].to_string(), head) {
            assert_eq!((&record["seq"], &record["prev"]), (&json!(seq + 1), &json!(hash)));
        }
    }
    assert_eq!(heads.len(), 2);
    assert!(lines.len() > 10, "{lines:#?}");
    assert_eq!(lab.outgate().args(["log", "--json"]).read()?.lines().collect::<Vec<_>>(), lines);
    Ok(())
}

#[test]
fn repeated_denials_are_folded_and_none_is_lost() -> Result<()> {
    let lab = lab()?;
    let site = lab.site(GOOD)?;
    let mut sandbox = allowing(&lab, &[GOOD])?;
    for _ in 0..1000 {
        sandbox.offer((site.address(), 443), hello::naming(BAD))?;
    }
    sandbox.assert_reaches(&lab, GOOD)?;
    sandbox.finish()?;

    let (journal, denials) = (lab.journal(), json!({"event": "connect", "host": BAD}));
    assert_eq!(journal.count(&denials) + journal.count(&json!({"event": "gap"})), 1000);
    assert!(journal.find(&denials).len() < 1000);
    let denied = lab.outgate().args(["log", "--denied"]).read()?;
    assert!(denied.contains(BAD) && !denied.contains(GOOD), "{denied}");
    Ok(())
}
