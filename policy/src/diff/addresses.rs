//! Visits one address for each set of ranges that some address lies in.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use super::Exhausted;
use super::findings::Witness;
use super::outbound::{Comparison, LiveRule};
use crate::guard::bounds;
use crate::rule::Target;

impl<'a> Comparison<'a> {
    pub(super) fn compare_addresses(&mut self, entries: &[LiveRule<'a>]) -> Result<(), Exhausted> {
        let ranges = entries.iter().filter_map(|&entry| match entry.rule.target {
            Target::Cidr(net) => Some((net, entry)),
            Target::Host(_) | Target::Peer(_) => None,
        });
        let mut ranges: Vec<_> = ranges.collect();
        ranges.sort_by_key(|(net, _)| net.network());
        // Whether a name may resolve to an address changes at the bounds of its `private` ranges.
        let asked = entries.iter().flat_map(|entry| &entry.rule.private).copied();
        let edges = self.members(ranges.iter().map(|&(net, _)| net).chain(asked));
        let (mut ahead, mut holding) = (ranges.into_iter().peekable(), Vec::new());
        for ip in edges {
            holding.extend(std::iter::from_fn(|| ahead.next_if(|(net, _)| net.network() <= ip)));
            self.budget.spend(holding.len())?;
            holding.retain(|(net, _)| net.contains(&ip));
            if holding.iter().any(|(_, entry)| entry.changed) {
                let here = holding.iter().rev().map(|&(_, entry)| entry);
                self.compare(Witness::Address(ip), &Vec::from_iter(here))?;
            }
        }
        Ok(())
    }

    /// The first address of each stretch that neither these ranges nor the guard's divide.
    pub(super) fn members(&self, nets: impl Iterator<Item = IpNet>) -> BTreeSet<IpAddr> {
        nets.chain(self.guard.ranges()).flat_map(bounds).collect()
    }
}
