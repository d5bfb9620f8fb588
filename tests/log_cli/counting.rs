//! The summary, the report and `top` count each decision and each byte once.

use serde_json::{Value, json};

use super::{FIXTURE, State};

#[test]
fn a_summary_counts_what_folded_records_stand_for() {
    let state = State::with(FIXTURE);
    let summary: Value = serde_json::from_str(&state.stdout(&["--summary", "--json"])).unwrap();
    let total = json!({"allowed": 3, "denied": 254, "would_deny": 1, "bytes_out": 812, "bytes_in": 1_532_000});
    assert_eq!((&summary["records"], &summary["total"]), (&json!(13), &total));
    assert_eq!(summary["rules"][0]["rule"], "(no-rule)");
    assert_eq!(summary["rules"][0]["denied"], 251);

    let expected = "
HOST             ALLOWED  DENIED  WOULD-DENY    OUT      IN  RULES
pkg.example.net        3       0           0  812 B  1.5 MB  pkg.example.net

RULE             ALLOWED  DENIED  WOULD-DENY  HOSTS
pkg.example.net        3       0           0  pkg.example.net
";
    let text = state.stdout(&["--summary", "--host", ".example.net"]);
    assert!(text.starts_with(expected.trim_start()), "{text}");
}

#[test]
fn a_close_adds_its_bytes_and_no_second_decision() {
    let records = [
        ("connect", "a.test", "allow", "rule"),
        ("close", "a.test", "allow", "rule"),
        ("connect", "b.test", "would-deny", "no-rule"),
        ("close", "b.test", "would-deny", "no-rule"),
        // Revoked for what it sent later, which has a record of its own.
        ("connect", "c.test", "allow", "rule"),
        ("connect", "c.test", "deny", "no-rule"),
        ("close", "c.test", "deny", "no-rule"),
        // Revoked for its bytes, which only the close tells.
        ("connect", "d.test", "allow", "rule"),
        ("close", "d.test", "deny", "upload-limit"),
    ];
    let state = State::with(&String::from_iter(records.map(|(event, host, verdict, reason)| {
        let record = json!({
            "time": "2025-12-25T10:00:00Z", "event": event, "host": host, "verdict": verdict,
            "reason": reason, "bytes_out": if event == "close" { 100 } else { 0 },
        });
        format!("{record}\n")
    })));
    let summary: Value = serde_json::from_str(&state.stdout(&["--summary", "--json"])).unwrap();
    let total =
        json!({"allowed": 3, "denied": 2, "would_deny": 1, "bytes_out": 400, "bytes_in": 0});
    assert_eq!(summary["total"], total);
    let rule = &summary["rules"][0];
    assert_eq!((&rule["rule"], &rule["bytes_out"]), (&json!("(rule)"), &json!(100)));

    let until = "--until=2025-12-25T10:00:01Z";
    assert!(state.top(&[until]).contains("3 allowed, 2 denied, 1 would be denied"));
    let view: Value = serde_json::from_str(&state.top(&[until, "--json"])).unwrap();
    let rows = view["denials"].as_array().unwrap();
    let sum = |key| rows.iter().map(|row| row[key].as_u64().unwrap()).sum::<u64>();
    assert_eq!([sum("denied"), sum("would_deny")], [2, 1], "{view}");
    let page = state.stdout(&["report", "--html", "-"]);
    assert!(page.contains("Allowed</dt><dd>3<") && page.contains("Denied</dt><dd>2<"), "{page}");
}

#[test]
fn interim_counts_show_an_open_upload_and_add_nothing_to_its_close() {
    let flow = |event, verdict: Value, bytes: u64, new: u64| {
        json!({"event": event, "host": "a.test", "verdict": verdict, "reason": "rule", "rule": "a",
            "bytes_out": bytes, "new_bytes_out": new, "bytes_in": 5, "new_bytes_in": 0})
    };
    let records = [
        flow("connect", json!("allow"), 0, 0),
        flow("progress", Value::Null, 2_000_000, 2_000_000),
        flow("progress", Value::Null, 50_000_000, 48_000_000),
        flow("close", json!("allow"), 51_000_000, 1_000_000),
    ];
    let records = records.map(|mut record| {
        record.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        record
    });
    for (length, bytes, shown) in [(3, 50_000_000, "50.0 MB"), (4, 51_000_000, "51.0 MB")] {
        let state = State::of(&records[..length]);
        let total =
            json!({"allowed": 1, "denied": 0, "would_deny": 0, "bytes_out": bytes, "bytes_in": 0});
        assert_eq!(totals(&state), [total.clone(), total]);
        let allowed = state.stdout(&["--summary", "--verdict=allow"]);
        assert!(allowed.contains(shown), "{allowed}");
        assert!(state.stdout(&["report", "--html", "-"]).contains(shown));
    }
    let table = State::of(&records).stdout(&[]);
    assert!(table.contains("50.0 MB out, 5 B in so far"), "{table}");
}

#[test]
fn a_request_counts_once_whenever_its_outcome_comes_and_whatever_it_is() {
    let request = |id| {
        json!({"event": "request", "host": "a.test", "verdict": "allow", "reason": "rule",
            "request_id": id, "method": "DELETE", "path": "/prod"})
    };
    let state = State::of(&[
        request("never"),
        request("late"),
        request("overturned"),
        json!({"event": "push", "host": "a.test", "request_id": "late"}),
        json!({"event": "response", "host": "a.test", "request_id": "late", "status": 204}),
        json!({"event": "response", "host": "a.test", "request_id": "overturned", "status": 403,
            "verdict": "deny", "reason": "quarantine"}),
    ]);
    let total = json!({"allowed": 2, "denied": 1, "would_deny": 0, "bytes_out": 0, "bytes_in": 0});
    assert_eq!(totals(&state), [total.clone(), total]);
    assert_eq!(state.stdout(&[]).matches("DELETE /prod, no answer yet").count(), 3);
}

#[test]
fn the_report_keeps_gaps_real_denials_and_audit_modes_apart() {
    let denial = |host, verdict| json!({"event": "connect", "host": host, "verdict": verdict, "reason": "no-rule"});
    let gap = json!({"event": "gap", "occurred": "2025-12-25T09:59:50Z", "detail": "it died"});
    let state =
        State::of(&[denial("blocked.test", "deny"), denial("passed.test", "would-deny"), gap]);
    let page = state.stdout(&["report", "--html", "-"]);
    let section = |title: &str| {
        let (_, rest) = page.split_once(&format!("<h2>{title}</h2>")).expect(title);
        rest.split("<h2>").next().unwrap()
    };
    for (title, has, lacks) in [
        ("Denials", "blocked.test", "passed.test"),
        ("Would be denied", "passed.test", "blocked.test"),
        ("Gaps", "2025-12-25 09:59:50", ".test"),
    ] {
        assert!(section(title).contains(has) && !section(title).contains(lacks), "{title}: {page}");
    }
    assert!(state.stdout(&[]).contains("since 09:59:50 (10"));
    assert!(state.top(&[UNTIL]).contains("1 denied, 1 would be denied, 1 gap"));
}

/// What the summary and `top` each add up.
fn totals(state: &State) -> [Value; 2] {
    [state.stdout(&["--summary", "--json"]), state.top(&[UNTIL, "--json"])]
        .map(|text| serde_json::from_str::<Value>(&text).unwrap()["total"].clone())
}

const UNTIL: &str = "--until=2025-12-25T10:00:01Z";
