//! Which files of the journal an exporter has yet to finish.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io, mem};

use crate::cursor::Positions;
use crate::reader::MTIME_SLACK;
use crate::segment;

pub(super) struct PendingFiles {
    dir: PathBuf,
    /// The names at the last listing.
    known: HashSet<String>,
    /// In the order of their names, which is each stream's own.
    unfinished: BTreeSet<String>,
    /// The folder's modification time, once it is too old to hide a later change.
    settled: Option<SystemTime>,
    /// Files may have gone since the cursor was last held against the listing.
    has_shrunk: bool,
}

impl PendingFiles {
    pub(super) fn new(dir: &Path) -> Self {
        let (known, unfinished) = Default::default();
        Self { dir: dir.into(), known, unfinished, settled: None, has_shrunk: true }
    }

    /// Lists the folder, unless it is as it was.
    pub(super) fn list(&mut self) -> io::Result<()> {
        let modified = fs::metadata(&self.dir)?.modified()?;
        if self.settled == Some(modified) {
            return Ok(());
        }
        self.settled = modified.elapsed().is_ok_and(|age| age > MTIME_SLACK).then_some(modified);
        let mut names = HashSet::with_capacity(self.known.len());
        for entry in fs::read_dir(&self.dir)? {
            let name = entry?.file_name().into_string().ok();
            names.extend(name.filter(|name| name.ends_with(segment::EXTENSION)));
        }
        self.unfinished.extend(names.difference(&self.known).cloned());
        self.has_shrunk |= !self.known.is_subset(&names);
        self.known = names;
        Ok(())
    }

    /// Drops the files that are finished, and returns how many bytes the others have left.
    pub(super) fn measure(&mut self, positions: &Positions) -> u64 {
        let mut bytes = 0;
        self.unfinished.retain(|name| match fs::metadata(self.dir.join(name)) {
            Ok(file) => {
                let position = positions.get(name);
                let left = file.len().saturating_sub(position.map_or(0, |it| it.offset));
                bytes += if file.is_file() { left } else { 0 };
                file.is_file() && !position.is_some_and(|it| it.finishes(file.len()))
            }
            // Reading it will name any other trouble.
            Err(error) => error.kind() != io::ErrorKind::NotFound,
        });
        bytes
    }

    pub(super) fn unfinished(&self) -> Vec<String> {
        self.unfinished.iter().cloned().collect()
    }

    /// The pruned files whose positions are of no more use. A stream that has files left keeps its
    /// furthest, which is what shows a hole.
    pub(super) fn take_pruned(&mut self, positions: &Positions, reached: &LastSeqs) -> Vec<String> {
        if !mem::take(&mut self.has_shrunk) {
            return Vec::new();
        }
        let streams = self.streams();
        let gone = positions.values().filter(|position| !self.known.contains(&position.file));
        gone.filter(|it| {
            !(streams.contains(&*it.stream) && reached.get(&it.stream) == Some(&it.seq))
        })
        .map(|position| position.file.clone())
        .collect()
    }

    /// The streams that have a file.
    pub(super) fn streams(&self) -> HashSet<&str> {
        self.known.iter().filter_map(|name| name.split('-').nth(1)).collect()
    }
}

/// The highest `seq` so far in each stream.
pub(super) type LastSeqs = HashMap<String, u64>;

pub(super) fn reached(positions: &Positions) -> LastSeqs {
    let mut reached = LastSeqs::new();
    for position in positions.values() {
        let seq = reached.entry(position.stream.clone()).or_default();
        *seq = position.seq.max(*seq);
    }
    reached
}
