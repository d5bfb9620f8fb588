//! `outgate run --learn`: the file that a run's policy goes to.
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

use anyhow::Context;
use outgate_api::client::Client;
use outgate_api::control::{Gateway, Sandbox};
use outgate_policy::Guard;
use outgate_runner::User;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, open, openat, renameat, statat, unlinkat};
use rustix::io::Errno;

use super::random_name;
use crate::policy::{Lesson, Selection};

pub(super) struct Learning {
    path: PathBuf,
    folder: OwnedFd,
    name: OsString,
    owner: User,
}

impl Learning {
    /// Fails now, and not after the run, if `path` holds something or cannot be written.
    pub(super) fn begin(path: PathBuf, owner: User) -> anyhow::Result<Self> {
        let probe = random_name(DRAFT)?;
        let begin = || {
            let name = path.file_name().filter(|_| !path.to_string_lossy().ends_with('/'));
            let name = name.ok_or(io::Error::other("it does not name a file"))?.to_owned();
            let parent = path.parent().filter(|it| *it != Path::new("")).unwrap_or(Path::new("."));
            let folder =
                open(parent, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
            let learning = Self { path: path.clone(), folder, name, owner };
            if learning.is_taken()? {
                return Err(io::Error::other("it exists; remove it, or name another file"));
            }
            learning.create(&probe)?;
            unlinkat(&learning.folder, &probe, AtFlags::empty())?;
            Ok(learning)
        };
        owner.act(begin).with_context(|| format!("cannot learn into {}", path.display()))
    }

    /// Asks, while the sandbox is attached, where its records will be.
    pub(super) async fn watch(self, client: &Client, name: &str) -> anyhow::Result<Watched> {
        Ok(Watched {
            file: self,
            sandbox: client.sandbox(name).await?,
            gateway: client.gateway().await?,
        })
    }

    /// Says whether something was in the way. It must not pass for our file, and it may be
    /// somebody's work, so it is moved `aside`.
    fn write(&self, text: &str, draft: &str, aside: &OsStr) -> io::Result<bool> {
        let mut file = self.create(draft)?;
        let mut place = || {
            file.write_all(text.as_bytes())?;
            file.sync_all()?;
            let is_taken = self.is_taken()?;
            if is_taken {
                renameat(&self.folder, &self.name, &self.folder, aside)?;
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

/// A run whose records can be found.
pub(super) struct Watched {
    file: Learning,
    sandbox: Sandbox,
    gateway: Gateway,
}

impl Watched {
    /// Writes the policy, once the sandbox is detached. It comes from the journal, which unlike a
    /// live stream of records cannot lag and be cut off.
    pub(super) fn finish(self) -> anyhow::Result<()> {
        let Self { file, sandbox: Sandbox { id, attached, .. }, gateway } = self;
        let path = file.path.display();
        let selection = Selection { sandbox: Some(id.clone()), since: Some(attached) };
        let finish = || {
            let guard = Guard::new(gateway.public_ranges);
            let lesson = Lesson::draw(&selection, &gateway.state_dir.join("audit"), guard)?;
            let (yaml, draft) = (lesson.yaml()?, random_name(DRAFT)?);
            let mut aside = file.name.clone();
            aside.push(random_name(".displaced")?);
            if file.owner.act(|| file.write(&yaml, &draft, &aside))? {
                anstream::eprintln!(
                    "outgate: {path} appeared during the run; it is now {}",
                    aside.display()
                );
            }
            anstream::eprintln!(
                "outgate: wrote {path} with {}; review it before use",
                lesson.summary()
            );
            lesson.warn();
            anyhow::Ok(())
        };
        finish().with_context(|| {
            format!("cannot write {path} (try `outgate policy learn --sandbox {id}`)")
        })
    }
}

const DRAFT: &str = ".outgate-learn";
