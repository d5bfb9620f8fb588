//! Folders that are locked while they are in use.
//!
//! The kernel releases a lock when its process dies. So any process may remove a folder that it can
//! lock, and whoever takes a lock must check that the folder has not just been removed.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use crate::file::{if_present, is_at};

/// A folder with its lock. Dropping it removes the folder, and then unlocks it.
pub struct LockedFolder {
    path: PathBuf,
    _lock: File,
}

impl LockedFolder {
    /// Makes the folder if it is missing. Returns `None` if another process has it.
    pub fn try_create(path: &Path) -> io::Result<Option<Self>> {
        Ok(create_and_try_lock(path)?.map(|_lock| Self { path: path.into(), _lock }))
    }

    /// Removes the folders in `parent` whose processes have died.
    pub fn sweep(parent: &Path) {
        unused(parent).for_each(|(path, _lock)| drop(Self { path, _lock }));
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for LockedFolder {
    fn drop(&mut self) {
        // If this fails, the next sweep tries again.
        let _ = fs::remove_dir_all(&self.path);
    }
}

/// Takes the exclusive lock of a file or folder. Returns `None` if it is held, or does not exist.
pub fn try_lock(path: &Path) -> io::Result<Option<File>> {
    let Some(file) = if_present(File::open(path))? else { return Ok(None) };
    match file.try_lock() {
        Ok(()) => Ok(is_at(&file, path)?.then_some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// Makes a folder that only its owner may enter, if it is missing, and waits for its lock. `lock`
/// is [`File::lock`] or [`File::lock_shared`].
pub fn create_and_lock(folder: &Path, lock: fn(&File) -> io::Result<()>) -> io::Result<File> {
    loop {
        create(folder)?;
        let Some(file) = if_present(File::open(folder))? else { continue };
        lock(&file)?;
        if is_at(&file, folder)? {
            return Ok(file);
        }
    }
}

/// Like [`create_and_lock`] with an exclusive lock, but returns `None` in place of waiting.
pub fn create_and_try_lock(folder: &Path) -> io::Result<Option<File>> {
    create(folder)?;
    try_lock(folder)
}

/// Keeps a second daemon out of `folder`, for as long as the returned file is open.
pub fn try_lock_for_daemon(folder: &Path) -> io::Result<File> {
    let (path, place) = (folder.join("daemon.lock"), folder.display());
    let lock = File::options().append(true).create(true).open(&path).and_then(|_| try_lock(&path));
    let lock = lock.map_err(|error| io::Error::other(format!("cannot lock {place}: {error}")))?;
    lock.ok_or_else(|| io::Error::other(format!("another daemon is using {place}")))
}

/// The entries of `parent` that nobody is using, each with its lock. `parent` need not exist.
pub fn unused(parent: &Path) -> impl Iterator<Item = (PathBuf, File)> + use<> {
    let paths = fs::read_dir(parent).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter_map(|path| try_lock(&path).ok().flatten().map(|lock| (path, lock)))
}

fn create(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_folders_that_nobody_holds_are_unused() {
        let parent = tempfile::tempdir().unwrap();
        let [held, left] = ["held", "left"].map(|name| parent.path().join(name));
        let _lock = create_and_lock(&held, File::lock_shared).unwrap();
        create(&left).unwrap();

        assert_eq!(Vec::from_iter(unused(parent.path()).map(|(path, _)| path)), [left]);
        assert!(create_and_try_lock(&held).unwrap().is_none());
    }
}
