//! `learn`, `replay` and `show`, on journals and archives that the tests write.

use outgate_policy::{Policy, Source};
use serde_json::{Value, json};

use super::{Folder, Output};

#[test]
fn learn_writes_one_exact_rule_for_each_port_and_protocol() {
    let folder = journal(&[
        json!({"host": "a.cdn.test", "count": 3}),
        json!({"host": "b.cdn.test"}),
        json!({"host": "b.cdn.test", "port": 80, "protocol": "http"}),
        json!({"host": "mq.test", "port": 5671}),
        json!({"host": "both.test"}),
        json!({"host": "both.test", "protocol": "tcp"}),
        json!({"host": "both.test", "protocol": "udp"}),
        json!({"address": "2001:db8::7", "port": 22, "protocol": "tcp"}),
        json!({"address": "2001:db8::7", "port": 123, "protocol": "udp"}),
        json!({"host": "pastebin.com"}),
        json!({"host": "other.test", "sandbox": "other"}),
        json!({"host": "idle.test", "event": "dns", "port": null}),
        json!({"host": "a.cdn.test", "event": "dns", "port": null}),
        json!({"host": "ads.test", "verdict": "deny", "reason": "rule", "count": 7}),
    ]);
    let learned = ask(&folder, "learn --sandbox job").stdout;
    let expected = "allow: [a.cdn.test:443, b.cdn.test:443, b.cdn.test:80, tls://mq.test:5671,
        tcp://both.test:443, udp://both.test:443, '[2001:db8::7]:22', 'udp://[2001:db8::7]:123',
        pastebin.com:443]";
    assert_eq!(compile(&learned).hash(), compile(expected).hash(), "{learned}");
    for part in [
        "# 3 connections",
        "# RISKY: it takes uploads",
        "connected to:\n#   idle.test (1 lookup)\n# Denied:",
        "#   ads.test:443: a deny rule names it (7 attempts)",
    ] {
        assert!(learned.contains(part), "{part}: {learned}");
    }
    let report = json_of(&folder, "learn --sandbox job --json");
    assert_eq!(
        (&report["policy"], &report["rules"][0]["connections"]),
        (&json!(learned), &json!(3))
    );

    folder.write("learned.yaml", learned);
    let replayed = json_of(&folder, "replay learned.yaml --sandbox job --json");
    let changes = replayed["changes"].as_array().unwrap().iter();
    let denied: Vec<_> =
        changes.filter(|it| it["now"] == "deny").map(|it| &it["destination"]).collect();
    assert_eq!(denied, ["idle.test"]);
}

#[test]
fn learn_makes_no_rule_of_odd_names_guarded_addresses_or_mere_claims() {
    let odd = "x.test\n  - evil.test\u{2028}  - evil.test\x1b[2J";
    let folder = journal(&[
        json!({"host": odd}),
        json!({"host": odd, "verdict": "deny", "reason": "malformed-name"}),
        json!({"host": "*.test"}),
        json!({"host": ".test"}),
        json!({"host": "localhost"}),
        json!({"address": "127.0.0.1"}),
        json!({"address": "10.1.2.3", "verdict": "allow", "reason": "rule"}),
        json!({"host": "claimed.test", "verdict": "allow", "reason": "rule", "rule": "203.0.113.0/24:443"}),
        json!({"host": "db.test", "address": "10.1.2.3", "verdict": "allow", "reason": "rule", "rule": "db"}),
    ]);
    let learned = ask(&folder, "learn").stdout;
    assert_eq!(
        compile(&learned).hash(),
        compile("allow: [203.0.113.9:443, db.test:443]").hash(),
        "{learned}"
    );
    assert!(learned.bytes().all(|byte| matches!(byte, b'\n' | b' '..=b'~')));
    assert!(learned.contains("10.1.2.3:443: it is not a public address"), "{learned}");
    assert!(learned.contains("which only `private` opens"), "{learned}");
}

#[test]
fn neighbours_are_learned_and_replayed_as_peers() {
    let allowed = |mut record: Value| {
        for (key, value) in [("peer", "shop-db-1"), ("verdict", "allow"), ("reason", "rule")] {
            record[key] = value.into();
        }
        record
    };
    let folder = journal(&[
        allowed(json!({"host": "db", "event": "dns", "port": null})),
        allowed(json!({"host": "db", "port": 443, "protocol": "tcp", "address": "192.88.99.70"})),
        json!({"host": "cache", "peer": "cache", "port": 6379, "protocol": "tcp", "verdict": "deny"}),
        json!({"direction": "in", "port": 8000, "verdict": "allow", "reason": "published"}),
    ]);
    let learned = ask(&folder, "learn").stdout;
    assert_eq!(compile(&learned).hash(), compile("allow: ['peer:db:443']").hash(), "{learned}");
    assert!(learned.contains("#   peer:cache:6379: no rule allows it"), "{learned}");

    let changes = |policy: &str| {
        folder.write("new.yaml", policy);
        let report = json_of(&folder, "replay new.yaml --json");
        let changes = report["changes"].as_array().unwrap().iter();
        json!(changes.map(|it| [&it["destination"], &it["now"]]).collect::<Vec<_>>())
    };
    assert_eq!(changes(&learned), json!([]));
    let expected = json!([["peer:db:443", "deny"], ["peer:cache:6379", "allow"]]);
    assert_eq!(changes("allow: ['*:1-65535', 'peer:cache:6379']"), expected);
}

#[test]
fn learn_writes_rules_for_names_that_look_like_slips() {
    let folder = journal(&["-a.test", "preset", "all"].map(|host| json!({"host": host})));
    let learned = ask(&folder, "learn").stdout;
    let expected = "allow: ['https://-a.test', 'https://preset', 'https://all']";
    assert_eq!(compile(&learned).hash(), compile(expected).hash(), "{learned}");
}

#[test]
fn endless_names_are_counted_past_a_limit() {
    let records: Vec<_> = (0..10_005).map(|n| json!({"host": format!("n{n}.test")})).collect();
    let folder = journal(&records);
    let learned = ask(&folder, "learn");
    assert_eq!(compile(&learned.stdout).rule_counts(), (10_000, 0));
    assert!(learned.stderr.contains("no rule covers 5 connections"), "{}", learned.stderr);
    folder.write("none.yaml", "");
    let report = json_of(&folder, "replay none.yaml --json");
    assert_eq!((&report["changed"], &report["unlisted"]), (&json!(10_005), &json!(5)));
}

#[test]
fn a_selection_that_matches_nothing_is_an_error() {
    let folder = journal(&[json!({"host": "a.test"})]);
    folder.write("none.yaml", "");
    for args in
        ["learn --sandbox jbo", "learn --since 2026-01-02", "replay none.yaml --sandbox jbo"]
    {
        let output = ask(&folder, args);
        assert_eq!((output.status, &*output.stdout), (2, ""));
        assert!(output.stderr.contains("no record in"), "{}", output.stderr);
    }
}

#[test]
fn replay_judges_recorded_requests_and_says_where_there_are_none() {
    let request = |verdict, reason, method, path| json!({"event": "request", "host": "a.test", "verdict": verdict, "reason": reason, "method": method, "path": path});
    let folder = journal(&[
        request("allow", "rule", "GET", "/docs/a"),
        request("allow", "rule", "PUT", "/docs/a"),
        request("deny", "unlisted-request", "GET", "/app/info/refs"),
        request("allow", "rule", "POST", "/app/git-receive-pack"),
        json!({"host": "a.test", "verdict": "allow", "reason": "rule"}),
    ]);
    let rule =
        "{host: a.test, http: {methods: GET, path: /docs/*}, git: {repo: app, push: refs/a}}";
    folder.write("new.yaml", format!("allow: {rule}"));
    let report = ask(&folder, "replay new.yaml").stdout;
    for words in [
        "allow -> deny\n       1  PUT a.test:443/docs/a",
        "deny -> allow\n       1  GET a.test:443/app/info/refs",
        "1  the record does not list the refs of a push",
        "1  the new policy judges their requests, and the old one did not",
    ] {
        assert!(report.contains(words), "{words}: {report}");
    }
}

#[test]
fn learn_and_replay_choose_by_label_node_and_policy() {
    let folder = journal(&[
        json!({"host": "label.test", "labels": {"team": "data"}}),
        json!({"host": "node.test", "node": "host-2"}),
        json!({"event": "sandbox", "action": "attach", "policy": "sha256:ab", "detail": "build"}),
        json!({"host": "policy.test", "policy": "sha256:ab"}),
    ]);
    folder.write("none.yaml", "");
    for (flag, host) in
        [("label team=data", "label"), ("node host-2", "node"), ("policy build", "policy")]
    {
        let learned = ask(&folder, &format!("learn --{flag}")).stdout;
        let expected = compile(&format!("allow: [{host}.test:443]"));
        assert_eq!(compile(&learned).hash(), expected.hash(), "{learned}");
        assert_eq!(json_of(&folder, &format!("replay none.yaml --json --{flag}"))["changed"], 1);
    }
}

#[test]
fn replay_joins_a_request_to_its_later_records_and_judges_what_was_sent() {
    let request = |id, path, more: Value| {
        let mut record = json!({"event": "request", "host": "a.test", "verdict": "allow",
            "reason": "rule", "method": "POST", "path": path, "request_id": id});
        record.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        record
    };
    let refs = |name| json!([{"ref": name, "old": "0".repeat(40), "new": "a".repeat(40)}]);
    let push = "/app/git-receive-pack";
    let folder = journal(&[
        request("1", push, json!({"ref_updates": refs("refs/a")})),
        request(
            "2",
            push,
            json!({"event": "push", "verdict": null, "ref_updates": refs("refs/b")}),
        ),
        request("2", push, json!({"ref_updates": refs("refs/a")})),
        request("1", push, json!({"event": "response", "verdict": null, "status": 200})),
        request("3", "/docs/a", json!({"raw_path": "/x/../docs/a"})),
        request("4", "/docs/[...]a", json!({"truncated": true})),
    ]);
    let rule = "{host: a.test, http: {path: /docs/*}, git: {repo: app, push: refs/a}}";
    folder.write("new.yaml", format!("allow: {rule}"));
    let report = ask(&folder, "replay new.yaml").stdout;
    for words in [
        "1  POST a.test:443/app/git-receive-pack",
        "1  POST a.test:443/x/../docs/a",
        "1  the record has only a part of the request",
    ] {
        assert!(report.contains(words), "{words}: {report}");
    }
}

#[test]
fn replay_groups_the_changes_and_counts_what_it_cannot_judge() {
    let allowed = |host| json!({"host": host, "verdict": "allow", "reason": "rule"});
    let folder = journal(&[
        allowed("kept.test"),
        allowed("lost.test"),
        allowed("lost.test"),
        json!({"host": "new.test", "verdict": "deny", "event": "dns", "port": null, "count": 4}),
        json!({"host": "new.test", "verdict": "deny", "reason": "ceiling"}),
        json!({"host": "mq.test", "port": 5671, "protocol": "tcp"}),
        json!({"event": "gap", "verdict": "deny", "count": 9}),
        json!({"event": "close"}),
        json!({"v": 2}),
    ]);
    folder.write("new.yaml", "allow: [kept.test, new.test, 'tls://mq.test:5671']");
    let expected = "allow -> deny
       2  lost.test:443 (tls): no rule allows it
deny -> allow
       4  new.test (dns): a rule names it (new.test)
not judged again
       1  a ceiling refused them; name one with --ceiling
       9  the journal has a count or a gap in their place
       1  the lines are damaged, or of a later release
       1  the new rule expects TLS or HTTP, and the record says only tcp
6 of 7 attempts would have been judged otherwise
";
    assert_eq!(ask(&folder, "replay new.yaml").stdout, expected);
    folder.write("ceiling.yaml", "allow: [kept.test]");
    assert_eq!(json_of(&folder, "replay new.yaml --ceiling ceiling.yaml --json")["unchanged"], 6);
}

#[test]
fn show_prints_yaml_that_compiles_to_the_same_hash() {
    let every_key = r##"
        mode: audit
        allow: ["*", .a.test, "udp://[2001:db8::/48]:123", "tcp://b.test:80-443", 10.1.0.0/16:22,
          {host: "*.db.test", depth: 2, ports: [1, 5-9], private: [10.0.0.0/8, "fd00::/8"], id: "é \"#: x"},
          {cidr: "2001:db8::1", ports: 22, expires: "2027-01-01T00:00:00.123456789Z"}]
        deny: [c.test, "https://d.test", e.test:22, "2001:db8::/64", {host: "*.f.test", depth: 1, id: "null"},
          {cidr: "2001:db8:1::/64", id: six}]
        ingress: [{from: host, ports: [80, 90-99]}, {from: "fd00::/8", ports: 22}]
        limits: {connections: 1, connections_per_second: 2, upload: 3 kB, download: 1 GiB,
          bandwidth: 5 MB/s, wildcard_names: 6}"##;
    let folder = Folder::with(&[]);
    for policy in [compile(every_key), compile("")] {
        folder.write(&archived(&policy.hash()[7..]), serde_json::to_vec(&policy).unwrap());
        for hash in [&policy.hash()[..], &policy.hash()[7..15]] {
            assert_eq!(
                compile(&ask(&folder, &format!("show {hash}")).stdout).hash(),
                policy.hash()
            );
        }
    }
}

#[test]
fn show_reads_version_1_and_refuses_what_is_ambiguous_or_altered() {
    let (folder, fixture) =
        (Folder::with(&[]), include_str!("../fixtures/archived-policy-v1.json"));
    folder.write(&archived(FIXTURE_HASH), fixture);
    folder.write(&archived(&format!("{:0<64}", &FIXTURE_HASH[..4])), fixture);

    let shown = json_of(&folder, &format!("show {} --json", &FIXTURE_HASH[..8]));
    assert_eq!(compile(shown["yaml"].as_str().unwrap()).hash()[7..], *FIXTURE_HASH);
    for (hash, cause) in [
        (&FIXTURE_HASH[..4], "2 policies start with"),
        (&format!("{}0000", &FIXTURE_HASH[..4]), "it was altered"),
        ("00000000", "no policy in"),
        ("../x", "not the start of a hash"),
    ] {
        let output = ask(&folder, &format!("show {hash}"));
        assert!(output.status == 2 && output.stderr.contains(cause), "{}", output.stderr);
    }
}

/// Each record is a TLS connection that audit mode let pass, but for the fields given.
pub(super) fn journal(records: &[Value]) -> Folder {
    let line = |(seq, fields): (usize, &Value)| {
        let mut record = json!({
            "v": 1, "time": "2026-01-01T00:00:00.000000Z", "node": "n", "stream": "s", "seq": seq,
            "event": "connect", "direction": "out", "sandbox": "job", "verdict": "would-deny",
            "reason": "no-rule", "protocol": "tls", "address": "203.0.113.9", "port": 443, "prev": "",
        });
        record.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        format!("{record}\n")
    };
    let lines: String = records.iter().enumerate().map(line).collect();
    Folder::with(&[("state/audit/20260101T000000.000000Z-0000000000000001-000001.jsonl", &lines)])
}

pub(super) fn ask(folder: &Folder, args: &str) -> Output {
    let mut command = folder.command(args);
    command
        .env("OUTGATE_STATE_DIR", "state")
        .env("OUTGATE_PUBLIC_RANGE", "203.0.113.0/24,2001:db8::/32");
    Output::of(&mut command)
}

pub(super) fn json_of(folder: &Folder, args: &str) -> Value {
    let output = ask(folder, args);
    serde_json::from_str(&output.stdout).expect(&output.stderr)
}

pub(super) fn compile(yaml: &str) -> Policy {
    Policy::compile(&[Source::file("test", yaml.as_bytes()).unwrap()]).unwrap()
}

pub(super) fn archived(digits: &str) -> String {
    format!("state/audit/policies/{digits}.policy")
}

const FIXTURE_HASH: &str = "37915f222dbd0cbc2499c80e49b0ff169102a857eaf4173ca52081162f522799";
