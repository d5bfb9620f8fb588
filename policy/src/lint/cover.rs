//! Whether one rule takes in all of another. Where that is hard to tell, the answer is no.

use crate::guard;
use crate::name::Hostname;
use crate::pattern::{Pattern, Reach, labels_before};
use crate::ports::Ports;
use crate::rule::{Effect, Rule, Target};
use crate::verdict::Protocol;

/// Whether `wide`, in the same list, does all that `narrow` does, for at least as long.
pub(super) fn subsumes(wide: &Rule, narrow: &Rule, effect: Effect) -> bool {
    let same_requests = wide.requests == narrow.requests;
    if effect == Effect::Deny {
        let bars = || same_requests && holds_ports(&wide.barred_ports(), &narrow.barred_ports());
        return refuses(wide, narrow) && (wide.requests.is_none() || bars());
    }
    let same_protocols = |&protocol: &Protocol| {
        holds_ports(&wide.ports_with(protocol), &narrow.ports_with(protocol))
    };
    let same_private = match (&wide.target, &narrow.target) {
        (Target::Cidr(wide), Target::Cidr(narrow)) => {
            guard::is_private(*wide) == guard::is_private(*narrow)
        }
        _ => narrow.private.iter().all(|net| wide.private.iter().any(|own| own.contains(net))),
    };
    holds_target(wide, narrow)
        && same_requests
        && same_private
        && wide.expires.is_none_or(|end| narrow.expires.is_some_and(|own| own <= end))
        && Protocol::ALL.iter().all(same_protocols)
}

/// Whether `deny` covers every destination of `rule`.
pub(super) fn refuses(deny: &Rule, rule: &Rule) -> bool {
    holds_target(deny, rule) && holds_ports(&deny.ports, &rule.ports)
}

pub(super) fn holds_ports(wide: &Ports, narrow: &Ports) -> bool {
    wide.intersection(narrow) == *narrow
}

/// One name that the pattern matches. A rule that covers the pattern must match it too.
pub(crate) fn sample(pattern: &Pattern) -> Option<Hostname> {
    let front = if pattern.reach == Reach::Below { "x." } else { "" };
    Hostname::from_wire(format!("{front}{}", pattern.base.replace('*', "x")).as_bytes()).ok()
}

pub(super) fn holds_target(wide: &Rule, narrow: &Rule) -> bool {
    match (&wide.target, &narrow.target) {
        (Target::Cidr(wide), Target::Cidr(narrow)) => wide.contains(narrow),
        (Target::Host(outer), Target::Host(inner)) => {
            let (fewest, most) = match inner.reach {
                Reach::Itself => (0, 0),
                Reach::Below => (1, narrow.depth.map_or(ANY_DEPTH, usize::from)),
                Reach::ItselfAndBelow => (0, ANY_DEPTH),
            };
            labels_before(outer, &inner.base)
                .is_some_and(|extra| wide.reaches(extra + fewest) && wide.reaches(extra + most))
        }
        (Target::Peer(wide), Target::Peer(narrow)) => wide.matches(narrow.as_str()),
        (Target::Cidr(_) | Target::Host(_) | Target::Peer(_), _) => false,
    }
}

/// More than any `depth` can say.
const ANY_DEPTH: usize = 256;
