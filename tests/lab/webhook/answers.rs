//! The receiver's answers, on the listener and in its replies.

use std::sync::atomic::{AtomicBool, Ordering};

use super::*;

#[test]
fn only_a_fresh_signed_answer_counts_and_it_is_safe_to_repeat() -> Result<()> {
    let lab = lab()?;
    let (hook, good) = (receiver(&lab, |_| Response::new(200, ""))?, lab.site(GOOD)?);
    configure(&lab, listening())?;
    let (daemon, guest) = (lab.daemon(&[])?, guarded(&lab, "one", 0, POLICY)?);
    let held = hold(&guest, GOOD)?;
    let asked = message(&hook, "question.asked", GOOD)?;
    let data = &body(&asked)["data"];
    assert_eq!(data["answer_url"], "http://127.0.0.1:8099/answers");
    let id = data["id"].as_str().context("no id")?;

    let with = |key: &str, value: Value| {
        let mut answer = answer("approve", id);
        answer["data"][key] = value;
        signed_post(&answer)
    };
    let plain = answer("approve", id).to_string();
    let post = |headers: &[(&str, String)], body: &str| http("POST /answers", headers, body);
    let echoed = ["webhook-id", "webhook-timestamp", "webhook-signature"]
        .map(|name| (name, asked.header(name).unwrap_or_default().to_owned()));
    for (request, status, cause) in [
        (post(&[], &plain), 401, "webhook-id is missing"),
        (post(&signed(b"another key", 0, &plain), &plain), 401, "not right"),
        (post(&signed(KEY, 0, &answer("reject", id).to_string()), &plain), 401, "not right"),
        (post(&signed(KEY, 3600, &plain), &plain), 401, "clock"),
        (post(&signed(KEY, -3600, &plain), &plain), 401, "clock"),
        (post(&echoed, &plain), 401, "not right"),
        (post(&echoed, str::from_utf8(&asked.body)?), 400, "body: "),
        (with("user", json!(" ")), 400, "name the person"),
        (with("user", json!("u".repeat(2000))), 400, "user: it is longer"),
        (with("secounds", json!(5)), 400, "unknown field"),
        (with("seconds", json!(-5)), 400, "seconds"),
        (with("seconds", json!(7201)), 403, "`approvals.longest` allows 7200"),
        (with("id", json!("../../v1/reload?")), 400, "not the id"),
        (with("id", json!("0000000000")), 404, "no question"),
        (with("reason", json!("r".repeat(17_000))), 413, "larger than"),
        (http("GET /answers", &[], ""), 405, "no such method"),
        (http("GET /metrics", &[], ""), 404, "no such route"),
        (http("GET /v1/approvals", &signed(KEY, 0, ""), ""), 404, "no such route"),
    ] {
        let reply = call(&lab, LISTENER, &request)?;
        assert_eq!(reply.status(), status, "{request:.400}\n{}", reply.text());
        assert_contains(&reply.text(), cause);
    }
    assert_eq!((status(&daemon, id)?, good.visits().len()), (json!("pending"), 0));

    let mut approval = answer("approve", id);
    (approval["data"]["seconds"], approval["data"]["reason"]) = (json!(7200), json!("ticket 12"));
    let first = call(&lab, LISTENER, &signed_post(&approval))?;
    assert_eq!(response(held)?.text(), greeting(GOOD));
    let again = call(&lab, LISTENER, &signed_post(&approval))?;
    assert_eq!((first.status(), again.status(), again.text()), (200, 200, first.text()));
    assert_eq!(call(&lab, LISTENER, &signed_post(&answer("reject", id)))?.status(), 409);
    for action in ["approve", "grant"] {
        let record = json!({"action": action, "user": "approver-1", "via": "webhook", "justification": "ticket 12"});
        lab.journal().wait_for(&record)?;
        assert_eq!(lab.journal().count(&json!({"action": action})), 1);
    }
    Ok(())
}

#[test]
fn no_answer_fails_during_take_overs() -> Result<()> {
    let lab = lab()?;
    configure(&lab, listening())?;
    let (_good, mut daemon) = (lab.site(GOOD)?, lab.daemon(&["--metrics=127.0.0.1:9464"])?);
    let guest = guarded(&lab, "one", 0, POLICY)?;
    let (refused, wanted) = (ask(&guest, BAD, "")?, ask(&guest, GOOD, "")?);
    let (held, is_done) = (hold(&guest, GOOD)?, AtomicBool::new(false));
    std::thread::scope(|scope| {
        let answering = scope.spawn(|| {
            loop {
                let reply = call(&lab, LISTENER, &signed_post(&answer("reject", &refused)))?;
                anyhow::ensure!(reply.status() == 200, "{}", reply.text());
                if is_done.load(Ordering::SeqCst) {
                    return Ok(());
                }
            }
        });
        let taken = (0..2).try_for_each(|_| take_over(&lab, &mut daemon));
        is_done.store(true, Ordering::SeqCst);
        answering.join().expect("it does not panic").and(taken)
    })?;
    assert_eq!(call(&lab, LISTENER, &signed_post(&answer("approve", &wanted)))?.status(), 200);
    assert_eq!(response(held)?.text(), greeting(GOOD));
    Ok(())
}

#[test]
fn silent_connections_are_bounded_and_cut_off() -> Result<()> {
    let lab = lab()?;
    configure(&lab, listening())?;
    let (daemon, guest) = (lab.daemon(&[])?, guarded(&lab, "one", 0, POLICY)?);
    let (id, before) = (ask(&guest, GOOD, "")?, daemon.process().descriptors().len());
    let silent = (0..120).map(|_| lab.host().connect(LISTENER)).collect::<Result<Vec<_>, _>>()?;
    wait_until("some be accepted", || daemon.process().descriptors().len() >= before + 50)?;
    assert!(is_ready(&daemon) && daemon.process().descriptors().len() < before + 80);

    assert_eq!(call(&lab, LISTENER, &signed_post(&answer("approve", &id)))?.status(), 200);
    assert_eq!(read_rest(&mut &silent[0])?, b"");
    Ok(())
}

#[test]
fn the_listener_speaks_tls_with_the_operators_certificate() -> Result<()> {
    let lab = lab()?;
    let hook = receiver(&lab, |_| Response::new(200, ""))?;
    write_policy(&lab, lab.path("own.pem"), lab.authority().identity("localhost")?)?;
    let url = "https://localhost:8099/answers";
    configure(
        &lab,
        json!({"listen": "0.0.0.0:8099", "cert": "own.pem", "key": "own.pem", "answer_url": url}),
    )?;
    let (daemon, guest) = (lab.daemon(&[])?, guarded(&lab, "one", 0, POLICY)?);
    let id = ask(&guest, GOOD, "")?;
    assert_eq!(body(&message(&hook, "question.asked", GOOD)?)["data"]["answer_url"], url);

    let request = signed_post(&answer("approve", &id));
    assert!(call(&lab, LISTENER, &request).is_err());
    assert_eq!(status(&daemon, &id)?, "pending");
    let config = lab.authority().client(rustls::ALL_VERSIONS)?;
    let session = rustls::ClientConnection::new(config.into(), "localhost".try_into()?)?;
    let mut stream = rustls::StreamOwned::new(session, lab.host().connect(LISTENER)?);
    stream.write_all(request.as_bytes())?;
    assert_eq!((response(stream)?.status(), status(&daemon, &id)?), (200, json!("approved")));
    Ok(())
}

#[test]
fn a_reply_answers_only_if_it_is_signed() -> Result<()> {
    let lab = lab()?;
    let hook = receiver(&lab, |request| {
        let data = &body(request)["data"];
        let text = answer("approve", data["id"].as_str().unwrap_or_default()).to_string();
        let headers = match data["host"].as_str() {
            Some(GOOD) => signed(KEY, 0, &text),
            Some(BAD) => signed(b"another key", 0, &text),
            _ => Vec::new(),
        };
        headers.iter().fold(Response::new(200, text), |reply, (name, it)| reply.with(name, it))
    })?;
    configure(&lab, json!({}))?;
    let (_good, daemon) = (lab.site(GOOD)?, lab.daemon(&[])?);
    let guest = guarded(&lab, "one", 0, POLICY)?;
    let (forged, unsigned) = (ask(&guest, BAD, "")?, ask(&guest, OTHER, "")?);
    wait_until("a warning", || daemon.log().contains("the signature is not right"))?;

    assert_eq!(response(hold(&guest, GOOD)?)?.text(), greeting(GOOD));
    lab.journal()
        .wait_for(&json!({"action": "approve", "user": "approver-1", "via": "webhook"}))?;
    message(&hook, "question.approved", GOOD)?;
    wait_until("the rest be delivered", || {
        metric(&daemon, "outgate_webhook_waiting").is_ok_and(|it| it == 1)
    })?;
    assert_eq!([status(&daemon, &forged)?, status(&daemon, &unsigned)?], ["pending"; 2]);
    Ok(())
}
