//! A policy's `peer` rules. They are kept apart from its `host` and `cidr` rules, so that neither
//! kind can open or close what the other names.

use jiff::Timestamp;

use crate::peer::PeerPattern;
use crate::ports::Ports;
use crate::rule::{Effect, Rule};

/// The `peer` rules of `allow` or of `deny`, with those that have no `*` first.
#[derive(Clone, Debug, Default)]
pub(crate) struct PeerRules(Vec<Rule>);

impl PeerRules {
    /// Takes the `peer` rules out of `rules`.
    pub(crate) fn extract(rules: &mut Vec<Rule>, effect: Effect) -> Self {
        let mut peers: Vec<_> = rules.extract_if(.., |rule| rule.peer().is_some()).collect();
        peers.sort_unstable();
        peers.sort_by_key(|rule| rule.peer().is_some_and(PeerPattern::has_wildcard));
        for rule in &mut peers {
            rule.label = rule.id.clone().or_else(|| Some(rule.short_spelling(effect).into()));
        }
        Self(peers)
    }

    pub(crate) fn all(&self) -> &[Rule] {
        &self.0
    }

    /// The live rules that match `name`. A `*` in `name` is matched only by a `*`, so for a pattern
    /// these are the rules that cover all of it.
    pub(crate) fn matching(&self, name: &str, now: Timestamp) -> impl Iterator<Item = &Rule> {
        let matches = move |rule: &Rule| rule.peer().is_some_and(|peer| peer.matches(name));
        self.0.iter().filter(move |rule| rule.is_live(now) && matches(rule))
    }

    /// The ports of the rules that match `name`.
    pub(crate) fn ports(&self, name: &str, now: Timestamp) -> Ports {
        self.matching(name, now).flat_map(|rule| rule.ports.ranges()).collect()
    }
}
