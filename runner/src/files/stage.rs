//! Where an archive waits until all of it has arrived.
//!
//! The stage is a private folder at the destination, so that a file can be put in place by renaming
//! it. It is flat and its files are numbered: no name from the sandbox is used yet.

use std::collections::HashMap;
use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use outgate_guest::archive::{Entry, Kind, Limits, Reader};
use rustix::fs::{self, AtFlags, Gid, Mode, OFlags, Uid};
use sha2::{Digest, Sha256};

use super::place::{Place, Spot, beneath};
use super::send::names_in;
use super::{Manifest, Version};

/// A whole archive, ready to be merged. Dropping it removes whatever was not.
pub(super) struct Stage<'a> {
    pub(super) place: &'a Place,
    pub(super) manifest: Manifest,
    pub(super) bytes: u64,
    /// A random word, for names that nothing else has.
    pub(super) token: String,
    folder: File,
    numbers: HashMap<PathBuf, usize>,
}

impl<'a> Stage<'a> {
    /// Reads an archive to its end. Files that are just as in `known` are listed but not kept.
    pub(super) fn receive(
        from: impl Read,
        place: &'a Place,
        limits: Limits,
        known: &Manifest,
    ) -> io::Result<Self> {
        let (mut from, root) = Reader::open(from, limits)?;
        let mut stage = Self::new(place)?;
        let mut next = Some((PathBuf::new(), root));
        while let Some((path, entry)) = next {
            if stage.manifest.contains_key(&path) {
                return Err(io::Error::other(format!("the archive holds {path:?} twice")));
            }
            let number = stage.manifest.len();
            let version = stage.store(&mut from, &number.to_string(), entry)?;
            if version.digest.is_some() && known.get(&path) == Some(&version) {
                fs::unlinkat(&stage.folder, number.to_string(), AtFlags::empty())?;
            } else {
                stage.numbers.insert(path.clone(), number);
            }
            stage.manifest.insert(path, version);
            next = from.next_entry()?;
        }
        stage.bytes = limits.bytes - from.left.bytes;
        Ok(stage)
    }

    /// Moves the file or link that came as `path` to `spot`, in one step.
    pub(super) fn put(&self, path: &Path, spot: &Spot) -> io::Result<()> {
        let name = self.numbers.get(path).ok_or(io::ErrorKind::NotFound)?.to_string();
        if let Ok(old) = spot.handle().and_then(|old| old.metadata()) {
            // A changed file keeps its owner and group, as far as we have the right to see to that.
            let (uid, gid) = (Some(Uid::from_raw(old.uid())), Some(Gid::from_raw(old.gid())));
            let _ = fs::chownat(&self.folder, &name, uid, gid, AtFlags::SYMLINK_NOFOLLOW);
        }
        Ok(fs::renameat(&self.folder, &name, &spot.folder, &spot.name)?)
    }

    fn new(place: &'a Place) -> io::Result<Self> {
        let token = format!("outgate-{}", outgate_common::random::id::<4>());
        let name = format!(".{token}");
        fs::mkdirat(&place.folder, &name, Mode::RWXU)?;
        let folder = beneath(&place.folder, name.as_ref(), OFlags::DIRECTORY)?;
        let (manifest, numbers) = Default::default();
        Ok(Self { place, manifest, bytes: 0, token, folder, numbers })
    }

    fn store(&self, from: &mut Reader<impl Read>, name: &str, entry: Entry) -> io::Result<Version> {
        let mut digest = None;
        match &entry.kind {
            Kind::File => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
                let mut file = beneath(&self.folder, name.as_ref(), flags)?;
                let mut hash = Sha256::new();
                from.content(|chunk| {
                    hash.update(chunk);
                    file.write_all(chunk)
                })?;
                stamp(&file, &entry)?;
                digest = Some(hash.finalize().into());
            }
            Kind::Link(target) => fs::symlinkat(target, &self.folder, name)?,
            Kind::Folder | Kind::Special | Kind::Unreadable => {}
        }
        Ok(Version { entry, digest })
    }
}

impl Drop for Stage<'_> {
    fn drop(&mut self) {
        for name in names_in(&self.folder).unwrap_or_default() {
            let _ = fs::unlinkat(&self.folder, name, AtFlags::empty());
        }
        let _ = fs::unlinkat(&self.place.folder, format!(".{}", self.token), AtFlags::REMOVEDIR);
    }
}

/// Gives a file or folder the mode and time of `entry`.
pub(super) fn stamp(file: &File, entry: &Entry) -> io::Result<()> {
    file.set_modified(entry.time())?;
    file.set_permissions(Permissions::from_mode(entry.mode))
}
