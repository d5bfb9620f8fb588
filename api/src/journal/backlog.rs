//! The lines that no recorder has acknowledged yet.

use std::collections::VecDeque;
use std::mem;

use crate::record::{Entry, Event, Reason};
use crate::recorder::MAX_ENTRY_BYTES;

/// Past this, commits fail: some 20,000 entries, more than gather while a recorder restarts.
const COMMIT_LIMIT_BYTES: usize = 8 << 20;

/// Past this, appended entries are only counted. The room above [`COMMIT_LIMIT_BYTES`] is for the
/// closing records of connections that are open already.
const APPEND_LIMIT_BYTES: usize = 32 << 20;

/// What an empty backlog keeps allocated after a burst.
const SPARE_BYTES: usize = 256 << 10;

#[derive(Debug, Default)]
pub(super) struct Backlog {
    bytes: Vec<u8>,
    /// Where in `bytes` the first unacknowledged line starts.
    start: usize,
    /// How far `bytes` has gone to the present recorder.
    sent: usize,
    lengths: VecDeque<usize>,
    acknowledged: u64,
    lost: u64,
}

impl Backlog {
    /// Returns false for an entry that the recorder would refuse.
    pub(super) fn push(&mut self, entry: &Entry) -> bool {
        let before = self.bytes.len();
        self.bytes.push(b'{');
        let encoded = entry.write_fields(&mut self.bytes);
        self.bytes.extend_from_slice(b"}\n");
        let length = self.bytes.len() - before;
        if encoded.is_err() || length > MAX_ENTRY_BYTES {
            self.bytes.truncate(before);
            return false;
        }
        self.lengths.push_back(length);
        true
    }

    pub(super) fn push_or_count(&mut self, entry: &Entry) {
        if self.waiting_bytes() >= APPEND_LIMIT_BYTES || !self.push(entry) {
            self.lost = self.lost.saturating_add(entry.count.unwrap_or(1));
            self.report_losses();
        }
    }

    /// Forgets the lines before position `upto`, unless some of them were never sent.
    pub(super) fn acknowledge(&mut self, upto: u64) -> bool {
        let lines = usize::try_from(upto.saturating_sub(self.acknowledged)).unwrap_or(usize::MAX);
        let end = self.start + self.lengths.iter().take(lines).sum::<usize>();
        if lines > self.lengths.len() || end > self.sent {
            return false;
        }
        self.lengths.drain(..lines);
        self.start = end;
        self.acknowledged += lines as u64;
        // Moving no more than was freed keeps the cost of a line constant.
        if self.start >= self.waiting_bytes() {
            self.bytes.drain(..self.start);
            self.sent -= mem::take(&mut self.start);
        }
        if self.is_empty() {
            self.bytes.shrink_to(SPARE_BYTES);
            self.lengths.shrink_to(SPARE_BYTES / size_of::<usize>());
        }
        self.report_losses();
        true
    }

    pub(super) fn unsent(&self) -> &[u8] {
        &self.bytes[self.sent..]
    }

    pub(super) fn mark_sent(&mut self, bytes: usize) {
        self.sent += bytes;
    }

    pub(super) fn mark_all_unsent(&mut self) {
        self.sent = self.start;
    }

    /// How many lines were ever acknowledged.
    pub(super) fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    /// How many lines were ever queued.
    pub(super) fn queued(&self) -> u64 {
        self.acknowledged + self.lengths.len() as u64
    }

    pub(super) fn is_empty(&self) -> bool {
        self.lengths.is_empty()
    }

    pub(super) fn is_long(&self) -> bool {
        self.waiting_bytes() >= COMMIT_LIMIT_BYTES
    }

    pub(super) fn is_growing(&self) -> bool {
        self.waiting_bytes() > COMMIT_LIMIT_BYTES / 8
    }

    fn waiting_bytes(&self) -> usize {
        self.bytes.len() - self.start
    }

    fn report_losses(&mut self) {
        if self.lost > 0 && !self.is_long() {
            let mut gap = Entry::new(Event::Gap);
            gap.reason = Some(Reason::JournalUnavailable);
            gap.detail = Some("records were lost: they did not fit in the backlog".into());
            gap.count = Some(mem::take(&mut self.lost));
            self.push(&gap);
        }
    }
}
