//! What the policy commands say of `peer` rules.

use serde_json::{Value, json};

use crate::Folder;

const PEERS: &str = "allow: [{peer: db, ports: [5432], reason: Fixtures}, 'peer:web-*:80', a.test]
deny: ['peer:web-admin']
tests:
  - allow: db:5432
  - allow: peer:web-1:80
  - deny: db:22
  - deny: udp://db:5432
  - deny: web-admin:80
  - deny: web-1.example.com:80
  - deny: peer:a.test:443
";

#[test]
fn explain_judges_a_neighbour_by_peer_rules_alone() {
    let folder = Folder::with(&[("p.yaml", PEERS), ("ceiling.yaml", "allow: ['*:1-65535']")]);
    let expected = "allow peer:db:5432 (tcp): a rule names it [rule]
  rule: peer:db:5432
  from: p.yaml:1
  why:  Fixtures
  note: this holds only for a sandbox called db on the same network
";
    assert_eq!(folder.policy("explain --policy p.yaml db:5432").stdout, expected);
    for (args, reason, remedy) in [
        ("db:22", "no-rule", json!("peer:db:22")),
        ("db:22 --allow db:22 --mode audit", "no-rule", json!("peer:db:22")),
        ("peer:cache:6379", "no-rule", json!("peer:cache:6379")),
        ("peer:cache:6379 --ceiling ceiling.yaml", "no-rule", Value::Null),
        ("db:5432 --ceiling ceiling.yaml", "ceiling", Value::Null),
        ("udp://db:5432", "udp", Value::Null),
    ] {
        let output = folder.policy(&format!("explain --json --policy p.yaml {args}"));
        let answer: Value = output.stdout.parse().expect(&output.stderr);
        assert_eq!((output.status, answer["reason"].as_str()), (1, Some(reason)), "{args}");
        assert_eq!((&answer["allow_with"], &answer["peer"]), (&remedy, &json!(true)), "{args}");
    }
    let near = folder.policy("explain --policy p.yaml db:22").stdout;
    assert!(near.contains("near: peer:db:5432 allows port 5432, not 22"), "{near}");
}

#[test]
fn explain_warns_that_other_rules_open_no_neighbour() {
    for args in ["--allow db:5432 db:5432", "--allow 172.18.0.0/16:5432 172.18.0.2:5432"] {
        let output = Folder::with(&[]).policy(&format!("explain {args}"));
        assert_eq!(output.status, 0);
        assert!(
            output.stdout.contains("only a `peer` rule opens a neighbour"),
            "{}",
            output.stdout
        );
    }
}

#[test]
fn tests_and_diff_know_peers() {
    let folder = Folder::with(&[("p.yaml", PEERS), ("old.yaml", "allow: [a.test, 'db:5432']")]);
    assert_eq!(folder.policy("test p.yaml").stdout, "p.yaml: 7 passed, 0 failed\n");
    let diff = folder.policy("diff old.yaml p.yaml");
    assert_eq!(diff.status, 1);
    for part in ["+ peer:db on tcp 5432", "e.g. web-x:80 (tcp)", "- db on tcp 5432"] {
        assert!(diff.stdout.contains(part), "{}", diff.stdout);
    }
}
