//! What `allow` and `ask` say about each port, for traffic that arrives without a name.

use std::collections::{BTreeMap, BTreeSet};

use crate::name::Hostname;
use crate::ports::Ports;
use crate::rule::{Rule, Target};
use crate::verdict::Protocol;

#[derive(Clone, Debug, Default)]
pub(crate) struct PortIndex {
    /// Where some rule expects TLS or HTTP.
    pub(crate) named_ports: Ports,
    /// Names written in full, by protocol and single port.
    single: BTreeMap<(Protocol, u16), BTreeSet<Hostname>>,
    /// The same by first and last port. Policies have few distinct ranges, so these are scanned.
    ranged: BTreeMap<(Protocol, u16, u16), BTreeSet<Hostname>>,
}

impl PortIndex {
    pub(crate) fn new<'a>(
        allows: impl Iterator<Item = &'a Rule> + Clone,
        filters: &'a [Rule],
    ) -> Self {
        let named = |rule: &&Rule| {
            rule.requests.is_some() || matches!(rule.protocol, Some(Protocol::Tls | Protocol::Http))
        };
        let barring = filters.iter().filter(|rule| !rule.ports.is_all());
        let named_ports =
            allows.clone().filter(named).chain(barring).flat_map(|rule| rule.ports.ranges());
        let mut port_index = Self { named_ports: named_ports.collect(), ..Self::default() };
        for rule in allows {
            let Target::Host(pattern) = &rule.target else { continue };
            for protocol in [Protocol::Tcp, Protocol::Udp] {
                for (first, last) in rule.ports_with(protocol).ranges().map(|r| r.into_inner()) {
                    let names = if first == last {
                        port_index.single.entry((protocol, first)).or_default()
                    } else {
                        port_index.ranged.entry((protocol, first, last)).or_default()
                    };
                    names.extend(pattern.exact());
                }
            }
        }
        port_index
    }

    /// Each name that some rule, live or not, spells out for this port and protocol, once.
    pub(crate) fn exact_names(
        &self,
        port: u16,
        protocol: Protocol,
    ) -> impl Iterator<Item = &Hostname> {
        let started = self.ranged.range((protocol, 0, 0)..=(protocol, port, u16::MAX));
        let ranged = started.filter(move |((_, _, last), _)| port <= *last).map(|(_, set)| set);
        let sets = self.single.get(&(protocol, port)).into_iter().chain(ranged);
        sets.clone().enumerate().flat_map(move |(at, set)| {
            let earlier = sets.clone().take(at);
            set.iter().filter(move |name| !earlier.clone().any(|set| set.contains(name)))
        })
    }
}
