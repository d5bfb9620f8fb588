//! What each policy tool makes of `ask`.

use outgate_policy::{Policy, Source};
use serde_json::{Value, json};

use crate::Folder;
use crate::history::{archived, ask as run, compile, journal, json_of};

#[test]
fn diff_names_each_step_and_fails_on_each_widening() {
    let [get, post, both] = ["GET", "POST", "[GET, POST]"]
        .map(|methods| format!("{{host: a.test, http: {{methods: {methods}}}}}"));
    let (read, asks_to_write) = (format!("allow: {get}"), format!("{{allow: {get}, ask: {post}}}"));
    let posts =
        |list, path| format!("{list}: {{host: a.test, http: {{methods: POST, path: {path}}}}}");
    for (old, new, expected) in [
        ("", "ask: a.test:22", &["a.test deny ask"][..]),
        ("ask: a.test:22", "allow: a.test:22", &["a.test ask allow"]),
        ("ask: a.test:22", "{ask: a.test:22, allow: a.test:22}", &["a.test ask allow"]),
        ("ask: a.test", "allow: '*.test'", &["*.test ask allow", "*.test deny allow"]),
        ("ask: a.test:22", "allow: a.test:22-23", &["a.test ask allow", "a.test deny allow"]),
        ("allow: a.test", "{allow: a.test, ask: '*.test'}", &["*.test deny ask"]),
        ("{ask: '*.test', deny: a.test}", "ask: '*.test'", &["a.test deny ask"]),
        ("ask: 11.0.0.0/8:22", "{ask: 11.0.0.0/8:22, allow: 11.0.0.1:22}", &["11.0.0.1 ask allow"]),
        (
            "allow: a.test",
            "{allow: a.test, ask: {host: a.test, private: 10.2.0.0/16}}",
            &["a.test deny ask"],
        ),
        (&read, &asks_to_write, &["a.test deny ask"]),
        (&asks_to_write, &format!("allow: {both}"), &["a.test ask allow"]),
        (&posts("ask", "/x"), &posts("allow", "/*"), &["a.test ask allow", "a.test deny allow"]),
        ("", "ask: 'peer:db:5432'", &["peer:db deny ask"]),
        (
            "ask: 'peer:db:22'",
            "allow: 'peer:db:22-23'",
            &["peer:db deny allow", "peer:db ask allow"],
        ),
    ] {
        let folder = Folder::with(&[("old.yaml", old), ("new.yaml", new)]);
        let steps = |args, list: &str, other: &str| {
            let output = folder.policy(args);
            let report: Value = output.stdout.parse().expect(&output.stderr);
            assert_eq!(report[other], json!([]), "{old} to {new}");
            let words = |it: &Value| {
                ["target", "strict", "loose"].map(|key| it[key].as_str().unwrap()).join(" ")
            };
            (output.status, Vec::from_iter(report[list].as_array().unwrap().iter().map(words)))
        };
        let expected = Vec::from_iter(expected.iter().map(ToString::to_string));
        let wider = steps("diff old.yaml new.yaml --json", "wider", "narrower");
        assert_eq!(wider, (1, expected.clone()), "{old} to {new}");
        assert_eq!(steps("diff new.yaml old.yaml --json", "narrower", "wider"), (0, expected));
    }
}

#[test]
fn diff_says_who_asks_and_finds_no_change_in_an_entry_that_never_asks() {
    let folder = Folder::with(&[
        ("old.yaml", "allow: [a.test, c.test]"),
        ("new.yaml", "allow: [a.test]\nask: [b.test:22, c.test]"),
        ("idle.yaml", "allow: [a.test, c.test]\nask: [a.test, {host: c.test, http: {path: /x}}]"),
    ]);
    let expected = "Allows more (1):\n+ b.test on tcp 22: deny -> ask\n    e.g. b.test:22 (tcp)\n    \
        asked about by new.yaml:2\n\nAllows less (1):\n- c.test on tls 443, http 80: allow -> ask\n    \
        e.g. c.test:443 (tls)\n    was allowed by old.yaml:1\n\n\
        The new policy allows more, once a person approves.\n";
    assert_eq!(folder.policy("diff old.yaml new.yaml").stdout, expected);
    assert_eq!(folder.policy("diff old.yaml idle.yaml").stdout, "The policies allow the same.\n");
}

#[test]
fn explain_shows_the_entry_and_the_rule_that_approval_adds() {
    let folder = Folder::with(&[("p.yaml", POLICY), ("cap.yaml", "allow: [a.example.org]")]);
    let expected = "ask b.example.org:443 (tls): a person is asked before it is used [ask]\n  \
        rule: *.example.org\n  from: p.yaml:4\n  why:  Mirrors\n  approval adds: b.example.org:443\n";
    assert_eq!(folder.policy("explain --policy p.yaml b.example.org").stdout, expected);

    for (args, verdict, is_asked) in [
        ("a.example.org", "allow", false),
        ("ads.example.org", "deny", false),
        ("b.example.org:22", "deny", false),
        ("b.example.org --ceiling cap.yaml", "deny", false),
        ("b.example.org --resolves-to 10.0.0.1", "deny", false),
        ("b.example.org --mode audit", "would-deny", false),
        ("http://b.example.org/page", "ask", true),
        ("11.0.0.1:22", "ask", true),
        ("peer:db:5432", "ask", true),
        ("https://api.test/v1", "allow", false),
        ("--method POST https://api.test/v1", "ask", true),
        ("--method DELETE https://api.test/v1", "deny", false),
        ("--push refs/heads/fix https://git.test/app.git", "ask", true),
        ("git.test", "ask", false),
    ] {
        let output = folder.policy(&format!("explain --json --policy p.yaml {args}"));
        let answer: Value = output.stdout.parse().expect(&output.stderr);
        let (status, adds) =
            (i32::from(["deny", "ask"].contains(&verdict)), answer["approval_adds"].as_str());
        assert_eq!(
            (output.status, &answer["verdict"], adds.is_some()),
            (status, &json!(verdict), is_asked),
            "{args}"
        );
        if let Some(rule) = adds {
            folder.write("more.yaml", format!("allow:\n  - {rule}"));
            let approved = format!("explain --policy p.yaml --policy more.yaml {args}");
            assert_eq!(folder.policy(&approved).status, 0, "{rule}");
        }
    }
}

#[test]
fn what_is_asked_about_satisfies_only_an_ask_and_is_counted() {
    let tests = "tests:\n- ask: b.example.org\n- {ask: 'https://api.test/v1', method: POST}\n\
        - ask: peer:db:5432\n- allow: b.example.org\n- deny: b.example.org\n- ask: a.example.org\n\
        - ask: ads.example.org\n";
    let folder = Folder::with(&[("p.yaml", &format!("{POLICY}{tests}"))]);
    let report: Value = folder.policy("test --json p.yaml").stdout.parse().unwrap();
    let oks = report["tests"].as_array().unwrap().iter().map(|test| test["ok"] == true);
    assert_eq!(Vec::from_iter(oks), [true, true, true, false, false, false, false]);
    let output = folder.policy("test p.yaml");
    assert!(
        output.status == 1
            && output.stdout.contains("expected deny, got ask for b.example.org:443")
    );

    let checked = folder.policy("check --strict p.yaml").stdout;
    assert!(checked.starts_with("p.yaml: ok, 2 allow, 5 ask and 1 deny rules"), "{checked}");
    assert_eq!(json_of(&folder, "check --json p.yaml")["ask"], 5);

    let policy = compile(POLICY);
    folder.write(&archived(&policy.hash()[7..]), serde_json::to_vec(&policy).unwrap());
    let shown = run(&folder, &format!("show {}", policy.hash())).stdout;
    assert!(shown.contains("\nask:\n") && compile(&shown).hash() == policy.hash(), "{shown}");
}

#[test]
fn replay_tells_what_was_asked_from_what_was_allowed_or_denied() {
    let grant =
        Source::grant("b.example.org:443", "2027-01-01T00:00:00Z".parse().unwrap(), Some("q1"));
    let old =
        Policy::compile(&[Source::allow("a.test"), Source::ask("*.example.org"), grant]).unwrap();
    let (hash, stand_in) = (&**old.hash(), "192.88.99.200");
    let folder = journal(&[
        json!({"host": "a.test", "verdict": "allow", "reason": "rule", "policy": hash}),
        json!({"host": "new.test", "event": "dns", "verdict": "deny", "port": null}),
        json!({"host": "b.example.org", "event": "dns", "verdict": null, "reason": "ask", "port": null}),
        json!({"host": "b.example.org", "event": "approval", "action": "ask", "verdict": null, "reason": null}),
        json!({"host": "b.example.org", "verdict": "deny", "reason": "unanswered", "address": stand_in}),
        json!({"host": "b.example.org", "verdict": "allow", "reason": "rule", "grant": "q1",
            "original_address": stand_in, "policy": hash}),
        json!({"host": "outgate.internal", "verdict": "allow", "reason": "agent-api", "port": 80}),
    ]);
    folder.write(&archived(&hash[7..]), serde_json::to_vec(&old).unwrap());
    for (policy, expected) in [
        ("{allow: a.test, ask: '*.example.org'}", &[][..]),
        (
            "allow: [a.test, b.example.org]",
            &["ask allow b.example.org:443 2", "ask allow b.example.org 1"],
        ),
        ("allow: a.test", &["ask deny b.example.org:443 2", "ask deny b.example.org 1"]),
        ("ask: ['*.test', '*.example.org']", &["allow ask a.test:443 1", "deny ask new.test 1"]),
    ] {
        folder.write("new.yaml", policy);
        let report = json_of(&folder, "replay new.yaml --json");
        let words = |it: &Value| {
            format!("{} {} {} {}", it["was"], it["now"], it["destination"], it["count"])
                .replace('"', "")
        };
        assert_eq!(
            Vec::from_iter(report["changes"].as_array().unwrap().iter().map(words)),
            expected,
            "{policy}"
        );
        assert_eq!(report["not_judged"], json!([]));
    }

    let learned = run(&folder, "learn").stdout;
    assert_eq!(compile(&learned).hash(), compile("allow: [a.test:443, b.example.org:443]").hash());
    assert!(!learned.contains("192.88.99") && !learned.contains("outgate.internal"), "{learned}");
}

#[test]
fn replay_asks_about_requests_one_by_one() {
    let request = |method| {
        json!({"event": "request", "host": "api.test", "method": method, "path": "/v1",
            "verdict": "deny", "reason": "unlisted-request"})
    };
    let folder = journal(&["GET", "POST", "DELETE"].map(request));
    folder.write("new.yaml", POLICY);
    let report = json_of(&folder, "replay new.yaml --json");
    let changes = report["changes"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| json!([it["now"], it["destination"]]));
    assert_eq!(
        Value::from_iter(changes),
        json!([["allow", "GET api.test:443/v1"], ["ask", "POST api.test:443/v1"]])
    );
}

#[test]
fn learn_turns_repeated_approvals_into_rules_and_never_a_rejected_one() {
    let answer = |action, rule, user| {
        json!({"event": if action == "revoke" { "policy" } else { "approval" }, "action": action,
            "rule": rule, "user": user, "verdict": null, "reason": null})
    };
    let request = "{host: \"api.test:443\", http: [{methods: [POST], path: \"/v1\"}]}";
    let learnable = ["a.test:443", "udp://[2600::1]:123", "11.0.0.1:22", "peer:db:5432", request];
    let mut records = Vec::new();
    for rule in learnable.into_iter().chain(["no.test:443", "undone.test:443"]) {
        records.extend(
            ["approver-1", "x\"}\n  - evil.test [doh]"].map(|user| answer("approve", rule, user)),
        );
    }
    records.extend([
        answer("approve", "a.test:443", "approver-1"),
        answer("approve", "once.test:443", "approver-1"),
        answer("ask", "once.test:443", "approver-1"),
        answer("reject", "no.test:443", "approver-1"),
        answer("revoke", "undone.test:443", "approver-1"),
        json!({"host": "used.test"}),
    ]);
    let folder = journal(&records);
    let learned = run(&folder, "learn --approvals").stdout;
    let expected = String::from_iter(learnable.map(|rule| format!("\n- {rule}")));
    assert_eq!(compile(&learned).hash(), compile(&format!("allow:{expected}")).hash(), "{learned}");
    for part in [
        "{host: a.test:443, reason: \"Approved 3 times by approver-1, x",
        "(doh), last on 2026-01-01\"}",
        "#   no.test:443: approved 2 times, and rejected 1 time",
        "#   undone.test:443: approved 2 times, and revoked 1 time",
        "#   once.test:443: only approved 1 time",
    ] {
        assert!(learned.contains(part), "{part}: {learned}");
    }
    let count =
        |flag| json_of(&folder, &format!("learn --json {flag}"))["rules"].as_array().unwrap().len();
    assert_eq!(["--approvals=1", "--approvals=3"].map(count), [6, 1]);
    assert_eq!(run(&folder, "learn --approvals=0").status, 2);
}

const POLICY: &str = "allow: [a.example.org, {host: api.test, http: {methods: GET}}]
deny: [ads.example.org]
ask:
  - {host: '*.example.org', reason: Mirrors}
  - 11.0.0.0/24:22
  - peer:db:5432
  - {host: api.test, http: {methods: POST}}
  - {host: git.test, git: {repo: app, push: 'refs/heads/*'}}
";
