//! Counting in bounded memory, however many names a sandbox invents.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fmt;

use outgate_api::record::Verdict;
use outgate_common::text::escaped;
use serde::Serialize;

use super::fields::Fields;

/// Decisions by verdict, and the payload of connections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub(crate) struct Counts {
    pub(crate) allowed: u64,
    pub(crate) denied: u64,
    pub(crate) would_deny: u64,
    pub(crate) bytes_out: u64,
    pub(crate) bytes_in: u64,
    /// Adding these takes back decisions that were added before. No sum is ever such.
    #[serde(skip)]
    pub(crate) is_withdrawal: bool,
}

impl Counts {
    /// A folded record counts for all the events that it stands for.
    pub(crate) fn of(fields: &Fields<'_>) -> Self {
        let count = if fields.is_decision() { fields.count.unwrap_or(1) } else { 0 };
        let events = |verdict| if fields.is(verdict) { count } else { 0 };
        let (bytes_out, bytes_in) = fields.new_bytes();
        Self {
            allowed: events(Verdict::Allow),
            denied: events(Verdict::Deny),
            would_deny: events(Verdict::WouldDeny),
            bytes_out,
            bytes_in,
            is_withdrawal: false,
        }
    }

    pub(crate) fn withdrawn(self) -> Self {
        Self { is_withdrawal: true, ..self }
    }

    pub(crate) fn add(&mut self, other: Self) {
        let apply = if other.is_withdrawal { u64::saturating_sub } else { u64::saturating_add };
        self.allowed = apply(self.allowed, other.allowed);
        self.denied = apply(self.denied, other.denied);
        self.would_deny = apply(self.would_deny, other.would_deny);
        self.bytes_out = apply(self.bytes_out, other.bytes_out);
        self.bytes_in = apply(self.bytes_in, other.bytes_in);
    }

    pub(crate) fn denials(self) -> u64 {
        self.denied.saturating_add(self.would_deny)
    }

    pub(crate) fn decisions(self) -> u64 {
        self.allowed.saturating_add(self.denials())
    }

    pub(crate) fn is_empty(self) -> bool {
        self == Self::default()
    }

    /// Bytes weigh too, so that one large upload outlasts a flood of lookups.
    fn weight(self) -> u64 {
        self.decisions().saturating_add(self.bytes_out / BYTES_A_DECISION)
    }
}

/// Counts by key, each with a `T` of details. When it is full the lighter half is added to
/// [`rest`](Self::rest): the sum stays exact, and a key that returns starts from zero.
pub(crate) struct Tally<T> {
    rows: HashMap<String, (Counts, T)>,
    pub(crate) rest: Counts,
}

impl<T> Default for Tally<T> {
    fn default() -> Self {
        Self { rows: HashMap::new(), rest: Counts::default() }
    }
}

impl<T> Tally<T> {
    pub(crate) fn add(&mut self, key: &str, counts: Counts, new: impl FnOnce() -> T) -> &mut T {
        let key = clipped(key);
        if !self.rows.contains_key(key) {
            self.make_room();
            self.rows.insert(key.into(), (Counts::default(), new()));
        }
        let (sum, details) = self.rows.get_mut(key).expect("the row was just made");
        sum.add(counts);
        details
    }

    /// Removes a row whose every decision has been withdrawn.
    pub(crate) fn remove_if_empty(&mut self, key: &str) {
        if self.rows.get(clipped(key)).is_some_and(|(counts, _)| counts.is_empty()) {
            self.rows.remove(clipped(key));
        }
    }

    /// The heaviest first.
    pub(crate) fn rows(&self) -> Vec<(&str, Counts, &T)> {
        let mut rows = Vec::from_iter(self.rows.iter().map(|(key, row)| (&**key, row.0, &row.1)));
        rows.sort_unstable_by_key(|&(key, counts, _)| (Reverse(counts.weight()), key));
        rows
    }

    fn make_room(&mut self) {
        if self.rows.len() < MAX_ROWS {
            return;
        }
        let mut rows = Vec::from_iter(self.rows.drain());
        let rank =
            |(key, (counts, _)): &(String, (Counts, T))| (Reverse(counts.weight()), key.len());
        rows.select_nth_unstable_by_key(MAX_ROWS / 2, rank);
        rows.drain(MAX_ROWS / 2..).for_each(|(_, (counts, _))| self.rest.add(counts));
        self.rows.extend(rows);
    }
}

/// The first few distinct texts, safe to show, and then "..." if there were more.
#[derive(Default, Serialize)]
pub(crate) struct Few(Vec<String>);

impl Few {
    /// Says whether `text` has now become one of them.
    pub(crate) fn note(&mut self, text: &str) -> bool {
        let is_new = |text: &str| !text.is_empty() && self.0.iter().all(|known| known != text);
        // Most texts are known and need no escape, so they are looked for as they are first.
        if self.0.len() <= FEW && is_new(text) && is_new(&shown(text)) {
            self.0.push(if self.0.len() < FEW { shown(text) } else { "...".into() });
            return self.0.len() <= FEW;
        }
        false
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl fmt::Display for Few {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join(", "))
    }
}

/// A record's text, bounded and in printable ASCII.
pub(crate) fn shown(text: &str) -> String {
    escaped(clipped(text))
}

fn clipped(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT_BYTES)]
}

/// As many as fit a cell.
const FEW: usize = 3;

/// More than a fleet uses honestly, and a few megabytes.
const MAX_ROWS: usize = 10_000;

/// Room for the longest valid name, with a port and a reason.
const MAX_TEXT_BYTES: usize = 400;

/// About what an ordinary request sends.
const BYTES_A_DECISION: u64 = 10_000;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_names_hides_neither_a_heavy_one_nor_the_sum() {
        let one = Counts { denied: 1, ..Counts::default() };
        let upload = Counts { bytes_out: 1_000_000, ..one };
        let mut tally = Tally::default();
        for n in 0..3 * MAX_ROWS {
            tally.add(&format!("{n}.test"), if n == MAX_ROWS + 7 { upload } else { one }, || ());
        }
        let rows = tally.rows();
        assert!(rows.len() <= MAX_ROWS);
        assert_eq!((rows[0].0, rows[0].1), ("10007.test", upload));
        assert_eq!(rows.len() as u64 + tally.rest.denied, 3 * MAX_ROWS as u64);
    }
}
