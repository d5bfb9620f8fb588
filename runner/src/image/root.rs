//! The folder that layers are unpacked into.
//!
//! The kernel resolves each path as if the folder were `/`, and every change is made to one name in
//! a folder found that way, without following it. So no link can lead a write outside.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, ResolveFlags, chmodat, mkdirat, openat2, statat, unlinkat,
};
use rustix::io::Errno;

pub(super) struct Root {
    folder: File,
}

/// An open folder inside a [`Root`].
pub(super) struct OpenFolder(pub(super) OwnedFd);

impl Root {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { folder: File::open(path)? })
    }

    pub(super) fn folder(&self, path: &Path) -> io::Result<OpenFolder> {
        self.resolve(path, OFlags::PATH | OFlags::DIRECTORY).map(OpenFolder)
    }

    /// Opens a folder, making it if need be. `visit` sees each step, and whether it is to be made.
    pub(super) fn make_folders(
        &self,
        path: &Path,
        mut visit: impl FnMut(&OpenFolder, &OsStr, bool) -> io::Result<()>,
    ) -> io::Result<OpenFolder> {
        let mut walked = PathBuf::new();
        let mut folder = self.folder(&walked)?;
        for name in path {
            walked.push(name);
            let is_new = folder.kind(name)?.is_none();
            visit(&folder, name, is_new)?;
            if is_new {
                folder.make(name)?;
            }
            folder = self.folder(&walked)?;
        }
        Ok(folder)
    }

    /// Opens a file for reading. A FIFO reads as empty.
    pub(super) fn file(&self, path: &Path) -> io::Result<File> {
        self.resolve(path, OFlags::RDONLY | OFlags::NONBLOCK).map(File::from)
    }

    fn resolve(&self, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        let (path, flags) = (Path::new("/").join(path), flags | OFlags::CLOEXEC);
        let confined = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        let open = |_| openat2(&self.folder, &path, flags, Mode::empty(), confined);
        let settled = (0..LOOKUP_TRIES).map(open).find(|it| !matches!(it, Err(Errno::AGAIN)));
        Ok(settled.unwrap_or(Err(Errno::AGAIN))?)
    }
}

impl OpenFolder {
    /// What has this name, if anything. A link is a link.
    pub(super) fn kind(&self, name: &OsStr) -> io::Result<Option<FileType>> {
        match statat(&self.0, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            stat => Ok(Some(FileType::from_raw_mode(stat?.st_mode))),
        }
    }

    pub(super) fn make(&self, name: &OsStr) -> io::Result<()> {
        // Links make a short path deep, so it is the real one that is measured.
        if fs::read_link(self.path())?.iter().count() >= MAX_DEPTH {
            return Err(io::Error::other(format!("folders are nested over {MAX_DEPTH} deep")));
        }
        mkdirat(&self.0, name, Mode::empty())?;
        Ok(chmodat(&self.0, name, Mode::from(0o755), AtFlags::empty())?)
    }

    /// Removes whatever has this name, with all that is below it.
    pub(super) fn remove(&self, name: &OsStr) -> io::Result<()> {
        match unlinkat(&self.0, name, AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => Ok(()),
            Err(Errno::ISDIR) => fs::remove_dir_all(self.path().join(name)),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Opens a folder in this one; never a link.
    pub(super) fn child(&self, name: &OsStr) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Ok(Self(rustix::fs::openat(&self.0, name, flags, Mode::empty())?))
    }

    pub(super) fn list(&self) -> io::Result<fs::ReadDir> {
        fs::read_dir(self.path())
    }

    pub(super) fn inode(&self) -> io::Result<u64> {
        Ok(rustix::fs::fstat(&self.0)?.st_ino)
    }

    fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}

/// Removing a tree takes a descriptor and a stack frame for each level. It counts from the host's `/`.
const MAX_DEPTH: usize = 128;
/// A lookup of `..` gives up when any mount or rename on the machine overlaps it.
const LOOKUP_TRIES: usize = 64;
