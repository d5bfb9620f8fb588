//! Putting a staged archive in its place. One path's failure does not hold up the others.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use outgate_guest::archive::{Entry, Kind};
use rustix::fs::{Mode, OFlags, mkdirat};

use super::place::{Spot, beneath};
use super::stage::{Stage, stamp};
use super::{Summary, at};

/// A merge in progress.
pub(super) struct Merge<'a> {
    pub(super) stage: &'a Stage<'a>,
    pub(super) summary: Summary,
    /// Folders that get their mode and time last: filling one changes its time, and its mode may
    /// forbid that.
    pub(super) unstamped: Vec<(PathBuf, &'a Entry)>,
    failure: Option<io::Error>,
}

/// Adds and replaces, as `cp` does. A folder that was there keeps its mode and its other entries.
pub(super) fn overlay(stage: &Stage) -> io::Result<Summary> {
    let mut merge = Merge::new(stage);
    for (path, version) in &stage.manifest {
        merge.put(path, &version.entry, path);
    }
    merge.finish()
}

impl<'a> Merge<'a> {
    pub(super) fn new(stage: &'a Stage<'a>) -> Self {
        let summary = Summary::of(&stage.manifest, stage.bytes, &stage.place.shown);
        Self { stage, summary, unstamped: Vec::new(), failure: None }
    }

    /// Does `step` at `path`, and remembers the first failure.
    pub(super) fn attempt(
        &mut self,
        path: &Path,
        step: impl FnOnce(&mut Self, &Spot) -> io::Result<()>,
    ) {
        let place = self.stage.place;
        if let Err(error) = place.find(path).and_then(|spot| step(self, &spot)) {
            self.failure.get_or_insert_with(|| at(&place.shown, path)(error));
        }
    }

    /// Stores what came as `path` at `to`.
    pub(super) fn put(&mut self, path: &Path, new: &'a Entry, to: &Path) {
        self.attempt(to, |merge, spot| merge.create(path, new, to, spot));
    }

    /// The same, where `spot` is `to` already found.
    pub(super) fn create(
        &mut self,
        path: &Path,
        new: &'a Entry,
        to: &Path,
        spot: &Spot,
    ) -> io::Result<()> {
        match new.kind {
            Kind::File | Kind::Link(_) => self.stage.put(path, spot),
            Kind::Folder => match mkdirat(&spot.folder, &spot.name, Mode::RWXU) {
                Ok(()) => {
                    self.unstamped.push((to.to_owned(), new));
                    Ok(())
                }
                Err(rustix::io::Errno::EXIST) if spot.handle()?.metadata()?.is_dir() => Ok(()),
                Err(rustix::io::Errno::EXIST) => Err(ErrorKind::NotADirectory.into()),
                Err(error) => Err(error.into()),
            },
            Kind::Special | Kind::Unreadable => Ok(()),
        }
    }

    pub(super) fn note(&mut self, path: &Path, remark: &str) {
        self.summary.note(&self.stage.place.shown, path, remark);
    }

    pub(super) fn finish(mut self) -> io::Result<Summary> {
        while let Some((path, entry)) = self.unstamped.pop() {
            self.attempt(&path, |_, spot| {
                stamp(&beneath(&spot.folder, &spot.name, OFlags::DIRECTORY)?, entry)
            });
        }
        self.failure.map_or(Ok(self.summary), Err)
    }
}
