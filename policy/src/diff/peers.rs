//! The neighbours that one policy opens and another does not.
//!
//! A pattern stands for those of its names that match as few other patterns as possible. So a gain
//! shows either at an allow's own pattern, or where that meets a deny that has been lifted.

use jiff::Timestamp;

use super::sides::{ASK_TO_ALLOW, DENY_TO_ALLOW, DENY_TO_ASK, Search, Side, Step};
use super::{Access, Change, Example, Route};
use crate::peer::PeerPattern;
use crate::policy::Policy;
use crate::ports::Ports;
use crate::rule::Rule;
use crate::verdict::Protocol;

/// What `loose` treats more leniently than `strict` does, at `now` or later.
pub(super) fn gains(strict: &Side, loose: &Side, now: Timestamp) -> Vec<Change> {
    let mut steps = vec![(DENY_TO_ALLOW, Search::Allowed)];
    if strict.own.asks_anything() || loose.own.asks_anything() {
        steps.extend([(ASK_TO_ALLOW, Search::Allowed), (DENY_TO_ASK, Search::Asked)]);
    }
    let pair = |(step, search)| Pair {
        strict: strict.policy(search),
        loose: loose.policy(search),
        own: [strict.own, loose.own],
        step,
        now,
    };
    steps.into_iter().flat_map(|it| gains_of(&pair(it))).collect()
}

fn gains_of(pair: &Pair) -> Vec<Change> {
    let &Pair { strict, loose, now, .. } = pair;
    let allows = || with_patterns(loose.peer_allow.all()).filter(|(rule, _)| rule.is_live(now));
    let mut changes: Vec<_> = allows().flat_map(|(rule, own)| pair.by_allow(rule, own)).collect();
    for (deny, pattern) in with_patterns(strict.peer_deny.all()) {
        let lifted = deny.ports.difference(&loose.peer_deny.ports(pattern.as_str(), now));
        if lifted.is_empty() {
            continue;
        }
        let mut places = Vec::new();
        for (allow, other) in allows() {
            let Some(both) = pattern.overlap(other) else { continue };
            let mut ports = lifted.intersection(&allow.ports);
            // Where one pattern holds the other, `both` is all that they share.
            if both == *pattern || both == *other {
                ports = ports.difference(&loose.peer_deny.ports(both.as_str(), now));
            } else {
                ports = ports.difference(&loose.peer_deny.ports(other.as_str(), now));
            }
            places.push((both, ports));
        }
        changes.extend(pair.change(deny, true, &places, now));
    }
    changes
}

/// The policies that are searched for one kind of step.
struct Pair<'a> {
    strict: &'a Policy,
    loose: &'a Policy,
    /// The same two as they were written, with their `ask` entries.
    own: [&'a Policy; 2],
    step: Step,
    now: Timestamp,
}

impl Pair<'_> {
    /// What one allow of the looser policy adds now, and whenever an allow of the other expires.
    fn by_allow(&self, rule: &Rule, pattern: &PeerPattern) -> Vec<Change> {
        let (name, rivals) = (pattern.as_str(), &self.strict.peer_allow);
        let ends = rivals.matching(name, self.now).filter_map(|rival| rival.expires);
        let mut times: Vec<_> = ends.chain([self.now]).filter(|&at| rule.is_live(at)).collect();
        times.sort_unstable();
        let mut left = rule.ports.difference(&self.loose.peer_deny.ports(name, self.now));
        let at = |time| {
            let gained = left.difference(&rivals.ports(name, time));
            left = left.difference(&gained);
            self.change(rule, false, &[(pattern.clone(), gained)], time)
        };
        times.into_iter().filter_map(at).collect()
    }

    /// The change that `rule` makes at these patterns and ports, unless there are no ports.
    fn change(
        &self,
        rule: &Rule,
        deny: bool,
        places: &[(PeerPattern, Ports)],
        time: Timestamp,
    ) -> Option<Change> {
        let places = places.iter().map(|(it, ports)| (it, self.in_step(it.as_str(), ports, time)));
        let places = Vec::from_iter(places);
        let ports: Ports = places.iter().flat_map(|(_, ports)| ports.ranges()).collect();
        if ports.is_empty() {
            return None;
        }
        let example = places.iter().find_map(|(pattern, ports)| {
            pattern.samples().find_map(|name| {
                let open = |policy: &Policy| {
                    let denied = policy.peer_deny.ports(name.as_str(), time);
                    policy.peer_allow.ports(name.as_str(), time).difference(&denied)
                };
                let gained = open(self.loose).difference(&open(self.strict)).intersection(ports);
                let gained = self.in_step(name.as_str(), &gained, time);
                let port = *gained.ranges().next()?.start();
                Some(Example { name: Some(name), address: None, port, protocol: Protocol::Tcp })
            })
        });
        Some(Change::Access(Box::new(Access {
            target: rule.target.to_string(),
            deny,
            strict: self.step.0,
            loose: self.step.1,
            origin: rule.origin.clone(),
            route: Route::Peer,
            ports: [(Protocol::Tcp, ports.to_string())].into(),
            from: (time > self.now).then_some(time),
            example,
            request: None,
        })))
    }

    /// Those of the `gained` ports of a name or a pattern on which the policies differ by this step.
    fn in_step(&self, name: &str, gained: &Ports, time: Timestamp) -> Ports {
        let [strict, loose] = self.own;
        let asked =
            || strict.peer_ask.ports(name, time).difference(&strict.peer_deny.ports(name, time));
        match self.step {
            ASK_TO_ALLOW => gained.intersection(&asked()),
            DENY_TO_ASK => gained.difference(&loose.peer_allow.ports(name, time)),
            _ => gained.difference(&asked()),
        }
    }
}

fn with_patterns(rules: &[Rule]) -> impl Iterator<Item = (&Rule, &PeerPattern)> {
    rules.iter().filter_map(|rule| Some((rule, rule.peer()?)))
}
