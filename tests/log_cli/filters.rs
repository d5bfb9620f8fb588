//! The flags that choose records.

use std::fs;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{FIXTURE, State};

#[test]
fn filters_choose_and_combine() {
    let state = State::with(FIXTURE);
    let chosen = |flags: &[&str]| chosen(&state, flags);
    assert_eq!(chosen(&["--denied"]), [7, 8, 9, 13]);
    assert_eq!(chosen(&["--sandbox", "agent"]), [13]);
    assert_eq!(chosen(&["--sandbox", "77d04b1c6e2a9f35"]), [13]);
    assert_eq!(chosen(&["--since", "2025-12-25T10:00:10.12Z"]), [11, 12, 13]);
    assert_eq!(chosen(&["--since", "2025-12-25"]).len(), 13);
    let all = ["--denied", "--sandbox", "build-17", "--since", "2025-12-25T11:00:07+01:00"];
    assert_eq!(chosen(&all), [8, 9]);
    assert_eq!(chosen(&["--until", "2025-12-25T10:00:02Z"]), [1, 2]);
    assert_eq!(chosen(&["--verdict", "deny"]), [7, 8, 9]);
    assert_eq!(chosen(&["--verdict", "would-deny", "--verdict", "allow"]), [3, 4, 6, 13]);
    assert_eq!(chosen(&["--label", "team=data", "--denied"]), [7, 8, 9]);
    assert!(chosen(&["--label", "team=data", "--label", "team=web"]).is_empty());
    for (host, expected) in [
        ("PKG.example.net.", &[3, 4, 5, 6][..]),
        ("example.net", &[]),
        ("*.example.com", &[7]),
        ("*.paste.example.com", &[]),
        (".paste.example.com", &[7]),
        ("c*.example.org", &[13]),
        ("*", &[3, 4, 5, 6, 7, 13]),
        ("203.0.113.20", &[13]),
        ("2001:db8::/32", &[8]),
    ] {
        assert_eq!(chosen(&["--host", host]), expected, "{host}");
    }

    let recent = json!({"time": jiff::Timestamp::now(), "seq": 99});
    fs::write(state.file("recent"), format!("{recent}\n")).unwrap();
    assert_eq!(chosen(&["--since", "10m"]), [99]);
}

#[test]
fn since_takes_the_time_of_day_that_the_table_shows() {
    let ago = |minutes| Timestamp::now() - SignedDuration::from_mins(minutes);
    let state = State::of(&[json!({"time": ago(90)}), json!({"time": ago(30)})]);
    assert_eq!(chosen(&state, &["--since", &ago(60).strftime("%H:%M").to_string()]), [2]);
}

#[test]
fn a_policy_is_chosen_by_its_name_or_its_hash_and_a_node_by_its_name() {
    let attach = |id, hash, layers| {
        json!({"event": "sandbox", "action": "attach", "sandbox_id": id, "policy": hash,
            "detail": layers, "node": "a"})
    };
    let connect = |id, hash, node| json!({"event": "connect", "sandbox_id": id, "policy": hash, "node": node});
    let state = State::of(&[
        attach("1", "sha256:aaaa11", "build, --allow a.test"),
        attach("2", "sha256:bbbb22", "/etc/agent.yaml"),
        connect("1", "sha256:aaaa11", "a"),
        connect("2", "sha256:bbbb22", "b"),
        json!({"event": "policy", "action": "grant", "policy": "sha256:cccc33"}),
        connect("1", "sha256:cccc33", "b"),
    ]);
    for (policy, expected) in [
        ("build", &[1, 3, 5, 6][..]),
        ("agent", &[2, 4]),
        ("/etc/agent.yaml", &[2, 4]),
        ("aaaa", &[1, 3]),
        ("sha256:c", &[5, 6]),
        ("other", &[]),
    ] {
        assert_eq!(chosen(&state, &["--policy", policy]), expected, "{policy}");
    }
    assert_eq!(chosen(&state, &["--node", "b"]), [4, 6]);
    assert_eq!(chosen(&state, &["--node", "b", "--policy", "build"]), [6]);

    // The variable names this machine, and is no filter.
    let all = state.log(&["--json"]).env("OUTGATE_NODE", "b").output().unwrap().stdout;
    assert_eq!(String::from_utf8(all).unwrap().lines().count(), 6);
}

/// The `seq` of each record that the flags choose.
fn chosen(state: &State, flags: &[&str]) -> Vec<u64> {
    let seq = |line| serde_json::from_str::<Value>(line).unwrap()["seq"].as_u64().unwrap();
    state.stdout(&[&["--json"], flags].concat()).lines().map(seq).collect()
}
