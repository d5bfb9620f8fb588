//! A slot: the entry of something that has begun, its byte counts, and the records made from them.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use jiff::Timestamp;

use super::{MAX_ENTRY_BYTES, SLOTS, Spool, load_bytes, store_bytes};
use crate::record::{Ending, Entry, Event};

/// A slot, by its offset among the slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Slot(pub(super) usize);

/// A slot's words. A *commit* is 0, or one more than the `Head` from which something holds.
#[derive(Clone, Copy)]
pub(super) enum Field {
    /// A power of two. It never changes, so the slots can be walked.
    Size,
    /// The commits between which the slot is open.
    Opened,
    Closed,
    /// In Unix microseconds.
    Started,
    BytesOut,
    BytesIn,
    /// The commit of the latest `progress` record, its counts, and those of the one before.
    Reported,
    ReportedOut,
    ReportedIn,
    EarlierOut,
    EarlierIn,
    /// The length of the JSON, which follows.
    Length,
    Json,
}

impl Slot {
    /// Sets the bytes out and in. This needs no lock.
    pub(crate) fn set_bytes(self, spool: &Spool, [out, into]: [u64; 2]) {
        self.word(spool, Field::BytesOut).store(out, Relaxed);
        self.word(spool, Field::BytesIn).store(into, Relaxed);
    }

    pub(crate) fn bytes(self, spool: &Spool) -> [u64; 2] {
        [Field::BytesOut, Field::BytesIn].map(|field| self.get(spool, field))
    }

    /// How many bytes no `progress` record has yet.
    pub(crate) fn unreported(self, spool: &Spool) -> u64 {
        let [out, into] = self.since_report(spool, self.bytes(spool));
        out.saturating_add(into)
    }

    pub(crate) fn started(self, spool: &Spool) -> Timestamp {
        let time = self.get(spool, Field::Started).cast_signed();
        Timestamp::from_microsecond(time).unwrap_or_default()
    }

    /// The entry that it was opened with.
    pub(crate) fn entry(self, spool: &Spool) -> Option<Entry> {
        let length = usize::try_from(self.get(spool, Field::Length)).ok()?;
        let mut json = Vec::new();
        load_bytes(length.min(MAX_ENTRY_BYTES), self.json(spool), &mut json);
        serde_json::from_slice(&json).ok()
    }

    /// Gives a `close` record its counts.
    pub(crate) fn add_counts(self, spool: &Spool, close: &mut Entry) {
        let bytes = self.bytes(spool);
        [close.bytes_out, close.bytes_in] = bytes.map(Some);
        if self.get(spool, Field::Reported) != 0 {
            [close.new_bytes_out, close.new_bytes_in] = self.since_report(spool, bytes).map(Some);
        }
    }

    /// The `progress` record of a connection that has moved these `bytes`.
    pub(super) fn progress(self, spool: &Spool, bytes: [u64; 2], now: Timestamp) -> Option<Entry> {
        let mut entry = Entry { event: Event::Progress, verdict: None, ..self.entry(spool)? };
        [entry.bytes_out, entry.bytes_in] = bytes.map(Some);
        [entry.new_bytes_out, entry.new_bytes_in] = self.since_report(spool, bytes).map(Some);
        Some(Entry { duration_ms: Some(self.age_ms(spool, now)), ..entry })
    }

    /// The last record of a slot whose owner did not close it, and its time. `cause` says why.
    pub(super) fn last_record(
        self,
        spool: &Spool,
        ended: Timestamp,
        cause: &str,
    ) -> Option<(Timestamp, Entry)> {
        let mut entry = self.entry(spool)?;
        match entry.event {
            Event::Connect => {
                (entry.event, entry.ended) = (Event::Close, Some(Ending::Aborted));
                entry.duration_ms = Some(self.age_ms(spool, ended));
                self.add_counts(spool, &mut entry);
                Some((ended, Entry { detail: Some(cause.into()), ..entry }))
            }
            Event::Gap => Some((ended, entry)),
            _ => {
                let detail = Some(format!("{cause}, so the outcome is not known"));
                Some((self.started(spool), Entry { detail, ..entry }))
            }
        }
    }

    /// Fills a slot that is not open, and leaves it so.
    pub(super) fn fill(self, spool: &Spool, json: &[u8], started: Timestamp) {
        use Field::*;
        for field in [Opened, Closed, BytesOut, BytesIn, Reported, ReportedOut, ReportedIn] {
            self.set(spool, field, 0);
        }
        self.set(spool, Started, started.as_microsecond().cast_unsigned());
        self.set(spool, Length, json.len() as u64);
        store_bytes(json, self.json(spool));
    }

    /// Notes the counts of a `progress` record that is about to be committed.
    pub(super) fn note_report(self, spool: &Spool, commit: u64, [out, into]: [u64; 2]) {
        use Field::*;
        self.set(spool, EarlierOut, self.get(spool, ReportedOut));
        self.set(spool, EarlierIn, self.get(spool, ReportedIn));
        self.set(spool, Reported, commit);
        self.set(spool, ReportedOut, out);
        self.set(spool, ReportedIn, into);
    }

    /// Undoes what a dead writer had not committed by `head`, and returns whether the slot is open.
    pub(super) fn roll_back(self, spool: &Spool, head: u64) -> bool {
        use Field::*;
        let holds = |field| (1..=head.saturating_add(1)).contains(&self.get(spool, field));
        if !holds(Opened) || holds(Closed) {
            self.set(spool, Opened, 0);
            return false;
        }
        self.set(spool, Closed, 0);
        if self.get(spool, Reported) != 0 && !holds(Reported) {
            self.set(spool, ReportedOut, self.get(spool, EarlierOut));
            self.set(spool, ReportedIn, self.get(spool, EarlierIn));
            self.set(spool, Reported, 1);
        }
        true
    }

    pub(super) fn get(self, spool: &Spool, field: Field) -> u64 {
        self.word(spool, field).load(Relaxed)
    }

    /// Stores reach the file in the order of the calls.
    pub(super) fn set(self, spool: &Spool, field: Field, value: u64) {
        self.word(spool, field).store(value, Release);
    }

    fn since_report(self, spool: &Spool, [out, into]: [u64; 2]) -> [u64; 2] {
        [(out, Field::ReportedOut), (into, Field::ReportedIn)]
            .map(|(total, reported)| total.saturating_sub(self.get(spool, reported)))
    }

    fn age_ms(self, spool: &Spool, now: Timestamp) -> u64 {
        now.duration_since(self.started(spool)).as_millis().try_into().unwrap_or(0)
    }

    fn json(self, spool: &Spool) -> impl Iterator<Item = &AtomicU64> {
        (SLOTS + self.0 + Field::Json as usize..).map(|index| spool.word(index))
    }

    fn word(self, spool: &Spool, field: Field) -> &AtomicU64 {
        spool.word(SLOTS + self.0 + field as usize)
    }
}
