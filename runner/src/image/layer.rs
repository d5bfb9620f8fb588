//! Applies layers, each a tar of changes, to a root.

use std::cell::Cell;
use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{
    AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid, chmodat, chownat, linkat,
    mknodat, openat, symlinkat, utimensat,
};
use tar::{Archive, Entry, EntryType, Header};

use super::root::{OpenFolder, Root};

/// What the layers of one image may still use up.
pub(super) struct UnpackBudget {
    max_size: u64,
    used: Cell<u64>,
    entries_left: Cell<u32>,
}

impl UnpackBudget {
    pub(super) fn new(max_size: u64) -> Self {
        Self { max_size, used: Cell::new(0), entries_left: Cell::new(MAX_ENTRIES) }
    }

    pub(super) fn used(&self) -> u64 {
        self.used.get()
    }

    pub(super) fn spend(&self, bytes: u64) -> io::Result<()> {
        self.used.set(self.used().saturating_add(bytes));
        if self.used() <= self.max_size {
            return Ok(());
        }
        Err(io::Error::other(format!(
            "{TOO_LARGE} {} bytes; --image-max-size raises the limit",
            self.max_size
        )))
    }

    fn count_entry(&self) -> io::Result<()> {
        let left = self.entries_left.get().checked_sub(1);
        let full = || io::Error::other(format!("the image has over {MAX_ENTRIES} entries"));
        left.map(|left| self.entries_left.set(left)).ok_or_else(full)?;
        self.spend(ENTRY_BYTES)
    }
}

/// Applies `tar` to `root`, and reads it to its very end so that the caller can check its digest.
pub(super) fn apply(root: &Root, tar: impl Read, budget: &UnpackBudget) -> io::Result<()> {
    let allowance = Cell::new(MAX_HEADERS);
    let mut archive =
        Archive::new(Metered { inner: tar, budget, allowance: &allowance, position: 0 });
    let mut layer = Unpacker { root, budget, own: HashSet::new() };
    for entry in archive.entries()? {
        let mut entry = entry?;
        allowance.set(u64::MAX);
        let path = entry.path()?.into_owned();
        let name = |error| io::Error::other(format!("{path:.200}: {error}", path = path.display()));
        layer.add(&path, &mut entry).map_err(name)?;
        io::copy(&mut entry, &mut io::sink())?;
        allowance.set(MAX_HEADERS);
    }
    allowance.set(u64::MAX);
    io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop)
}

/// A path in an image, relative to its root.
pub(super) fn confine(path: &Path) -> io::Result<PathBuf> {
    let mut inside = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => inside.push(name),
            Component::ParentDir if !inside.pop() => {
                return Err(io::Error::other("the path leads out of the root"));
            }
            _ => {}
        }
    }
    Ok(inside)
}

struct Unpacker<'a> {
    root: &'a Root,
    budget: &'a UnpackBudget,
    /// The names that this layer has used, by their folder's inode. Its whiteouts spare them.
    own: HashSet<(u64, OsString)>,
}

impl Unpacker<'_> {
    fn add(&mut self, path: &Path, entry: &mut Entry<impl Read>) -> io::Result<()> {
        self.budget.count_entry()?;
        if entry.header().entry_type().is_gnu_sparse() {
            // Its holes are not in the stream.
            self.budget.spend(entry.size())?;
        }
        let path = confine(path)?;
        let Some((parent, name)) = path.parent().zip(path.file_name()) else { return Ok(()) };
        if entry.header().entry_type().is_pax_global_extensions() {
            return Ok(());
        }
        let folder = self.root.make_folders(parent, |folder, name, is_new| {
            self.own.insert((folder.inode()?, name.to_owned()));
            if is_new { self.budget.count_entry() } else { Ok(()) }
        })?;
        match name.as_bytes().strip_prefix(b".wh.") {
            Some(b".wh..opq") => self.hide_all(&folder),
            Some(b"" | b"." | b"..") => Err(io::Error::other("the whiteout names no file")),
            Some(hidden) => self.hide(&folder, OsStr::from_bytes(hidden)),
            None => {
                self.own.insert((folder.inode()?, name.to_owned()));
                self.create(&folder, name, entry)
            }
        }
    }

    /// Removes what lower layers put at or below `name`, wherever in this one the whiteout stands.
    fn hide(&self, folder: &OpenFolder, name: &OsStr) -> io::Result<()> {
        if !self.own.contains(&(folder.inode()?, name.to_owned())) {
            folder.remove(name)
        } else if folder.kind(name)? == Some(FileType::Directory) {
            self.hide_all(&folder.child(name)?)
        } else {
            Ok(())
        }
    }

    fn hide_all(&self, folder: &OpenFolder) -> io::Result<()> {
        folder.list()?.try_for_each(|entry| self.hide(folder, &entry?.file_name()))
    }

    fn create(
        &self,
        folder: &OpenFolder,
        name: &OsStr,
        entry: &mut Entry<impl Read>,
    ) -> io::Result<()> {
        let kind = entry.header().entry_type();
        if !(kind.is_dir() && folder.kind(name)? == Some(FileType::Directory)) {
            folder.remove(name)?;
        }
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        match kind {
            EntryType::Directory if folder.kind(name)?.is_some() => {}
            EntryType::Directory => folder.make(name)?,
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut file = File::from(openat(&folder.0, name, flags, Mode::empty())?);
                if io::copy(entry, &mut file)? < entry.size() {
                    return Err(io::Error::other("the layer ends within this file"));
                }
            }
            EntryType::Symlink => symlinkat(&target, &folder.0, name)?,
            EntryType::Link => {
                let target = confine(&target)?;
                let (parent, original) = (target.parent().zip(target.file_name()))
                    .ok_or_else(|| io::Error::other("the hard link names no file"))?;
                // It shares its owner and mode with the original, which may be a symbolic link.
                let parent = self.root.folder(parent)?;
                return Ok(linkat(parent.0, original, &folder.0, name, AtFlags::empty())?);
            }
            EntryType::Fifo => mknodat(&folder.0, name, FileType::Fifo, Mode::empty(), 0)?,
            // A sandbox has a `/dev` of its own, and the host must not gain a way to its disks.
            EntryType::Char | EntryType::Block => return Ok(()),
            _ => {
                let flag = kind.as_byte().escape_ascii();
                return Err(io::Error::other(format!("the tar type `{flag}` is no kind of file")));
            }
        }
        describe(folder, name, entry.header())
    }
}

/// Sets the owner, mode and time of what was just made. Only root can enter the cache, so a setuid
/// program there is of no use to anyone on the host.
fn describe(folder: &OpenFolder, name: &OsStr, header: &Header) -> io::Result<()> {
    let id = |id: u64| {
        let fitting = u32::try_from(id).ok().filter(|id| *id != u32::MAX);
        fitting.ok_or_else(|| io::Error::other(format!("{id} cannot be the id of an owner")))
    };
    let (uid, gid) = (Uid::from_raw(id(header.uid()?)?), Gid::from_raw(id(header.gid()?)?));
    chownat(&folder.0, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
    if !header.entry_type().is_symlink() {
        chmodat(&folder.0, name, Mode::from(header.mode()? & 0o7777), AtFlags::empty())?;
    }
    let time = Timespec { tv_sec: header.mtime()?.try_into().unwrap_or(0), tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(utimensat(&folder.0, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// Charges every byte to the budget, and bounds what the parser reads into memory between files.
struct Metered<'a, R> {
    inner: R,
    budget: &'a UnpackBudget,
    /// At most [`MAX_HEADERS`] between files, and as good as endless within one.
    allowance: &'a Cell<u64>,
    /// Within the current block.
    position: usize,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut count = self.inner.read(buffer)?;
        if count == 0 && self.position != 0 && self.allowance.get() <= MAX_HEADERS {
            // `umoci insert` does not pad its last file to a whole block, and Docker accepts that.
            count = io::repeat(0).take((BLOCK - self.position) as u64).read(buffer)?;
        }
        self.position = (self.position + count) % BLOCK;
        self.budget.spend(count as u64)?;
        let left = self.allowance.get().checked_sub(count as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("a file's headers exceed 1 MiB"))?);
        Ok(count)
    }
}

/// What an entry takes on the disk beyond its bytes: an inode, and the rest of a block.
const ENTRY_BYTES: u64 = 4096;
/// How the complaint about an image's size begins.
pub(super) const TOO_LARGE: &str = "the image is larger than";
/// Files, folders, links and whiteouts in all layers. The largest real images have about a million.
const MAX_ENTRIES: u32 = 2_000_000;
/// The long names and extended attributes of one file.
const MAX_HEADERS: u64 = 1 << 20;
/// The unit of a tar.
const BLOCK: usize = 512;

#[cfg(test)]
mod tests {
    use super::*;

    fn unpack(path: &str, budget: &UnpackBudget) -> io::Result<()> {
        let mut header = Header::new_gnu();
        header.set_size(0);
        let mut tar = tar::Builder::new(Vec::new());
        tar.append_data(&mut header, path, io::empty())?;
        let folder = tempfile::tempdir()?;
        apply(&Root::open(folder.path())?, &tar.into_inner()?[..], budget)
    }

    #[test]
    fn implied_folders_count_as_entries() {
        let allowing = |entries| UnpackBudget {
            entries_left: Cell::new(entries),
            ..UnpackBudget::new(1 << 20)
        };
        unpack("a/b/.wh.c", &allowing(3)).unwrap();
        assert!(unpack("a/b/.wh.c", &allowing(2)).unwrap_err().to_string().contains("entries"));
    }

    #[test]
    fn a_layer_may_lack_its_padding_but_not_a_files_last_byte() {
        let mut header = Header::new_gnu();
        header.set_size(3);
        header.set_mode(0o644);
        header.set_uid(rustix::process::geteuid().as_raw().into());
        header.set_gid(rustix::process::getegid().as_raw().into());
        let mut tar = tar::Builder::new(Vec::new());
        tar.append_data(&mut header, "a", &b"abc"[..]).unwrap();
        let (tar, folder) = (tar.into_inner().unwrap(), tempfile::tempdir().unwrap());
        let root = Root::open(folder.path()).unwrap();

        let error = apply(&root, &tar[..BLOCK + 2], &UnpackBudget::new(1 << 20)).unwrap_err();
        assert!(error.to_string().contains("ends within this file"), "{error}");
        apply(&root, &tar[..BLOCK + 3], &UnpackBudget::new(1 << 20)).unwrap();
        assert_eq!(std::fs::read(folder.path().join("a")).unwrap(), b"abc");
    }

    #[test]
    fn depth_and_headers_are_bounded() {
        for (levels, complaint) in [(200, "nested"), (1 << 20, "headers")] {
            let error =
                unpack(&("a/".repeat(levels) + "b"), &UnpackBudget::new(1 << 30)).unwrap_err();
            assert!(error.to_string().contains(complaint), "{error}");
        }
    }
}
