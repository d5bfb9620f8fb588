use std::fs;
use std::path::Path;

use outgate_policy::{InvalidSize, Mode, Policy, Source, from_yaml, one_line_rule, parse_size};
use serde_json::Value;

use crate::{Case, compile, host, policy};

#[test]
fn files_as_people_save_them_mean_the_same() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/same");
    let read = |path: &Path| {
        compile(fs::read(path).unwrap()).unwrap_or_else(|errors| panic!("{path:?}: {errors}"))
    };
    let plain = read(&folder.join("plain.yaml"));
    assert_eq!(plain.rule_counts(), (4, 1));
    for file in fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()) {
        assert_eq!(read(&file).hash(), plain.hash(), "{file:?}");
    }
}

#[test]
fn every_difference_in_meaning_changes_the_hash() {
    let policies = [
        "",
        "mode: audit",
        "deny: a.test",
        "deny: a.test:443",
        "deny: [-a.test.]",
        "allow: a.test",
        "allow: .a.test",
        "allow: '*.a.test'",
        "allow: a.test:443",
        "allow: tcp://a.test",
        "allow: {host: '*.a.test', depth: 1}",
        "allow: {host: a.test, id: a}",
        "allow: {host: a.test, private: 10.0.0.0/8}",
        "allow: {host: a.test, expires: 9999-12-31}",
        "ingress: {from: host, ports: 80}",
        "limits: {upload: 1}",
        "limits: {download: 1}",
    ];
    let hashes = std::collections::HashSet::from(policies.map(|yaml| policy(yaml).hash().clone()));
    assert_eq!(hashes.len(), policies.len());
    assert_eq!(policy("").hash(), Policy::default().hash());
}

#[test]
fn a_name_under_a_wildcard_is_hashed_only_where_it_changes_something() {
    for (wildcard, name, limits, matters) in [
        ("'*.test'", "a.test", "", false),
        ("'*.test'", "a.test:443", "", false),
        ("'*.test'", "a.test", "wildcard_names: 5", true),
        ("'*.test:443'", "a.test", "", true),
        ("'*.test:22,443'", "a.test:22", "", true),
        ("{host: '*.test', expires: 9999-12-31}", "a.test", "", true),
    ] {
        let [with, without] = [name, "null"]
            .map(|name| Case::new(&format!("allow: [{wildcard}, {name}]\nlimits: {{{limits}}}")));
        let counts = with.judge().lookup(&host("a.test")).unwrap().by_wildcard();
        assert_eq!(
            (with.policy.hash() != without.policy.hash(), !counts),
            (matters, matters),
            "{wildcard} {name}"
        );
    }
}

#[test]
fn stored_forms_do_not_change() {
    let stored: Value = serde_json::from_str(include_str!("../fixtures/sources.json")).unwrap();
    let sources: Vec<Source> = serde_json::from_value(stored.clone()).unwrap();
    assert_eq!(serde_json::to_value(&sources).unwrap(), stored);

    let compiled = Policy::compile(&sources).unwrap();
    let mut stored: Value = serde_json::from_str(include_str!("../fixtures/policy.json")).unwrap();
    assert_eq!(serde_json::to_value(&compiled).unwrap(), stored);
    assert_eq!(
        &**compiled.hash(),
        "sha256:37915f222dbd0cbc2499c80e49b0ff169102a857eaf4173ca52081162f522799"
    );
    stored["version"] = 2.into();
    let error = serde_json::from_value::<Policy>(stored).unwrap_err();
    assert_eq!(error.to_string(), "unknown policy version 2");
}

#[test]
fn the_stored_form_of_body_rules_does_not_change() {
    let compiled = policy(include_str!("../fixtures/bodies.yaml"));
    let stored: Value = serde_json::from_str(include_str!("../fixtures/bodies.json")).unwrap();
    assert_eq!(serde_json::to_value(&compiled).unwrap(), stored);
    assert_eq!(serde_json::from_value::<Policy>(stored).unwrap().hash(), compiled.hash());
}

#[test]
fn a_truncated_file_is_blank_but_an_empty_list_is_not() {
    let is_blank = |text: &str| Source::file("a", text.as_bytes()).unwrap().is_blank();
    assert!(["", "\u{feff}", "# owner: us\n\n---\n"].into_iter().all(is_blank));
    assert!(!["allow: []", "{}", "allow: ["].into_iter().any(is_blank));
}

#[test]
fn one_line_rules_have_a_normal_spelling() {
    for (typed, normal) in [
        ("A.Test.:80,443", "a.test"),
        ("https://a.test/", "a.test:443"),
        ("https://a.test:8443", "tls://a.test:8443"),
        ("ssh://a.test", "a.test:22"),
        ("{cidr: 10.0.0.1/32, ports: [81, 80]}", "10.0.0.1:80-81"),
        ("2001:DB8::/48:22", "[2001:db8::/48]:22"),
        ("{host: a.test, private: 10.0.0.0/8}", r#"{host: "a.test", private: ["10.0.0.0/8"]}"#),
        ("NO.", "no."),
        ("ssh://preset", "preset.:22"),
        ("https://-a.test", "-a.test.:443"),
    ] {
        assert_eq!(one_line_rule(typed).unwrap(), normal);
        assert_eq!(one_line_rule(normal).unwrap(), normal);
    }
}

#[test]
fn a_hundred_thousand_rules_load() {
    let rules = (0..100_000).map(|n| format!("- host-{n}.zone-{}.test\n", n % 100));
    let case = Case::new(&format!("allow:\n{}", String::from_iter(rules)));
    assert_eq!(case.lookup("host-99999.zone-99.test"), "allow");
    assert_eq!(case.lookup("host-99999.zone-98.test"), "deny no-rule");
}

#[test]
fn sizes_are_read_or_refused_but_never_guessed() {
    let sizes = ["100 MB", "2GiB", "1.5 kb", "512m", "42"].map(|text| parse_size(text).unwrap());
    assert_eq!(sizes, [100_000_000, 2 << 30, 1500, 512 << 20, 42]);
    for text in ["", "MB", "1,5 GB", "1.000", "-1", "1e3", "5 parsecs", "1.2.3 MB"] {
        assert_eq!(parse_size(text), Err(InvalidSize::Malformed), "{text}");
    }
    assert_eq!(parse_size("50 Mbps"), Err(InvalidSize::Bits));
    assert_eq!(parse_size("99999999 TB"), Err(InvalidSize::TooLarge));
}

#[test]
fn settings_files_get_the_same_care() {
    #[derive(Debug, Default, PartialEq, serde::Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Settings {
        workers: u8,
        mode: Option<Mode>,
    }
    let read = |text: &str| from_yaml::<Settings>("config.yaml", text.as_bytes());
    assert_eq!(read("\u{feff}workers: 2\r\n").unwrap().workers, 2);
    assert_eq!(read("# nothing yet").unwrap(), Settings::default());
    for (text, place, words) in [
        ("mode: audit\nwrokers: 2", "config.yaml:2:1", "did you mean `workers`"),
        ("mode: adit", "config.yaml:1:7", "did you mean `audit`"),
        ("# é\nworkers: many", "config.yaml:2:10", "u8"),
        ("workers: 1\nworkers: 2", "config.yaml:2:1", "already on line 1"),
    ] {
        let shown = read(text).unwrap_err().to_string();
        assert!(shown.contains(place) && shown.contains(words), "{shown}");
    }
    for text in [
        "wrokers: 2\nmode: adit\nworkers: many",
        "{\"a\": 2,\n\"mode\": 3,\n\"b\": 4}",
        "a: b: c\nmode: adit\nworkers: -1",
    ] {
        let errors = read(text).unwrap_err();
        assert_eq!(Vec::from_iter(errors.problems().iter().map(|p| p.line)), [1, 2, 3], "{errors}");
    }
}
