//! Who may open connections to a sandbox.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::guard;
use crate::ports::Ports;

/// One peer's way into the sandbox.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ingress {
    /// Who may connect.
    pub from: Peer,
    /// The sandbox's ports.
    pub ports: RangeInclusive<u16>,
}

/// The source of an inbound flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Peer {
    /// The host itself.
    Host,
    /// Any address of a range.
    Net(IpNet),
}

/// The same ways in, sorted and with the ranges of each peer merged.
pub(crate) fn normalise(rules: impl IntoIterator<Item = Ingress>) -> Vec<Ingress> {
    let mut by_peer = BTreeMap::<Peer, Vec<_>>::new();
    for rule in rules {
        by_peer.entry(rule.from).or_default().push(rule.ports);
    }
    let mut merged = Vec::new();
    for (from, ranges) in by_peer {
        merged.extend(Ports::from_iter(ranges).ranges().map(|ports| Ingress { from, ports }));
    }
    merged
}

/// The ways in that both lists grant.
pub(crate) fn intersection(ours: &[Ingress], theirs: &[Ingress]) -> Vec<Ingress> {
    let shared = |a: &Ingress, b: &Ingress| {
        let from = match (a.from, b.from) {
            (Peer::Host, Peer::Host) => Peer::Host,
            (Peer::Net(a), Peer::Net(b)) => Peer::Net(guard::overlap(a, b)?),
            (Peer::Host, Peer::Net(_)) | (Peer::Net(_), Peer::Host) => return None,
        };
        let ports = *a.ports.start().max(b.ports.start())..=*a.ports.end().min(b.ports.end());
        Some(Ingress { from, ports })
    };
    normalise(ours.iter().flat_map(|a| theirs.iter().filter_map(move |b| shared(a, b))))
}
