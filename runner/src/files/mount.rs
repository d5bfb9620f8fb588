//! A mount for a machine that shares no files with the host: a copy in, and a merge back.
//!
//! The merge compares three versions of each path: the one sent, the sandbox's and the host's. It
//! takes the sandbox's only where the host still has the one sent, so no work on the host is lost.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use outgate_guest::archive::{Kind, LIMITS, Writer};
use rustix::fs::{AtFlags, unlinkat};
use rustix::io::Errno;
use sha2::{Digest, Sha256};

use super::merge::Merge;
use super::owner::act_as;
use super::place::{Place, Spot};
use super::stage::Stage;
use super::{Manifest, Summary, Version, join, send};
use crate::error::During;
use crate::{Error, Mount, User};

/// A mount that was copied into a sandbox.
pub(super) struct Copied {
    pub(super) mount: Mount,
    owner: User,
    place: Place,
    sent: Manifest,
}

impl Copied {
    /// Writes the archive that `/dev/init unpack DESTINATION` turns into the mount.
    pub(super) fn send(
        mount: &Mount,
        owner: User,
        to: impl Write + Send,
    ) -> Result<(Self, Summary), Error> {
        act_as(owner, || {
            let place = Place::of(&fs::canonicalize(&mount.source)?)?;
            let (sent, summary) = send::send(&place, OsStr::new(""), to)?;
            match kind_of_root(&sent) {
                Some(Kind::File | Kind::Folder) => {}
                Some(Kind::Unreadable) => return Err(ErrorKind::PermissionDenied.into()),
                _ => return Err(io::Error::other("a VM can be given only files and folders")),
            }
            Ok((Self { mount: mount.clone(), owner, place, sent }, summary))
        })
        .during(format_args!("mount {}", mount.source.display()))
    }

    /// Merges what `/dev/init pack DESTINATION` wrote, except where another of `mounts` lies inside
    /// this one. A read-only mount is left alone.
    pub(super) fn bring_back(
        &self,
        from: impl Read + Send,
        mounts: &[Mount],
    ) -> Result<Summary, Error> {
        if !self.mount.writable {
            return Ok(Summary::default());
        }
        let inner = mounts.iter().filter(|other| **other != self.mount);
        let inner =
            inner.filter_map(|it| it.destination.strip_prefix(&self.mount.destination).ok());
        let inner: Vec<_> = inner.collect();
        act_as(self.owner, || {
            let stage = Stage::receive(from, &self.place, LIMITS, &self.sent)?;
            if kind_of_root(&stage.manifest) != kind_of_root(&self.sent) {
                return Err(io::Error::other("the sandbox replaced it or made it unreadable"));
            }
            self.merge(&stage, &inner)
        })
        .during(format_args!("copy the changes back to {}", self.mount.source.display()))
    }

    fn merge(&self, stage: &Stage, inner: &[&Path]) -> io::Result<Summary> {
        let returned = &stage.manifest;
        let hidden = |path: &Path| {
            let unreadable =
                |it| returned.get(it).is_some_and(|v| v.entry.kind == Kind::Unreadable);
            inner.iter().any(|it| path.starts_with(it)) || path.ancestors().any(unreadable)
        };
        let mut merge = Merge::new(stage);

        // Deletions come first and from the leaves, which frees the names that changed kind.
        for (path, old) in self.sent.iter().rev().filter(|(path, it)| it.travels() && !hidden(path))
        {
            let stays = returned.get(path).is_some_and(|new| new.is_folder() == old.is_folder());
            if !stays && stage.place.find(path).is_ok() {
                merge.attempt(path, |merge, spot| delete(merge, path, old, spot));
            }
        }

        // The guest made these itself, on the way to an inner mount.
        let leads_in =
            |path: &Path| path != Path::new("") && inner.iter().any(|it| it.starts_with(path));
        let changed = |path: &Path, new: &Version| match self.sent.get(path) {
            _ if leads_in(path) => false,
            Some(old) if old.digest.is_some() => old != new,
            Some(old) => !old.is_like(new),
            None => true,
        };
        // A change needs the folders above it, even those that the host has removed meanwhile.
        let mut wanted = BTreeMap::new();
        for (path, new) in returned {
            if new.travels() && changed(path, new) && !hidden(path) {
                wanted.extend(path.ancestors().filter_map(|it| returned.get_key_value(it)));
            }
        }
        // The folder that was last set aside, and where to.
        let mut aside: Option<(&Path, PathBuf)> = None;
        for (path, new) in wanted {
            let moved =
                aside.as_ref().and_then(|(from, to)| Some((path.strip_prefix(from).ok()?, to)));
            if let Some((rest, to)) = moved {
                merge.put(path, &new.entry, &join(to, rest));
                continue;
            }
            let mut conflict = false;
            merge.attempt(path, |merge, spot| {
                let old = self.sent.get(path).filter(|_| !leads_in(path));
                conflict = !update(merge, path, old, new, spot)?;
                Ok(())
            });
            if conflict {
                let to = set_aside(&mut merge, path, new);
                aside = Some((path, to));
            }
        }
        merge.finish()
    }
}

impl Version {
    fn travels(&self) -> bool {
        !matches!(self.entry.kind, Kind::Special | Kind::Unreadable)
    }

    fn is_folder(&self) -> bool {
        self.entry.kind == Kind::Folder
    }

    /// Whether the two differ in nothing but their time.
    fn is_like(&self, other: &Self) -> bool {
        let (one, two) = (&self.entry, &other.entry);
        one.kind == two.kind && one.mode == two.mode && self.digest == other.digest
    }
}

fn delete(merge: &mut Merge, path: &Path, old: &Version, spot: &Spot) -> io::Result<()> {
    let Some(now) = current(spot)? else { return Ok(()) };
    if now.is_folder() && old.is_folder() {
        match unlinkat(&spot.folder, &spot.name, AtFlags::REMOVEDIR) {
            Err(Errno::NOTEMPTY) => Ok(()),
            removed => Ok(removed?),
        }
    } else if now.is_like(old) {
        Ok(unlinkat(&spot.folder, &spot.name, AtFlags::empty())?)
    } else {
        merge.note(path, "was deleted in the sandbox but changed on the host: kept");
        Ok(())
    }
}

/// Takes the sandbox's version, unless the host has a change of its own: then it gives false.
fn update<'a>(
    merge: &mut Merge<'a>,
    path: &'a Path,
    old: Option<&Version>,
    new: &'a Version,
    spot: &Spot,
) -> io::Result<bool> {
    let as_sent = |version: &Version| old.is_some_and(|old| old.is_like(version));
    match current(spot)? {
        Some(now) if now.is_folder() && new.is_folder() => {
            // The root's mode is that of a mount point, which the sandbox did not choose.
            if as_sent(&now) && !as_sent(new) && path != Path::new("") {
                merge.unstamped.push((path.to_owned(), &new.entry));
            }
        }
        Some(now) if as_sent(&now) && !now.is_folder() && !new.is_folder() => {
            merge.stage.put(path, spot)?;
        }
        // The sandbox only touched the file, or both made the same change.
        Some(now) if now.is_like(new) => {}
        _ if as_sent(new) && !new.is_folder() => {}
        Some(_) => return Ok(false),
        None => merge.create(path, &new.entry, path, spot)?,
    }
    Ok(true)
}

/// Stores the sandbox's version beside the host's, and tells where.
fn set_aside<'a>(merge: &mut Merge<'a>, path: &Path, new: &'a Version) -> PathBuf {
    let place = merge.stage.place;
    let name = path.file_name().or(place.shown.file_name()).unwrap_or_default().as_bytes();
    let mut name = OsStr::from_bytes(name.get(..MAX_STEM).unwrap_or(name)).to_owned();
    name.push(format!(".{}", merge.stage.token));
    let to = path.with_file_name(&name);
    merge.note(path, &format!("changed on both sides: the sandbox's version is {name:?}"));
    if path == Path::new("") {
        merge.attempt(path, |merge, spot| {
            merge.stage.put(path, &Spot { folder: spot.folder.try_clone()?, name })
        });
    } else {
        merge.put(path, &new.entry, &to);
    }
    to
}

/// What the host has at `spot` now.
fn current(spot: &Spot) -> io::Result<Option<Version>> {
    let (entry, content) = match spot.open() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        opened => opened?,
    };
    let mut digest = None;
    if let (Kind::File, Some(file)) = (&entry.kind, content) {
        let mut hash = Sha256::new();
        Writer::new(io::sink())?.content(file, |chunk| hash.update(chunk))?;
        digest = Some(hash.finalize().into());
    }
    Ok(Some(Version { entry, digest }))
}

fn kind_of_root(manifest: &Manifest) -> Option<&Kind> {
    manifest.get(Path::new("")).map(|root| &root.entry.kind)
}

/// Leaves room for the suffix in a name of 255 bytes.
const MAX_STEM: usize = 230;
