use outgate_policy::Protocol::Tls;
use outgate_policy::{Change, Diff, Guard, Mode, Policy, Source};

use crate::{Case, compile, host, policy};

fn layers(texts: &[&str]) -> Policy {
    let sources = texts.iter().map(|text| Source::file("layer", text.as_bytes()).unwrap());
    Policy::compile(&Vec::from_iter(sources)).unwrap()
}

#[test]
fn it_takes_away_and_never_allows() {
    let case = Case::new("{allow: [a.test, b.test, '*.c.test'], only: [a.test, d.test, .c.test]}");
    let names = ["a.test", "b.test", "c.test", "x.c.test", "d.test"];
    let expected = ["allow", "deny only", "deny no-rule", "allow", "deny no-rule"];
    assert_eq!(names.map(|name| case.lookup(name)), expected);
    assert_eq!(names.map(|name| case.name(name, 443, Tls)), expected);
    assert_eq!(case.answer("b.test", "8.8.8.8"), "deny only");
}

#[test]
fn an_address_needs_a_range_whatever_name_is_sent() {
    let case = Case::new("{allow: '0.0.0.0/0:443', only: [a.test, 8.8.8.0/24, 10.0.0.0/8]}");
    assert_eq!(case.address("8.8.8.8:443", Some("b.test")), "allow");
    assert_eq!(case.address("9.9.9.9:443", Some("a.test")), "deny only");
    assert_eq!(case.address("10.0.0.1:443", None), "deny private-address");
}

#[test]
fn a_name_outside_keeps_its_request_rules() {
    let case = Case::new(
        "{allow: ['8.8.8.0/24:443', {host: a.test, http: [{methods: GET}]}], only: 8.8.8.0/24}",
    );
    assert_eq!(case.address("8.8.8.8:443", Some("a.test")), "deny restricted");
}

#[test]
fn it_beats_audit_mode_and_ask_and_an_empty_list_closes_all() {
    let case = Case::new("{mode: audit, only: a.test}");
    assert_eq!(["a.test", "b.test"].map(|it| case.lookup(it)), ["would-deny no-rule", "deny only"]);
    let case = Case::new("{ask: '*', only: a.test}");
    assert_eq!(["a.test", "b.test"].map(|it| case.judge().asks_about(&host(it))), [true, false]);
    for empty in ["only: []", "only:"] {
        assert_eq!(Case::new(&format!("allow: '*'\n{empty}")).lookup("a.test"), "deny only");
    }
}

#[test]
fn every_layer_must_list_a_destination() {
    let both = layers(&[
        "only: ['*.a.test', b.test, c.test, 8.0.0.0/8]",
        "only: [x.a.test, '*.y.a.test', a.test, '*.b.test', c.test, 8.8.8.8, 9.9.9.9]",
    ]);
    assert_eq!(both.hash(), policy("only: [x.a.test, '*.y.a.test', c.test, 8.8.8.8]").hash());
}

#[test]
fn it_is_hashed_stored_and_written_back() {
    let hashes = ["allow: a.test", "{allow: a.test, only: []}", "{allow: a.test, only: '*'}"]
        .map(|yaml| policy(yaml).hash().clone());
    assert!(hashes[0] != hashes[1] && hashes[1] != hashes[2]);
    for yaml in ["only: []", "only: ['*', no., '::/0', 8.8.8.8]"] {
        let own = policy(yaml);
        let stored: Policy = serde_json::from_str(&serde_json::to_string(&own).unwrap()).unwrap();
        assert_eq!([stored.hash(), policy(&own.to_yaml(Mode::Enforce)).hash()], [own.hash(); 2]);
    }
}

#[test]
fn a_diff_shows_what_it_no_longer_keeps_out() {
    let wider = |old, new| {
        let diff = Diff::between(&policy(old), &policy(new), &Guard::default(), Default::default());
        Vec::from_iter(diff.wider.into_iter().map(|change| match change {
            Change::Only { entry } => entry.unwrap_or("all".into()),
            other => format!("{other:?}"),
        }))
    };
    assert_eq!(wider("only: a.test", "only: [a.test, b.test]"), ["b.test"]);
    assert_eq!(wider("only: a.test", "allow: []"), ["all"]);
    assert_eq!(wider("only: '*.test'", "only: a.test"), [""; 0]);
    let rules = wider("{allow: [], only: a.test}", "{allow: '*.test', only: a.test}");
    assert_eq!(rules.len(), 1, "{rules:?}");
}

#[test]
fn an_entry_that_no_rule_opens_is_found() {
    let unreachable = |only: &str| {
        let rules = "{allow: [a.test, x.b.test, '8.8.8.8:53'], ask: c.test, deny: x.b.test}";
        let case = Case { policy: layers(&[rules, only]), ..Case::default() };
        case.judge().unreachable_only_entry(&policy(only))
    };
    assert_eq!(unreachable("only: [a.test, '*.test', c.test, 8.0.0.0/8]"), None);
    for entry in ["d.test", "x.b.test", "*.a.test", "9.9.9.9"] {
        assert_eq!(unreachable(&format!("only: [a.test, '{entry}']")).as_deref(), Some(entry));
    }
}

#[test]
fn mistakes_are_named() {
    for (yaml, complaint) in [
        ("only: 'a.test:443'", "no ports"),
        ("only: 'https://a.test'", "no ports"),
        ("only: 'a-*.test'", "whole first label"),
        ("only: [{host: a.test}]", "a name or a range"),
    ] {
        let errors = compile(yaml).unwrap_err().to_string();
        assert!(errors.contains(complaint), "{yaml}: {errors}");
    }
    assert!(policy("only: a.test").check_as_ceiling().is_err());
}
