//! `Diff` beside the judge, which is asked about everything in the small world.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use outgate_policy::{Change, Diff, Example, Judge, Mode, Outcome, Policy, Route, Source, Verdict};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::{Rule, addresses, at, attempts, case, rule, rules};
use crate::{Case, host, seeded};

/// Whether the attempt passes, and if so whether a rule allows it.
fn outcome(judge: Judge, attempt: &Example, claimed: bool) -> Option<bool> {
    let &Example { ref name, address, port, protocol } = attempt;
    let decision = match (name, address) {
        (Some(name), None) => judge.name(name, port, protocol).ok()?.decision().clone(),
        (Some(name), Some(ip)) if !claimed => {
            judge.permit(&judge.name(name, port, protocol).ok()?, ip).ok()?.decision().clone()
        }
        (name, ip) => {
            let address = SocketAddr::new(ip.unwrap(), port);
            judge.address(address, protocol, name.as_ref()).ok()?.decision().clone()
        }
    };
    Some(decision.verdict == Verdict::Allow)
}

/// Whether some change speaks of this port, by this time.
fn reported(changes: &[Change], port: u16, second: i64) -> bool {
    let holds = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        (first.parse().unwrap()..=last.parse().unwrap()).contains(&port)
    };
    changes.iter().any(|change| match change {
        Change::Access(access) => {
            access.from.is_none_or(|from| from <= at(second))
                && access.ports.values().any(|ports| ports.split(',').any(holds))
        }
        Change::Mode | Change::Only { .. } => true,
        Change::Ingress { .. } | Change::Limit { .. } => false,
    })
}

/// A policy, and the same with a rule or two added or taken away: a large change hides a miss.
fn edits() -> impl Strategy<Value = [Vec<Rule>; 2]> {
    let deny = rule().prop_map(|rule| {
        vec![Rule { deny: true, protocol: None, private: None, expires: None, ..rule }]
    });
    (vec(rule(), 0..6), prop_oneof![deny, vec(rule(), 0..2)], vec(rule(), 0..2))
        .prop_map(|(kept, old, new)| [old, new].map(|own| [kept.clone(), own].concat()))
}

fn modes() -> impl Strategy<Value = [Mode; 2]> {
    prop::array::uniform2(select(&[Mode::Enforce, Mode::Enforce, Mode::Enforce, Mode::Audit][..]))
}

/// Names that the rules spell, with each star filled in several ways.
fn near(rules: &[Rule], fillers: &[String]) -> Vec<String> {
    let patterns = rules.iter().map(|rule| &rule.target).filter(|target| !target.contains('/'));
    let fill = |pattern: &String, filler: &String| {
        let pattern = pattern.strip_prefix('.').map_or(pattern.clone(), |base| format!("*.{base}"));
        pattern.replace('*', filler)
    };
    patterns.flat_map(|pattern| fillers.iter().map(move |filler| fill(pattern, filler))).collect()
}

fn diff(old: &Case, new: &Case) -> Diff {
    Diff::between(&old.policy, &new.policy, &old.guard, at(0))
}

/// The rules as allows and denies, but for the allows that `asks` picks, which stand under `ask`.
fn asking(rules: &[Rule], asks: &[bool]) -> Case {
    let source = |(rule, &is_asked): (&Rule, _)| match (rule.deny, is_asked) {
        (true, _) => Source::deny(&rule.text()),
        (false, true) => Source::ask(&rule.text()),
        (false, false) => Source::allow(&rule.text()),
    };
    let policy = Policy::compile(&Vec::from_iter(rules.iter().zip(asks).map(source))).unwrap();
    Case { policy, now: at(0), ..Case::default() }
}

/// Deny, ask or allow, from the policy and from the same with every question approved.
fn outcome_with_asks(judges: [Judge; 2], attempt: &Example, claimed: bool) -> Outcome {
    match judges.map(|judge| outcome(judge, attempt, claimed).is_some()) {
        [true, _] => Outcome::Allow,
        [false, true] => Outcome::Ask,
        [false, false] => Outcome::Deny,
    }
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn no_widening_is_missed(
        [old, new] in edits(), modes in modes(), mut names in super::names(),
        fillers in vec("(a|b|ab|b-a|a\\.b)", 2),
    ) {
        names.extend(near(&old, &fillers).into_iter().chain(near(&new, &fillers)));
        names.sort();
        names.dedup();
        let expiries = old.iter().chain(&new).filter_map(|rule| rule.expires);
        let seconds = BTreeSet::from_iter(expiries.chain([0]));
        let (old, new) = (case(&old, modes[0]), case(&new, modes[1]));
        let wider = diff(&old, &new).wider;
        let wrapped: IpAddr = "64:ff9b::11.0.0.1".parse()?;
        let ips: Vec<_> = addresses().into_iter().chain([wrapped]).collect();
        let names: Vec<_> = names.iter().map(|name| Some(host(name))).chain([None]).collect();
        for (second, (port, protocol)) in seconds.into_iter().flat_map(|s| attempts().map(move |a| (s, a))) {
            if reported(&wider, port, second) {
                continue;
            }
            let [old, new] = [&old, &new].map(|case| Judge { now: at(second), ..case.judge() });
            for (name, &ip) in names.iter().flat_map(|name| ips.iter().map(move |ip| (name, ip))) {
                let attempt = Example { name: name.clone(), address: Some(ip), port, protocol };
                // Datagrams claim no name.
                for claimed in [false, protocol != outgate_policy::Protocol::Udp] {
                    let gained = outcome(new, &attempt, claimed).is_some()
                        && outcome(old, &attempt, claimed).is_none();
                    prop_assert!(!gained, "missed {attempt:?} at second {second}");
                }
            }
        }
    }

    #[test]
    fn each_step_between_deny_ask_and_allow_is_reported_for_what_it_is(
        rules in edits(), asks in prop::array::uniform2(vec(any::<bool>(), 8)),
        mut names in super::names(), fillers in vec("(a|b|ab|b-a|a\\.b)", 2),
    ) {
        names.extend(rules.iter().flat_map(|rules| near(rules, &fillers)));
        let cases = [0, 1].map(|at| asking(&rules[at], &asks[at]));
        let approved = cases.each_ref().map(|case| case.policy.with_asks_allowed());
        let step = |attempt: &Example, claimed, now| [0, 1].map(|at| {
            let own = Judge { now, ..cases[at].judge() };
            outcome_with_asks([own, Judge { policy: &approved[at], ..own }], attempt, claimed)
        });
        let wider = diff(&cases[0], &cases[1]).wider;
        for change in &wider {
            if let Change::Access(it) = change && let Some(example) = &it.example {
                let found = step(example, it.route == Route::Claimed, it.from.unwrap_or(at(0)));
                prop_assert_eq!(found, [it.strict, it.loose], "{:?}", it);
            }
        }
        let names = BTreeSet::from_iter(names.iter().map(|name| (Some(host(name)), None)));
        let places = names.into_iter().chain(addresses().into_iter().map(|ip| (None, Some(ip))));
        for ((name, address), (port, protocol)) in places.flat_map(|it| attempts().map(move |a| (it.clone(), a))) {
            let attempt = Example { name, address, port, protocol };
            let [was, now] = step(&attempt, false, at(0));
            // A gain of opaque TCP stands for TLS and HTTP too, so it may say more than they gain.
            let says_as_much = |change: &&Change| matches!(change, Change::Access(it) if it.strict >= was && it.loose <= now);
            let telling = Vec::from_iter(wider.iter().filter(says_as_much).cloned());
            prop_assert!(now >= was || reported(&telling, port, 0), "missed {was} -> {now}: {attempt:?}");
        }
    }

    #[test]
    fn every_example_is_true([old, new] in edits(), modes in modes()) {
        let (old, new) = (case(&old, modes[0]), case(&new, modes[1]));
        let Diff { wider, narrower } = diff(&old, &new);
        for (changes, strict, loose) in [(wider, &old, &new), (narrower, &new, &old)] {
            for change in changes {
                let Change::Access(access) = change else { continue };
                let Some(example) = &access.example else {
                    // Only a lifted deny's reach through other rules is left open in this world.
                    prop_assert!(access.deny, "undecided: {access:?}");
                    continue;
                };
                let [strict, loose] = [strict, loose].map(|case| {
                    let judge = Judge { now: access.from.unwrap_or(at(0)), ..case.judge() };
                    outcome(judge, example, access.route == Route::Claimed)
                });
                prop_assert!(loose > strict, "{access:?}");
            }
        }
    }

    #[test]
    fn dividing_rules_by_port_changes_nothing(rules in rules(), mode in select(Mode::ALL)) {
        let by_port = |rule: &Rule| {
            let ports = rule.ports.0..=rule.ports.1;
            Vec::from_iter(ports.map(|port| Rule { ports: (port, port), ..rule.clone() }))
        };
        let divided: Vec<_> = rules.iter().flat_map(by_port).collect();
        let Diff { wider, narrower } = diff(&case(&rules, mode), &case(&divided, mode));
        prop_assert!(wider.is_empty() && narrower.is_empty(), "{wider:?} {narrower:?}");
    }
}
