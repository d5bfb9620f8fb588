//! Finds how far a dead recorder got.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use serde::Deserialize;

use crate::reader::MAX_LINE_BYTES;
use crate::segment;

/// The `seq` of the last whole line of `stream`, or 0 if none can be read.
pub(super) fn last_seq(dir: &Path, stream: &str) -> u64 {
    let names = fs::read_dir(dir).into_iter().flatten().flatten();
    let names = names.filter_map(|entry| entry.file_name().into_string().ok());
    let mut names = Vec::from_iter(names.filter(|name| segment::is_of(name, stream)));
    names.sort_unstable();
    names.iter().rev().find_map(|name| last_seq_in(&dir.join(name))).unwrap_or(0)
}

fn last_seq_in(path: &Path) -> Option<u64> {
    #[derive(Deserialize)]
    struct Numbered {
        seq: u64,
    }
    let (mut file, mut end) = (File::open(path).ok()?, Vec::new());
    // Room for a torn line, and the whole one before it.
    let start = file.metadata().ok()?.len().saturating_sub(2 * MAX_LINE_BYTES as u64);
    file.seek(SeekFrom::Start(start)).and_then(|_| file.read_to_end(&mut end)).ok()?;
    let line = end.rsplit(|&byte| byte == b'\n').nth(1)?;
    serde_json::from_slice(line).ok().map(|Numbered { seq }| seq)
}
