//! Holds the folder, which several recorders share, under its size limit.
//!
//! Measuring thousands of files would cost a short run more than all its other work. So recorders
//! add what they write to a common tally, and measure only when that is high, old or missing.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};
use std::{io, thread};

use jiff::Timestamp;
use rustix::fs::{FlockOperation, flock};
use serde::{Deserialize, Serialize};

use super::leases::Leases;
use crate::segment;

/// Files are charged in whole blocks, as the disk does; this also bounds their number.
pub(super) const BLOCK_BYTES: u64 = 4096;

const MAX_SEGMENT_BYTES: u64 = 64 << 20;

const TALLY_FILE: &str = ".tally";
const TALLY_VERSION: u32 = 1;

const MAX_TALLY_BYTES: u64 = 128;

/// After this the folder is measured again: killed recorders and people leave the tally wrong.
const TALLY_LIFETIME_SECONDS: u64 = 600;

/// Measuring what exporters lack lists the folder, so it is done no more often, and never by a short run.
const UNDELIVERED_LIFETIME: Duration = Duration::from_secs(2);

/// Another recorder may hold the folder's lock while it prunes, but must not hold up our next sync.
const LOCK_ATTEMPTS: u32 = 100;
const LOCK_PAUSE: Duration = Duration::from_millis(2);

/// The folder's size limit, and the sizes that follow from it.
#[derive(Clone, Copy)]
pub(super) struct SizeLimit(pub(super) u64);

impl SizeLimit {
    pub(super) fn segment_bytes(self) -> u64 {
        (self.0 / 16).clamp(BLOCK_BYTES, MAX_SEGMENT_BYTES)
    }

    /// How much a recorder may write before it adds to the tally without delay.
    pub(super) fn tally_bytes(self) -> u64 {
        self.segment_bytes() / 2
    }

    /// How much a running recorder keeps to itself. Replacing the tally has readers list the folder.
    fn small_change(self) -> u64 {
        self.tally_bytes() / 32
    }

    /// Pruning starts here, which leaves room for what is not tallied yet.
    fn high_water(self) -> u64 {
        self.0 - self.0 / 16
    }

    /// Pruning ends here, so that it is rare.
    fn low_water(self) -> u64 {
        self.0 - self.0 / 8
    }
}

pub(super) struct Retention {
    dir: PathBuf,
    budget: SizeLimit,
    /// Written, but not in the tally yet.
    owed: u64,
    total: u64,
    /// An exporter for whose sake the folder is at its limit.
    filled_by: Option<String>,
    /// The last value of [`Self::undelivered_percent`], and when it was measured.
    undelivered: (u8, Instant),
}

#[derive(Serialize, Deserialize)]
struct UsageFile {
    v: u32,
    bytes: u64,
    /// When the folder was last measured, in Unix seconds.
    measured: i64,
}

impl Retention {
    pub(super) fn new(dir: &Path, budget: SizeLimit) -> Self {
        let undelivered = (0, Instant::now());
        Self { dir: dir.into(), budget, owed: 0, total: 0, filled_by: None, undelivered }
    }

    /// How much of the size limit is taken by records that an exporter has yet to deliver.
    pub(super) fn undelivered_percent(&mut self) -> u8 {
        if self.undelivered.1.elapsed() >= UNDELIVERED_LIFETIME {
            let percent = self.undelivered_bytes().unwrap_or(0) / (self.budget.0 / 100).max(1);
            self.undelivered = (percent.min(100).try_into().unwrap_or(100), Instant::now());
        }
        self.undelivered.0
    }

    fn undelivered_bytes(&self) -> io::Result<u64> {
        if !Leases::exist(&self.dir) {
            return Ok(0);
        }
        let (leases, files) = (Leases::read(&self.dir)?, list(&self.dir)?);
        Ok(files.iter().map(|file| leases.undelivered(&file.name, file.bytes)).sum())
    }

    /// Why nothing more may be written, as of the last [`Self::add`].
    pub(super) fn refusal(&self) -> Option<String> {
        self.filled_by.as_ref().map(|name| {
            format!(
                "it is full of records that the exporter {name} has not delivered; fix the \
                 exporter, raise journal_size, or remove the exporter from the config"
            )
        })
    }

    /// Accounts for newly written bytes, prunes if need be, and returns the folder's size.
    pub(super) fn add(&mut self, bytes: u64, is_last: bool) -> io::Result<u64> {
        self.owed += bytes;
        let (folder, path) = (File::open(&self.dir)?, self.dir.join(TALLY_FILE));
        if !lock(&folder) {
            return Ok(self.total + self.owed);
        }

        let now = Timestamp::now().as_second();
        let known = read(&path)
            .filter(|tally| tally.measured.abs_diff(now) < TALLY_LIFETIME_SECONDS)
            .map(|tally| UsageFile { bytes: tally.bytes.saturating_add(self.owed), ..tally })
            .filter(|tally| tally.bytes <= self.budget.high_water());
        let can_wait = known.is_some() && self.owed < self.budget.small_change() && !is_last;
        let tally = match known {
            Some(tally) => {
                self.filled_by = None;
                tally
            }
            None => UsageFile { v: TALLY_VERSION, bytes: self.measure()?, measured: now },
        };
        // Without the tally, as on a full disk, the limit still holds, only at a higher cost.
        if !can_wait && replace(&path, &tally).is_ok() {
            self.owed = 0;
        }
        self.total = tally.bytes;
        Ok(self.total)
    }

    /// Measures the folder, after pruning it if it is too large.
    fn measure(&mut self) -> io::Result<u64> {
        let mut files = list(&self.dir)?;
        let mut total = files.iter().map(|file| file.bytes).sum();
        if total <= self.budget.high_water() {
            self.filled_by = None;
            return Ok(total);
        }
        let (leases, mut holder) = (Leases::read(&self.dir)?, None);
        files.sort_unstable();
        for file in files {
            if total <= self.budget.low_water() {
                break;
            }
            match remove_unless_needed(&self.dir, &file.name, &leases) {
                Ok(Pruning::Removed) => total -= file.bytes,
                Ok(Pruning::Live) => {}
                Ok(Pruning::HeldFor(name)) => holder = holder.or(Some(name)),
                Err(error) if error.kind() == io::ErrorKind::NotFound => total -= file.bytes,
                Err(error) => tracing::warn!(%error, file.name, "cannot prune a journal file"),
            }
        }
        self.filled_by = holder.filter(|_| total >= self.budget.0).map(Into::into);
        Ok(total)
    }
}

/// Ordered by the age of its newest record.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SegmentFile {
    modified: SystemTime,
    name: String,
    bytes: u64,
}

/// The files that a recorder named. Whatever else is in the folder is not ours to delete.
fn list(dir: &Path) -> io::Result<Vec<SegmentFile>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if let Ok(name) = entry.file_name().into_string()
            && segment::start(&name).is_some()
            && let Ok(metadata) = entry.metadata()
            && metadata.is_file()
        {
            let bytes = metadata.len().max(1).next_multiple_of(BLOCK_BYTES);
            files.push(SegmentFile { modified: metadata.modified()?, name, bytes });
        }
    }
    Ok(files)
}

enum Pruning<'a> {
    Removed,
    Live,
    HeldFor(&'a str),
}

fn remove_unless_needed<'a>(dir: &Path, name: &str, leases: &'a Leases) -> io::Result<Pruning<'a>> {
    let path = dir.join(name);
    // It stays open, and so locked, until it is gone.
    let file = File::open(&path)?;
    if segment::is_live(&file) {
        return Ok(Pruning::Live);
    }
    match leases.holder(name, file.metadata()?.len()) {
        Some(exporter) => Ok(Pruning::HeldFor(exporter)),
        None => fs::remove_file(path).map(|()| Pruning::Removed),
    }
}

fn lock(folder: &File) -> bool {
    for _ in 0..LOCK_ATTEMPTS {
        if flock(folder, FlockOperation::NonBlockingLockExclusive).is_ok() {
            return true;
        }
        thread::sleep(LOCK_PAUSE);
    }
    false
}

fn read(path: &Path) -> Option<UsageFile> {
    let mut text = Vec::new();
    File::open(path).ok()?.take(MAX_TALLY_BYTES).read_to_end(&mut text).ok()?;
    serde_json::from_slice(&text).ok().filter(|tally: &UsageFile| tally.v == TALLY_VERSION)
}

/// With a new file, since a recorder may write to no other.
fn replace(path: &Path, tally: &UsageFile) -> io::Result<()> {
    // If it is still there, creating it fails.
    let _ = fs::remove_file(path);
    segment::create(path)?.write_all(&serde_json::to_vec(tally)?)
}
