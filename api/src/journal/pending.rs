//! Records that are in the spool before it is known how they end.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::state::request_id;
use super::{Journal, Unavailable};
use crate::record::{Entry, Event, Verdict};
use crate::spool::{Slot, encode};

/// The record of a request or a lookup that is on its way upstream.
///
/// If the outcome comes soon, the two are one record. Otherwise the record is appended as it is, and
/// the outcome becomes a `response`. Either way there is exactly one, even after a crash.
pub struct PendingRecord {
    journal: Journal,
    number: u64,
    since: Instant,
}

/// A `gap` that is recorded only if the process dies before this is dropped.
pub struct GapOnCrash(Journal, Option<Slot>);

impl Journal {
    /// Stores the record of something that is about to go upstream, and must not if this fails.
    pub fn begin(&self, entry: &Entry) -> Result<PendingRecord, Unavailable> {
        let (json, since) = (encode(entry), Instant::now());
        let patience = if entry.event == Event::Dns { LOOKUP_PATIENCE } else { REQUEST_PATIENCE };
        let number =
            self.write(|state| state.hold(&json, since + patience, self.share.as_ref()))?;
        Ok(PendingRecord { journal: self.clone(), number, since })
    }

    /// Stores a gap that begins now, for what is about to be kept only in memory.
    pub fn gap_on_crash(&self, gap: Entry) -> GapOnCrash {
        let json = encode(&Entry { occurred: Some(Timestamp::now()), ..gap });
        GapOnCrash(self.clone(), self.write(|state| state.hold_slot(&json)))
    }
}

impl PendingRecord {
    /// Records the outcome. `entry` is the record with the outcome added. If this is never called,
    /// the record is appended as it was.
    pub fn finish(self, entry: &Entry) {
        let (json, share) = (encode(entry), self.journal.share.as_deref());
        let was_held = self.journal.write(|state| {
            state.take_held(self.number).map(|slot| state.close_slot(slot, json, share)).is_some()
        });
        if !was_held {
            self.journal.append(&self.response(entry.clone()));
        }
    }

    fn response(&self, mut entry: Entry) -> Entry {
        // With a verdict, a parser might count the request twice. A denial is a new decision.
        if entry.verdict != Some(Verdict::Deny) {
            (entry.verdict, entry.reason, entry.rule) = (None, None, None);
        }
        Entry {
            event: Event::Response,
            request_id: Some(entry.request_id.take().unwrap_or_else(|| request_id(self.number))),
            ref_updates: None,
            secret: None,
            duration_ms: self.since.elapsed().as_millis().try_into().ok(),
            ..entry
        }
    }
}

impl Drop for GapOnCrash {
    fn drop(&mut self) {
        self.1.into_iter().for_each(|slot| self.0.write(|state| state.discard_slot(slot)));
    }
}

/// How long a record is held back, so that it can have its outcome.
const REQUEST_PATIENCE: Duration = Duration::from_secs(1);
/// This outlasts the resolver's own deadline, since an answer can still turn a lookup into a denial.
const LOOKUP_PATIENCE: Duration = Duration::from_secs(15);
