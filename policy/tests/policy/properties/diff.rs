//! `Diff` beside the judge, which is asked about everything in the small world.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use outgate_policy::{Change, Diff, Example, Judge, Mode, Route, Verdict};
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
        Change::Mode => true,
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
