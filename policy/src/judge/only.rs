//! The checks of `only`, which come before the rules and hold in audit mode too.

use std::net::IpAddr;

use super::Judge;
use crate::decision::Decision;
use crate::name::Hostname;
use crate::pattern::{NamePattern, Reach};
use crate::policy::Policy;
use crate::rule::Target;
use crate::verdict::{Mode, Reason};

impl Judge<'_> {
    /// An entry of `layer`'s `only` of which the policy, which includes that layer, lets nothing pass.
    pub fn unreachable_only_entry(&self, layer: &Policy) -> Option<String> {
        let entries = layer.only.as_ref()?.entries();
        let (rules, is_audit) =
            (self.policy.with_asks_allowed(), self.policy.mode() == Mode::Audit);
        let is_used = |entry: &&Target| match entry {
            Target::Host(pattern) if pattern.reach == Reach::Itself => pattern
                .exact()
                .is_some_and(|name| self.lookup(&name).is_ok() || self.asks_about(&name)),
            Target::Host(pattern) => {
                is_audit || rules.mentions_names(&NamePattern(pattern.clone()))
            }
            Target::Cidr(range) => is_audit || rules.mentions_addresses(*range),
            Target::Peer(_) => false,
        };
        entries.iter().find(|entry| !is_used(entry)).map(Target::to_string)
    }

    pub(super) fn check_only_name(&self, name: &Hostname) -> Result<(), Decision> {
        require(self.policy.only.as_ref().is_none_or(|only| only.has_name(name)))
    }

    pub(super) fn check_only_address(&self, ip: IpAddr) -> Result<(), Decision> {
        require(self.policy.only.as_ref().is_none_or(|only| only.has_address(ip)))
    }
}

fn require(is_listed: bool) -> Result<(), Decision> {
    if is_listed { Ok(()) } else { Err(Decision::deny(Reason::Only, None)) }
}
