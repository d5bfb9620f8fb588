//! DNS questions about the names that clients derive from an allowed one.

use outgate_policy::{Destination, Lookup, Question};

use crate::{Case, host, words};

#[test]
fn a_derived_name_follows_its_host_unless_something_denies_it() {
    let listed = "allow: [a.test]";
    let audit = "mode: audit";
    let lookups = "allow: ['a.test:53']";
    for (policy, ceiling, name, expected) in [
        (listed, None, "_ldap._tcp.a.test", "allow"),
        (listed, None, "_dmarc.a.test", "allow"),
        (listed, None, "_ldap._data.a.test", "deny no-rule"),
        (listed, None, "_data._tcp.a.test", "deny no-rule"),
        (listed, None, "_ldap._tcp._ldap._tcp.a.test", "deny no-rule"),
        (listed, None, "_http._tcp.a.test", "service-lookup"),
        (listed, None, "_http._tcp.b.test", "deny no-rule"),
        (listed, None, "_99999._tcp.a.test", "deny no-rule"),
        (listed, Some(listed), "_ldap._tcp.a.test", "allow"),
        (listed, Some("allow: [b.test]"), "_ldap._tcp.a.test", "deny no-rule"),
        (listed, Some("allow: [a.test]\ndeny: ['*.a.test']"), "_ldap._tcp.a.test", "deny no-rule"),
        (audit, None, "_ldap._tcp.a.test", "would-deny no-rule"),
        (audit, None, "_http._tcp.a.test", "service-lookup"),
        (audit, None, "1.2.0.192.in-addr.arpa", "reverse-lookup"),
        (listed, None, "data.2.0.192.in-addr.arpa", "deny no-rule"),
        ("deny: [.arpa]", None, "1.2.0.192.in-addr.arpa", "deny rule"),
        ("allow: ['*']", Some(listed), "8.8.8.8.in-addr.arpa", "reverse-lookup"),
        (
            "allow: [{host: '*.10.in-addr.arpa', private: 10.0.0.0/8}]",
            None,
            "1.0.0.10.in-addr.arpa",
            "allow",
        ),
        (listed, None, "a.test.corp.example.com", "search-suffix"),
        (listed, None, "b.test.corp.example.com", "deny no-rule"),
        (listed, None, "a.test.example.com", "deny no-rule"),
        ("allow: [db.staging]", None, "db.staging.svc.cluster.local", "deny no-rule"),
        (lookups, Some(listed), "a.test", "allow"),
        (lookups, Some("mode: audit"), "a.test", "deny ceiling"),
        ("allow: ['a.test:22']", Some(listed), "a.test", "deny ceiling"),
    ] {
        let case = Case::new(policy);
        let case = if let Some(ceiling) = ceiling { case.under(ceiling) } else { case };
        let search = &[host("corp.example.com")];
        let question = Question { name: &host(name), wants_address: false, search };
        let outcome = match case.judge().question(question) {
            Ok(Lookup::Local(reason)) => reason.to_string(),
            Ok(Lookup::Upstream(decision)) => words(Ok(decision.decision().clone())),
            Err(refusal) => words(Err(refusal)),
        };
        assert_eq!(outcome, expected, "{name} under {policy} and {ceiling:?}");
    }
}

#[test]
fn explain_takes_a_derived_name_on_port_53_for_its_lookup() {
    let case = Case::new("allow: [a.test]");
    for (target, verdict) in [
        ("_ldap._tcp.a.test:53", "allow"),
        ("_http._tcp.a.test:53", "allow"),
        ("_ldap._tcp.a.test:389", "deny"),
        ("_ldap._tcp.b.test:53", "deny"),
    ] {
        let (_, decision) = target.parse::<Destination>().unwrap().put_to(case.judge(), None);
        assert_eq!(decision.verdict.as_str(), verdict, "{target}");
    }
}
