//! Questions and hints about requests whose bodies are judged.

use outgate_policy::NotAsked;

use super::mcp::{call, rpc};
use super::*;

const POLICY: &str = "
allow:
  - {host: a.test, mcp: {path: /mcp, tools: search}, http: {path: /v1/*, json: {/model: small}}}
ask:
  - host: a.test
    mcp: {path: /mcp, tools: [delete_*, {name: merge, arguments: {/repo: acme/*}}]}
    graphql: {path: /graphql, mutation: '*'}
    http: [{path: /v1/*, json: {/model: large-*}}, {path: /**}]
";

#[test]
fn a_question_names_the_call_keeps_the_conditions_and_holds_no_value() {
    let case = Case::new(POLICY);
    let both = format!("[{}, {}]", call("search", "{}"), call("delete_a", "{}"));
    for (line, body, expected) in [
        ("POST /mcp", &*call("search", "{}"), None),
        ("POST /mcp", &call("other", "{}"), None),
        ("POST /mcp", &call("merge", r#"{"repo": "other/app"}"#), None),
        ("POST /v1/chat", r#"{"model": "huge"}"#, None),
        ("POST /mcp", &both, Some(r#"mcp: [{path: "/mcp", tools: ["delete_a"]}]"#)),
        (
            "POST /mcp",
            &call("delete_'*", "{}"),
            Some(r#"mcp: [{path: "/mcp", tools: ["delete_*"]}]"#),
        ),
        (
            "POST /mcp",
            &call("merge", r#"{"repo": "acme/canary"}"#),
            Some(
                r#"mcp: [{path: "/mcp", tools: [{name: "merge", arguments: {"/repo": ["acme/*"]}}]}]"#,
            ),
        ),
        (
            "POST /v1/chat",
            r#"{"model": "large-canary"}"#,
            Some(r#"http: [{methods: ["POST"], path: "/v1/chat", json: {"/model": ["large-*"]}}]"#),
        ),
        (
            "POST /graphql",
            r#"{"query": "mutation{a}"}"#,
            Some(r#"graphql: [{path: "/graphql", mutation: ["a"]}]"#),
        ),
        ("POST /other", "x", Some(r#"http: [{methods: ["POST"], path: "/other"}]"#)),
    ] {
        let asked =
            case.attempt(sent(line, body), |it| case.judge().ask(it)).and_then(|it| it.rule);
        assert_eq!(
            asked,
            expected.map(|lists| format!("{{host: \"a.test:443\", {lists}}}")),
            "{body}"
        );
        let Some(rule) = asked else { continue };
        assert_eq!(case.judge().asked_rule(&rule).map(|it| it.rule).as_ref(), Ok(&rule));
        let approved = Case::new(&POLICY.replacen("allow:\n", &format!("allow:\n  - {rule}\n"), 1));
        assert!(approved.decide(sent(line, body)).is_ok(), "{rule}");
    }
}

#[test]
fn the_handshake_with_a_host_that_is_only_asked_about_opens_no_tool() {
    let case = Case::new("ask: {host: a.test, mcp: {path: /mcp, tools: '*'}}");
    for request in [sent("POST /mcp", &rpc("initialize", "{}")), sent("GET /mcp", "")] {
        let asked = case.attempt(request, |it| case.judge().ask(it)).unwrap().rule.unwrap();
        assert_eq!(asked, r#"{host: "a.test:443", mcp: [{path: "/mcp"}]}"#);
    }
}

#[test]
fn a_sandbox_cannot_ask_for_a_rule_that_reads_less_of_a_body_than_the_entry() {
    let case = Case::new(POLICY);
    for lists in [
        "mcp: {path: /mcp, tools: '*'}",
        "mcp: {path: /mcp, tools: merge}",
        "mcp: {path: /mcp, tools: [delete_a, other]}",
        "mcp: {path: /graphql, tools: delete_a}",
        "graphql: {path: /graphql, query: a}",
        "http: {path: /**}",
        "http: {methods: POST, path: /graphql}",
        "http: {methods: POST, path: /GraphQL/x}",
        "http: {methods: POST, path: /graphql, json: {/a: {not: b}}}",
        "http: {methods: POST, path: /v1/chat, json: {/model: '*'}}",
        "http: {methods: POST, path: /v1/chat, json: {/a: {not: b}}}",
    ] {
        let outcome = case.judge().asked_rule(&format!("{{host: a.test, {lists}}}"));
        assert!(
            matches!(outcome, Err(NotAsked::TooBroad(_) | NotAsked::Refused(_))),
            "{lists}: {outcome:?}"
        );
    }
    let allowed = case.judge().asked_rule("{host: a.test, mcp: {path: /mcp, tools: search}}");
    assert_eq!(allowed, Err(NotAsked::Allowed));
}

#[test]
fn no_approval_takes_a_path_out_of_the_endpoint_above_it() {
    let case = Case::new(
        "allow: {host: a.test, graphql: {path: /graphql, query: '*'}}\nask: {host: a.test, http: {path: /**}}",
    );
    let asked =
        case.attempt(sent("POST /graphql/x", r#"{"query": "{a}"}"#), |it| case.judge().ask(it));
    assert_eq!(
        asked.unwrap().rule.unwrap(),
        r#"{host: "a.test:443", http: [{methods: ["POST"], path: "/**"}]}"#
    );
    assert!(
        case.judge().asked_rule("{host: a.test, http: {methods: POST, path: /graphql/x}}").is_err()
    );
}

#[test]
fn a_hint_names_only_calls_that_a_rule_can_spell() {
    let case = with_rule("mcp: {path: /mcp}");
    let hint =
        |tool| case.attempt(sent("POST /mcp", &call(tool, "{}")), |it| case.judge().remedy(it));
    assert_eq!(
        hint("merge").unwrap(),
        r#"{host: a.test, mcp: [{path: "/mcp", tools: ["merge"]}]}"#
    );
    let other_repo =
        Case::new(POLICY).verdict(sent("POST /mcp", &call("merge", r#"{"repo": "b"}"#)));
    assert_eq!(other_repo, "deny unlisted-value tool:merge /repo");
    assert!(hint("*").is_err() && hint("a'; rm x").is_err());
}
