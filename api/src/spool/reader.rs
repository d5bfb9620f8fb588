//! The recorder's side of a spool.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use jiff::Timestamp;

use super::{ENTRY_HEADER, Header, MAX_ENTRY_BYTES, RING_WORDS, Spool, WORD, load_bytes};
use crate::record::Entry;

/// Takes entries out of a spool, each exactly once, whichever recorder is killed when.
pub struct SpoolReader(pub(super) Arc<Spool>);

/// Entries that stay in the ring until the batch is [finished](SpoolReader::finish).
pub struct Batch {
    /// Each must become one line.
    pub entries: Vec<SpooledEntry>,
    /// More entries were waiting than it had room for.
    pub is_full: bool,
    start: u64,
    end: u64,
}

/// An entry with the time at which it was written, or `None` for bytes that are no entry.
pub type SpooledEntry = Option<(Timestamp, Entry)>;

impl SpoolReader {
    /// `last_seq` gives the `seq` of a stream's last whole line. If an earlier recorder died in a
    /// batch, that tells how much of the batch it wrote.
    pub fn new(spool: Spool, last_seq: impl FnOnce(u64) -> u64) -> Self {
        let reader = Self(Arc::new(spool));
        let spool = &reader.0;
        let (mut position, end) = (spool.tail(), spool.get(Header::BatchEnd));
        if spool.get(Header::BatchStart) == position && end > position {
            let lines = last_seq(spool.get(Header::BatchStream));
            for _ in spool.get(Header::BatchSeq)..lines {
                if position == end {
                    break;
                }
                position = reader.measure(position, end).map_or(end, |(_, next)| next);
            }
            spool.set(Header::Tail, position);
        }
        spool.set(Header::BatchEnd, 0);
        reader
    }

    /// Whether every entry is in the journal.
    pub fn is_empty(&self) -> bool {
        self.0.get(Header::Head) <= self.0.tail()
    }

    /// Copies out the next entries, which must become the lines after `seq` in `stream`.
    pub fn begin(&self, stream: u64, seq: u64) -> Batch {
        let (head, start) = (self.0.get(Header::Head), self.0.tail());
        let (mut entries, mut end, mut bytes) = (Vec::new(), start, Vec::new());
        while end < head && end - start < BATCH_WORDS {
            let measured = self.measure(end, head);
            entries.push(measured.and_then(|(length, _)| self.parse(end, length, &mut bytes)));
            end = measured.map_or(head, |(_, next)| next);
        }
        self.0.set(Header::BatchStream, stream);
        self.0.set(Header::BatchSeq, seq);
        self.0.set(Header::BatchStart, start);
        self.0.set(Header::BatchEnd, end);
        Batch { entries, is_full: end < head, start, end }
    }

    /// Frees a batch that is in the journal, and returns whether the writer waits to hear of that.
    pub fn finish(&self, batch: &Batch) -> bool {
        self.0.set(Header::Tail, batch.end);
        self.0.get(Header::Awaited) > batch.start
    }

    /// Tells the writer how the journal is.
    pub fn report(&self, is_writable: bool, undelivered_percent: u8) {
        self.0.set(Header::Unwritable, (!is_writable).into());
        self.0.set(Header::Undelivered, undelivered_percent.into());
    }

    /// Asks to be woken for the next entry. Returns false if that has come already.
    pub fn sleep(&self) -> bool {
        self.0.set(Header::Sleeping, 1);
        self.is_empty()
    }

    /// The length of the entry at `position`, and where the next one is, if it ends by `limit`.
    fn measure(&self, position: u64, limit: u64) -> Option<(usize, u64)> {
        let length = usize::try_from(self.0.ring_word(position).load(Relaxed)).ok()?;
        let next = position.checked_add((ENTRY_HEADER + length.div_ceil(WORD)) as u64)?;
        let fits = length <= MAX_ENTRY_BYTES && next <= limit;
        (fits && limit - position <= RING_WORDS as u64).then_some((length, next))
    }

    /// Parses a copy, which the writer cannot change meanwhile.
    fn parse(&self, position: u64, length: usize, copy: &mut Vec<u8>) -> SpooledEntry {
        let time = self.0.ring_word(position + 1).load(Relaxed).cast_signed();
        let words = (position + ENTRY_HEADER as u64..u64::MAX).map(|at| self.0.ring_word(at));
        load_bytes(length, words, copy);
        let entry = serde_json::from_str(str::from_utf8(copy).ok()?).ok()?;
        Some((Timestamp::from_microsecond(time).ok()?, entry))
    }
}

/// The most that is taken from one writer before the others get their turn.
const BATCH_WORDS: u64 = (64 << 10) / WORD as u64;
