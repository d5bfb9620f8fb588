//! The log and the policy tools, on the records that real questions leave.

use std::io::{BufReader, Write};

use outgate_lab::{Daemon, Namespace, wait_for};
use serde_json::Value;

use crate::support::live::*;
use crate::support::*;

const POLICY: &str = "ask: [good.example.test, bad.example.test,
    {host: 'other.example.test:80', http: {methods: GET, path: '/docs/**'}}]";

#[test]
fn approvals_are_shown_replayed_and_learned() -> Result<()> {
    let lab = lab()?;
    let _sites = [lab.site(GOOD)?, lab.site(BAD)?, lab.site(OTHER)?];
    let daemon = lab.daemon(&[])?;
    let guests = [guarded(&lab, "one", 0, POLICY)?, guarded(&lab, "two", 1, POLICY)?];
    for guest in &guests {
        assert_eq!(fetch(&daemon, guest, GOOD, "/", "approve")?, 200);
        assert_eq!(fetch(&daemon, guest, OTHER, "/docs/a", "approve")?, 200);
        assert_eq!(fetch(&daemon, guest, BAD, "/", "reject")?, 403);
        guest.send_http(guest.resolve("outgate.internal")?, get("outgate.internal", "/policy"))?;
    }
    outgate(&lab, &["grant", "one", "*.example.test:22", "--for=1h", "--reason=ticket 12"])?;
    wait_until("the refusals", || lab.journal().count(&json!({"reason": "rejected"})) == 2)?;
    wait_until("the requests", || {
        lab.journal().count(&json!({"event": "request", "status": 200})) == 4
    })?;

    let log = outgate(&lab, &["log", "--host", GOOD])?;
    for part in [
        "approve, by ",
        "rule good.example.test:80, by ",
        "rule *.example.test:22, by ",
        "\"ticket 12\"",
    ] {
        assert_contains(&log, part);
    }
    let page = outgate(&lab, &["log", "report", "--html=-"])?;
    assert_eq!(
        ["<td>approved", "<td>rejected", "ticket 12"].map(|it| page.matches(it).count()),
        [4, 2, 1]
    );

    let json = |args: &[&str]| anyhow::Ok(serde_json::from_str::<Value>(&outgate(&lab, args)?)?);
    let file = lab.path("new.yaml").display().to_string();
    let steps = |policy: &str| {
        write_policy(&lab, &file, policy)?;
        let report = json(&["policy", "replay", "--json", &file])?;
        assert_eq!(report["not_judged"], json!([]), "{report}");
        let changes = report["changes"].as_array().context("no list")?.iter();
        let mut steps = Vec::from_iter(changes.map(|it| json!([it["was"], it["now"]])));
        steps.dedup();
        anyhow::Ok(Value::from(steps))
    };
    assert_eq!(steps(POLICY)?, json!([]));
    assert_eq!(steps("allow: ['*.example.test']")?, json!([["ask", "allow"]]));
    assert_eq!(steps("allow: []")?, json!([["ask", "deny"]]));

    let rules = |report: Value| {
        Value::from_iter(
            report["rules"].as_array().into_iter().flatten().map(|it| it["rule"].clone()),
        )
    };
    assert_eq!(
        rules(json(&["policy", "learn", "--json"])?),
        json!(["good.example.test:80", "other.example.test:80"])
    );
    let learned = outgate(&lab, &["policy", "learn", "--approvals"])?;
    assert_contains(&learned, "Approved 2 times by ");
    let guest = guarded(&lab, "three", 2, &learned)?;
    let status =
        |host, path| anyhow::Ok(guest.send_http(guest.resolve(host)?, get(host, path))?.status());
    assert_eq!(
        [status(GOOD, "/")?, status(OTHER, "/docs/a")?, status(OTHER, "/docs/b")?],
        [200, 200, 403]
    );
    guest.assert_unresolved(BAD)
}

/// Sends a request, gives its question this answer, and returns the status of its response.
fn fetch(daemon: &Daemon, guest: &Namespace, host: &str, path: &str, verb: &str) -> Result<u16> {
    let mut stream = guest.connect((guest.resolve(host)?, 80))?;
    stream.write_all(get(host, path).as_bytes())?;
    let id = wait_for("its question", || {
        let pending = daemon.call("GET", "/v1/approvals", "").ok()?;
        Some(serde_json::from_slice::<Value>(&pending.body).ok()?[0]["id"].as_str()?.to_owned())
    })?;
    daemon.call("POST", &format!("/v1/approvals/{id}/{verb}"), "")?;
    Ok(Response::read(&mut BufReader::new(stream))?.status())
}
