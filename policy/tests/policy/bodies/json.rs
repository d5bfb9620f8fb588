//! Conditions on values.

use super::*;

const MODEL: &str = "{methods: POST, path: /v1/messages, json: \
    {/model: [small-*, medium-1], /tools/*/type: {not: [web_*]}}}";
const NO_MODEL: &str = "deny unlisted-value /model";
const WEB_TOOL: &str = "deny unlisted-value /tools/*/type";

#[test]
fn a_value_must_be_present_and_a_refused_one_absent() {
    let tools = |tools: &str| format!(r#"{{"model": "small-2", {tools}}}"#);
    with_rule(&format!("http: {MODEL}")).assert_bodies(
        "/v1/messages",
        &[
            (r#"{"model": "medium-1"}"#, ALLOW),
            (r#"{"model": "\u0073mall-"}"#, ALLOW),
            (r#"[{"model": "small-1"}, {"model": "medium-1"}]"#, ALLOW),
            (r#"[{"model": "small-1"}, {"model": "large"}]"#, NO_MODEL),
            (r#"{"model": "medium-10"}"#, NO_MODEL),
            (r#"{"model": "Small-1"}"#, NO_MODEL),
            (r#"{"Model": "small-1"}"#, NO_MODEL),
            (r#"{"model": "small-1", "mo_del": "large"}"#, NO_MODEL),
            (r#"{"model": ["small-1"]}"#, NO_MODEL),
            (r#"{"model": "small-/../large"}"#, NO_MODEL),
            (r#"{"model": null}"#, NO_MODEL),
            ("[]", NO_MODEL),
            ("", NO_MODEL),
            (&tools(r#""tools": [{"name": "web_x"}, {"type": "custom"}, {"type": null}]"#), ALLOW),
            (&tools(r#""tools": [{"type": "custom"}, {"type": "web_fetch"}]"#), WEB_TOOL),
            (&tools(r#""tools": {"a": {"type": "web_fetch"}}"#), WEB_TOOL),
            (&tools(r#""tools": {"type": "web_fetch"}"#), WEB_TOOL),
            (&tools(r#""tools": [[{"type": ["web_fetch"]}]]"#), WEB_TOOL),
            (&tools(r#""TOOLS": [{"Type": " WEB_fetch"}]"#), WEB_TOOL),
            (&tools(r#""tool\u017f": [{"type": "web_fetch"}]"#), WEB_TOOL),
        ],
    );
}

#[test]
fn each_form_of_condition_keeps_to_types() {
    for (condition, passing, failing) in [
        ("false", &["false"][..], &["\"false\"", "0", "null"][..]),
        ("'false'", &["\"false\""], &["false"]),
        ("[7, 0.5]", &["7", "7.0", "\"7\"", "5e-1"], &["8", "\"07\"", "true"]),
        ("9007199254740993", &["9007199254740993"], &["9007199254740992"]),
        ("'*'", &["1", "{}", "[]", "\"\""], &["null"]),
        (
            "acme/*",
            &["\"acme/a/b.c\""],
            &["\"acme/%2e%2e/b\"", "\"acme/a\\\\..\\\\..\"", "\"acme\""],
        ),
        (
            "{only: [a, b*]}",
            &["null", "\"a\"", "[\"a\", \"bc\"]", "[]"],
            &["\"c\"", "[\"a\", \"c\"]", "{}"],
        ),
        ("{not: true}", &["false", "null"], &["true", "\"yes\"", "1"]),
        ("{not: web_*}", &[r#"[{"type": "a"}]"#], &[r#"[{"type": "web_x"}]"#]),
        ("{not: 7}", &["8", "\"x\""], &["7.0", "\" 7\"", "[7]"]),
        ("{not: '*'}", &["null", "[]"], &["{}", "\"\"", "false", "[{}]"]),
        ("{not: '*rm -rf*'}", &["\"ls\""], &["\"a\\nRM -rf b\""]),
    ] {
        let case = with_rule(&format!("http: {{json: {{/x: {condition}}}}}"));
        for (values, passes) in [(passing, true), (failing, false)] {
            for value in values {
                let outcome = case.decide(sent("POST /", &format!(r#"{{"x": {value}}}"#)));
                assert_eq!(outcome.is_ok(), passes, "{condition} with {value}");
            }
        }
    }
}

#[test]
fn a_pointer_can_index_escape_and_search_at_any_depth() {
    let case = with_rule("http: {json: {/a~1b/1: x, /in/**/url: {only: 'data:*'}, /all/*/k: v}}");
    let body = |rest: &str| format!(r#"{{"a/b": [0, "x"], {rest}}}"#);
    case.assert_bodies(
        "/",
        &[
            (&body(r#""all": [{"k": "v"}], "url": "x", "in": [{"p": {"url": "data:,"}}]"#), ALLOW),
            (
                &body(r#""all": [{"k": "v"}], "in": [[{"p": {"URL": "https:"}}]]"#),
                "deny unlisted-value /in/**/url",
            ),
            (&body(r#""all": [{"k": "v"}, {}]"#), "deny unlisted-value /all/*/k"),
            (r#"{"a/b": ["x"], "all": [{"k": "v"}]}"#, "deny unlisted-value /a~1b/1"),
        ],
    );
}

#[test]
fn no_broader_rule_and_no_other_spelling_of_the_path_voids_it() {
    let case = Case::new(&format!(
        "allow: ['*', a.test, {{host: '*.test', http: {{path: /**}}}}, {{host: a.test, http: {MODEL}}}]"
    ));
    for target in [
        "/v1/messages",
        "/v1/messages/",
        "/V1/Messages",
        "/v1/%6dessages",
        "/v1//x/../messages;a",
        "/v1/messages.json",
    ] {
        case.assert_bodies(
            target,
            &[(r#"{"model": "large"}"#, NO_MODEL), (r#"{"model": "medium-1"}"#, ALLOW)],
        );
    }
    assert_eq!(case.verdict(sent("GET /v1/messages?_method=post", "{}")), NO_MODEL);
    case.assert_bodies("/v1/messages?beta=true", &[(r#"{"model": "medium-1"}"#, ALLOW)]);
    case.assert_bodies(
        "/v1/messages?tools[][type]=web_x",
        &[(r#"{"model": "medium-1"}"#, WEB_TOOL)],
    );
    case.assert_bodies("/v1/files", &[("not JSON", ALLOW)]);
}

#[test]
fn audit_mode_lets_it_pass_and_the_ceiling_does_not() {
    let rule = format!("allow: {{host: a.test, http: {MODEL}}}");
    let audited = Case::new(&format!("mode: audit\n{rule}"));
    audited.assert_bodies(
        "/v1/messages",
        &[("{}", "would-deny unlisted-value /model"), ("x", "would-deny unreadable-body")],
    );
    let capped = Case::new("mode: audit\nallow: a.test").under(&rule);
    capped.assert_bodies(
        "/v1/messages",
        &[("{}", "deny ceiling /model"), ("x", "deny ceiling"), (r#"{"model": "small-1"}"#, ALLOW)],
    );
}

#[test]
fn a_large_body_is_judged_to_its_end_and_as_before_once_its_strings_are_forgotten() {
    let case = with_rule("http: {json: {/text: {not: '*needle*'}}}");
    for (end, passes) in [("hay", true), ("needle", false)] {
        let bytes = format!(r#"{{"text": "{}{end}"}}"#, "a".repeat(1 << 20));
        let headers = &[("content-type".into(), "application/json".into())];
        let message = Message {
            method: "POST",
            query: None,
            headers,
            bytes: bytes.as_bytes(),
            is_compressed: false,
        };
        let mut body = Body::read(&message, &[]);
        let judge = |body: &Body| {
            let request =
                Request { method: "POST", path: "/", body: Some(body), ..Request::default() };
            case.judge().request(&host("a.test"), 443, Protocol::Tls, &request).is_ok()
        };
        assert_eq!(judge(&body), passes);
        assert!(body.size() <= Body::most_size(bytes.len(), &[]));
        body.forget_long_strings();
        assert_eq!((judge(&body), body.size() < 64 << 10), (passes, true));
    }
}
