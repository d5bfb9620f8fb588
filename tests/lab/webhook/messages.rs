//! What the receiver is told.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, RwLock};

use rustix::process::Signal;

use super::*;

#[test]
fn each_question_and_its_end_is_sent_signed_over_tls() -> Result<()> {
    let lab = lab()?;
    let tls = lab.authority().server(rustls::crypto::ring::ALL_KX_GROUPS)?;
    let hook = lab.serve_in(lab.host(), RECEIVER, move |client| {
        client.tls(tls.clone())?.answer(|_| Response::new(200, "ok"))
    })?;
    let (_good, daemon) = (lab.site(GOOD)?, lab.daemon(&["--node=node-3"])?);
    configure(
        &lab,
        json!({"url": "https://localhost:8098/in", "ca": lab.shared().join("ca.pem")}),
    )?;
    outgate(&lab, &["reload"])?;
    let guest = guarded(&lab, "one", 0, POLICY)?;

    let held = hold(&guest, GOOD)?;
    let asked = body(&message(&hook, "question.asked", GOOD).with_context(|| daemon.log())?);
    let id = asked["data"]["id"].as_str().context("no id")?;
    let shown = ["sandbox", "rule", "status", "node", "answer_url", "longest_seconds"];
    assert_eq!(
        json!(shown.map(|key| &asked["data"][key])),
        json!(["one", "good.example.test:80", "pending", "node-3", null, 7200])
    );
    let text = "\"}\r\nwebhook-id: x <b>\u{1b}[2J";
    assert_eq!(ask(&guest, GOOD, text)?, id);
    assert_eq!(body(&message(&hook, "question.updated", GOOD)?)["data"]["reason"], text);
    daemon.call("POST", &format!("/v1/approvals/{id}/approve"), r#"{"reason": "ticket 12"}"#)?;
    let approved = body(&message(&hook, "question.approved", GOOD)?);
    assert_eq!(approved["data"]["answered_by"]["justification"], "ticket 12");
    assert_eq!(response(held)?.text(), greeting(GOOD));

    let id = ask(&guest, BAD, "")?;
    message(&hook, "question.asked", BAD)?;
    daemon.call("POST", &format!("/v1/approvals/{id}/reject"), "")?;
    message(&hook, "question.rejected", BAD)?;
    ask(&guest, OTHER, "")?;
    message(&hook, "question.asked", OTHER)?;
    outgate(&lab, &["detach", "one"])?;
    let withdrawn = body(&message(&hook, "question.withdrawn", OTHER)?);
    assert_eq!(withdrawn["data"]["detail"], "the sandbox has gone");

    wait_until("the outbox empty", || {
        lab.path("state/webhook").read_dir().is_ok_and(|it| it.count() == 0)
    })?;
    assert_eq!(
        (hook.requests().len(), metric(&daemon, "outgate_webhook_delivered_total")?),
        (7, 7)
    );
    for request in hook.requests() {
        let [id, time, given] = ["id", "timestamp", "signature"]
            .map(|name| request.header(&format!("webhook-{name}")).unwrap_or_default());
        assert_eq!(given, signature(KEY, id, time, &request.body));
    }
    Ok(())
}

#[test]
fn a_message_that_hangs_holds_up_no_other_question_and_no_traffic() -> Result<()> {
    let (lab, gate) = (lab()?, Arc::new(RwLock::new(())));
    let (_closed, waiting) = (gate.write(), Arc::clone(&gate));
    let hook = receiver(&lab, move |request| {
        if body(request)["data"]["sandbox"] == "slow" {
            drop(waiting.read());
        }
        Response::new(200, "")
    })?;
    configure(&lab, json!({}))?;
    let (_good, daemon) = (lab.site(GOOD)?, lab.daemon(&[])?);
    let (slow, other) = (guarded(&lab, "slow", 0, POLICY)?, guarded(&lab, "other", 1, POLICY)?);
    let held = hold(&slow, GOOD)?;
    let id = body(&message(&hook, "question.asked", GOOD)?)["data"]["id"].take();
    for n in 1..32 {
        ask(&slow, &format!("n{n}.example.test"), "")?;
    }

    ask(&other, OTHER, "")?;
    message(&hook, "question.asked", OTHER)?;
    daemon.call("POST", &format!("/v1/approvals/{}/approve", id.as_str().context("no id")?), "")?;
    assert_eq!(response(held)?.text(), greeting(GOOD));
    Ok(())
}

#[test]
fn what_is_undelivered_outlives_a_take_over_and_a_crash() -> Result<()> {
    let (lab, is_up) = (lab()?, Arc::new(AtomicBool::new(true)));
    let (flag, taken) = (Arc::clone(&is_up), Arc::new(RwLock::new(Vec::new())));
    let store = Arc::clone(&taken);
    let hook = receiver(&lab, move |request| {
        if !flag.load(Ordering::SeqCst) {
            return Response::new(500, "");
        }
        let id = request.header("webhook-id").unwrap_or_default().to_owned();
        store.write().expect("no writer panicked").push(id);
        Response::new(204, "")
    })?;
    configure(&lab, json!({}))?;
    let mut daemon = lab.daemon(&[])?;
    let (stays, goes) = (guarded(&lab, "stays", 0, POLICY)?, guarded(&lab, "goes", 1, POLICY)?);
    let (told, gone) = (ask(&stays, GOOD, "")?, ask(&goes, BAD, "")?);
    let has = |daemon: &Daemon, name, value| metric(daemon, name).is_ok_and(|it| it == value);
    wait_until("both be told", || has(&daemon, "outgate_webhook_delivered_total", 2))?;

    is_up.store(false, Ordering::SeqCst);
    let (late, brief) = (ask(&stays, OTHER, "")?, ask(&stays, "brief.example.test", "")?);
    let first = message(&hook, "question.asked", OTHER)?;
    daemon.call("POST", &format!("/v1/approvals/{brief}/reject"), "")?;
    outgate(&lab, &["detach", "goes"])?;
    wait_until("a warning", || daemon.log().contains("the receiver answered 500"))?;
    take_over(&lab, &mut daemon)?;
    wait_until("the new daemon have them", || has(&daemon, "outgate_webhook_waiting", 3))?;
    daemon.process().signal(Signal::KILL)?;
    daemon.wait()?;

    is_up.store(true, Ordering::SeqCst);
    let daemon = lab.daemon(&[])?;
    wait_until("their delivery", || {
        has(&daemon, "outgate_webhook_delivered_total", 3)
            && has(&daemon, "outgate_webhook_waiting", 0)
    })?;
    let mut expected = [
        (&told, "asked"),
        (&gone, "asked"),
        (&late, "asked"),
        (&brief, "rejected"),
        (&gone, "withdrawn"),
    ]
    .map(|(id, kind)| format!("msg_{id}_{kind}"));
    assert_eq!(first.header("webhook-id"), Some(&*expected[2]));
    let mut taken = taken.read().expect("no writer panicked").clone();
    taken.sort();
    expected.sort();
    assert_eq!(taken, expected);
    Ok(())
}
