//! One recorder's stream: entries become lines, reach a file, and then the followers.

use std::io;
use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use outgate_api::record::{Entry, Event};
use outgate_api::recorder::FromRecorder;
use outgate_api::spool::SpooledEntry;
use tokio::sync::watch;

use super::Error;
use super::chain::HashChain;
use super::files::SegmentWriter;
use super::follower::{Followers, Topic};
use super::last_line::last_seq;

pub(super) struct Stream {
    pub(super) followers: Followers,
    id: u64,
    chain: HashChain,
    files: SegmentWriter,
    /// The lines of one batch. They have their `seq`, so they stay until they are written.
    batch: Vec<u8>,
    /// The length and topic of each of them.
    topics: Vec<(usize, Topic)>,
    written_bytes: usize,
    records: u64,
    fault: Option<io::Error>,
    health: watch::Sender<Health>,
}

/// What writers are told of the journal.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Health {
    pub(super) is_writable: bool,
    pub(super) undelivered_percent: u8,
}

impl Stream {
    pub(super) fn new(dir: &Path, node: &str, max_bytes: u64) -> Result<Self, Error> {
        let id = outgate_common::random::number();
        Ok(Self {
            followers: Followers::default(),
            id,
            chain: HashChain::new(node, &spelled(id)),
            files: SegmentWriter::new(dir, spelled(id), max_bytes)?,
            batch: Vec::new(),
            topics: Vec::new(),
            written_bytes: 0,
            records: 0,
            fault: None,
            health: watch::Sender::new(Health { is_writable: true, undelivered_percent: 0 }),
        })
    }

    pub(super) fn id(&self) -> u64 {
        self.id
    }

    /// How many lines are in the journal, which is also the last one's `seq`.
    pub(super) fn records(&self) -> u64 {
        self.records
    }

    /// Whether every line that has a `seq` is in the journal.
    pub(super) fn is_written(&self) -> bool {
        self.batch.is_empty()
    }

    /// The `seq` of the last whole line of another recorder's stream, or 0 if it has none.
    pub(super) fn last_seq_of(&self, stream: u64) -> u64 {
        last_seq(self.files.dir(), &spelled(stream))
    }

    /// Makes a line of each entry, and writes them.
    pub(super) fn add(&mut self, entries: Vec<SpooledEntry>) {
        let now = Timestamp::now();
        self.chain.set_time(now);
        self.files.set_time(now);
        for entry in entries {
            let (entry, start) = (stored(entry, now), self.batch.len());
            self.chain.append(&entry, &mut self.batch);
            self.topics.push((self.batch.len() - start, Topic::of(entry)));
        }
        self.write();
    }

    /// Writes the batch. A failure shows in [`Self::watch_health`], and the next call resumes.
    pub(super) fn write(&mut self) {
        self.fault = self.try_write().err();
        self.publish_health();
    }

    /// Gives up a batch that could not be written. Its entries are still in their spool.
    pub(super) fn discard_unwritten(&mut self) {
        (self.batch, self.topics, self.written_bytes, self.fault) = Default::default();
    }

    pub(super) fn publish_health(&self) {
        let undelivered_percent = self.files.undelivered_percent();
        let health = Health { is_writable: self.fault.is_none(), undelivered_percent };
        self.health.send_if_modified(|known| std::mem::replace(known, health) != health);
    }

    fn try_write(&mut self) -> io::Result<()> {
        while self.written_bytes < self.batch.len() {
            self.written_bytes += self.files.append(&self.batch[self.written_bytes..])?;
        }
        let mut rest = self.batch.as_slice();
        for (length, topic) in self.topics.drain(..) {
            let line;
            (line, rest) = rest.split_at(length);
            self.followers.publish(&topic, line);
            self.records += 1;
        }
        self.batch.clear();
        self.written_bytes = 0;
        Ok(())
    }

    pub(super) fn watch_health(&self) -> watch::Receiver<Health> {
        self.health.subscribe()
    }

    pub(super) fn take_fault(&mut self) -> Option<io::Error> {
        self.fault.take()
    }

    pub(super) fn status(&self) -> FromRecorder {
        FromRecorder::Status {
            writable: self.fault.is_none(),
            error: self.fault.as_ref().map(ToString::to_string),
            records: self.records,
            bytes: self.files.folder_bytes(),
        }
    }
}

/// The entry of the line that is written at `now` for what a spool held.
fn stored(spooled: SpooledEntry, now: Timestamp) -> Entry {
    let Some((time, mut entry)) = spooled else {
        let detail = Some("a writer stored bytes that are not an entry".into());
        return Entry { count: Some(1), detail, ..Entry::new(Event::Gap) };
    };
    if now.duration_since(time) >= NOTABLE_DELAY {
        entry.occurred.get_or_insert(time);
    }
    entry
}

fn spelled(stream: u64) -> String {
    format!("{stream:016x}")
}

/// A record that is this late says when its event happened.
const NOTABLE_DELAY: SignedDuration = SignedDuration::from_secs(1);
