//! The reader that all three kinds of rule share.

use super::*;

fn lenient() -> Case {
    with_rule("http: {json: {/x: {not: y}}}")
}

#[test]
fn what_two_servers_could_read_differently_is_refused() {
    let many = String::from_iter((0..50).map(|n| format!("\"k{n}\":0,")));
    let repeats = "deny unreadable-body it repeats a key";
    lenient().assert_bodies(
        "/",
        &[
            (r#"{"a": {"b": [{"a": 1}, {"a": 2}]}, "b": "é\n", "c_d": 1e3, "cd": null}"#, ALLOW),
            ("\u{feff} {}\n", ALLOW),
            ("", ALLOW),
            (r#"{"a": 1, "a": 1}"#, repeats),
            (r#"{"a": [{"deep": {"b": 1, "\u0062": 2}}]}"#, repeats),
            (r#"{"name": 1, "Name": 2}"#, repeats),
            (r#"{"tools": 1, "tool\u017f": 2}"#, repeats),
            (r#"{"kind": 1, "\u212aind": 2}"#, repeats),
            (&format!("{{{many}\"K7\":0}}"), repeats),
            (r#"{"x\u0000": "y"}"#, "deny unreadable-body it has a key with a NUL"),
            (r#"{"x\ud800": "y"}"#, UNREADABLE),
            (r#"{} {"x": "y"}"#, UNREADABLE),
            (r#"{"a": 1, /* */ "x": "y"}"#, UNREADABLE),
            (r#"{"a": NaN}"#, UNREADABLE),
            (r#""{\"x\": \"y\"}""#, UNREADABLE),
            ("x=y", UNREADABLE),
            (&("[".repeat(200) + &"]".repeat(200)), UNREADABLE),
            (&format!("[{}0]", "0,".repeat(1 << 20)), "deny unreadable-body it has more than"),
        ],
    );
    let utf16 = Vec::from_iter(r#"{"x":"y"}"#.encode_utf16().flat_map(u16::to_le_bytes));
    for bytes in [&utf16[..], b"{\"\xc1\xb8\": \"y\"}"] {
        assert!(lenient().verdict(sent("POST /", bytes)).starts_with(UNREADABLE));
    }
}

#[test]
fn a_body_is_judged_whatever_its_type_and_refused_if_that_gives_it_a_second_meaning() {
    let form = "application/x-www-form-urlencoded";
    for (kind, body, expected) in [
        ("Application/JSON; Charset=\"UTF-8\"", r#"{"x": "y"}"#, "deny unlisted-value /x"),
        ("text/plain", r#"{"x": "y"}"#, "deny unlisted-value /x"),
        ("image/png", r#"{"x": "y"}"#, "deny unlisted-value /x"),
        ("image/png", r#"{"x": "z"}"#, ALLOW),
        (form, r#"{"x": "y"}"#, "deny unlisted-value /x"),
        (form, r#"{"x": "this & that", "z": "a=b"}"#, ALLOW),
        (form, r#"{"a": "&x=y&"}"#, "deny unreadable-body it could be read as a form"),
        ("", r#"{"a": "&x=y&"}"#, "deny unreadable-body it could be read as a form"),
        ("application/json", r#"{"a": "&x=y&"}"#, ALLOW),
        // Express decodes this to a second key.
        ("application/json; charset=utf-7", r#"{"a": "+ACI-,+ACI-x+ACI-:+ACI-y"}"#, UNREADABLE),
        ("multipart/form-data; boundary=a", "{}", "deny unreadable-body it is multipart"),
    ] {
        let verdict =
            lenient().verdict(Sent { headers: &[("content-type", kind)], ..sent("POST /", body) });
        assert!(verdict.starts_with(expected), "{kind} {body}: {verdict}");
    }
}

#[test]
fn a_type_that_a_proxy_would_drop_counts_as_none() {
    let (json, request) = ("application/json", sent("POST /", r#"{"a": "&x=y&"}"#));
    for headers in
        [&[("content_type", json)][..], &[("content-type", json), ("connection", "Content-Type")]]
    {
        assert!(
            lenient().verdict(Sent { headers, ..request }).starts_with(UNREADABLE),
            "{headers:?}"
        );
    }
}

#[test]
fn no_cause_quotes_the_body() {
    let case = with_rule("mcp: {path: /m}, graphql: {path: /g, query: a}");
    for body in [
        r#"{"canary": 1, "canary": 2}"#,
        r#"{"a": canary}"#,
        r#"{"canary": 1}"#,
        r#"{"query": "{ a(b: canary canary) }"}"#,
        r#"{"query": "{ ...canary }"}"#,
        r#"{"jsonrpc": "canary"}"#,
    ] {
        for line in ["POST /m", "POST /g"] {
            let verdict = case.verdict(sent(line, body));
            assert!(verdict.starts_with(UNREADABLE) && !verdict.contains("canary"), "{verdict}");
        }
    }
}

#[test]
fn a_body_that_was_not_read_is_refused() {
    for lists in
        ["http: {json: {/x: {not: y}}}", "mcp: {path: /p}", "graphql: {path: /p, query: '*'}"]
    {
        let refusal = with_rule(lists).request_decision("GET /p").unwrap_err();
        assert_eq!(words(Err(refusal)), UNREADABLE);
    }
}
