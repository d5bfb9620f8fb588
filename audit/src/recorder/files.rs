//! The files of one stream: creating, appending and rotating.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use outgate_api::recorder::FILE_MODE;
use rustix::fs::{FlockOperation, flock};

use super::Error;
use super::retention::SizeLimit;
use super::sync_thread::SyncThread;
use crate::segment;

pub(super) struct SegmentWriter {
    dir: PathBuf,
    stream: String,
    segment_bytes: u64,
    /// The latest time seen. Names take it, so that they stay in order when the clock steps back.
    latest: Timestamp,
    number: u64,
    current: Segment,
    sync_thread: SyncThread,
}

impl SegmentWriter {
    pub(super) fn new(dir: &Path, stream: String, max_bytes: u64) -> Result<Self, Error> {
        let latest = Timestamp::now();
        let current = Segment::create(dir.join(segment::name(latest, &stream, 1)))
            .map_err(|source| Error::Create { dir: dir.into(), source })?;
        let budget = SizeLimit(max_bytes);
        let sync_thread = SyncThread::start(dir, budget).map_err(Error::Start)?;
        let segment_bytes = budget.segment_bytes();
        Ok(Self { dir: dir.into(), stream, segment_bytes, latest, number: 1, current, sync_thread })
    }

    pub(super) fn set_time(&mut self, now: Timestamp) {
        self.latest = self.latest.max(now);
    }

    /// Writes one or more of the whole `lines`, and returns how many bytes that was.
    pub(super) fn append(&mut self, lines: &[u8]) -> io::Result<usize> {
        if let Some(error) = self.sync_thread.take_failure() {
            self.current.spoilt = true;
            return Err(error);
        }
        self.sync_thread.check_room()?;
        let first = memchr::memchr(b'\n', lines).map_or(lines.len(), |end| end + 1);
        if self.current.spoilt || (self.current.length > 0 && first > self.room()) {
            self.rotate()?;
        }
        let fitting = whole_lines(&lines[..self.room().clamp(first, lines.len())]);
        let is_new = self.current.length == 0;
        let written = self.current.append(fitting)?;
        self.sync_thread.wrote(&self.current.file, written as u64, is_new);
        Ok(written)
    }

    pub(super) fn folder_bytes(&self) -> u64 {
        self.sync_thread.folder_bytes()
    }

    pub(super) fn undelivered_percent(&self) -> u8 {
        self.sync_thread.undelivered_percent()
    }

    pub(super) fn dir(&self) -> &Path {
        &self.dir
    }

    fn room(&self) -> usize {
        let room = self.segment_bytes.saturating_sub(self.current.length);
        usize::try_from(room).unwrap_or(usize::MAX)
    }

    fn rotate(&mut self) -> io::Result<()> {
        let name = segment::name(self.latest, &self.stream, self.number + 1);
        self.current = Segment::create(self.dir.join(name))?;
        self.number += 1;
        Ok(())
    }
}

/// The file being written. Its lock tells other recorders not to delete it.
struct Segment {
    path: PathBuf,
    file: Arc<File>,
    length: u64,
    /// Its end is in doubt, so nothing more may follow.
    spoilt: bool,
}

impl Segment {
    fn create(path: PathBuf) -> io::Result<Self> {
        loop {
            let file = segment::create(&path)?;
            let segment = Self { path: path.clone(), file: file.into(), length: 0, spoilt: false };
            segment.file.set_permissions(Permissions::from_mode(FILE_MODE))?;
            flock(&segment.file, FlockOperation::LockExclusive)?;
            // Another recorder may have pruned it before the lock was ours.
            if segment.file.metadata()?.nlink() > 0 {
                return Ok(segment);
            }
        }
    }

    /// Writes as many of the lines as the disk takes; an error means none.
    fn append(&mut self, lines: &[u8]) -> io::Result<usize> {
        let mut done = 0;
        let outcome = loop {
            match (&*self.file).write(&lines[done..]) {
                Ok(0) => break Err(io::ErrorKind::WriteZero.into()),
                Ok(bytes) => done += bytes,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => break Err(error),
            }
            if done == lines.len() {
                break Ok(());
            }
        };
        let kept = whole_lines(&lines[..done]).len();
        self.length += kept as u64;
        if kept < done {
            self.spoilt = self.file.set_len(self.length).is_err();
        }
        if kept == 0 { outcome.map(|()| 0) } else { Ok(kept) }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // Failing here is harmless: readers skip an empty file, and closing unlocks.
        if self.length == 0 {
            let _ = fs::remove_file(&self.path);
        }
        // The sync thread may hold the file open a while longer.
        let _ = flock(&self.file, FlockOperation::Unlock);
    }
}

fn whole_lines(bytes: &[u8]) -> &[u8] {
    &bytes[..memchr::memrchr(b'\n', bytes).map_or(0, |end| end + 1)]
}
