//! `peer` rules: their spellings, their verdicts, and what the tools make of them.

use outgate_policy::{Change, Diff, Guard, Policy, Protocol, Source, one_line_rule, peer_rule};
use proptest::prelude::*;

use crate::{Case, compile, host, policy, seeded, words};

impl Case {
    fn peer(&self, name: &str, port: u16) -> String {
        let target = "10.9.0.2:1".parse().unwrap();
        words(self.judge().peer(&host(name), port, target).map(|permit| {
            assert_eq!(permit.address(), target);
            permit.decision().clone()
        }))
    }

    fn peer_lookup(&self, name: &str) -> String {
        words(self.judge().peer_lookup(&host(name)))
    }
}

#[test]
fn a_peer_rule_opens_its_names_and_ports_and_no_host() {
    let case = Case::new("allow: [{peer: DB, ports: [5432]}, 'peer:web-*:80']");
    assert_eq!([case.peer("db", 5432), case.peer("web-1.a", 80)], ["allow"; 2]);
    assert_eq!([case.peer_lookup("db"), case.peer_lookup("web-1")], ["allow"; 2]);
    let closed = [case.peer("db", 80), case.peer("db2", 5432), case.peer_lookup("web")];
    assert_eq!(closed, ["deny no-rule"; 3]);
    assert_eq!([case.lookup("db"), case.name("db", 5432, Protocol::Tcp)], ["deny no-rule"; 2]);
}

#[test]
fn no_other_rule_and_no_audit_mode_opens_a_neighbour() {
    let case = Case::new("mode: audit\nallow: ['db:5432', '*:1-65535', '10.0.0.0/8:1-65535']");
    assert_eq!([case.peer("db", 5432), case.peer_lookup("db")], ["deny no-rule"; 2]);
}

#[test]
fn only_a_peer_deny_closes_a_neighbour() {
    let case = Case::new("allow: ['peer:*:80-90']\ndeny: ['peer:a', 'peer:b:80', '*', 0.0.0.0/0]");
    assert_eq!([case.peer("a", 81), case.peer_lookup("a"), case.peer("b", 80)], ["deny rule"; 3]);
    assert_eq!([case.peer("b", 81), case.peer_lookup("b"), case.peer("c", 80)], ["allow"; 3]);
}

#[test]
fn a_ceiling_consents_only_with_a_peer_rule() {
    let under = |ceiling| {
        let case = Case::new("allow: ['peer:db:5432-5433']").under(ceiling);
        [case.peer("db", 5432), case.peer_lookup("db")]
    };
    assert_eq!(under("allow: ['peer:*:1-65535']"), ["allow"; 2]);
    assert_eq!(under("allow: ['peer:db:5433']"), ["deny ceiling", "allow"]);
    for ceiling in [
        "mode: audit\nallow: ['*:1-65535', '10.0.0.0/8:1-65535']",
        "allow: ['peer:db:80']",
        "allow: ['peer:*:1-65535']\ndeny: ['peer:d*']",
    ] {
        assert_eq!(under(ceiling), ["deny ceiling"; 2], "{ceiling}");
    }
}

#[test]
fn a_granted_peer_expires() {
    let until = "2030-01-01T00:00:00Z".parse().unwrap();
    let granted =
        Policy::compile(&[Source::grant(&peer_rule(&host("db"), 5432), until, None)]).unwrap();
    let case = Case { policy: granted, ..Case::default() };
    assert_eq!(case.policy.next_expiry(case.now), Some(until));
    assert_eq!(case.peer("db", 5432), "allow");
    let case = Case { now: until, ..case };
    assert_eq!([case.peer("db", 5432), case.peer_lookup("db")], ["deny no-rule"; 2]);
}

#[test]
fn a_grant_is_told_what_still_refuses_it() {
    let case = Case::new("allow: ['peer:db-*:5432']\ndeny: ['peer:db-main']");
    let told = case.judge().overrides(&Source::allow("peer:db-*:5432"));
    assert_eq!(told, ["the deny rule peer:db-main still refuses peer:db-main:5432"]);
}

#[test]
fn every_spelling_reads_back_as_the_same_rule() {
    for (written, normal) in [
        ("peer:DB:5433,5432", "peer:db:5432-5433"),
        ("{peer: db, ports: [5432]}", "peer:db:5432"),
        ("peer: db:5432", "peer:db:5432"),
        ("{peer: '*', ports: 80, id: all}", r#"{peer: "*:80", id: "all"}"#),
        // These are ports of a host that is called `peer`.
        ("peer:5432", "peer:5432"),
        ("peer: 1-2, 4", "peer:1-2,4"),
    ] {
        assert_eq!([written, normal].map(|it| one_line_rule(it).unwrap()), [normal; 2]);
    }
    assert_eq!(Case::new("allow: ['peer:5432']").name("peer", 5432, Protocol::Tcp), "allow");

    let own = policy("allow: [{peer: db, ports: 1, id: a}, 'peer:*:2']\ndeny: [{peer: 1-2}]");
    let sent: Policy = serde_json::from_str(&serde_json::to_string(&own).unwrap()).unwrap();
    assert_eq!([sent.hash(), policy(&own.to_yaml(own.mode())).hash()], [own.hash(); 2]);
    assert_eq!(own.rule_counts(), (2, 1));
    let hash = |rules| policy(rules).hash().clone();
    assert_eq!(hash("allow: ['peer:db:2', 'peer:DB:1']"), hash("allow: ['peer:db:1-2']"));
    assert_ne!(hash("allow: ['peer:db:1']"), hash("allow: ['db:1']"));
    assert_ne!(hash("deny: ['peer:db']"), hash("deny: [db]"));
}

#[test]
fn what_makes_no_sense_on_a_peer_is_refused() {
    let many: Vec<_> = (0..=1000).map(|n| format!("'peer:db{n}:1'")).collect();
    for (rule, complaint) in [
        ("peer:db", "a `peer` rule needs ports"),
        ("{peer: db}", "a `peer` rule needs ports"),
        ("{peer: 'db:1', ports: 2}", "already given with the peer"),
        ("{peer: db, ports: 1, private: 10.0.0.0/8}", "`private` needs a `host`"),
        ("{peer: db, ports: 1, depth: 1}", "`depth` needs a `host`"),
        ("{peer: db, ports: 1, http: [{path: /}]}", "`http` needs a `host`"),
        ("{peer: db, ports: 1, git: [{repo: a/b}]}", "`git` needs a `host`"),
        ("{peer: db, ports: 1, protocol: udp}", "UDP does not pass"),
        ("{peer: db, ports: 1, protocol: tls}", "takes no `protocol`"),
        ("{peer: db, ports: 1, host: a.test}", "not both"),
        ("{host: 'peer:db:1'}", "a peer is not a host"),
        ("{peer: 10.0.0.2, ports: 1}", "could be read as an address"),
        ("{peer: a/b, ports: 1}", "cannot contain `/`"),
        ("{peer: '**', ports: 1}", "`**` means"),
        (&many.join(", "), "more than 1000 `peer` rules"),
    ] {
        let errors = compile(format!("allow: [{rule}]")).unwrap_err();
        assert!(errors.problems().iter().any(|it| it.message.contains(complaint)), "{errors}");
    }
    assert!(compile("deny: [{peer: db, expires: 2030-01-01}]").is_err());
}

fn rules() -> impl Strategy<Value = String> {
    let name = prop::sample::select(&["a", "b", "ab", "*", "a*", "*b", "a*b", "*a*"][..]);
    let rule = (name, prop::sample::select(&["1", "2", "1-2"][..]));
    let list = prop::collection::vec(rule, 0..3).prop_map(|rules| {
        Vec::from_iter(rules.iter().map(|(name, ports)| format!("'peer:{name}:{ports}'"))).join(",")
    });
    (list.clone(), list).prop_map(|(allow, deny)| format!("allow: [{allow}]\ndeny: [{deny}]"))
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn a_diff_misses_no_neighbour_and_its_examples_hold(old in rules(), new in rules()) {
        let (old, new) = (Case::new(&old), Case::new(&new));
        let gains = |name: &str, port| new.peer(name, port) == "allow" && old.peer(name, port) != "allow";
        let Diff { wider, .. } = Diff::between(&old.policy, &new.policy, &Guard::default(), old.now);
        let names = ["a", "b", "x", "ab", "ax", "xb", "xa", "axb", "xax", "xab"];
        let is_wider = names.iter().any(|name| gains(name, 1) || gains(name, 2));
        prop_assert!(!is_wider || !wider.is_empty());
        for change in &wider {
            let Change::Access(access) = change else { panic!("{change:?}") };
            if let Some(example) = &access.example {
                prop_assert!(gains(example.name.as_ref().unwrap().as_str(), example.port));
            }
        }
        let same = Diff::between(&new.policy, &new.policy, &Guard::default(), old.now);
        prop_assert!(same.wider.is_empty());
    }
}
