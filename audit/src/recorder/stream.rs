//! One recorder's stream: entries become lines, reach a file, and then the followers.

use std::io;
use std::path::Path;

use jiff::Timestamp;
use outgate_api::record::Entry;
use outgate_api::recorder::FromRecorder;
use tokio::sync::watch;

use super::Error;
use super::chain::HashChain;
use super::files::SegmentWriter;
use super::follower::{Followers, Topic};

pub(super) struct Stream {
    pub(super) followers: Followers,
    chain: HashChain,
    files: SegmentWriter,
    /// The lines of one batch. They have their `seq`, so they stay until they are written.
    batch: Vec<u8>,
    /// The length and topic of each of them.
    topics: Vec<(usize, Topic)>,
    written_bytes: usize,
    records: u64,
    fault: Option<io::Error>,
    writable: watch::Sender<bool>,
}

impl Stream {
    pub(super) fn new(dir: &Path, node: &str, max_bytes: u64) -> Result<Self, Error> {
        let id = outgate_common::random::id::<8>();
        Ok(Self {
            followers: Followers::default(),
            chain: HashChain::new(node, &id),
            files: SegmentWriter::new(dir, id, max_bytes)?,
            batch: Vec::new(),
            topics: Vec::new(),
            written_bytes: 0,
            records: 0,
            fault: None,
            writable: watch::Sender::new(true),
        })
    }

    /// Reads the clock for the entries that follow.
    pub(super) fn begin_batch(&mut self) {
        let now = Timestamp::now();
        self.chain.set_time(now);
        self.files.set_time(now);
    }

    pub(super) fn add(&mut self, entry: Entry) {
        let start = self.batch.len();
        self.chain.append(&entry, &mut self.batch);
        self.topics.push((self.batch.len() - start, Topic::of(entry)));
    }

    /// Writes the batch. A failure shows in [`Self::watch_writable`], and the next call resumes.
    pub(super) fn write(&mut self) {
        self.fault = self.try_write().err();
        let writable = self.fault.is_none();
        if writable != *self.writable.borrow() {
            self.writable.send_replace(writable);
        }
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

    pub(super) fn watch_writable(&self) -> watch::Receiver<bool> {
        self.writable.subscribe()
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
