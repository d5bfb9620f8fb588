//! `outgate policy check`.

use serde_json::{Value, json};

use crate::policy;

#[test]
fn check_tells_valid_from_invalid_from_unreadable() {
    let valid = policy("check agent.yaml ceiling.yaml");
    assert_eq!((valid.status, &*valid.stderr), (0, ""));
    assert!(valid.stdout.starts_with("agent.yaml: ok, 5 allow and 1 deny rules"));

    let invalid = policy("check broken.yaml agent.yaml");
    assert_eq!(invalid.status, 1);
    for words in ["broken.yaml:2:5", "\"*.example.com\"", "broken.yaml:3:1", "`deny`"] {
        assert!(invalid.stderr.contains(words), "{}", invalid.stderr);
    }
    assert!(!invalid.stderr.contains('\x1b'), "a pipe gets no colour");

    let unreadable = policy("check missing.yaml broken.yaml");
    assert_eq!(unreadable.status, 2);
    assert!(unreadable.stderr.contains("cannot read the policy missing.yaml"));
    assert_eq!(policy("check").status, 2);
}

#[test]
fn check_prints_one_json_object_a_file() {
    let output = policy("check --json agent.yaml broken.yaml");
    let files: Vec<Value> = output.stdout.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!((output.status, &files[0]["ok"], &files[1]["ok"]), (1, &json!(true), &json!(false)));
    let misspelt = json!({
        "file": "broken.yaml", "line": 3, "column": 1,
        "message": "unknown key `dney`", "help": "did you mean `deny`?",
    });
    assert_eq!(files[1]["errors"][1], misspelt);
}
