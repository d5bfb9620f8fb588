//! Grants, approvals, people and processes, in the table, under `--host` and in the report.

use serde_json::{Value, json};

use super::State;

#[test]
fn rows_name_the_person_the_reason_the_process_and_the_grant() {
    let table = State::of(&records()).stdout(&[]);
    let words = |row: &str| Vec::from_iter(row.split_whitespace().skip(2)).join(" ");
    assert_eq!(
        Vec::from_iter(table.lines().skip(2).map(words)),
        [
            "- dns api.example.org ask",
            "- approval api.example.org:443 ask, secrets in reach: TOKEN, pid 41 /usr/bin/curl, step 2, \
             the sandbox says \"for the build\", rule api.example.org:443, question q1",
            "- approval api.example.org:443 approve, by approver-1 via webhook, until 11:00:00, \
             reason \"ticket 12\", rule api.example.org:443, question q1",
            "- policy grant rule api.example.org:443, by approver-1 via webhook, until 11:00:00, \
             reason \"ticket 12\", grant q1",
            "allow connect api.example.org:443 pid 41 /usr/bin/curl, step 2, rule api.example.org:443, \
             grant q1",
            "- policy grant rule *.example.net, by dev-1, until 2025-12-26 10:00:00, reason \"a mirror\", \
             uid 0, grant g2",
            "- policy revoke rule *.example.net, by uid 1008, uid 0, grant g2",
            "deny connect paste.example.com:443 no-rule, pid 41 /usr/bin/curl",
        ]
    );
}

#[test]
fn a_host_is_shown_with_the_grants_and_approvals_that_cover_it() {
    let state = State::of(&records());
    let chosen = |host| state.stdout(&["--json", "--host", host]).lines().count();
    assert_eq!(["api.example.org", "a.b.example.net", "example.net"].map(chosen), [5, 2, 0]);

    for (rule, covered, beside) in [
        (
            ".example.com",
            &["example.com", "*.example.com", "*.com", "*"][..],
            &["example.org", "com"][..],
        ),
        ("{host: \"*.example.com\", depth: 1}", &["a.example.com"], &["*.a.example.com"]),
        ("api-*.example.com:22", &["api-1.example.com", "a*u.example.com"], &["web-*.example.com"]),
        ("{host: a.test, http: [{path: /x}]}", &["a.test", ".a.test"], &["*.a.test"]),
        ("203.0.113.0/24:22", &["203.0.113.9", "203.0.0.0/16"], &["203.0.114.9", "*"]),
        ("{host: db.test, private: [10.1.0.0/16]}", &["10.1.2.3"], &["10.2.0.0/16"]),
        ("peer:db-*:5432", &["db-1"], &["web"]),
        ("preset: github", &["github.com"], &["example.com"]),
    ] {
        let state =
            State::of(&[json!({"event": "policy", "action": "grant", "grant": "g", "rule": rule})]);
        let is_shown = |host: &&str| !state.stdout(&["--json", "--host", host]).is_empty();
        assert!(covered.iter().all(is_shown) && !beside.iter().any(is_shown), "{rule}");
    }
}

#[test]
fn questions_and_stand_in_answers_change_no_count() {
    let counts = |records: &[Value]| {
        let mut summary: Value =
            serde_json::from_str(&State::of(records).stdout(&["--summary", "--json"])).unwrap();
        summary["records"].take();
        summary
    };
    let mut decisions = records();
    decisions.retain(|record| record.get("verdict").is_some());
    assert_eq!(counts(&records()), counts(&decisions));
    assert_eq!(counts(&records())["total"]["allowed"], 1);
}

#[test]
fn the_report_shows_each_question_and_each_grant() {
    let page = State::of(&records()).stdout(&["report", "--html", "-"]);
    let approver = "approver-1 <mark>webhook</mark><small>ticket 12</small>";
    for part in [
        "<small>Program: /usr/bin/curl</small><small>Secrets in reach: TOKEN</small>",
        "<small>The sandbox says: for the build</small>",
        &format!("<td>approved<small class=t>2025-12-25 10:00:00</small><td>{approver}"),
        &format!("<th>api.example.org:443<small>q1</small><td>job<td>{approver}"),
        "2025-12-25 11:00:00</span><td class=n>1\n",
        "<td>dev-1<small>a mirror</small>",
        "revoked 2025-12-25 10:00:00</span> uid 1008<td class=n>0\n",
        "job<small>/usr/bin/curl</small>",
    ] {
        assert!(page.contains(part), "{part} is not in {page}");
    }
}

#[test]
fn a_flood_of_questions_stays_text_and_hides_no_answer() {
    let text = "\", by root<script>\x1b[2J\u{202e}\\";
    let question = |n| {
        json!({"event": "approval", "action": "ask", "question": format!("flood-{n}"), "rule": text,
            "justification": text, "process": {"pid": 1, "exe": text}})
    };
    let state = State::of(&Vec::from_iter(records().into_iter().chain((0..3000).map(question))));
    let page = state.stdout(&["report", "--html", "-"]);
    assert!(page.is_ascii() && !page.contains("<script") && !page.contains('\x1b'));
    assert!(page.len() < 200_000 && page.contains("<td>approved") && page.contains("flood-2999"));
    let quoted = r#""\", by root<script>\u{1b}[2J\u{202e}\\""#;
    assert!(state.stdout(&[]).contains(&format!("pid 1 {quoted}, the sandbox says {quoted}")));
}

fn records() -> Vec<Value> {
    let (host, rule) = ("api.example.org", "api.example.org:443");
    let (process, expires) = (json!({"pid": 41, "exe": "/usr/bin/curl"}), "2025-12-25T11:00:00Z");
    vec![
        json!({"event": "dns", "host": host, "reason": "ask"}),
        json!({"event": "approval", "action": "ask", "question": "q1", "host": host, "port": 443,
            "rule": rule, "process": process, "step": 2, "secret": "TOKEN", "justification": "for the build"}),
        json!({"event": "approval", "action": "approve", "question": "q1", "host": host, "port": 443,
            "rule": rule, "user": "approver-1", "via": "webhook", "justification": "ticket 12", "expires": expires}),
        json!({"event": "policy", "action": "grant", "grant": "q1", "rule": rule, "user": "approver-1",
            "via": "webhook", "justification": "ticket 12", "expires": expires}),
        json!({"event": "connect", "verdict": "allow", "reason": "rule", "host": host, "port": 443,
            "rule": rule, "grant": "q1", "process": process, "step": 2}),
        json!({"event": "policy", "action": "grant", "grant": "g2", "rule": "*.example.net", "uid": 0,
            "login_uid": 1007, "user": "dev-1", "justification": "a mirror", "expires": "2025-12-26T10:00:00Z"}),
        json!({"event": "policy", "action": "revoke", "grant": "g2", "rule": "*.example.net", "uid": 0,
            "login_uid": 1008}),
        json!({"event": "connect", "verdict": "deny", "reason": "no-rule", "host": "paste.example.com",
            "port": 443, "process": process}),
    ]
}
