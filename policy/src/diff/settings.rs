//! The changes beside the rules: mode, `only`, ingress and limits.

use std::collections::BTreeSet;

use super::Change;
use crate::guard::bounds;
use crate::ingress::{Ingress, Peer};
use crate::limits::Limits;
use crate::policy::Policy;
use crate::ports::Ports;
use crate::verdict::Mode;

/// What `to` permits and `from` does not.
pub(super) fn gains(from: &Policy, to: &Policy) -> Vec<Change> {
    let mode = (from.mode() == Mode::Enforce && to.mode() == Mode::Audit).then_some(Change::Mode);
    let entries = to.ingress.chunk_by(|a, b| a.from == b.from);
    let ingress = entries.filter_map(|entries| let_in(entries, &from.ingress));
    let limits = limit_pairs(from, to).filter_map(|(name, strict, loose)| {
        // With no value here, another layer's may apply, however high it is.
        let raised = strict.is_some_and(|strict| loose.is_none_or(|loose| loose > strict));
        raised.then_some(Change::Limit { name, strict, loose })
    });
    mode.into_iter().chain(beyond_only(from, to)).chain(ingress).chain(limits).collect()
}

/// The limits that `new` is the first to set, and sets above what applied without them.
pub(super) fn raised_defaults(old: &Policy, new: &Policy) -> impl Iterator<Item = Change> {
    limit_pairs(old, new)
        .filter(|&(name, old, new)| old.is_none() && exceeds_default(name, new))
        .map(|(name, strict, loose)| Change::Limit { name, strict, loose })
}

/// Whether a seeming narrowing is one of [`raised_defaults`].
pub(super) fn is_raised_default(change: &Change) -> bool {
    matches!(*change, Change::Limit { name, strict, loose: None } if exceeds_default(name, strict))
}

fn beyond_only(from: &Policy, to: &Policy) -> Vec<Change> {
    let Some(strict) = &from.only else { return Vec::new() };
    let Some(loose) = &to.only else { return vec![Change::Only { entry: None }] };
    let gained = loose.entries().iter().filter(|entry| !strict.covers(entry));
    gained.map(|entry| Change::Only { entry: Some(entry.to_string()) }).collect()
}

/// What the entries of one peer let in, and `others` do not.
fn let_in(entries: &[Ingress], others: &[Ingress]) -> Option<Change> {
    let own: Ports = entries.iter().map(|entry| entry.ports.clone()).collect();
    let beyond = |covers: &dyn Fn(Peer) -> bool| {
        let covering = others.iter().filter(|other| covers(other.from));
        own.difference(&covering.map(|other| other.ports.clone()).collect())
    };
    let (from, mut peers) = match entries.first()?.from {
        Peer::Host => ("host".into(), vec![("host".into(), beyond(&|peer| peer == Peer::Host))]),
        Peer::Net(net) => {
            let nets = others.iter().filter_map(|other| match other.from {
                Peer::Net(other) => Some(other),
                Peer::Host => None,
            });
            let edges = nets.chain([net]).flat_map(bounds).filter(|ip| net.contains(ip));
            let each = BTreeSet::from_iter(edges).into_iter().map(|ip| {
                let holds = |peer| matches!(peer, Peer::Net(other) if other.contains(&ip));
                (ip.to_string(), beyond(&holds))
            });
            (net.to_string(), each.collect())
        }
    };
    peers.retain(|(_, ports)| !ports.is_empty());
    let ports: Ports = peers.iter().flat_map(|(_, ports)| ports.ranges()).collect();
    let (example, _) = peers.into_iter().min_by(|a, b| a.1.cmp(&b.1))?;
    Some(Change::Ingress { from, ports: ports.to_string(), example })
}

fn limit_pairs(
    a: &Policy,
    b: &Policy,
) -> impl Iterator<Item = (&'static str, Option<u64>, Option<u64>)> {
    let pairs = a.limits().by_key().into_iter().zip(b.limits().by_key());
    pairs.map(|((name, a), (_, b))| (name, a, b))
}

fn exceeds_default(name: &str, value: Option<u64>) -> bool {
    let defaults = Limits::DEFAULTS.by_key();
    defaults.iter().any(|&(key, default)| key == name && default.is_some() && value > default)
}
