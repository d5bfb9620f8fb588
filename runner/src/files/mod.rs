//! Copies files into a sandbox and out of it.
//!
//! The other end is `/dev/init pack` or `/dev/init unpack`, and may be hostile. This end has only
//! the rights of the person it works for, follows no link below the path they named, and changes
//! nothing until the whole archive has arrived.

#[cfg(feature = "fuzz")]
pub mod fuzz;
mod merge;
mod mount;
mod offer;
mod output;
mod owner;
mod place;
mod send;
mod stage;
#[cfg(test)]
mod tests;
mod transfer;

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

pub(crate) use offer::offer;
use outgate_guest::archive::{Entry, Kind, LIMITS, make_parents, name_of};
pub(crate) use owner::groups_of;
use place::Place;
use stage::Stage;
pub(crate) use transfer::{Mounts, PACK, copy_in, copy_out};

pub use self::output::OutputFile;
use crate::error::During;
use crate::{Error, User};

/// What a transfer did.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Summary {
    /// How many files, folders and links travelled.
    pub entries: u64,
    /// The size of the files together.
    pub bytes: u64,
    /// What was left out or set aside, in sentences that are safe to print.
    pub notes: Vec<String>,
}

/// A tree as it was at one moment, by path from its root. A folder sorts before what it holds.
type Manifest = BTreeMap<PathBuf, Version>;

/// One state of one path.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Version {
    entry: Entry,
    /// The SHA-256 of a file's content.
    digest: Option<[u8; 32]>,
}

/// Writes an archive of `source`, as `owner` can read it, for `/dev/init unpack`.
fn pack(source: &Path, owner: User, to: impl Write + Send) -> Result<Summary, Error> {
    owner::act_as(owner, || {
        let place = Place::of(source)?;
        let (manifest, summary) = send::send(&place, name_of(source).unwrap_or_default(), to)?;
        require_readable(&manifest, source).map(|()| summary)
    })
    .during(format_args!("copy {}", source.display()))
}

/// Stores, as `owner`, the archive that `/dev/init pack SOURCE` wrote: inside `destination` if that
/// is a folder, and otherwise as `destination`.
fn unpack(
    from: impl Read + Send,
    source: &Path,
    destination: &Path,
    owner: User,
) -> Result<Summary, Error> {
    owner::act_as(owner, || {
        // A source that is missing sends nothing, and must leave no folder behind.
        let mut from = BufReader::new(from);
        if from.fill_buf()?.is_empty() {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the transfer was cut short"));
        }
        make_parents(destination)?;
        let place = Place::for_copy(destination, name_of(source))?;
        let stage = Stage::receive(from, &place, LIMITS, &Manifest::new())?;
        let summary = merge::overlay(&stage)?;
        require_readable(&stage.manifest, source).map(|()| summary)
    })
    .during(format_args!("copy to {}", destination.display()))
}

impl Summary {
    fn of(manifest: &Manifest, bytes: u64, root: &Path) -> Self {
        let mut summary = Self { bytes, ..Self::default() };
        for (path, version) in manifest {
            match version.entry.kind {
                Kind::File | Kind::Folder | Kind::Link(_) => summary.entries += 1,
                Kind::Special => summary.note(root, path, "is a device, socket or pipe: left out"),
                Kind::Unreadable => summary.note(root, path, "cannot be read: left out"),
            }
        }
        summary
    }

    fn note(&mut self, root: &Path, path: &Path, remark: &str) {
        match self.notes.len() {
            ..MAX_NOTES => self.notes.push(format!("{:?} {remark}", join(root, path))),
            MAX_NOTES => self.notes.push("further notes on files are left out".to_owned()),
            _ => {}
        }
    }
}

/// A copy that lacks something is a failure, though the rest of it was made.
fn require_readable(manifest: &Manifest, root: &Path) -> io::Result<()> {
    match manifest.iter().find(|(_, version)| version.entry.kind == Kind::Unreadable) {
        Some((path, _)) => Err(at(root, path)(io::ErrorKind::PermissionDenied.into())),
        None => Ok(()),
    }
}

/// Names the path that an error is about. The sandbox may have chosen it, so it is escaped.
fn at(root: &Path, path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{:?}: {error}", join(root, path)))
}

/// Joins without the final slash that an empty `path` would leave.
fn join(root: &Path, path: &Path) -> PathBuf {
    root.components().chain(path.components()).collect()
}

/// A sandbox must not be able to flood the terminal with them.
const MAX_NOTES: usize = 20;
