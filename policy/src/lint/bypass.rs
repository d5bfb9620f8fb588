//! Allows that lead round a host's request rules.

use super::overlap::Overlaps;
use super::{Lint, LintHit};
use crate::body::Format;
use crate::ports::Ports;
use crate::requests::Listing;
use crate::rule::{Effect, Rule};
use crate::verdict::Protocol;

impl Overlaps<'_> {
    /// How the host of a live rule with request rules can be reached without them.
    pub(super) fn bypass(&self, rule: &Rule, effect: Effect) -> Option<LintHit> {
        rule.requests.as_ref()?;
        let (restricted, plain): (Vec<_>, Vec<_>) =
            self.near(&self.allow, rule).into_iter().partition(|other| other.requests.is_some());
        let ports_of =
            |rules: &[&Rule]| Ports::from_iter(rules.iter().flat_map(|it| it.ports.ranges()));
        let denied = ports_of(&self.near(&self.deny, rule));
        // What an allow with such rules keeps other allows from opening.
        let web = restricted.first().map(|_| 80..=80);
        let held = Ports::from_iter(ports_of(&restricted).ranges().chain(web));
        let unread = |other: &Rule| {
            let open = other.ports.difference(&denied).difference(&held);
            match effect {
                Effect::Allow => open.difference(&rule.ports),
                Effect::Deny => {
                    let read =
                        [Protocol::Tls, Protocol::Http].map(|spoken| other.ports_with(spoken));
                    let read = Ports::from_iter(read.iter().flat_map(Ports::ranges));
                    open.difference(&rule.barred_ports())
                        .difference(&read.intersection(&rule.ports))
                }
            }
        };
        let target = &rule.target;
        if let Some(other) = plain.iter().find(|other| !unread(other).is_empty()) {
            let (by, ports) = (self.cite(other, Effect::Allow), unread(other));
            let message = format!("{by} opens port {ports} of `{target}`, round its request rules");
            return Some(Lint::Bypass.risk(message, "close that port"));
        }
        let end = rule.expires?;
        let outlives = |other: &&&Rule| {
            other.expires.is_none_or(|own| own > end)
                && !other.ports.intersection(&rule.ports).is_empty()
        };
        let other =
            plain.iter().find(outlives).filter(|_| !restricted.iter().any(|it| outlives(&it)))?;
        let by = self.cite(other, Effect::Allow);
        let message = format!("once this expires, {by} allows every request to `{target}`");
        Some(Lint::Bypass.risk(message, "let both expire"))
    }

    /// A tool whose `arguments` do nothing, since another item for its path allows it with any.
    pub(super) fn lifted_arguments(&self, rule: &Rule) -> Option<LintHit> {
        let others = self.near(&self.allow, rule);
        rule.calls().iter().take(MAX_ENTRIES).find_map(|entry| {
            let alike = others.iter().flat_map(|other| other.calls().iter().take(MAX_ENTRIES));
            let alike = alike.filter(|it| it.head.includes_head(&entry.head));
            let open = alike.flat_map(|it| &it.calls).filter(|it| it.arguments.is_empty());
            let open = Vec::from_iter(open.take(MAX_PATTERNS));
            let mut limited =
                entry.calls.iter().filter(|it| !it.arguments.is_empty()).take(MAX_PATTERNS);
            let (narrow, wide) =
                limited.find_map(|it| Some((it, open.iter().find(|wide| wide.includes(it))?)))?;
            let message = format!("`{}` allows `{}` with any arguments", wide.name, narrow.name);
            Some(Lint::Bypass.risk(message, "items add up, so narrow the one without `arguments`"))
        })
    }

    /// Two entries with `json` for one path, of which one lifts a condition of the other.
    pub(super) fn rival_json(&self, rule: &Rule) -> Option<LintHit> {
        let with_json = |it: &Listing| it.format == Some(Format::Json);
        let lifts = |loose: Listing, strict: Listing| {
            let mut pointers = strict.head.json.0.iter().map(|it| it.pointer.clone());
            pointers.find(|pointer| loose.head.json.0.iter().all(|it| it.pointer != *pointer))
        };
        let own = Vec::from_iter(rule.listings().filter(with_json).take(MAX_ENTRIES));
        own.first()?;
        self.near(&self.allow, rule).into_iter().find_map(|other| {
            let theirs = other.listings().filter(with_json).take(MAX_ENTRIES);
            let mut pairs = theirs.flat_map(|strict| own.iter().map(move |&loose| (loose, strict)));
            let (loose, pointer) = pairs.find_map(|(loose, strict)| {
                let shares_path = loose.may_overlap(strict)
                    && (loose.head.path.includes(&strict.head.path)
                        || strict.head.path.includes(&loose.head.path));
                Some((loose, lifts(loose, strict).filter(|_| shares_path)?))
            })?;
            let (path, by) = (&loose.head.path, self.cite(other, Effect::Allow));
            let message = format!(
                "a request that meets this `json` for {path} need not meet {pointer} of {by}"
            );
            Some(Lint::Bypass.risk(message, "entries add up, so put all the conditions in one"))
        })
    }
}

/// The entries of one rule that are compared, each with each.
const MAX_ENTRIES: usize = 16;
const MAX_PATTERNS: usize = 256;
