//! `outgate policy diff`.

use serde_json::{Value, json};

use crate::{Folder, Output};

fn diff(old: &str, new: &str, flags: &str) -> Output {
    Folder::with(&[("old.yaml", old), ("new.yaml", new)])
        .policy(&format!("diff old.yaml new.yaml{flags}"))
}

#[test]
fn each_kind_of_widening_is_shown_and_its_reverse_is_none() {
    let cases = [
        ("allow: a.test", "allow: [a.test, b.test]", "e.g. b.test:443 (tls)"),
        ("allow: {host: '*.a.test', depth: 1}", "allow: '*.a.test'", "e.g. x.x.a.test:443"),
        ("allow: '*.a.test'", "allow: .a.test", "e.g. a.test:443"),
        ("allow: x.a.test", "allow: '*.a.test'", "e.g. y.a.test:443"),
        ("allow: c-*-eu.test", "allow: c-*.test", "e.g. c-x.test:443"),
        ("allow: a.test:22", "allow: a.test:22-25", "+ a.test on tcp 23-25"),
        ("allow: tls://a.test:22", "allow: a.test:22", "e.g. a.test:22 (tcp)"),
        ("allow: [a.test:22, tls://a.test:22]", "allow: a.test:22", "e.g. a.test:22 (tcp)"),
        ("allow: 11.0.0.0/25:22", "allow: 11.0.0.0/24:22", "e.g. 11.0.0.128:22"),
        ("allow: 0.0.0.0/0:22", "allow: [0.0.0.0/0:22, 10.0.0.0/8:22]", "e.g. 10.0.0.0:22"),
        ("allow: a.test", "allow: {host: a.test, private: 10.2.0.0/16}", "a.test:443 at 10.2.0.0"),
        ("{allow: .a.test, deny: up.a.test}", "allow: .a.test", "was denied by old.yaml:1"),
        ("{allow: a.test, deny: 11.0.0.0/8}", "allow: a.test", "a.test:443 at 11.0.0.0"),
        ("{allow: 11.0.0.1:443, deny: a.test}", "allow: 11.0.0.1:443", "a.test:443 at 11.0.0.1"),
        (
            "{allow: {host: a.test, private: 10.2.0.0/16}, deny: 10.0.0.0/8}",
            "allow: {host: a.test, private: 10.2.0.0/16}",
            "a.test:443 at 10.2.0.0",
        ),
        ("", "mode: audit", "+ mode: enforce -> audit"),
        (
            "allow: {host: a.test, expires: 2998-12-31}",
            "allow: a.test",
            ", from 2999-01-01T00:00:00Z",
        ),
        ("", "ingress: {from: host, ports: 80}", "+ ingress from host on 80"),
        (
            "ingress: {from: 10.0.0.0/9, ports: 80}",
            "ingress: {from: 10.0.0.0/8, ports: 80}",
            "e.g. 10.128.0.0 to port 80",
        ),
        ("limits: {upload: 1kB}", "limits: {upload: 2kB}", "+ limits.upload: 1000 -> 2000"),
        ("limits: {connections: 9}", "", "+ limits.connections: 9 -> not set"),
    ];
    for (old, new, expected) in cases {
        let (wider, narrower) = (diff(old, new, ""), diff(new, old, ""));
        assert!(wider.stdout.contains(expected), "{new}: {}{}", wider.stdout, wider.stderr);
        assert!(narrower.stdout.starts_with("Allows less"), "{old}: {}", narrower.stdout);
        assert_eq!((wider.status, narrower.status), (1, 0), "{new}");
    }
}

#[test]
fn another_spelling_is_no_change() {
    let cases = [
        ("allow: .a.test", "allow: ['*.A.test', {host: a.test., id: top}]"),
        ("allow: '*.a.test'", "allow: [{host: '*.a.test', depth: 1}, '*.*.a.test', c-*.a.test]"),
        ("allow: 11.0.0.0/24:22", "allow: [11.0.0.0/25:22, 11.0.0.128/25:22]"),
        ("allow: a.test", "{allow: [a.test, b.test], deny: b.test}"),
        ("", "allow: {host: a.test, expires: 2001-01-01}"),
    ];
    for (old, new) in cases {
        let output = diff(old, new, "");
        assert_eq!(
            (output.status, &*output.stdout),
            (0, "The policies allow the same.\n"),
            "{new}"
        );
    }
}

#[test]
fn a_limit_set_above_its_default_is_a_widening() {
    assert_eq!(diff("", "limits: {connections: 4097}", "").status, 1);
    assert_eq!(diff("", "limits: {connections: 4096}", "").status, 0);
}

#[test]
fn globs_too_tangled_to_decide_count_as_a_widening() {
    let globs: String = ('a'..='z').map(|letter| format!("x*{letter}*.test, ")).collect();
    let output = diff(&format!("allow: [{globs}]"), &format!("allow: [{globs}x*ab*.test]"), "");
    assert!(output.stdout.contains("+ x*ab*.test\n    undecided"), "{}", output.stdout);
    assert_eq!(output.status, 1);
}

#[test]
fn a_long_report_is_cut_unless_all_is_asked_for() {
    let names: String = (0..150).map(|n| format!("h{n}.test, ")).collect();
    let new = format!("allow: [{names}]");
    assert!(diff("", &new, "").stdout.contains("+ and 50 more"));
    assert_eq!(diff("", &new, " --all").stdout.matches("e.g.").count(), 150);
}

#[test]
fn json_has_both_directions() {
    let output = diff("allow: a.test:22", "allow: b.test:22", " --json");
    let report: Value = serde_json::from_str(&output.stdout).unwrap();
    let example = json!({ "name": "b.test", "address": null, "port": 22, "protocol": "tcp" });
    assert_eq!((output.status, &report["widens"]), (1, &json!(true)));
    assert_eq!(report["wider"][0]["example"], example);
    assert_eq!(report["narrower"][0]["ports"], json!({ "tcp": "22" }));
}

#[test]
fn errors_of_both_files_are_shown_with_status_2() {
    let output = diff("alow: a.test", "allow: '*a.test'", "");
    assert!(output.stderr.contains("old.yaml:1") && output.stderr.contains("new.yaml:1"));
    assert_eq!((output.status, &*output.stdout), (2, ""));

    let output = Folder::with(&[("old.yaml", "alow: 1")]).policy("diff old.yaml gone.yaml --json");
    let report: Value = serde_json::from_str(&output.stdout).unwrap();
    assert_eq!((output.status, report["errors"].as_array().unwrap().len()), (2, 2));
}
