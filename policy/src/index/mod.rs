//! Finds the rules that match a name or an address without looking at the others.

mod names;
mod peers;
mod port_index;

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use ipnet::IpNet;
use jiff::Timestamp;
use smallvec::SmallVec;

use self::names::NameTree;
pub(crate) use self::peers::PeerRules;
pub(crate) use self::port_index::PortIndex;
use crate::name::Hostname;
use crate::rule::{Effect, Rule, Target};

/// Matching rules, the narrowest first. Only more than eight at once allocate.
pub(crate) type Matches<'a> = SmallVec<[&'a Rule; 8]>;

/// The rules of `allow` or of `deny`.
#[derive(Clone, Debug, Default)]
pub(crate) struct RuleSet {
    /// Sorted, so that nothing depends on the order they were written in.
    rules: Vec<Rule>,
    names: NameTree,
    ranges: HashMap<IpNet, Vec<usize>>,
    /// The prefix lengths in `ranges`: one hash lookup for each finds every match.
    lengths: BTreeSet<u8>,
}

impl RuleSet {
    pub(crate) fn new(mut rules: Vec<Rule>, effect: Effect) -> Self {
        rules.sort_unstable();
        let mut set = Self::default();
        for (at, rule) in rules.iter_mut().enumerate() {
            rule.label = rule.id.clone().or_else(|| Some(rule.short_spelling(effect).into()));
            match &rule.target {
                Target::Host(pattern) => set.names.insert(&pattern.base, at),
                Target::Cidr(net) => {
                    set.ranges.entry(net.trunc()).or_default().push(at);
                    set.lengths.insert(net.prefix_len());
                }
                Target::Peer(_) => {}
            }
        }
        Self { rules, ..set }
    }

    pub(crate) fn all(&self) -> &[Rule] {
        &self.rules
    }

    /// The `cidr` rules, which sort last.
    pub(crate) fn cidrs(&self) -> &[Rule] {
        let names = self.rules.partition_point(|rule| matches!(rule.target, Target::Host(_)));
        &self.rules[names..]
    }

    pub(crate) fn for_name(&self, name: &Hostname, now: Timestamp) -> Matches<'_> {
        let mut found = SmallVec::<[_; 8]>::new();
        self.names.visit(name.as_str(), &mut |at, extra| {
            let rule = &self.rules[at];
            if rule.reaches(extra) && rule.is_live(now) {
                let globbed = matches!(&rule.target, Target::Host(host) if host.base.contains('*'));
                found.push((extra, globbed, at));
            }
        });
        found.sort_unstable();
        found.into_iter().map(|(_, _, at)| &self.rules[at]).collect()
    }

    pub(crate) fn for_address(&self, ip: IpAddr, now: Timestamp) -> Matches<'_> {
        let nets = self.lengths.iter().rev().filter_map(|&length| IpNet::new(ip, length).ok());
        let found = nets.filter_map(|net| self.ranges.get(&net.trunc())).flatten();
        found.map(|&at| &self.rules[at]).filter(|rule| rule.is_live(now)).collect()
    }
}
