//! `http://outgate.internal/`.

use std::thread;

use super::*;

/// The status and the body of a request from `guest`.
fn call(guest: &Namespace, line: &str, body: impl ToString) -> Result<(u16, Value)> {
    let (body, address) = (body.to_string(), guest.resolve("outgate.internal")?);
    let head =
        format!("{line} HTTP/1.1\r\nHost: outgate.internal\r\nContent-Length: {}", body.len());
    let response = guest.send_http(address, format!("{head}\r\n\r\n{body}"))?;
    Ok((response.status(), serde_json::from_slice(&response.body)?))
}

#[test]
fn a_sandbox_reads_its_own_denials_and_policy_and_nobody_elses() -> Result<()> {
    let rig = Rig::new(&format!("{ASK}\nallow: [{OTHER}]\ndeny: [{BAD}]"))?;
    let next = guarded(&rig.lab, "next", 1, "allow: [theirs.test]")?;
    for name in ["box", "next"] {
        outgate(
            &rig.lab,
            &["attach", "--name", name, "--interface", name, "--policy", name, "--network=task"],
        )?;
    }
    outgate(&rig.lab, &["grant", "box", "granted.test", "--for=1h", "--reason=confidential"])?;
    next.assert_unresolved("their-denial.test")?;
    ["unlisted.test", BAD, BAD].iter().try_for_each(|name| rig.guest.assert_unresolved(name))?;
    rig.guest.assert_cut(([10, 200, 1, 2], ECHO))?;

    let (_, denials) = call(&rig.guest, "GET /denials", "")?;
    let row = |n: usize| ["host", "reason", "count", "allow_with"].map(|key| &denials[n][key]);
    assert_eq!(
        json!([row(0), row(1), row(2), denials[3]]),
        json!([
            [null, "private-address", 1, null],
            [BAD, "rule", 2, null],
            ["unlisted.test", "no-rule", 1, "unlisted.test"],
            null
        ])
    );
    assert_contains(&denials[2]["message"].to_string(), "denied unlisted.test: no rule allows it");

    let (_, policy) = call(&rig.guest, "GET /policy", "")?;
    assert_eq!(
        json!([policy["ask"], policy["deny"], policy["allow"][1]]),
        json!([["*.example.test:7000"], [BAD], OTHER])
    );
    assert_contains(&policy["allow"][0].to_string(), "granted.test");
    assert!(
        !format!("{denials}{policy}").contains("their")
            && !policy.to_string().contains("confidential")
    );
    assert_eq!(rig.lab.resolver().queries().len(), 0);
    rig.lab
        .journal()
        .wait_for(&json!({"event": "connect", "host": "outgate.internal", "verdict": null}))?;
    Ok(())
}

#[test]
fn a_sandbox_asks_with_a_reason_and_waits() -> Result<()> {
    const REASON: &str = "\u{1b}[2J\u{202e}<b>\nwould allow nothing";
    let rig = Rig::new(ASK)?;
    let (next, _origin) = (guarded(&rig.lab, "next", 1, ASK)?, echo(&rig.lab, GOOD)?);
    let held = rig.knock(GOOD)?;
    let id = id(&question(&rig.lab)?);
    for reason in [REASON, "a second thought"] {
        let (status, asked) =
            call(&rig.guest, "POST /ask", json!({"rule": RAW, "reason": reason}))?;
        assert_eq!((status, &asked["id"], &asked["allowed"]), (202, &json!(id), &json!(false)));
    }
    assert_eq!(question(&rig.lab)?["reason"], REASON);
    let listed = outgate(&rig.lab, &["approvals"])?;
    assert!(listed.chars().all(|c| c == '\n' || (' '..='~').contains(&c)), "{listed:?}");
    assert_eq!(listed.lines().filter(|line| line.trim().starts_with("would allow")).count(), 1);
    assert_eq!(call(&next, &format!("GET /ask/{id}"), "")?.0, 404);
    assert_eq!(call(&rig.guest, &format!("GET /ask/{id}"), "")?.0, 202);

    let (status, answer) = thread::scope(|scope| {
        let waiting = scope.spawn(|| call(&rig.guest, &format!("GET /ask/{id}?wait=300"), ""));
        outgate(&rig.lab, &["approve", &id, "--reason=confidential"])?;
        waiting.join().expect("the client panicked")
    })?;
    assert_eq!(
        (status, json!([answer["status"], answer["allowed"], answer["reason"]])),
        (200, json!(["approved", true, null]))
    );
    assert_released(&held)?;

    let other = json!({"rule": format!("{OTHER}:{ECHO}"), "reason": "for its docs"});
    let id = super::id(&call(&rig.guest, "POST /ask", &other)?.1);
    outgate(&rig.lab, &["reject", &id, "--reason=use the mirror"])?;
    let (_, answer) = call(&rig.guest, "POST /ask", &other)?;
    assert_eq!(
        json!([answer["id"], answer["status"], answer["reason"]]),
        json!([id, "rejected", "use the mirror"])
    );
    Ok(())
}

#[test]
fn what_cannot_be_asked_is_refused_with_its_cause_and_all_is_bounded() -> Result<()> {
    let rig = Rig::new(&format!("{ASK}\ndeny: [{BAD}]"))?;
    let rule = |rule: &str| json!({ "rule": rule }).to_string();
    for (line, body, status, cause) in [
        ("POST /ask", rule("unlisted.test"), 403, "no rule allows it"),
        ("POST /ask", rule(&format!("{BAD}:7000")), 403, "denies it"),
        ("POST /ask", rule("10.200.0.2:7000"), 403, "not a public address"),
        ("POST /ask", rule("*.example.test:7000"), 400, "no wildcard"),
        ("POST /ask", rule("{"), 400, "rule: "),
        ("POST /ask", rule(&"[".repeat(2000)), 400, "longer than 1024"),
        (
            "POST /ask",
            json!({"rule": RAW, "reason": "x".repeat(2000)}).to_string(),
            400,
            "reason: ",
        ),
        ("POST /ask", json!({"rule": RAW, "sandbox": "next"}).to_string(), 400, "unknown field"),
        ("POST /ask", " ".repeat(9000), 413, "larger than"),
        ("GET /ask/x?wait=soon", String::new(), 400, "wait=SECONDS"),
        ("POST /v1/approvals/x/approve", String::new(), 404, "no such route"),
    ] {
        let (got, problem) = call(&rig.guest, line, &body)?;
        assert_eq!(got, status, "{body}: {problem}");
        assert_contains(&problem["error"].to_string(), cause);
    }
    assert_eq!(pending(&rig.lab)?.len(), 0);

    for n in 0..300 {
        rig.guest.assert_unresolved(&format!("n{n}.test"))?;
    }
    assert_eq!(call(&rig.guest, "GET /denials", "")?.1.as_array().map(Vec::len), Some(32));

    let next = guarded(&rig.lab, "next", 1, ASK)?;
    let address = next.resolve("outgate.internal")?;
    let _idle = (0..49).map(|_| next.connect((address, 80))).collect::<Vec<_>>();
    rig.lab
        .journal()
        .wait_for(&json!({"host": "outgate.internal", "reason": "connection-limit"}))?;
    Ok(())
}

#[test]
fn a_denial_names_the_call_and_the_pointer_but_no_value() -> Result<()> {
    let mcp = "{path: /mcp, tools: {name: create_issue, arguments: {/repo: acme/app}}}";
    let rig = Rig::new(&format!("allow: {{host: {OTHER}, ports: 80, mcp: {mcp}}}"))?;
    let origin = rig.lab.site(OTHER)?;
    let params = json!({"name": "create_issue", "arguments": {"repo": "confidential"}});
    let body =
        json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}).to_string();
    let head = format!("POST /mcp HTTP/1.1\r\nHost: {OTHER}\r\nContent-Length: {}", body.len());
    rig.guest.send_http(rig.guest.resolve(OTHER)?, format!("{head}\r\n\r\n{body}"))?;

    let (_, denials) = call(&rig.guest, "GET /denials", "")?;
    assert_eq!(
        json!([denials[0]["calls"], denials[0]["pointer"]]),
        json!([["tool:create_issue"], "/repo"])
    );
    assert!(!denials.to_string().contains("confidential"), "{denials}");
    assert_eq!(origin.requests().len(), 0);
    Ok(())
}
