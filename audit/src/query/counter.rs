//! Counts each request and lookup once, even if its outcome overturns its verdict.

use std::collections::HashMap;

use jiff::Timestamp;

use super::fields::Fields;
use super::tally::Counts;
use crate::reader::Line;

/// Remembers the records that have no outcome yet. Their verdicts count at once, since the outcome
/// may never come.
#[derive(Default)]
pub(crate) struct Counter {
    /// By sandbox and request.
    unanswered: HashMap<String, (Timestamp, String)>,
    bytes: usize,
}

impl Counter {
    /// Hands `take` the record with what it adds. If it is a late denial, `take` first gets the
    /// request's own record again, with counts that withdraw its verdict.
    pub(crate) fn count(
        &mut self,
        line: Line<'_>,
        fields: &Fields<'_>,
        mut take: impl FnMut(Line<'_>, &Fields<'_>, Counts),
    ) {
        let key = || format!("{} {}", fields.sandbox_id, fields.request_id);
        if fields.awaits_outcome() {
            self.remember(key(), line);
        } else if fields.event == "response"
            && let Some((time, text)) = self.unanswered.remove(&key())
        {
            self.bytes -= text.len();
            if fields.is_denial() {
                let first = Fields::of(&text);
                take(Line { time, text: &text }, &first, Counts::of(&first).withdrawn());
            }
        }
        take(line, fields, Counts::of(fields));
    }

    fn remember(&mut self, key: String, line: Line<'_>) {
        if self.bytes > MAX_BYTES {
            let mut all = Vec::from_iter(self.unanswered.drain());
            all.sort_unstable_by_key(|(_, (time, _))| *time);
            self.unanswered.extend(all.drain(all.len().div_ceil(2)..));
            self.bytes = self.unanswered.values().map(|(_, text)| text.len()).sum();
        }
        self.bytes += line.text.len();
        let replaced = self.unanswered.insert(key, (line.time, line.text.into()));
        self.bytes -= replaced.map_or(0, |(_, text)| text.len());
    }
}

/// Some 10,000 records. Past it the older half is forgotten, and keeps its verdicts.
const MAX_BYTES: usize = 8 << 20;
