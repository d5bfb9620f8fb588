//! A sandbox's working folder and cgroup, and the sweeping up after sandboxes whose shim died.
//!
//! A slot is a folder, named like the sandbox's cgroup and locked while its shim lives. All mounts are
//! in private namespaces, so the folder and the cgroup are all that can be left.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use outgate_common::{lock, random};

use crate::cgroup::Cgroup;

const FOLDER: &str = "sandboxes";
/// Marks the folders and cgroups that are ours to remove.
const PREFIX: &str = "outgate-";
const RUNTIME_LOCK: &str = "runtime.lock";
/// A runtime ends within milliseconds of its container. If it does not, a later sweep retries.
const RUNTIME_DEADLINE: Duration = Duration::from_secs(2);

/// Kills and removes what dead sandboxes have left in `runtime_dir`. Every new sandbox does so too.
pub(crate) fn sweep(runtime_dir: &Path) {
    for (path, lock) in lock::unused(&runtime_dir.join(FOLDER)) {
        drop(Slot::new(path, lock));
    }
}

/// A locked folder. Dropping it kills and removes the cgroup of its name, then the folder.
pub(crate) struct Slot {
    name: String,
    path: PathBuf,
    cgroup: Cgroup,
    _lock: File,
}

impl Slot {
    /// Sweeps up after dead sandboxes and takes a new slot.
    pub(crate) fn create(runtime_dir: &Path) -> io::Result<Self> {
        fs::create_dir_all(runtime_dir)?;
        sweep(runtime_dir);
        let name = format!("{PREFIX}{}", random::id::<8>());
        let path = runtime_dir.canonicalize()?.join(FOLDER).join(name);
        let lock = lock::create_and_lock(&path, File::lock)?;
        Self::new(path, lock).ok_or_else(|| io::ErrorKind::InvalidInput.into())
    }

    /// Returns `None` for a folder that is not ours.
    fn new(path: PathBuf, _lock: File) -> Option<Self> {
        let name = path.file_name()?.to_str().filter(|name| name.starts_with(PREFIX))?.to_owned();
        Some(Self { cgroup: Cgroup::named(&name), name, path, _lock })
    }

    /// An empty, locked file for the runtime to hold. The slot stays until it is closed, since a
    /// runtime whose shim has died may still make the cgroup.
    pub(crate) fn runtime_lock(&self) -> io::Result<File> {
        let path = self.path.join(RUNTIME_LOCK);
        File::create(&path)?;
        let file = File::open(path)?;
        file.lock().map(|()| file)
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn cgroup(&self) -> &Cgroup {
        &self.cgroup
    }

    pub(crate) fn cgroup_mut(&mut self) -> &mut Cgroup {
        &mut self.cgroup
    }

    fn remove(&mut self) -> io::Result<()> {
        let (lock, deadline) = (self.path.join(RUNTIME_LOCK), Instant::now() + RUNTIME_DEADLINE);
        while Instant::now() < deadline {
            let has_runtime = lock.exists() && lock::try_lock(&lock)?.is_none();
            self.cgroup.remove()?;
            if !has_runtime {
                return fs::remove_dir_all(&self.path);
            }
            thread::sleep(Duration::from_millis(2));
        }
        Err(io::ErrorKind::TimedOut.into())
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // On any failure the folder stays, and tells the next sweep to try again.
        let _ = self.remove();
    }
}
