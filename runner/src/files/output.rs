//! A file of the host that is written after a run, such as the policy of `--learn`.
//!
//! The file may lie in a folder that the sandbox can write. So its folder is opened before the
//! sandbox starts, nothing is written until it has ended, no link is followed, and all of it is
//! done with the rights of the person behind sudo.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use outgate_common::random;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, open, openat, renameat, statat, unlinkat};
use rustix::io::Errno;

use crate::user::User;

/// A file that is reserved before a sandbox starts, and written after it has ended.
pub struct OutputFile {
    path: PathBuf,
    folder: OwnedFd,
    name: OsString,
    owner: User,
}

impl OutputFile {
    /// Fails now, and not after the run, if `path` holds something or cannot be written.
    pub fn reserve(path: PathBuf, owner: User) -> io::Result<Self> {
        let probe = draft_name();
        let begin = || {
            let name = path.file_name().filter(|_| !path.to_string_lossy().ends_with('/'));
            let name = name.ok_or(io::Error::other("it does not name a file"))?.to_owned();
            let parent = path.parent().filter(|it| *it != Path::new("")).unwrap_or(Path::new("."));
            let folder =
                open(parent, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
            let file = Self { path: path.clone(), folder, name, owner };
            if file.is_taken()? {
                return Err(io::Error::other("it exists; remove it, or name another file"));
            }
            file.create(&probe)?;
            unlinkat(&file.folder, &probe, AtFlags::empty())?;
            Ok(file)
        };
        owner.act(begin)
    }

    /// Writes the file. If something has taken its name meanwhile, that is renamed, and its new name
    /// is returned.
    pub fn finish(self, text: &str) -> io::Result<Option<OsString>> {
        let mut displaced = self.name.clone();
        displaced.push(format!(".displaced-{}", random::id::<4>()));
        let was_taken = self.owner.act(|| self.write(text, &draft_name(), &displaced))?;
        Ok(was_taken.then_some(displaced))
    }

    /// Says whether something was in the way. It must not pass for our file, and it may be
    /// somebody's work, so it is moved `displaced`.
    fn write(&self, text: &str, draft: &str, displaced: &OsStr) -> io::Result<bool> {
        let mut file = self.create(draft)?;
        let mut place = || {
            file.write_all(text.as_bytes())?;
            file.sync_all()?;
            let is_taken = self.is_taken()?;
            if is_taken {
                renameat(&self.folder, &self.name, &self.folder, displaced)?;
            }
            renameat(&self.folder, draft, &self.folder, &self.name)?;
            io::Result::Ok(is_taken)
        };
        let was_taken = place().inspect_err(|_| {
            let _ = unlinkat(&self.folder, draft, AtFlags::empty());
        })?;
        let ours = file.metadata()?;
        match fs::symlink_metadata(&self.path) {
            Ok(found) if (found.dev(), found.ino()) == (ours.dev(), ours.ino()) => Ok(was_taken),
            Ok(_) | Err(_) => Err(io::Error::other(
                "its folder was moved during the run, so do not trust what is at that path",
            )),
        }
    }

    /// An empty file, as `mktemp` leaves, is nobody's work.
    fn is_taken(&self) -> io::Result<bool> {
        match statat(&self.folder, &self.name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(it) => {
                Ok(FileType::from_raw_mode(it.st_mode) != FileType::RegularFile || it.st_size > 0)
            }
            Err(Errno::NOENT) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    fn create(&self, name: &str) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Ok(openat(&self.folder, name, flags, Mode::from_raw_mode(0o644))?.into())
    }
}

fn draft_name() -> String {
    format!(".outgate-learn-{}", random::id::<4>())
}
