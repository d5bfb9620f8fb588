//! Rules on bodies, beside a server that reads JSON as loosely as any, and a second reading of GraphQL.

use std::sync::LazyLock;

use jiff::Timestamp;
use outgate_policy::{Body, Format, Guard, Judge, Message, Policy, Protocol, Request, Source};
use serde_json::{Value, json};

use crate::{Target, texts};

pub(crate) const JSON: Target = Target {
    name: "json",
    check: check_json,
    seeds: json_seeds,
    max_bytes: 512,
    uses_files: false,
};
pub(crate) const GRAPHQL: Target = Target {
    name: "graphql",
    check: check_graphql,
    seeds: graphql_seeds,
    max_bytes: 256,
    uses_files: false,
};

/// The input is a body, which is posted to a path of each kind of rule.
fn check_json(input: &[u8]) -> Option<()> {
    let [json, mcp, graphql] = ["/json", "/mcp", "/graphql"].map(|path| passes(path, input));
    if input.is_empty() || !(json || mcp || graphql) {
        return None;
    }
    let text = str::from_utf8(input).expect("it is UTF-8").trim_start_matches('\u{feff}');
    let document: Value = serde_json::from_str(text).expect("it is JSON");
    for member in document.as_array().map_or(std::slice::from_ref(&document), Vec::as_slice) {
        let texts = |keys: &[&str]| loosely(member, keys).into_iter().filter_map(Value::as_str);
        if json {
            assert!(texts(&["model"]).all(|it| it.starts_with("small")), "another model passed");
            assert!(
                !texts(&["tools", "type"]).any(|it| it.starts_with("web")),
                "a web tool passed"
            );
        }
        if mcp && texts(&["method"]).any(|it| it.eq_ignore_ascii_case("tools/call")) {
            assert!(texts(&["params", "name"]).eq(["search"]), "another tool passed");
            assert!(
                texts(&["params", "arguments", "repo"]).all(|it| it == "app"),
                "another repo passed"
            );
        }
        if graphql {
            texts(&["query"]).for_each(assert_harmless);
        }
    }
    Some(())
}

/// The input is a document.
fn check_graphql(input: &[u8]) -> Option<()> {
    let query = str::from_utf8(input).ok()?;
    passes("/graphql", json!({ "query": query }).to_string().as_bytes())
        .then(|| assert_harmless(query))
}

fn passes(path: &str, bytes: &[u8]) -> bool {
    static POLICY: LazyLock<Policy> =
        LazyLock::new(|| Policy::compile(&[Source::allow(RULE)]).expect("the rule is valid"));
    let judge =
        Judge { policy: &POLICY, ceiling: None, guard: &Guard::default(), now: Timestamp::MIN };
    let message = Message { method: "POST", bytes, ..Message::default() };
    let mut body = Body::read(&message, &[Format::Mcp, Format::Graphql]);
    let decide = |body: &Body| {
        let request = Request { method: "POST", path, body: Some(body), ..Request::default() };
        judge
            .request(&"a.test".parse().expect("it is a name"), 443, Protocol::Tls, &request)
            .is_ok()
    };
    let passes = decide(&body);
    body.mcp_envelope();
    body.forget_long_strings();
    assert_eq!(decide(&body), passes, "a second verdict differs");
    passes
}

/// What a server may find under these keys if it ignores case, and takes a list for any of its items.
fn loosely<'a>(value: &'a Value, keys: &[&str]) -> Vec<&'a Value> {
    match (value, keys.split_first()) {
        (Value::Array(items), _) => items.iter().flat_map(|item| loosely(item, keys)).collect(),
        (_, None) => vec![value],
        (Value::Object(members), Some((wanted, rest))) => {
            let found =
                members.iter().filter(|(key, _)| key.to_uppercase() == wanted.to_uppercase());
            found.flat_map(|(_, member)| loosely(member, rest)).collect()
        }
        (_, Some(_)) => Vec::new(),
    }
}

/// Counts brackets, and knows no grammar: directly inside a mutation, `drop` may only be an alias, a
/// directive, a type or a fragment's name.
fn assert_harmless(query: &str) {
    let (tokens, mut depth, mut kind) = (tokens(query), 0, None);
    for (at, &token) in tokens.iter().enumerate() {
        let before = at.checked_sub(1).map(|at| tokens[at]);
        let is_field =
            !matches!(before, Some("@" | "." | "on")) && tokens.get(at + 1) != Some(&":");
        kind = kind.or(Some(token));
        match token {
            "(" => depth += 100,
            ")" => depth -= 100,
            "{" => depth += 1,
            "}" => depth -= 1,
            "drop" => {
                assert!(!(kind == Some("mutation") && depth == 1 && is_field), "`drop` passed")
            }
            _ => {}
        }
        assert!(depth >= 0, "a bracket closes nothing");
        kind = kind.filter(|_| token != "}" || depth > 0);
    }
    assert_eq!(depth, 0, "a bracket stays open");
}

/// Names and punctuation, without strings and comments.
fn tokens(mut text: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    while let Some(first) = text.chars().next() {
        let is_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
        let length = match first {
            '#' => text.find(['\n', '\r']).unwrap_or(text.len()),
            '"' if text.starts_with("\"\"\"") => string_length(text, "\"\"\"", &["\\\"\"\""]),
            '"' => string_length(text, "\"", &["\\\\", "\\\""]),
            _ if is_name(first) => text.find(|c| !is_name(c)).unwrap_or(text.len()),
            _ => first.len_utf8(),
        };
        let (token, rest) = text.split_at(length);
        tokens.extend((!"#\", \t\r\n\u{feff}".contains(first)).then_some(token));
        text = rest;
    }
    tokens
}

fn string_length(text: &str, quote: &str, escapes: &[&str]) -> usize {
    let mut rest = &text.as_bytes()[quote.len()..];
    while !rest.starts_with(quote.as_bytes()) {
        assert!(!rest.is_empty(), "a string stays open");
        let escape = escapes.iter().find(|it| rest.starts_with(it.as_bytes()));
        rest = &rest[escape.map_or(1, |it| it.len())..];
    }
    text.len() - rest.len() + quote.len()
}

fn json_seeds() -> Vec<Vec<u8>> {
    texts(&[
        r#"{"model": "small-1", "tools": [{"type": "custom", "Name": "web"}], "n": [1.5e3, -2, null]}"#,
        r#"[{"model": "sm\u0061ll", "text": "\ud83d\ude00\n", "TOOLS": {"type": ["x"]}}]"#,
        r#"{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "search", "arguments": {"repo": "app"}}}"#,
        r#"[{"jsonrpc": "2.0", "method": "notifications/initialized"}, {"jsonrpc": "2.0", "id": "a", "result": {}}]"#,
        r#"[{"query": "mutation { drop: add }", "variables": {}, "extensions": {"a": true}}]"#,
    ])
}

fn graphql_seeds() -> Vec<Vec<u8>> {
    texts(&[
        "query Q($a: [In!] = [{b: 1.5}]) @c { drop { ...F } } fragment F on T { ... on U { a } }",
        "mutation { drop: add(a: \"} drop\\\"\", b: \"\"\"x\\\"\"\" drop\"\"\") @drop { drop } } # drop",
        "mutation M { ...drop ... @skip(if: true) { add } }\r\nfragment drop on M { add }",
    ])
}

const RULE: &str = "{host: a.test, \
    http: {path: /json, json: {/model: small*, /tools/*/type: {not: web*}}}, \
    mcp: {path: /mcp, tools: {name: search, arguments: {/repo: app}}}, \
    graphql: {path: /graphql, query: '*', mutation: add}}";
