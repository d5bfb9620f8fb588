//! What the recorder and the readers agree on about a journal file: its name, its mode and its lock.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use outgate_api::recorder::FILE_MODE;
use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

pub(crate) const EXTENSION: &str = ".jsonl";

/// A name that sorts by time, and within a stream by `number`.
pub(crate) fn name(start: Timestamp, stream: &str, number: u64) -> String {
    format!("{}-{stream}-{number:06}{EXTENSION}", start.strftime(TIME_FORMAT))
}

/// When the file was begun, if [`name`] named it.
pub(crate) fn start(name: &str) -> Option<Timestamp> {
    let (time, _) = name.strip_suffix(EXTENSION)?.split_once('-')?;
    Offset::UTC.to_timestamp(DateTime::strptime(TIME_FORMAT, time).ok()?).ok()
}

/// Whether [`name`] named the file for this stream.
pub(crate) fn is_of(name: &str, stream: &str) -> bool {
    name.ends_with(EXTENSION) && name.split('-').nth(1) == Some(stream)
}

/// The only way in which a confined recorder can open a file for writing: new, and to append.
pub(crate) fn create(path: &Path) -> io::Result<File> {
    OpenOptions::new().append(true).create_new(true).mode(FILE_MODE).open(path)
}

/// Whether a recorder still writes to the file. If none does, none can until `file` is closed.
pub(crate) fn is_live(file: &File) -> bool {
    flock(file, FlockOperation::NonBlockingLockShared) == Err(Errno::WOULDBLOCK)
}

const TIME_FORMAT: &str = "%Y%m%dT%H%M%S%.6fZ";
