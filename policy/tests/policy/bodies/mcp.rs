//! MCP's calls, on each revision's form of a request.

use outgate_policy::Call;

use super::*;

const RULE: &str = "mcp: {path: /mcp, resources: 'file:///docs/*', prompts: review, methods: acme/*, \
    tools: [search_*, {name: create_issue, arguments: {/repo: acme/app, /options/force: {not: true}}}]}";
const DELETE: &str = "deny unlisted-call tool:delete_repository";

pub(super) fn rpc(method: &str, params: &str) -> String {
    format!(r#"{{"jsonrpc": "2.0", "id": 1, "method": "{method}", "params": {params}}}"#)
}

pub(super) fn call(tool: &str, arguments: &str) -> String {
    rpc("tools/call", &format!(r#"{{"name": "{tool}", "arguments": {arguments}}}"#))
}

#[test]
fn the_handshake_needs_no_rule() {
    let case = with_rule("mcp: {path: /mcp}");
    for method in [
        "initialize",
        "server/discover",
        "ping",
        "tools/list",
        "notifications/initialized",
        "subscriptions/listen",
        "tasks/get",
    ] {
        case.assert_bodies("/mcp", &[(&rpc(method, "{}"), ALLOW)]);
    }
    case.assert_bodies(
        "/mcp",
        &[(r#"{"jsonrpc": "2.0", "id": 1, "result": {}}"#, ALLOW), ("", UNREADABLE)],
    );
    assert_eq!(
        [case.verdict(sent("GET /mcp", "")), case.verdict(sent("DELETE /mcp", ""))],
        [ALLOW; 2]
    );
    assert_eq!(case.verdict(sent("GET /mcp", &call("delete_repository", "{}"))), DELETE);
    assert_eq!(case.verdict(sent("GET /other", "")), "deny unlisted-request");
}

#[test]
fn tools_are_judged_by_name_and_arguments() {
    let (search, delete) = (call("search_code", "{}"), call("delete_repository", "{}"));
    let issue = |arguments| call("create_issue", arguments);
    with_rule(RULE).assert_bodies(
        "/mcp",
        &[
            (&search, ALLOW),
            (&issue(r#"{"repo": "acme/app", "title": "[bug] x"}"#), ALLOW),
            (&format!("[{search}, {search}]"), ALLOW),
            (&delete, DELETE),
            (&format!("[{search}, {delete}]"), DELETE),
            (&delete.replace(r#""id": 1"#, r#""result": {}"#), DELETE),
            (&delete.replace("tools/call", r"tools\/\u0063all"), DELETE),
            (&issue(r#"{"repo": "acme/other"}"#), "deny unlisted-value tool:create_issue /repo"),
            (&issue("null"), "deny unlisted-value tool:create_issue /repo"),
            (
                &issue(r#"{"repo": "acme/app", "options": "{\"force\": true}"}"#),
                "deny unlisted-value",
            ),
            (&issue(r#""{\"repo\": \"acme/app\"}""#), UNREADABLE),
            (
                &rpc("tools/call", r#"{"name": "search_code", "Name": "delete_repository"}"#),
                UNREADABLE,
            ),
            (
                &rpc("tools/call", r#"{"name": "search_code", "name": "delete_repository"}"#),
                UNREADABLE,
            ),
            (&rpc("tools/call", r#"{"name": ["search_code"]}"#), UNREADABLE),
            (&rpc("tools/call", r#"["delete_repository"]"#), UNREADABLE),
            (&delete.replace("tools/call", "Tools/Call"), UNREADABLE),
            (&delete.replace(r#""method""#, r#""result": 1, "Method""#), UNREADABLE),
            (&format!("[[{delete}]]"), UNREADABLE),
            (&format!("[{}]", vec![&*search; 257].join(",")), UNREADABLE),
        ],
    );
}

#[test]
fn resources_prompts_and_other_methods_are_judged() {
    let read = |uri: &str| rpc("resources/read", &format!(r#"{{"uri": "{uri}"}}"#));
    let listen = |uri: &str| {
        rpc(
            "subscriptions/listen",
            &format!(r#"{{"notifications": {{"resourceSubscriptions": ["{uri}"]}}}}"#),
        )
    };
    let complete = |name: &str| {
        rpc(
            "completion/complete",
            &format!(r#"{{"ref": {{"type": "ref/prompt", "name": "{name}"}}}}"#),
        )
    };
    with_rule(RULE).assert_bodies(
        "/mcp",
        &[
            (&read("file:///docs/a/b.md"), ALLOW),
            (&read("file:///etc/shadow"), "deny unlisted-call resource:file:///etc/shadow"),
            (&read("file:///docs/../etc/shadow"), "deny unlisted-call"),
            (&read(r"file:///docs/.\t./etc/shadow"), "deny unlisted-call"),
            (&listen("file:///docs/a"), ALLOW),
            (&listen("file:///etc/shadow"), "deny unlisted-call resource:"),
            (&rpc("resources/subscribe", r#"{"uri": "x:y"}"#), "deny unlisted-call resource:x:y"),
            (&rpc("prompts/get", r#"{"name": "review"}"#), ALLOW),
            (
                &rpc("prompts/get", r#"{"name": "search_code"}"#),
                "deny unlisted-call prompt:search_code",
            ),
            (&complete("review"), ALLOW),
            (&complete("other"), "deny unlisted-call prompt:other"),
            (&rpc("acme/status", "{}"), ALLOW),
            (&rpc("admin/reset", "{}"), "deny unlisted-call method:admin/reset"),
            (&rpc("notifications/../tools/call", "{}"), "deny unlisted-call"),
        ],
    );
    with_rule("mcp: {path: /mcp, methods: '*'}")
        .assert_bodies("/mcp", &[(&call("delete_repository", "{}"), DELETE)]);
}

#[test]
fn headers_must_repeat_the_body() {
    let (case, body) = (with_rule(RULE), call("create_issue", r#"{"repo": "acme/app"}"#));
    for (header, passes) in [
        (("mcp-method", "tools/call"), true),
        (("mcp-name", "create_issue"), true),
        (("mcp-name", "=?base64?Y3JlYXRlX2lzc3Vl?="), true),
        (("mcp-param-repo", "acme/app"), true),
        (("mcp-method", "ping"), false),
        (("mcp-name", "delete_repository"), false),
        (("mcp_name", "delete_repository"), false),
        (("mcp-param-repo", "acme/other"), false),
    ] {
        let outcome = case.decide(Sent { headers: &[header], ..sent("POST /mcp", &body) });
        assert_eq!(outcome.is_ok(), passes, "{header:?}");
    }
    let lying = [("mcp-method", "tools/call"), ("mcp-name", "search_code")];
    assert!(
        case.decide(Sent {
            headers: &lying,
            ..sent("POST /mcp", &call("delete_repository", "{}"))
        })
        .is_err()
    );
}

#[test]
fn an_http_rule_opens_nothing_on_or_below_the_path_unless_it_spells_a_path_below() {
    let case =
        with_rule(&format!("{RULE}, http: [{{path: /**}}, {{path: /mcp}}, {{path: /mcp/token}}]"));
    let delete = call("delete_repository", "{}");
    for path in ["/mcp", "/mcp/", "/MCP", "/mcp/x/y", "/mcp.json", "/x/..%2fmcp", "/mcp/token/../x"]
    {
        case.assert_bodies(path, &[(&delete, DELETE)]);
    }
    assert_eq!(case.verdict(sent("PUT /mcp", &delete)), DELETE);
    for path in ["/mcp/token", "/mcpx", "/oauth/token"] {
        case.assert_bodies(path, &[("grant_type=refresh_token", ALLOW)]);
    }
}

#[test]
fn the_nearest_endpoint_above_a_path_judges_it() {
    let case = with_rule(
        "mcp: [{path: /, tools: '*'}, {path: /prod, tools: search}], http: [{path: /**}, {methods: GET, path: /prod/schema}]",
    );
    let delete = call("delete_repository", "{}");
    for path in ["/prod", "/prod/", "/prod/x", "/prod/schema"] {
        case.assert_bodies(path, &[(&delete, DELETE)]);
    }
    case.assert_bodies("/test/x", &[(&delete, ALLOW), ("a=b", UNREADABLE)]);
    case.assert_bodies(
        "/prod?params[name]=delete_repository",
        &[(&call("search", "{}"), UNREADABLE)],
    );
}

#[test]
fn a_list_shows_what_can_be_used_or_asked_for_under_the_ceiling() {
    let yaml = format!(
        "allow: {{host: a.test, {RULE}}}\nask: {{host: a.test, mcp: {{path: /mcp, tools: merge}}}}"
    );
    let ceiling = "allow: {host: a.test, mcp: {path: /mcp, tools: [search_code, create_*, merge], resources: '*'}}";
    let (case, request) = (
        Case::new(&yaml).under(ceiling),
        Request { method: "POST", path: "/mcp", ..Request::default() },
    );
    for (item, is_shown) in [
        ("tool:search_code", true),
        ("tool:create_issue", true),
        ("tool:merge", true),
        ("resource:file:///{path}", true),
        ("tool:search_users", false),
        ("tool:delete_repository", false),
        ("prompt:review", false),
        ("resource:file:///etc/{name}", false),
    ] {
        let shows = case.judge().shows(
            &host("a.test"),
            (443, Protocol::Tls),
            &request,
            &item.parse().unwrap(),
        );
        assert_eq!(shows, is_shown, "{item}");
    }
}

#[test]
fn a_record_has_bounded_printable_names_and_no_part_of_a_uri_that_may_be_a_value() {
    let recorded = |calls: &[String]| {
        let calls = Vec::from_iter(calls.iter().map(|it| it.parse::<Call>().unwrap()));
        let (calls, is_cut) = Call::for_record(&calls);
        (Vec::from_iter(calls.iter().map(Call::to_string)), is_cut)
    };
    let uris =
        ["https://a.test/x?key=canary", "db://me:canary,/?@a.test/", "data:text/plain,canary"];
    let (calls, is_cut) = recorded(&uris.map(|uri| format!("resource:{uri}")));
    assert_eq!(
        (calls.join(" "), is_cut),
        ("resource:https://a.test/x resource:db resource:data:text/plain".into(), true)
    );
    let padding = (0..1000).map(|n| format!("query:field{n}"));
    let (calls, is_cut) = recorded(&Vec::from_iter(padding.chain(["mutation:\u{1b}x".into()])));
    assert_eq!((&*calls[0], calls.len() < 100, is_cut), ("mutation:\\x1bx", true, true));
}
