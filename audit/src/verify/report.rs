//! What verification says about a stream.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The state of one stream, or of a file that belongs to none.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct StreamReport {
    /// The stream's id.
    pub stream: Option<String>,
    /// No finding points to tampering.
    pub intact: bool,
    /// A recorder is still writing it.
    pub live: bool,
    /// How many records were read.
    pub records: u64,
    /// Its last record.
    pub head: Option<Head>,
    /// What was found, in the order of reading.
    pub findings: Vec<ChainBreak>,
    /// How many more there were than the list may hold.
    pub unlisted: u64,
}

/// The end of a chain. A copy that has the same has the same records before it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Head {
    /// The record's position.
    pub seq: u64,
    /// When it was recorded.
    pub time: Timestamp,
    /// Its `prev`, which every export format carries.
    pub prev: String,
    /// The SHA-256 of its line, and so the `prev` of the next.
    pub hash: String,
}

/// A place where a stream is not an unbroken chain.
#[derive(Debug, Serialize, Deserialize)]
pub struct ChainBreak {
    /// What is the matter.
    pub kind: BreakKind,
    /// The file's name.
    pub file: String,
    /// The line in it, from 1.
    pub line: u64,
    /// The first and the last `seq` concerned.
    pub seqs: Option<(u64, u64)>,
}

/// The simplest explanation of a [`ChainBreak`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum BreakKind {
    /// The record does not fit its neighbour's hash.
    Edited,
    /// Records are missing before this line.
    Removed,
    /// The line repeats a position, or is of another stream.
    Inserted,
    /// The records come after a later one.
    Reordered,
    /// A file is missing before this one, and its records with it.
    MissingFile,
    /// The line is not a record.
    Damaged,
    /// No recorder made this file.
    ForeignFile,
    /// The file ends in part of a line, as after a crash.
    Torn,
    /// The stream's first files are gone, as after pruning.
    Pruned,
}

impl StreamReport {
    pub(super) fn foreign(file: String) -> Self {
        let finding = ChainBreak { kind: BreakKind::ForeignFile, file, line: 1, seqs: None };
        Self { findings: vec![finding], ..Self::default() }
    }
}

impl BreakKind {
    /// Whether it happens to a journal that nobody has touched.
    pub fn is_harmless(self) -> bool {
        matches!(self, Self::Torn | Self::Pruned)
    }
}

impl fmt::Display for ChainBreak {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}: ", self.file.escape_default(), self.line)?;
        match self.seqs {
            Some((first, last)) if first == last => write!(f, "record {first}: ")?,
            Some((first, last)) => write!(f, "records {first} to {last}: ")?,
            None => {}
        }
        f.write_str(match self.kind {
            BreakKind::Edited => "edited",
            BreakKind::Removed => "removed before this line",
            BreakKind::Inserted => "inserted",
            BreakKind::Reordered => "reordered",
            BreakKind::MissingFile => "in a file that is missing before this one",
            BreakKind::Damaged => "not a record",
            BreakKind::ForeignFile => "not a file of any recorder",
            BreakKind::Torn => "an unfinished line, as a crash leaves it (harmless)",
            BreakKind::Pruned => "gone with the oldest files, as pruning leaves it (harmless)",
        })
    }
}
