//! Entries of `ask` that never ask, because another rule decides first on each of their ports.

use std::collections::BTreeSet;

use super::cover::holds_target;
use super::overlap::Overlaps;
use super::{Lint, LintHit};
use crate::errors::Flaw;
use crate::guard;
use crate::judge::RuleView;
use crate::pattern::Reach;
use crate::rule::{Effect, Rule, Target};
use crate::verdict::Protocol;

/// How another rule decides first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Override {
    Restricted,
    Allowed,
    Denied,
}

impl Overlaps<'_> {
    /// Why nobody is ever asked about the live `entry`. Where that is hard to tell, there is no finding.
    pub(super) fn never_asks(&self, entry: &Rule) -> Option<LintHit> {
        let covers = |rule: &&Rule| {
            holds_target(rule, entry)
                && rule.expires.is_none_or(|end| entry.expires.is_some_and(|own| own <= end))
        };
        let list = |effect| self.rivals(entry, effect).into_iter().filter(covers).collect();
        let filters = self.near(&self.filters, entry).into_iter().filter(covers).collect();
        let own = RuleView { allows: list(Effect::Allow), denies: list(Effect::Deny), filters };
        let mut approved = RuleView {
            allows: own.allows.clone(),
            denies: own.denies.clone(),
            filters: own.filters.clone(),
        };
        approved.allows.push(entry);
        approved.allows.extend(self.near(&self.ask, entry).into_iter().filter(covers));

        let rules = approved.allows.iter().chain(&own.denies).chain(&own.filters);
        let ranges = rules.flat_map(|rule| rule.ports.ranges());
        let edges = ranges.flat_map(|range| [*range.start(), range.end().saturating_add(1)]);
        let mut overrides = BTreeSet::new();
        for port in edges.chain([80, 81, 443, 444]).filter(|&port| entry.ports.contains(port)) {
            let speaks = |&spoken: &Protocol| match entry.protocol_on(port) {
                _ if entry.peer().is_some() => spoken == Protocol::Tcp,
                _ if entry.requests.is_some() => entry.can_read(port, spoken),
                Protocol::Tcp => spoken != Protocol::Udp,
                expected => spoken == expected,
            };
            for spoken in Protocol::ALL.iter().copied().filter(speaks) {
                overrides.insert(self.overriding(entry, [&own, &approved], port, spoken)?);
            }
        }
        let &(how, rule) = overrides.first()?;
        let (cause, help) = match how {
            Override::Denied => {
                ("it is denied by", "a deny always wins; narrow it, or remove this")
            }
            Override::Allowed => ("it is allowed by", "an allow wins; narrow it, or remove this"),
            Override::Restricted => (
                "it is held to the requests or the protocol of",
                "a broader entry voids no restriction; list what to ask about, in the same way",
            ),
        };
        let by =
            self.cite(rule, if how == Override::Denied { Effect::Deny } else { Effect::Allow });
        let message = format!("`{}` never asks: {cause} {by}", entry.short_spelling(Effect::Allow));
        Some((Lint::Shadowed, Flaw::new(message).help(help)))
    }

    /// The rule that keeps `entry` from asking about this port and protocol. The second view also has
    /// the entries of `ask`, as allows.
    fn overriding<'r>(
        &self,
        entry: &Rule,
        [own, approved]: [&RuleView<'r>; 2],
        port: u16,
        spoken: Protocol,
    ) -> Option<(Override, &'r Rule)> {
        let on_port = |rules: &[&'r Rule]| rules.iter().copied().find(|it| it.ports.contains(port));
        if let Some(deny) = on_port(&own.denies).or(own.bar(port, spoken)) {
            return Some((Override::Denied, deny));
        }
        if entry.peer().is_some() {
            return Some((Override::Allowed, on_port(&own.allows)?));
        }
        if let Ok(allow) = own.admit(port, spoken)
            && self.leaves_nothing(allow, entry, own, port)
        {
            return Some((Override::Allowed, allow));
        }
        let expects =
            |rule: &&Rule| rule.covers(port, spoken) && rule.protocol_on(port) != Protocol::Tcp;
        let by_protocol = || {
            approved.admit(port, spoken).err().and(approved.allows.iter().copied().find(expects))
        };
        let restriction = approved.holder(port).or_else(by_protocol);
        restriction.filter(|_| entry.requests.is_none()).map(|rule| (Override::Restricted, rule))
    }

    /// Whether `entry` has no request and no private address beyond those of a connection that `allow` admits.
    fn leaves_nothing(&self, allow: &Rule, entry: &Rule, own: &RuleView, port: u16) -> bool {
        let has_addresses = match (&allow.target, &entry.target) {
            (Target::Cidr(wide), Target::Cidr(narrow)) => {
                guard::is_private(*wide) == guard::is_private(*narrow)
            }
            _ => entry.private.iter().all(|net| allow.private.iter().any(|it| it.contains(net))),
        };
        let listed = || own.restrictions(port);
        let has_requests = match (&allow.requests, &entry.requests) {
            (None, None) => true,
            (Some(_), None) => false,
            // A wildcard still asks about the names below it that have request rules of their own.
            (None, Some(_)) => is_one_name(entry) || !self.restricts_requests,
            (Some(_), Some(_)) => {
                entry.http().iter().all(|it| listed().any(|rule| rule.http().contains(it)))
                    && entry.git().iter().all(|it| listed().any(|rule| rule.git().contains(it)))
                    && entry.calls().iter().all(|it| listed().any(|rule| rule.calls().contains(it)))
            }
        };
        has_addresses && has_requests
    }
}

fn is_one_name(rule: &Rule) -> bool {
    matches!(&rule.target, Target::Host(host) if host.reach == Reach::Itself && !host.base.contains('*'))
}
