//! The records of requests and lookups: before their outcome, and of what the origin acts on.

use std::io::{BufReader, Write};
use std::sync::{Mutex, mpsc};

use serde_json::Value;

use crate::support::*;

#[test]
fn an_unanswered_request_is_recorded_and_its_status_follows() -> Result<()> {
    let lab = lab()?;
    let (answer, may_answer) = mpsc::channel();
    let may_answer = Mutex::new(may_answer);
    let origin = lab.serve((lab.name(GOOD), 80), move |client| {
        client.answer(|_| Response::new(may_answer.lock().unwrap().recv().unwrap(), ""))
    })?;
    let sandbox = allowing(&lab, &[GOOD])?;
    let mut stream = sandbox.connect((origin.address(), 80))?;
    stream.write_all(get(GOOD, "/slow").as_bytes())?;

    let journal = lab.journal();
    let request =
        journal.wait_for(&json!({"event": "request", "path": "/slow", "status": null}))?;
    answer.send(202)?;
    assert_eq!(Response::read(&mut BufReader::new(&stream))?.status(), 202);
    let response =
        journal.wait_for(&json!({"event": "response", "path": "/slow", "status": 202}))?;
    assert!(request["request_id"].is_string() && request["request_id"] == response["request_id"]);
    assert_eq!(journal.count(&json!({"path": "/slow", "verdict": "allow"})), 1);
    Ok(())
}

#[test]
fn a_lookup_that_the_gateway_makes_for_a_connection_is_recorded() -> Result<()> {
    let lab = lab()?;
    let site = lab.site(GOOD)?;
    let sandbox = allowing(&lab, &[GOOD])?;
    sandbox.https(&lab, GOOD, site.address())?;

    assert_eq!(lab.resolver().names_asked(), [GOOD]);
    let connect = lab.journal().wait_for(&json!({"event": "connect", "host": GOOD}))?;
    let lookup = json!({"event": "dns", "host": GOOD, "reason": "connection-lookup",
        "verdict": null, "flow": connect["flow"]});
    assert_eq!(lab.journal().count(&lookup), 1);
    Ok(())
}

#[test]
fn a_padded_path_is_recorded_as_its_origin_resolves_it() -> Result<()> {
    let lab = lab()?;
    let site = lab.site(GOOD)?;
    let sandbox = allowing(&lab, &[GOOD])?;
    for (dots, truncated) in [(150, Value::Null), (20_000, json!(true))] {
        let target = format!("/{}repos/acme/{dots}", "./".repeat(dots));
        sandbox.send_http(site.address(), get(GOOD, &target))?;
        assert_eq!(site.requests().pop().context("no request")?.target(), target);

        let path = format!("/repos/acme/{dots}");
        let record = lab.journal().wait_for(&json!({"path": path, "truncated": truncated}))?;
        let raw = record["raw_path"].as_str().context("no raw path")?;
        assert!(if truncated == true { raw.contains("[...]") } else { raw == target }, "{raw}");
    }
    Ok(())
}

#[test]
fn a_push_that_no_git_rule_judges_has_each_ref_recorded_and_passes_unchanged() -> Result<()> {
    let lab = lab()?;
    let site = lab.site(GOOD)?;
    let sandbox = allowing(&lab, &[GOOD])?;
    let (old, new) = ("0".repeat(40), "a".repeat(40));
    let updates =
        (0..100).map(|n| json!({"ref": format!("refs/heads/{n}"), "old": old, "new": new}));
    let commands = (0..100).map(|n| format!("{old} {new} refs/heads/{n}"));
    let list = String::from_iter(commands.map(|line| format!("{:04x}{line}", line.len() + 4)));

    for (repo, body) in [("a", format!("{list}0000PACK")), ("b", "not a push".into())] {
        let head = format!("POST /{repo}/git-receive-pack HTTP/1.1\r\nHost: {GOOD}\r\n");
        let request = format!("{head}Content-Length: {}\r\n\r\n{body}", body.len());
        assert_eq!(sandbox.send_http(site.address(), request)?.status(), 200);
        assert_eq!(site.requests().pop().context("no request")?.body, body.as_bytes());
    }

    let journal = lab.journal();
    let unread = journal.wait_for(&json!({"event": "request", "path": "/b/git-receive-pack"}))?;
    assert_contains(unread["detail"].as_str().unwrap_or_default(), "could not all be read");
    let request = journal.wait_for(&json!({"event": "request", "path": "/a/git-receive-pack"}))?;
    let rest = journal.find(&json!({"event": "push", "request_id": request["request_id"]}));
    let parts = [&request].into_iter().chain(&rest).filter_map(|it| it["ref_updates"].as_array());
    assert!(parts.flatten().cloned().eq(updates));
    assert!(rest.iter().all(|push| push["seq"].as_u64() < request["seq"].as_u64()));
    Ok(())
}
