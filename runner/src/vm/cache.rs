//! What is slow to make and the same for many guests, in the state folder.
//!
//! Each source has one folder, with a link to the source, the files made from it, and, written last,
//! the version that they were made from. A folder is only touched under its lock. Guests hold the
//! files by descriptor, so replacing them disturbs none that runs.

use std::fs::{self, DirBuilder, File, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use outgate_common::lock;
use sha2::{Digest, Sha256};

use crate::Error;
use crate::error::During;

/// The cache of one state folder.
pub(super) struct VmCache(PathBuf);

/// A folder of the cache that is complete, and locked while this lives.
pub(super) struct CacheEntry {
    path: PathBuf,
    lock: File,
}

/// A digest of all that an entry depends on.
#[derive(Default)]
pub(super) struct SourceDigest(Sha256);

impl VmCache {
    pub(super) fn open(state_dir: &Path) -> Result<Self, Error> {
        let path = state_dir.join("vm");
        fs::create_dir_all(state_dir)
            .and_then(|()| DirBuilder::new().recursive(true).mode(0o700).create(&path))
            .and_then(|()| path.canonicalize().map(Self))
            .during(format_args!("use the folder {}", path.display()))
    }

    /// The `kind` of thing made from `source`. Unless it is there at `version`, `make` fills its
    /// empty folder, while other runs that want it wait.
    pub(super) fn entry(
        &self,
        kind: &str,
        source: &Path,
        version: SourceDigest,
        make: impl FnOnce(&Path) -> Result<(), Error>,
    ) -> Result<CacheEntry, Error> {
        let name = SourceDigest::default().and(source.as_os_str().as_bytes()).finish();
        let path = self.0.join(format!("{kind}-{name}"));
        let step = format!("use the cache in {}", path.display());
        let entry = CacheEntry::lock(path).during(&step)?;
        let (stamp, version) = (entry.path.join(VERSION), format!("{FORMAT} {}", version.finish()));
        if fs::read_to_string(&stamp).is_ok_and(|found| found == version) {
            return Ok(entry);
        }

        entry.clear().and_then(|()| symlink(source, entry.path.join(SOURCE))).during(&step)?;
        self.sweep();
        if let Err(error) = make(&entry.path) {
            let _ = fs::remove_dir_all(&entry.path);
            return Err(error);
        }
        entry.settle().and_then(|()| fs::write(stamp, version)).during(&step)?;
        Ok(entry)
    }

    /// A folder beside the entries, for one run. Once it is unlocked, any sweep removes it.
    pub(super) fn workspace(&self, name: &str) -> io::Result<CacheEntry> {
        self.sweep();
        CacheEntry::lock(self.0.join(name))
    }

    /// Removes what a killed run left half made, and what was made from sources that are gone.
    fn sweep(&self) {
        for (path, _lock) in lock::unused(&self.0) {
            if !(path.join(SOURCE).exists() && path.join(VERSION).exists()) {
                // The next sweep tries again.
                let _ = fs::remove_dir_all(path);
            }
        }
    }
}

impl CacheEntry {
    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn open(&self, name: &str) -> io::Result<File> {
        File::open(self.path.join(name))
    }

    fn lock(path: PathBuf) -> io::Result<Self> {
        Ok(Self { lock: lock::create_and_lock(&path, File::lock)?, path })
    }

    fn clear(&self) -> io::Result<()> {
        // First, so that a run killed here leaves nothing that looks complete.
        let _ = fs::remove_file(self.path.join(VERSION));
        fs::read_dir(&self.path)?.try_for_each(|file| fs::remove_file(file?.path()))
    }

    /// Makes the files survive a power cut, and lets a VMM that is handed one open it again.
    fn settle(&self) -> io::Result<()> {
        for file in fs::read_dir(&self.path)? {
            let file = file?;
            if file.file_type()?.is_file() {
                fs::set_permissions(file.path(), fs::Permissions::from_mode(0o444))?;
                File::open(file.path())?.sync_all()?;
            }
        }
        Ok(())
    }
}

impl Drop for CacheEntry {
    fn drop(&mut self) {
        // Closing is not enough while a child that another thread is starting has a copy.
        let _ = self.lock.unlock();
    }
}

impl SourceDigest {
    pub(super) fn and(mut self, bytes: impl AsRef<[u8]>) -> Self {
        self.0.update(bytes);
        self
    }

    /// Adds a file's state. Every change to a file, or to the names in a folder, moves its ctime.
    pub(super) fn note(&mut self, file: &Metadata) {
        let (seconds, nanoseconds) = (file.ctime(), file.ctime_nsec());
        let state = [file.ino(), file.len(), seconds.cast_unsigned(), nanoseconds.cast_unsigned()];
        self.0.update(state.map(u64::to_le_bytes).as_flattened());
    }

    fn finish(self) -> String {
        hex::encode(&self.0.finalize()[..16])
    }
}

/// Raise this when the same source should give other files. Older entries are then made anew.
const FORMAT: u32 = 2;
const SOURCE: &str = "source";
const VERSION: &str = "version";

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    #[test]
    fn an_entry_is_made_once_for_each_version_and_goes_with_its_source() {
        let (state, source) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (cache, made) = (VmCache::open(state.path()).unwrap(), AtomicU32::new(0));
        let get = |source: &Path, version: &str| {
            let entry =
                cache.entry("test", source, SourceDigest::default().and(version), |folder| {
                    made.fetch_add(1, Ordering::Relaxed);
                    fs::write(folder.join("file"), version).during("write")
                });
            entry.unwrap().open("file").unwrap()
        };

        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| get(source.path(), "one"));
            }
        });
        assert_eq!(made.load(Ordering::Relaxed), 1);
        let files = [get(source.path(), "one"), get(source.path(), "two")];
        assert_eq!(files.map(|file| io::read_to_string(file).unwrap()), ["one", "two"]);

        drop(source);
        get(state.path(), "three");
        assert_eq!(fs::read_dir(&cache.0).unwrap().count(), 1);
    }
}
