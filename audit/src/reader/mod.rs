//! Reads every stream of a journal as one, in the order of time.
//!
//! A file is opened only when the merge reaches the time in its name, so memory and descriptors
//! go by how many streams overlap, not by how many there are.

mod file;
mod relay;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fs, io, mem};

use jiff::Timestamp;
use outgate_api::broker::Reading;

pub(crate) use self::file::MAX_LINE_BYTES;
use self::file::{Advance, FileReader, time_of};
pub(crate) use self::relay::Relay;
pub use self::relay::read_through_daemon;
use crate::segment;

/// Where more streams than this overlap, the others are opened anew for each read.
const MAX_OPEN_FILES: usize = 64;

/// How far a file's modification time may lie behind the clock, on the coarsest file systems.
pub(crate) const MTIME_SLACK: Duration = Duration::from_secs(2);

/// A merge of the journal's files. The records of one stream always keep their order.
pub struct Reader {
    dir: PathBuf,
    since: Timestamp,
    /// The names at the last listing.
    known: HashSet<Arc<str>>,
    /// The folder's modification time, once it is too old to hide a later change.
    settled: Option<SystemTime>,
    /// Each has a line ready, or is yet to be read.
    merging: BinaryHeap<Reverse<FileReader>>,
    /// The reader whose line was handed out last.
    current: Option<FileReader>,
    /// Read to their end, but a recorder may add more.
    tails: Vec<FileReader>,
    open_files: usize,
    damaged: u64,
    /// Present if the daemon reads the files for us.
    relay: Option<Relay>,
}

/// One record, as it is stored.
#[derive(Clone, Copy, Debug)]
pub struct Line<'a> {
    /// The value of `time`.
    pub time: Timestamp,
    /// A JSON object, without the newline. It may have fields and values of a later release.
    pub text: &'a str,
}

/// A part of the journal cannot be read.
#[derive(Debug)]
pub struct ReadError {
    /// The folder or the file.
    pub path: PathBuf,
    /// The cause.
    pub source: io::Error,
}

impl fmt::Display for ReadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = self.path.display();
        match self.source.kind() {
            io::ErrorKind::NotFound => write!(
                f,
                "there is no journal in {path}; `outgate run` starts one, and --state-dir names \
                 another place"
            ),
            io::ErrorKind::PermissionDenied => write!(
                f,
                "cannot read {path}: permission denied; use sudo, or join the group that owns the \
                 journal, or one that a running daemon gives the role `auditor`"
            ),
            _ => write!(f, "cannot read {path}: {}", self.source),
        }
    }
}

impl std::error::Error for ReadError {}

impl Reader {
    /// Starts at the first record, or at the first that is not older than `since`.
    pub fn open(dir: &Path, since: Option<Timestamp>) -> Result<Self, ReadError> {
        let mut reader = Self {
            dir: dir.into(),
            since: since.unwrap_or(Timestamp::MIN),
            known: HashSet::new(),
            settled: None,
            merging: BinaryHeap::new(),
            current: None,
            tails: Vec::new(),
            open_files: 0,
            damaged: 0,
            relay: None,
        };
        if let Err(failure) = reader.refresh() {
            reader.relay = Some(Relay::open(failure, dir, Reading::Records(since))?);
        }
        Ok(reader)
    }

    /// The next record, or `None` until a [`refresh`](Self::refresh) finds more.
    pub fn next_line(&mut self) -> Result<Option<Line<'_>>, ReadError> {
        if self.relay.is_some() {
            return self.next_relayed();
        }
        if let Some(reader) = self.current.take() {
            self.advance(reader)?;
        }
        while let Some(Reverse(reader)) = self.merging.pop() {
            if reader.line_time().is_some_and(|time| time >= self.since) {
                return Ok(self.current.insert(reader).line());
            }
            self.advance(reader)?;
        }
        Ok(None)
    }

    /// Looks for what was written since: longer files, rotated ones and new streams.
    pub fn refresh(&mut self) -> Result<(), ReadError> {
        if let Some(relay) = &mut self.relay {
            return relay.refresh().map_err(|source| ReadError { path: self.dir.clone(), source });
        }
        // Listing comes first. A stream's next file appears only when the last is complete, so
        // reading the tails afterwards cannot miss records that precede it.
        self.list().map_err(|source| ReadError { path: self.dir.clone(), source })?;
        self.merging.extend(self.tails.drain(..).map(Reverse));
        Ok(())
    }

    /// How many whole lines were skipped because they are not records. A torn last line, which a
    /// crash may leave, does not count.
    pub fn damaged_lines(&self) -> u64 {
        self.relay.as_ref().map_or(self.damaged, |relay| relay.damaged)
    }

    fn next_relayed(&mut self) -> Result<Option<Line<'_>>, ReadError> {
        let text = self.relay.as_mut().map_or(Ok(None), Relay::next);
        let text = text.map_err(|source| ReadError { path: self.dir.clone(), source })?;
        Ok(text.and_then(|text| Some(Line { time: time_of(text.as_bytes())?, text })))
    }

    fn advance(&mut self, mut reader: FileReader) -> Result<(), ReadError> {
        self.open_files -= usize::from(reader.is_open());
        let keep_open = self.open_files < MAX_OPEN_FILES;
        let step = reader
            .advance(&self.dir, self.since, keep_open, &mut self.damaged)
            .map_err(|source| ReadError { path: self.dir.join(reader.name()), source })?;
        self.open_files += usize::from(reader.is_open());
        match step {
            Advance::Line => self.merging.push(Reverse(reader)),
            Advance::Waiting => self.tails.push(reader),
            Advance::Finished => {}
        }
        Ok(())
    }

    fn list(&mut self) -> io::Result<()> {
        let modified = fs::metadata(&self.dir)?.modified()?;
        if self.settled == Some(modified) {
            return Ok(());
        }
        self.settled = modified.elapsed().is_ok_and(|age| age > MTIME_SLACK).then_some(modified);

        let before = mem::take(&mut self.known);
        for entry in fs::read_dir(&self.dir)? {
            let name = entry?.file_name();
            let Some(name) = name.to_str().filter(|name| name.ends_with(segment::EXTENSION)) else {
                continue;
            };
            let name = before.get(name).cloned().unwrap_or_else(|| {
                let name = Arc::from(name);
                self.merging.push(Reverse(FileReader::new(Arc::clone(&name))));
                name
            });
            self.known.insert(name);
        }
        Ok(())
    }
}
