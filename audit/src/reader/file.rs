//! A position in one journal file.

use std::cmp::Ordering;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;
use outgate_api::spool::MAX_ENTRY_BYTES;
use outgate_common::file::if_present;
use serde::Deserialize;

use super::{Line, MTIME_SLACK};
use crate::segment;

/// No recorder writes a longer line: escaping makes an entry six times as long at most.
pub(crate) const MAX_LINE_BYTES: usize = 8 * MAX_ENTRY_BYTES;

/// Reads start small, because most files are, and double up to the limit.
const FIRST_READ_BYTES: usize = 4 << 10;
const MAX_READ_BYTES: usize = 64 << 10;

/// Ordered by where it stands in the merge.
pub(super) struct FileReader {
    name: Arc<str>,
    /// The latest time so far, beginning with the one in the name.
    reached: Timestamp,
    file: Option<File>,
    /// Whether the file could still grow when it was opened.
    may_grow: bool,
    /// Where `buffer` starts in the file.
    offset: u64,
    buffer: Vec<u8>,
    consumed: usize,
    /// We are inside a line that is too long.
    skipping: bool,
    line: Option<(Timestamp, Range<usize>)>,
}

pub(super) enum Advance {
    Line,
    Waiting,
    Finished,
}

impl FileReader {
    pub(super) fn new(name: Arc<str>) -> Self {
        Self {
            reached: segment::start(&name).unwrap_or(Timestamp::MIN),
            name,
            file: None,
            may_grow: true,
            offset: 0,
            buffer: Vec::new(),
            consumed: 0,
            skipping: false,
            line: None,
        }
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn is_open(&self) -> bool {
        self.file.is_some()
    }

    pub(super) fn line_time(&self) -> Option<Timestamp> {
        self.line.as_ref().map(|(time, _)| *time)
    }

    pub(super) fn line(&self) -> Option<Line<'_>> {
        let (time, range) = self.line.clone()?;
        Some(Line { time, text: str::from_utf8(&self.buffer[range]).ok()? })
    }

    /// Moves to the next record, adding the lines that are none to `damaged`.
    pub(super) fn advance(
        &mut self,
        dir: &Path,
        since: Timestamp,
        keep_open: bool,
        damaged: &mut u64,
    ) -> io::Result<Advance> {
        while !self.find_record(damaged) {
            let file = match self.file.take() {
                Some(file) => file,
                None => match self.open(dir, since)? {
                    Some(file) => file,
                    None => return Ok(Advance::Finished),
                },
            };
            if self.read(&file, if keep_open { MAX_READ_BYTES } else { FIRST_READ_BYTES })? == 0 {
                // Half a line is read again next time: after a failed write it is cut off.
                self.buffer = Vec::new();
                return Ok(if self.may_grow { Advance::Waiting } else { Advance::Finished });
            }
            self.file = keep_open.then_some(file);
        }
        Ok(Advance::Line)
    }

    fn find_record(&mut self, damaged: &mut u64) -> bool {
        self.line = None;
        while let Some(length) = memchr::memchr(b'\n', &self.buffer[self.consumed..]) {
            let range = self.consumed..self.consumed + length;
            self.consumed = range.end + 1;
            if !self.skipping
                && let Some(time) = time_of(&self.buffer[range.clone()])
            {
                self.reached = self.reached.max(time);
                self.line = Some((time, range));
                return true;
            }
            self.skipping = false;
            *damaged += 1;
        }
        if self.buffer.len() - self.consumed > MAX_LINE_BYTES {
            self.skipping = true;
            self.consumed = self.buffer.len();
        }
        false
    }

    /// Returns `None` if the file was pruned, or ended before `since`.
    fn open(&mut self, dir: &Path, since: Timestamp) -> io::Result<Option<File>> {
        let Some(file) = if_present(File::open(dir.join(&*self.name)))? else { return Ok(None) };
        let is_live = segment::is_live(&file);
        let metadata = file.metadata()?;
        // An empty file may be so new that its recorder waits for the lock, which we now hold.
        self.may_grow = is_live || metadata.len() == 0;
        let is_stale = Timestamp::try_from(metadata.modified()? + MTIME_SLACK)
            .is_ok_and(|last_write| last_write < since);
        Ok((metadata.is_file() && (self.may_grow || !is_stale)).then_some(file))
    }

    fn read(&mut self, file: &File, most: usize) -> io::Result<usize> {
        let wanted = (2 * self.buffer.len()).clamp(FIRST_READ_BYTES, most);
        self.buffer.drain(..self.consumed);
        self.offset += self.consumed as u64;
        self.consumed = 0;
        let kept = self.buffer.len();
        self.buffer.resize(kept + wanted, 0);
        let bytes = file.read_at(&mut self.buffer[kept..], self.offset + kept as u64)?;
        self.buffer.truncate(kept + bytes);
        Ok(bytes)
    }
}

impl Ord for FileReader {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.reached, &self.name).cmp(&(other.reached, &other.name))
    }
}

impl PartialOrd for FileReader {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for FileReader {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for FileReader {}

pub(super) fn time_of(line: &[u8]) -> Option<Timestamp> {
    #[derive(Deserialize)]
    struct Timed {
        time: Timestamp,
    }
    let object = str::from_utf8(line).ok().filter(|text| text.starts_with('{'))?;
    serde_json::from_str(object).ok().map(|timed: Timed| timed.time)
}
