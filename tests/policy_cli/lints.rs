//! The warnings of `outgate policy check`, and the nearest misses of `explain`.

use serde_json::{Value, json};

use crate::Folder;

const RISKY: &str = "allow:\n  - a.test\n  - id: pages\n    host: '*.github.io'\n";

#[test]
fn a_warning_points_at_the_text_and_fails_only_a_strict_check() {
    let folder = Folder::with(&[("p.yaml", RISKY), ("clean.yaml", "allow: [a.test]")]);
    let lenient = folder.policy("check p.yaml");
    assert_eq!(lenient.status, 0);
    assert!(lenient.stdout.starts_with("p.yaml: ok with 1 warning,"), "{}", lenient.stdout);
    for words in ["warning[public-suffix]", "p.yaml:4:11", "list the names you need"] {
        assert!(lenient.stderr.contains(words), "{}", lenient.stderr);
    }
    assert_eq!(folder.policy("check --strict clean.yaml").status, 0);

    let strict = folder.policy("check --strict --json p.yaml");
    let report: Value = strict.stdout.parse().unwrap();
    assert_eq!((strict.status, &report["ok"]), (1, &json!(false)));
    let place = ["lint", "line", "column"].map(|key| &report["warnings"][0][key]);
    assert_eq!(json!(place), json!(["public-suffix", 4, 11]));
    assert_eq!(folder.policy("check --json --format github p.yaml").status, 2);
}

#[test]
fn annotations_keep_hostile_text_on_one_line() {
    let folder = Folder::with(&[("a,b:%.yaml", RISKY), ("bad.yaml", "\"x%\\n::stop\": 1")]);
    let output = folder.policy("check --format github a,b:%.yaml bad.yaml gone\n::stop");
    let lines: Vec<_> = output.stdout.lines().collect();
    assert_eq!((output.status, lines.len()), (2, 3), "{}", output.stdout);
    let starts = [
        "::warning file=a%2Cb%3A%25.yaml,line=4,col=11,title=public-suffix::",
        "::error file=bad.yaml,line=1,col=1,title=invalid policy::unknown key `x%25",
        "::error file=gone%0A%3A%3Astop::cannot read",
    ];
    for (line, start) in lines.iter().zip(starts) {
        assert!(line.starts_with(start), "{line}");
    }
    assert!(
        folder.policy("check --strict --format github a,b:%.yaml").stdout.starts_with("::error")
    );
}

#[test]
fn explain_names_the_nearest_miss() {
    let rules = "allow:\n- api.example.com\n- '*.cdn.test'\n- {host: old.test, expires: 2020-01-01}\n\
        - {host: '*.one.test', depth: 1}\n- 10.30.0.0/24:8080\n- udp://time.test:123\n";
    let folder = Folder::with(&[("p.yaml", rules)]);
    for (target, expected) in [
        ("api.example.com:22", json!(["other-port", 2])),
        ("v2.api.example.com", json!(["subdomain", 2])),
        ("api.exmaple.com", json!(["spelling", 2])),
        ("cdn.test", json!(["bare-name", 3])),
        ("img.cnd.test", json!(["spelling", 3])),
        ("old.test", json!(["expired", 4])),
        ("a.b.one.test", json!(["too-deep", 5])),
        ("10.30.0.1:22", json!(["other-port", 6])),
        ("time.test:123", json!(["other-transport", 7])),
        ("unrelated.test", json!([null, null])),
        ("api.example.com", json!([null, null])),
    ] {
        let output = folder.policy(&format!("explain --json --policy p.yaml {target}"));
        let miss = &output.stdout.parse::<Value>().unwrap()["nearest"];
        assert_eq!(json!([miss["kind"], miss["origin"]["line"]]), expected, "{target}");
    }
    let text = folder.policy("explain --policy p.yaml api.example.com:22").stdout;
    let expected = "  near: api.example.com allows port 80,443, not 22\n  from: p.yaml:2\n";
    assert!(text.contains(expected), "{text}");
}
