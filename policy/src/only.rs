//! `only`: the names and ranges outside which nothing passes. It allows nothing by itself.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::errors::Flaw;
use crate::name::Hostname;
use crate::pattern::{NamePattern, Pattern, Reach, labels_before};
use crate::rule::Target;

/// Any two entries are apart, or one holds the other, since no label of a name has a `*`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Only(Vec<Target>);

impl Only {
    pub(crate) fn new(mut entries: Vec<Target>) -> Self {
        entries.sort_unstable();
        entries.dedup();
        Self(entries)
    }

    /// The entries that a name pattern or a range stands for.
    pub(crate) fn entries_of(target: Target) -> Result<Vec<Target>, Flaw> {
        match target {
            Target::Host(pattern) if pattern.base.contains('*') => {
                Err(Flaw::new("under `only`, a `*` must be the whole first label"))
            }
            Target::Host(Pattern { base, reach: Reach::ItselfAndBelow }) => {
                let with = |reach| Target::Host(Pattern { base: base.clone(), reach });
                Ok(vec![with(Reach::Itself), with(Reach::Below)])
            }
            target => Ok(vec![target]),
        }
    }

    pub(crate) fn entries(&self) -> &[Target] {
        &self.0
    }

    /// What both let pass.
    pub(crate) fn intersection(&self, other: &Self) -> Self {
        let ours = self.0.iter().filter(|entry| other.covers(entry));
        Self::new(ours.chain(other.0.iter().filter(|entry| self.covers(entry))).cloned().collect())
    }

    pub(crate) fn covers(&self, entry: &Target) -> bool {
        self.0.iter().any(|own| match (own, entry) {
            (Target::Cidr(own), Target::Cidr(range)) => own.contains(range),
            (Target::Host(own), Target::Host(names)) => {
                let is_below = labels_before(own, &names.base).is_some_and(|extra| extra > 0);
                own == names || (own.reach == Reach::Below && is_below)
            }
            _ => false,
        })
    }

    pub(crate) fn has_name(&self, name: &Hostname) -> bool {
        self.0.iter().any(|entry| match entry {
            Target::Host(pattern) => NamePattern(pattern.clone()).matches(name.as_str()),
            Target::Cidr(_) | Target::Peer(_) => false,
        })
    }

    pub(crate) fn has_address(&self, ip: IpAddr) -> bool {
        self.covers(&Target::Cidr(ip.into()))
    }
}

/// They are searched one by one.
pub(crate) const MAX_ENTRIES: usize = 1000;
