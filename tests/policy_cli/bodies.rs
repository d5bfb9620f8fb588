//! `explain`, `test` and `diff` on policies with `json`, `mcp` and `graphql` rules.

use super::Folder;

const POLICY: &str = "allow:
  - host: a.test
    mcp:
      - path: /mcp
        tools: [search_*, {name: create_issue, arguments: {/repo: acme/app}}]
    graphql: [{path: /graphql, query: '*', mutation: [addComment]}]
    http:
      - {methods: [POST], path: /v1, json: {/model: small-*, /tools/*/type: {not: [web_*]}}}
";

#[test]
fn explain_judges_a_call_or_a_body() {
    let folder = Folder::with(&[("p.yaml", POLICY), ("body.json", r#"{"model": "small-1"}"#)]);
    for (args, status, words) in [
        ("a.test/mcp --call tool:search_code", 0, "for:  POST /mcp\n"),
        (
            "a.test/mcp --call tool:drop",
            1,
            r#"'{host: a.test, mcp: [{path: "/mcp", tools: ["drop"]}]}'"#,
        ),
        ("a.test/mcp --call tool:create_issue", 1, "call: tool:create_issue\n  at:   /repo\n"),
        (r#"a.test/mcp --call tool:create_issue --arguments {"repo":"acme/app"}"#, 0, "[rule]"),
        ("a.test/mcp --call mutation:addComment", 1, "[unreadable-body]"),
        (r#"a.test/graphql --body {"query":"mutation{a:drop}"}"#, 1, "call: mutation:drop\n"),
        ("a.test/graphql?query={viewer}", 0, "for:  GET /graphql\n"),
        ("a.test/v1 --body @body.json", 0, "[rule]"),
        (r#"a.test/v1 --body {"model":1,"Model":2}"#, 1, "body: it repeats a key"),
        ("a.test/v1 --body {} --json", 1, r#""pointer":"/model""#),
    ] {
        folder.assert_explains(args, status, words);
    }
}

#[test]
fn tests_name_calls_and_bodies() {
    let tests = r#"tests:
  - {allow: https://a.test/mcp, call: tool:create_issue, arguments: {repo: acme/app}}
  - {deny: https://a.test/graphql, call: mutation:drop}
  - {allow: https://a.test/v1, body: '{"model": "small-1"}'}
  - {allow: https://a.test/v1, body: {model: small-1, tools: [{type: web_fetch}]}}
"#;
    let output = Folder::with(&[("p.yaml", &format!("{POLICY}{tests}"))]).policy("test p.yaml");
    assert!(output.stdout.contains("  at:   /tools/*/type\n"), "{}", output.stdout);
    assert!(output.stdout.ends_with("3 passed, 1 failed\n"), "{}", output.stdout);
}

#[test]
fn diff_gives_an_example_of_each_widening_and_none_of_a_narrowing() {
    for (from, to, example) in [
        ("search_*,", "search_*, drop,", "POST /mcp tool:drop"),
        (
            "/repo: acme/app",
            "/repo: acme/*",
            r#"POST /mcp tool:create_issue with {"repo":"acme/x"}"#,
        ),
        ("[addComment]", "[add*]", "POST /graphql mutation:addx"),
        (
            "[web_*]",
            "[web_fetch]",
            r#"POST /v1 with {"model":"small-x","tools":[{"type":"web_x"}]}"#,
        ),
        (", json: {/model: small-*, /tools/*/type: {not: [web_*]}}", "", "POST /v1"),
    ] {
        let folder = Folder::with(&[("old.yaml", POLICY), ("new.yaml", &POLICY.replace(from, to))]);
        let (wider, narrower) =
            (folder.policy("diff old.yaml new.yaml"), folder.policy("diff new.yaml old.yaml"));
        assert!(
            wider.stdout.contains(example) && !wider.stdout.contains("undecided"),
            "{}",
            wider.stdout
        );
        assert_eq!((wider.status, narrower.status), (1, 0), "{}", narrower.stdout);
    }
}
