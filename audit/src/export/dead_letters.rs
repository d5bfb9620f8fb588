//! The file of what did not reach the receiver: refused lines, and holes.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use jiff::Timestamp;
use serde::Serialize;

/// One line of the file.
#[derive(Serialize)]
pub(super) struct DeadLetter {
    v: u32,
    time: Timestamp,
    reason: String,
    #[serde(flatten)]
    subject: Subject,
}

#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Subject {
    /// As the journal had it.
    Line { line: String },
    /// Without `last_seq`, the rest of the stream, whose length nobody knows any more.
    Hole { stream: String, first_seq: u64, last_seq: Option<u64> },
}

impl DeadLetter {
    pub(super) fn line(line: &[u8], reason: impl Into<String>) -> Self {
        Self::new(reason.into(), Subject::Line { line: String::from_utf8_lossy(line).into() })
    }

    pub(super) fn hole(stream: &str, first_seq: u64, last_seq: Option<u64>) -> Self {
        let name = stream.escape_default();
        let reason = match last_seq {
            Some(last) => format!("records {first_seq} to {last} of stream {name} are missing"),
            None => format!("any records of stream {name} from {first_seq} on are missing"),
        };
        Self::new(reason, Subject::Hole { stream: stream.into(), first_seq, last_seq })
    }

    pub(super) fn reason(&self) -> &str {
        &self.reason
    }

    pub(super) fn subject(&self) -> &Subject {
        &self.subject
    }

    fn new(reason: String, subject: Subject) -> Self {
        Self { v: VERSION, time: Timestamp::now(), reason, subject }
    }
}

/// Returns once the notes are on disk, and says whether older ones had to make room.
pub(super) fn keep(folder: &Path, notes: &[DeadLetter]) -> io::Result<bool> {
    let (path, older) = (folder.join(FILE), folder.join(OLDER_FILE));
    let mut displaced = false;
    if path.metadata().is_ok_and(|file| file.len() >= MAX_FILE_BYTES) {
        displaced = older.exists();
        fs::rename(&path, older)?;
    }
    let mut file = File::options().read(true).append(true).create(true).mode(0o640).open(path)?;
    let mut last = [b'\n'];
    file.read_at(&mut last, file.metadata()?.len().saturating_sub(1))?;
    // A kill may have left half a line.
    let mut text = if last == [b'\n'] { Vec::new() } else { vec![b'\n'] };
    for note in notes {
        serde_json::to_writer(&mut text, note)?;
        text.push(b'\n');
    }
    file.write_all(&text)?;
    file.sync_data()?;
    File::open(folder)?.sync_all()?;
    Ok(displaced)
}

pub(super) const FILE: &str = "refused.ndjson";
const OLDER_FILE: &str = "refused.1.ndjson";
const VERSION: u32 = 1;

/// Some 50,000 records; a receiver that refuses everything must not fill the disk.
const MAX_FILE_BYTES: u64 = 32 << 20;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_still_what_is_written() {
        let notes = [
            DeadLetter::line(b"{\"v\":1,\"seq\":\xff", "it is not a record"),
            DeadLetter::hole("9f3a6c1d5e7b2048", 3, Some(5)),
            DeadLetter::hole("9f3a6c1d5e7b2048", 11, None),
        ];
        let time = "2025-12-25T10:00:00.123456Z".parse().unwrap();
        let folder = tempfile::tempdir().unwrap();
        keep(folder.path(), &notes.map(|note| DeadLetter { time, ..note })).unwrap();
        assert_eq!(
            fs::read_to_string(folder.path().join(FILE)).unwrap(),
            include_str!("../../tests/fixtures/refused-v1.ndjson")
        );
    }
}
