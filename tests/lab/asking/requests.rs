//! Inspected hosts: requests that wait one by one, and the secrets that a question brings into reach.

use std::process::{Child, Stdio};

use super::*;

const VALUE: &str = "the-real-value-0123456789";

/// Starts `outgate run` with these flags on a script, with no daemon.
fn start(lab: &Lab, flags: &[&str], script: &str) -> Result<Child> {
    write_config(lab, "approvals: {hold: 10m}")?;
    let run = lab.run_inspected().env("KEY", VALUE).args(flags).args(["--", "sh", "-ec", script]);
    Ok(run.with(|it| it.stdout(Stdio::piped()).stderr(Stdio::piped())).spawn()?)
}

/// Its stdout and its stderr.
fn finish(run: Child) -> Result<[String; 2]> {
    let output = run.wait_with_output()?;
    assert!(output.status.success(), "{output:?}");
    Ok([output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned()))
}

#[test]
fn a_request_waits_by_itself_and_its_origin_is_not_dialled() -> Result<()> {
    for version in ["--http1.1", "--http2"] {
        let lab = lab()?;
        let origin = lab.site(GOOD)?;
        let ask = format!("--ask={{host: {GOOD}, http: [{{methods: [POST], path: /v1/**}}]}}");
        let curl = |rest: &str| format!("curl -sS {version} https://{GOOD}{rest}");
        let script =
            ["/v1/a", "/v1/a -d one", "/v1/a -d two", "/v1/b -d three"].map(curl).join("; ");
        let run = start(&lab, &[&ask], &script)?;

        let first = question(&lab)?;
        let rule =
            format!(r#"{{host: "{GOOD}:443", http: [{{methods: ["POST"], path: "/v1/a"}}]}}"#);
        assert_eq!(
            json!([first["rule"], first["method"], first["path"]]),
            json!([rule, "POST", "/v1/a"])
        );
        assert_eq!((origin.visits().len(), lab.resolver().queries().len()), (0, 0));
        outgate(&lab, &["approve", &id(&first)])?;
        let second = question(&lab)?;
        assert_eq!(second["path"], "/v1/b");
        outgate(&lab, &["reject", &id(&second), "--reason", "use /v1/a"])?;

        let [said, complained] = finish(run)?;
        assert_eq!(said.matches(&greeting(GOOD)).count(), 2, "{said}");
        assert_contains(
            &said,
            &format!("denied POST {GOOD}:443/v1/b: a person was asked, and said no: use /v1/a"),
        );
        assert_contains(&complained, &format!("waits for outgate approve {}", id(&first)));
        let bodies = Vec::from_iter(origin.requests().into_iter().map(|it| it.body));
        assert_eq!(bodies, [b"one", b"two"]);
        assert_eq!(lab.journal().count(&json!({"event": "request", "grant": id(&first)})), 2);
    }
    Ok(())
}

#[test]
fn a_question_names_the_secret_that_would_come_into_reach() -> Result<()> {
    let lab = lab()?;
    let origin = lab.site(GOOD)?;
    let flags = ["--ask", GOOD, "--secret", &format!("KEY@{GOOD}"), "--label", "team=data"];
    let run = start(
        &lab,
        &flags,
        &format!("curl -sS -H \"Authorization: Bearer $KEY\" https://{GOOD}/"),
    )?;

    let asked = question(&lab)?;
    assert_eq!(json!([asked["secrets"], asked["labels"]]), json!([["KEY"], {"team": "data"}]));
    let listed = outgate(&lab, &["approvals"])?;
    assert_contains(&listed, "KEY would come into reach");
    assert_contains(&listed, "team=data");
    assert_eq!(origin.visits().len(), 0);
    outgate(&lab, &["approve", &id(&asked)])?;

    let [said, complained] = finish(run)?;
    assert_eq!(said, greeting(GOOD));
    assert!(!complained.contains("denied"), "{complained}");
    assert_eq!(origin.requests()[0].header("authorization"), Some(&*format!("Bearer {VALUE}")));
    assert!(lab.journal().lines().iter().all(|line| !line.contains(VALUE)));
    Ok(())
}

#[test]
fn a_tool_under_ask_waits_for_a_person_and_its_arguments_stay_out_of_the_question() -> Result<()> {
    let lab = lab()?;
    let origin = lab.site(GOOD)?;
    let rule = |tools: &str| format!("{{host: {GOOD}, mcp: {{path: /mcp, tools: {tools}}}}}");
    let call = |tool: &str| {
        let params = json!({"name": tool, "arguments": {"text": "canary"}});
        let body = json!({"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": params});
        format!("curl -sS https://{GOOD}/mcp -d '{body}'")
    };
    let script = ["search", "delete_a", "delete_a", "delete_b", "other"].map(call).join("; ");
    let run = start(&lab, &["--allow", &rule("search"), "--ask", &rule("delete_*")], &script)?;

    let first = question(&lab)?;
    assert_eq!(
        first["rule"],
        format!(r#"{{host: "{GOOD}:443", mcp: [{{path: "/mcp", tools: ["delete_a"]}}]}}"#)
    );
    assert_eq!(origin.requests().len(), 1);
    outgate(&lab, &["approve", &id(&first)])?;
    outgate(&lab, &["reject", &id(&question(&lab)?), "--reason", "not that one"])?;

    let [said, _] = finish(run)?;
    assert_contains(
        &said,
        &format!("denied tool:delete_b at {GOOD}:443/mcp: a person was asked, and said no"),
    );
    assert_eq!((said.matches(r#""id":7"#).count(), origin.requests().len()), (2, 3), "{said}");
    assert_eq!(lab.journal().count(&json!({"calls": ["tool:delete_a"], "grant": id(&first)})), 2);
    assert!(lab.journal().lines().iter().all(|line| !line.contains("canary")));
    Ok(())
}
