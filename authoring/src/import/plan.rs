//! What a foreign file means: steps of which the first match decides, and then a denial.

use std::fmt;

use anyhow::{bail, ensure};
use outgate_policy::Ports;
use serde::Serialize;

use super::document::other_keys;
use super::place::HostSet;
use crate::draft::Draft;

#[derive(Default)]
pub(super) struct RuleList {
    pub(super) steps: Vec<OrderedRule>,
    /// The mode, and rules that need no translation.
    pub(super) draft: Draft,
    pub(super) notes: Vec<Note>,
    /// Whether the source allows something that no step does.
    pub(super) lost_allow: bool,
    /// Whether a step denies more than the source does.
    pub(super) widened_deny: bool,
    /// Whether some allowed range holds only for bare addresses, and not for names that resolve there.
    pub(super) allows_bare_range: bool,
}

#[derive(Clone)]
pub(super) struct OrderedRule {
    pub(super) allow: bool,
    pub(super) place: HostSet,
    pub(super) ports: Ports,
    pub(super) udp: bool,
    /// What the file said, for comments and notes.
    pub(super) entry: String,
}

/// An entry that was not carried over as it stood.
#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
pub(super) struct Note {
    kind: &'static str,
    entry: String,
    message: String,
}

impl RuleList {
    /// Adds a step for TCP. An entry that could not be read allows nothing, or denies everything.
    pub(super) fn add(&mut self, allow: bool, entry: &str, place: Option<HostSet>, ports: &Ports) {
        let place = match place {
            Some(place) => place,
            None if allow => return self.lost(entry, "no rule can name this destination"),
            None => {
                let why = "no rule can name it, so it is taken to deny every destination";
                self.denies_more(entry, why);
                HostSet::Anywhere
            }
        };
        self.steps.push(OrderedRule {
            allow,
            place,
            ports: ports.clone(),
            udp: false,
            entry: entry.into(),
        });
    }

    /// Adds steps for every port of TCP and UDP.
    pub(super) fn add_all_traffic(&mut self, allow: bool, entry: &str, place: &HostSet) {
        let step = |udp| OrderedRule {
            allow,
            place: place.clone(),
            ports: Ports::all(),
            udp,
            entry: entry.into(),
        };
        self.steps.extend([false, true].map(step));
    }

    /// Adds a deny of everything, for an entry whose effect cannot be known.
    pub(super) fn deny_all(&mut self, entry: &str, why: &str) {
        self.denies_more(entry, format!("taken to deny everything: {why}"));
        self.add_all_traffic(false, entry, &HostSet::Anywhere);
    }

    /// The entry allows something, and is left out.
    pub(super) fn lost(&mut self, entry: &str, message: impl Into<String>) {
        self.lost_allow = true;
        self.dropped(entry, message);
    }

    /// The entry is a deny, and is carried over without one of its conditions.
    pub(super) fn denies_more(&mut self, entry: &str, message: impl Into<String>) {
        self.widened_deny = true;
        self.changed(entry, message);
    }

    pub(super) fn dropped(&mut self, entry: &str, message: impl Into<String>) {
        self.note("dropped", entry, message.into());
    }

    pub(super) fn changed(&mut self, entry: &str, message: impl Into<String>) {
        self.note("changed", entry, message.into());
    }

    /// The entry is carried over, and allows more than a reader may expect.
    pub(super) fn open(&mut self, entry: &str, message: impl Into<String>) {
        self.note("open", entry, message.into());
    }

    /// Reports the keys of `map` that were not read.
    pub(super) fn unread(&mut self, map: &serde_json::Value, known: &[&str]) {
        for key in other_keys(map, known) {
            self.dropped(key, "a policy has no such setting");
        }
    }

    /// Like [`unread`](Self::unread), for a map of network rules, where an unknown key may be a deny.
    pub(super) fn unread_rules(
        &mut self,
        map: &serde_json::Value,
        known: &[&str],
    ) -> anyhow::Result<()> {
        let denies = |key: &&str| DENY_WORDS.iter().any(|word| key.to_lowercase().contains(word));
        if let Some(key) = other_keys(map, known).into_iter().find(denies) {
            bail!("`{key}` is not understood, and a deny must not be left out");
        }
        self.unread(map, known);
        Ok(())
    }

    fn note(&mut self, kind: &'static str, entry: &str, message: String) {
        self.notes.push(Note { kind, entry: without_login(entry), message });
    }
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}: {}", self.kind, self.entry, self.message)
    }
}

/// Refuses to compare each of `a` entries with each of `b` if that would take minutes.
pub(super) fn afford(a: usize, b: usize) -> anyhow::Result<()> {
    ensure!(
        a.saturating_mul(b) <= MAX_PAIRS,
        "{a} entries are too many to weigh against {b} others"
    );
    Ok(())
}

/// The policy is headed for version control, where a URL's password must not follow.
fn without_login(entry: &str) -> String {
    let strip = |word: &str| match word.rsplit_once('@') {
        Some((_, host)) => format!("...@{host}"),
        None => word.to_owned(),
    };
    entry.split(' ').map(strip).collect::<Vec<_>>().join(" ")
}

/// What the names of lists of denies contain.
pub(super) const DENY_WORDS: [&str; 8] =
    ["deny", "denied", "block", "blacklist", "disallow", "except", "exclude", "reject"];
/// Ten thousand allows against as many denies.
const MAX_PAIRS: usize = 100_000_000;
