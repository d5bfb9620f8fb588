//! The `ingress` rules of one policy, by themselves.

use jiff::Timestamp;
use outgate_policy::{Guard, Ingress, Judge, Peer, Policy};

/// The rules of `policy`, which no ceiling has narrowed.
pub(crate) fn own_rules(policy: &Policy) -> Vec<Ingress> {
    Judge { policy, ceiling: None, guard: &Guard::default(), now: Timestamp::now() }.ingress()
}

/// A rule in a few words, such as `from host on 3000`.
pub(crate) fn spell(Ingress { from, ports }: &Ingress) -> String {
    let from = match from {
        Peer::Host => "host".into(),
        Peer::Net(range) => range.to_string(),
    };
    match (ports.start(), ports.end()) {
        (first, last) if first == last => format!("from {from} on {first}"),
        (first, last) => format!("from {from} on {first}-{last}"),
    }
}
