//! The part of the host that a transfer may touch. Every path below it is resolved here.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use outgate_guest::archive::{Entry, Kind};
use rustix::fs::{Mode, OFlags, ResolveFlags, open, openat2, readlinkat};

use super::join;

/// The root of a transfer: a name in a folder, which need not exist yet.
pub(super) struct Place {
    /// The root itself if it is a folder already, and otherwise its parent.
    pub(super) folder: OwnedFd,
    /// The root's name in `folder`, or `.`.
    name: PathBuf,
    /// The root's path, for messages.
    pub(super) shown: PathBuf,
}

/// A name in a folder that is held open, and so cannot be swapped for a link.
pub(super) struct Spot {
    pub(super) folder: OwnedFd,
    pub(super) name: OsString,
}

impl Place {
    /// `path` itself. If that is a link, it is followed only when written with a final slash.
    pub(super) fn of(path: &Path) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let shown = path.to_owned();
        let error = match open(path, flags | OFlags::NOFOLLOW, Mode::empty()) {
            Ok(folder) => return Ok(Self { folder, name: ".".into(), shown }),
            Err(error) => error,
        };
        match (path.parent(), path.file_name()) {
            (Some(parent), Some(name))
                if path.as_os_str().as_bytes().ends_with(name.as_bytes()) =>
            {
                let folder = open(Path::new(".").join(parent), flags, Mode::empty())?;
                Ok(Self { folder, name: name.into(), shown })
            }
            _ => Err(error.into()),
        }
    }

    /// Where `cp` puts something called `name` that is sent to `destination`.
    pub(super) fn for_copy(destination: &Path, name: Option<&OsStr>) -> io::Result<Self> {
        match (fs::symlink_metadata(destination), name) {
            // An earlier copy out of the sandbox may have made it.
            (Ok(found), _) if found.is_symlink() => Err(io::Error::other(
                "it is a symbolic link; name what it points to, or add a final / for a folder",
            )),
            (Ok(found), Some(name)) if found.is_dir() => Self::of(&destination.join(name)),
            _ => Self::of(destination),
        }
    }

    /// Finds `path`, which starts at the root, through real folders only.
    pub(super) fn find(&self, path: &Path) -> io::Result<Spot> {
        let path = join(&self.name, path);
        let parent = Path::new(".").join(path.parent().unwrap_or(Path::new("")));
        let folder = beneath(&self.folder, parent.as_os_str(), OFlags::PATH | OFlags::DIRECTORY)?;
        Ok(Spot { folder: folder.into(), name: path.file_name().unwrap_or(".".as_ref()).into() })
    }
}

impl Spot {
    /// What is here, with its content if it is a file or a folder.
    pub(super) fn open(&self) -> io::Result<(Entry, Option<File>)> {
        // Looking comes first because merely opening a device can have effects.
        let handle = self.handle()?;
        let metadata = handle.metadata()?;
        if metadata.is_symlink() {
            let target = OsString::from_vec(readlinkat(&handle, "", [])?.into_bytes());
            return Ok((Entry::new(Kind::Link(target.into()), &metadata), None));
        }
        if !metadata.is_file() && !metadata.is_dir() {
            return Ok((Entry::new(Kind::Special, &metadata), None));
        }
        let file = match beneath(&self.folder, &self.name, OFlags::NONBLOCK | OFlags::NOCTTY) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                return Ok((Entry::new(Kind::Unreadable, &metadata), None));
            }
            file => file?,
        };
        if file.metadata()?.file_type() != metadata.file_type() {
            return Err(io::Error::other("it was replaced while it was read"));
        }
        let kind = if metadata.is_dir() { Kind::Folder } else { Kind::File };
        Ok((Entry::new(kind, &metadata), Some(file)))
    }

    /// A descriptor that can only tell what is here.
    pub(super) fn handle(&self) -> io::Result<File> {
        beneath(&self.folder, &self.name, OFlags::PATH | OFlags::NOFOLLOW)
    }
}

/// Opens `path` without leaving `folder` or following any link. A new file is private.
pub(super) fn beneath(folder: impl AsFd, path: &OsStr, flags: OFlags) -> io::Result<File> {
    let mode = if flags.contains(OFlags::CREATE) { Mode::RUSR | Mode::WUSR } else { Mode::empty() };
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    Ok(openat2(folder, path, flags | OFlags::CLOEXEC, mode, resolve)?.into())
}
