//! `outgate policy test`, `presets` and `schema`.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::{FILES, Folder, Output};

const TESTED: &str = "\
allow:
  - preset: openai
  - {host: db.test, ports: 5432, private: 10.20.0.0/16}
tests:
  - allow: https://api.openai.com/v1/models
  - deny: paste.test:443
  - {allow: db.test:5432, resolves_to: 10.20.0.1}
  - {deny: db.test:5432, resolves_to: 10.21.0.1}
  - {deny: db.test:5432, protocol: udp}
";

#[test]
fn a_failed_test_is_shown_with_its_line_and_the_rule() {
    let failing = format!("{TESTED}  - deny: api.openai.com\n    reason: No models\n");
    let folder = Folder::with(&[("good.yaml", TESTED), ("bad.yaml", &failing)]);
    let good = folder.policy("test good.yaml");
    assert_eq!((good.status, &*good.stdout), (0, "good.yaml: 5 passed, 0 failed\n"));

    let bad = folder.policy("test bad.yaml good.yaml");
    assert_eq!(bad.status, 1);
    for words in
        ["bad.yaml:10: expected deny, got allow", "bad.yaml:2 (preset openai@1)", "No models"]
    {
        assert!(bad.stdout.contains(words), "{}", bad.stdout);
    }
    let report: Value = folder.policy("test --json bad.yaml").stdout.parse().unwrap();
    assert_eq!((&report["failed"], &report["tests"][5]["line"]), (&json!(1), &json!(10)));
}

#[test]
fn tests_feel_audit_mode_and_the_ceiling() {
    let folder = Folder::with(&[
        ("good.yaml", TESTED),
        ("audit.yaml", "mode: audit\ntests: {deny: a.test}"),
        ("invalid.yaml", "tests: {deny: 'a.test:0'}"),
        ("ceiling.yaml", "allow: []"),
    ]);
    for (args, status) in [
        ("audit.yaml", 1),
        ("--ceiling ceiling.yaml good.yaml", 1),
        ("invalid.yaml", 1),
        ("missing.yaml", 2),
    ] {
        assert_eq!(folder.policy(&format!("test {args}")).status, status, "{args}");
    }
}

#[test]
fn the_operators_presets_are_listed_and_used() {
    let folder = Folder::with(&[("a.yaml", "allow: preset:corp")]);
    // By another process: a child that a parallel test forks would keep our descriptor open, and a
    // preset that has a writer is refused.
    let add_preset = |name: &str, text: &str| {
        folder.write("draft", text);
        let mut install = std::process::Command::new("install");
        install.current_dir(folder.path()).args(["-D", "draft", name]);
        assert!(install.status().unwrap().success());
    };
    add_preset("own/corp@2.yaml", "note: Our mirror\nallow: mirror.test");
    assert_eq!(folder.policy("check --preset-dir own a.yaml").status, 0);
    assert_eq!(folder.policy("check --preset-dir elsewhere a.yaml").status, 1);
    assert_eq!(folder.policy("explain --preset-dir own --allow preset:corp mirror.test").status, 0);
    let shown = folder.policy("presets --preset-dir own corp").stdout;
    assert_eq!(shown, "corp@2 (the operator's)\n  Our mirror\n  - mirror.test\n");

    add_preset("own/broken.yaml", "alow: a.test");
    let listed = folder.policy("presets --preset-dir own");
    assert_eq!(listed.status, 1);
    assert!(listed.stdout.contains("github@1") && listed.stderr.contains("broken.yaml:1:1"));
}

#[test]
fn the_schema_takes_good_files_and_refuses_misspelt_keys() {
    const VALIDATE: &str = "
import json, sys, jsonschema, yaml
schema = json.load(open('schema.json'))
jsonschema.Draft7Validator.check_schema(schema)
# Editors read YAML 1.2, in which a date is text.
yaml.SafeLoader.add_constructor('tag:yaml.org,2002:timestamp', lambda _, node: node.value)
for path in sys.argv[1:]:
    text = open(path, 'rb').read()
    load = json.loads if text.startswith(b'{') else yaml.safe_load
    if not jsonschema.Draft7Validator(schema).is_valid(load(text)):
        print(path)
";
    // These are refused by YAML parsers, before any schema is asked.
    const NOT_YAML: [&str; 2] = ["latin1-comment", "pasted-from-a-page"];
    let misspelt = [
        "dney: []",
        "allow: [{host: a.test, port: 22}]",
        "allow: {prest: github}",
        "deny: [{host: a.test, expires: 2027-03-31}]",
        "ingress: [{form: host, ports: 80}]",
        "limits: {uplaod: 1 MB}",
        "tests: [{alow: a.test}]",
        "mode: adit",
    ];
    let folder = Folder::with(&[("tested.yaml", TESTED), FILES[0]]);
    folder.write("schema.json", folder.policy("schema").stdout);
    let mut python = Command::new("/usr/bin/python3");
    python.current_dir(folder.path()).args(["-I", "-c", VALIDATE, "tested.yaml", FILES[0].0]);
    for good in ["policy/tests/fixtures/same", "examples"] {
        let files = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(good)).unwrap();
        python.args(files.map(|file| file.unwrap().path()).filter(|path| {
            path.extension().is_some_and(|end| end == "yaml")
                && !NOT_YAML.iter().any(|stem| path.file_stem().unwrap() == *stem)
        }));
    }
    let mut refused = String::new();
    for (at, text) in misspelt.iter().enumerate() {
        let name = format!("bad-{at}.yaml");
        folder.write(&name, text);
        python.arg(&name);
        refused += &format!("{name}\n");
    }
    let output = Output::of(&mut python);
    assert_eq!((output.stdout, &*output.stderr), (refused, ""));
}
