use jiff::Timestamp;
use outgate_policy::Protocol::{Http, Tcp, Tls, Udp};
use outgate_policy::{Mode, Policy, Source};

use crate::{Case, host};

#[test]
fn the_default_policy_denies_everything() {
    let case = Case::default();
    assert_eq!(case.lookup("a.test"), "deny no-rule");
    assert_eq!(case.name("a.test", 443, Tls), "deny no-rule");
    assert_eq!(case.address("11.0.0.1:443", None), "deny no-rule");
}

#[test]
fn patterns_match_what_the_manual_says() {
    let cases = [
        ("a.test", "a.test", "b.a.test ba.test a.test.b test"),
        ("'*.a.test'", "b.a.test c.b.a.test", "a.test ba.test"),
        (".a.test", "a.test c.b.a.test", "ba.test test"),
        ("{host: '*.a.test', depth: 1}", "b.a.test", "a.test c.b.a.test"),
        ("ecr.*.a.test", "ecr.eu.a.test", "ecr.a.test ecr.x.y.a.test b.ecr.eu.a.test"),
        ("cache-*.test", "cache-1.test", "cache.test cache-1.b.test"),
        ("'*-api.test'", "eu-api.test", "api.test b.eu-api.test"),
        ("'*.münchen.test'", "a.xn--mnchen-3ya.test", "a.munchen.test"),
        ("'*'", "a b.c.test", ""),
    ];
    for (pattern, matched, missed) in cases {
        let case = Case::new(&format!("allow: [{pattern}]"));
        for (names, verdict) in [(matched, "allow"), (missed, "deny no-rule")] {
            for name in names.split_whitespace() {
                assert_eq!(case.name(name, 443, Tls), verdict, "{pattern} on {name}");
            }
        }
    }
}

#[test]
fn each_port_expects_a_protocol() {
    let case = Case::new(
        "allow: [a.test, 'a.test:22', 'https://a.test:8443', 'tcp://a.test:8443', 'udp://a.test:123']",
    );
    let wrong = "deny wrong-protocol";
    for (port, verdicts) in [
        (443, ["allow", wrong, wrong, "deny no-rule"]),
        (80, [wrong, "allow", wrong, "deny no-rule"]),
        (22, ["allow", "allow", "allow", "deny no-rule"]),
        (8443, ["allow", wrong, wrong, "deny no-rule"]),
        (123, ["deny no-rule", "deny no-rule", "deny no-rule", "allow"]),
    ] {
        assert_eq!([Tls, Http, Tcp, Udp].map(|p| case.name("a.test", port, p)), verdicts, "{port}");
    }
    let reading = [80, 443, 8443, 22].map(|port| case.judge().reads_names(port));
    assert_eq!(reading, [true, true, true, false]);
    assert_eq!(case.judge().udp_ports(), [123..=123]);
}

#[test]
fn a_name_resolves_only_while_some_port_is_open() {
    let case =
        Case::new("{allow: ['*.test:20-29'], deny: ['a.test:20-28', 'b.test:1-99', c.test]}");
    let verdicts = ["a.test", "b.test", "c.test"].map(|name| case.lookup(name));
    assert_eq!(verdicts, ["allow", "deny rule", "deny rule"]);
}

#[test]
fn a_lookup_never_becomes_a_permit() {
    let case = Case::new("{mode: audit, allow: [a.test]}");
    let looked_up = case.judge().lookup(&host("a.test")).unwrap();
    let denial = case.judge().permit(&looked_up, "11.0.0.1".parse().unwrap()).unwrap_err();
    assert_eq!(denial, outgate_policy::Reason::NoRule.into());
    assert_eq!(case.dial("a.test", "11.0.0.1:443"), "allow");
}

#[test]
fn a_name_decision_does_not_outlive_its_rule() {
    let case = Case::new("allow: [a.test]");
    let allowed = case.judge().name(&host("a.test"), 443, Tls).unwrap();
    let ip = "11.0.0.1".parse().unwrap();
    assert!(case.judge().permit(&allowed, ip).is_ok());
    let denial = Case::default().judge().permit(&allowed, ip).unwrap_err();
    assert_eq!(denial, outgate_policy::Reason::NoRule.into());
}

#[test]
fn private_opens_one_range_for_one_name_and_port() {
    let case = Case::new("allow: [.test, {host: db.test, ports: 5432, private: 10.20.0.0/16}]");
    assert_eq!(case.dial("db.test", "10.20.0.1:5432"), "allow");
    assert_eq!(case.dial("db.test", "10.21.0.1:5432"), "deny private-address");
    assert_eq!(case.dial("db.test", "10.20.0.1:443"), "deny private-address");
    assert_eq!(case.answer("db.test", "10.20.0.1"), "shown");
    assert_eq!(case.answer("web.test", "10.20.0.1"), "deny private-address");
}

#[test]
fn a_denied_range_beats_an_allowed_name() {
    let case = Case::new("{allow: ['a.test:443,22'], deny: [11.0.0.0/24, '12.0.0.0/8:22']}");
    assert_eq!(case.dial("a.test", "11.0.0.1:443"), "deny rule");
    assert_eq!(case.dial("a.test", "[64:ff9b::11.0.0.1]:443"), "deny rule");
    assert_eq!(case.dial("a.test", "12.0.0.1:22"), "deny rule");
    assert_eq!(case.dial("a.test", "12.0.0.1:443"), "allow");
    assert_eq!(case.answer("a.test", "11.0.0.1"), "deny rule");
    assert_eq!(case.answer("a.test", "12.0.0.1"), "shown");
}

#[test]
fn under_a_range_a_claimed_name_can_only_refuse() {
    let case = Case::new("{allow: [a.test, '10.30.4.0/24:8080', '8.0.0.0/6:22'], deny: b.test}");
    assert_eq!(case.address("10.30.4.7:8080", Some("unlisted.test")), "allow");
    assert_eq!(case.address("10.30.4.7:8080", Some("b.test")), "deny rule");
    assert_eq!(case.address("11.0.0.1:443", Some("a.test")), "deny no-rule");
    assert_eq!(case.address("11.0.0.1:22", None), "allow");
    assert_eq!(case.address("10.0.0.1:22", None), "deny private-address");
}

#[test]
fn audit_mode_relaxes_only_the_last_step() {
    let case = Case::new("{mode: audit, allow: [a.test], deny: [b.test]}");
    assert_eq!(case.name("a.test", 443, Tcp), "would-deny wrong-protocol");
    assert_eq!(case.lookup("c.test"), "would-deny no-rule");
    assert_eq!(case.dial("c.test", "11.0.0.1:25"), "would-deny no-rule");
    assert_eq!(case.address("11.0.0.1:25", None), "would-deny no-rule");
    assert_eq!(case.lookup("b.test"), "deny rule");
    assert_eq!(case.name("b.test", 0, Tcp), "deny no-rule");
    assert_eq!(case.dial("c.test", "10.0.0.1:25"), "deny private-address");
    assert_eq!(case.judge().udp_ports(), [1..=65535]);
}

#[test]
fn the_narrowest_rule_is_named_by_its_id_or_spelling() {
    let case =
        Case::new("allow:\n- .test\n- {id: api, host: api.test, reason: Ours}\n- Git.test:22");
    let allowed = |name, port| case.judge().name(&host(name), port, Tls).unwrap();
    let rules = [("api.test", 443), ("git.test", 22), ("git.test", 443)]
        .map(|(name, port)| allowed(name, port).decision().rule.as_deref().unwrap().to_owned());
    assert_eq!(rules, ["api", "git.test:22", ".test"]);
    let origin = case.policy.origin(allowed("api.test", 443).decision()).unwrap();
    assert_eq!(
        (&*origin.file, origin.line, origin.reason.as_deref()),
        ("test.yaml", 3, Some("Ours"))
    );
    assert!(!allowed("api.test", 443).by_wildcard());
    assert!(allowed("other.test", 443).by_wildcard());
}

#[test]
fn exact_names_are_those_really_allowed_there() {
    let case = Case::new(
        "{allow: ['a.test:22', 'a.test:20-30', '.b.test:1-99', '*.c.test:22', 'd.test:22', \
         'tls://e.test:22', 'udp://f.test:22', 'g.test:23-30'], deny: d.test}",
    );
    let names = |protocol| Vec::from_iter(case.judge().exact_names(22, protocol).cloned());
    assert_eq!(names(Tcp), [host("a.test"), host("b.test")]);
    assert_eq!(names(Udp), [host("f.test")]);
}

#[test]
fn a_date_lasts_through_its_day_and_a_grant_until_its_time() {
    let time = |text: &str| text.parse::<Timestamp>().unwrap();
    let (noon, midnight) = (time("2027-03-31T12:00:00Z"), time("2027-04-01T00:00:00Z"));
    let sources =
        [Source::allow("{host: a.test, expires: 2027-03-31}"), Source::grant("b.test", noon, None)];
    let mut case = Case { policy: Policy::compile(&sources).unwrap(), ..Case::default() };
    for (now, verdicts, next) in [
        (time("2027-03-31T11:59:59Z"), ["allow", "allow"], Some(noon)),
        (noon, ["allow", "deny no-rule"], Some(midnight)),
        (midnight, ["deny no-rule", "deny no-rule"], None),
    ] {
        case.now = now;
        assert_eq!(["a.test", "b.test"].map(|name| case.lookup(name)), verdicts);
        assert_eq!(case.policy.next_expiry(now), next);
    }
}

#[test]
fn layers_add_up_and_the_stricter_wins() {
    let file = |yaml: &str| Source::file("layer", yaml.as_bytes()).unwrap();
    let mut sources = vec![
        file("{allow: [a.test, b.test], limits: {upload: 2 MB, connections: 5}}"),
        file("limits: {upload: 1 MB, bandwidth: 1 KiB/s}"),
        Source::deny("b.test"),
        Source::mode(Mode::Audit),
    ];
    let case = Case { policy: Policy::compile(&sources).unwrap(), ..Case::default() };
    let verdicts = ["a.test", "b.test", "c.test"].map(|name| case.lookup(name));
    assert_eq!(verdicts, ["allow", "deny rule", "would-deny no-rule"]);
    let limits = case.policy.limits();
    assert_eq!((limits.upload, limits.bandwidth), (Some(1_000_000), Some(1024)));
    assert_eq!((limits.connections, limits.download), (Some(5), None));
    sources.insert(0, file("mode: enforce"));
    assert_eq!(Policy::compile(&sources).unwrap().mode(), Mode::Enforce);
}
