//! The configured exporters' claims on the journal. They lie in its folder, so that they bind every
//! recorder, whether or not the exporter or a daemon is running.

use std::path::Path;
use std::{fs, io};

use outgate_api::exporter::{FOLDER, LEASE_ENDING};
use outgate_common::file::if_present;

use crate::cursor::{self, Positions};

pub(super) struct Leases(Vec<(String, Positions)>);

impl Leases {
    pub(super) fn exist(dir: &Path) -> bool {
        !names(dir).is_ok_and(|names| names.is_empty())
    }

    pub(super) fn read(dir: &Path) -> io::Result<Self> {
        let lease = |name: String| {
            // A cursor that cannot be read vouches for nothing.
            let positions = cursor::read(&dir.join(FOLDER).join(&name)).unwrap_or_default();
            (name, positions)
        };
        Ok(Self(names(dir)?.into_iter().map(lease).collect()))
    }

    /// How much of the file the slowest exporter lacks. `size` is what the file takes on disk.
    pub(super) fn undelivered(&self, file: &str, size: u64) -> u64 {
        let lacks = |(_, positions): &(_, Positions)| match positions.get(file) {
            Some(position) if position.ended => 0,
            Some(position) => size.saturating_sub(position.offset),
            None => size,
        };
        self.0.iter().map(lacks).max().unwrap_or(0)
    }

    /// An exporter that lacks some of the file.
    pub(super) fn holder(&self, file: &str, length: u64) -> Option<&str> {
        let lacks = |positions: &Positions| {
            length > 0 && !positions.get(file).is_some_and(|position| position.finishes(length))
        };
        self.0.iter().find(|(_, positions)| lacks(positions)).map(|(name, _)| name.as_str())
    }
}

fn names(dir: &Path) -> io::Result<Vec<String>> {
    let Some(entries) = if_present(fs::read_dir(dir.join(FOLDER)))? else { return Ok(Vec::new()) };
    let mut names = Vec::new();
    for entry in entries {
        let file = entry?.file_name();
        names
            .extend(file.to_str().and_then(|file| file.strip_suffix(LEASE_ENDING)).map(Into::into));
    }
    Ok(names)
}
