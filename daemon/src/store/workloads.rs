//! Keeps the state file of a container or a pod between its sandboxes, so that a restart gives it no
//! new budget. Each is a hard link, which needs nothing done when a sandbox ends or the machine stops.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use outgate_api::record::Labels;
use sha2::{Digest, Sha256};

pub(super) struct Workloads {
    folder: PathBuf,
    /// How many have been added since the folder was last pruned, if it has been.
    added: Option<usize>,
}

impl Workloads {
    pub(super) fn new(state_dir: &Path) -> Self {
        Self { folder: state_dir.join("workloads"), added: None }
    }

    /// Makes `path` and the workload's name lead to one file, which `open` opens or else creates.
    pub(super) fn share(
        &mut self,
        workload: &Labels,
        path: &Path,
        open: impl FnOnce() -> io::Result<File>,
    ) -> io::Result<File> {
        let kept = self.folder.join(hex::encode(Sha256::digest(serde_json::to_vec(workload)?)));
        match fs::hard_link(&kept, path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            Ok(()) | Err(_) => return open(),
        }
        let file = open()?;
        super::create_private(&self.folder)?;
        fs::hard_link(path, kept)?;
        self.added = self.added.map(|added| added + 1).filter(|&added| added < PRUNE_EVERY);
        if self.added.is_none() {
            self.prune(MAX_STOPPED);
            self.added = Some(0);
        }
        Ok(file)
    }

    /// Of the files that no sandbox has now, keeps those that were written last.
    fn prune(&self, most: usize) {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let stopped = entries.filter_map(|entry| {
            let file = entry.metadata().ok().filter(|file| file.nlink() == 1)?;
            Some((file.modified().ok()?, entry.path(), 512 * file.blocks()))
        });
        let mut stopped = Vec::from_iter(stopped);
        stopped.sort_unstable();
        let mut total = 0;
        for (place, (_, path, bytes)) in stopped.iter().rev().enumerate() {
            total += bytes;
            if place >= most || total > MAX_STOPPED_BYTES {
                // What stays is tried again next time.
                let _ = fs::remove_file(path);
            }
        }
    }
}

/// Nothing tells us that a container is gone for good. Most of these files take one block.
const MAX_STOPPED: usize = 4096;
/// A sandbox can fill its file with 2 MB of pins.
const MAX_STOPPED_BYTES: u64 = 256 << 20;
const PRUNE_EVERY: usize = 64;

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    #[test]
    fn the_longest_stopped_are_forgotten_and_running_ones_never() {
        let state = tempfile::tempdir().unwrap();
        let mut workloads = Workloads::new(state.path());
        let mut start = |name: &str| {
            let path = state.path().join(name);
            let open = || File::options().append(true).create(true).open(&path);
            (workloads.share(&[("id".into(), name.into())].into(), &path, open).unwrap(), path)
        };
        for (age, name) in (1..).zip(["running", "old", "recent"]) {
            let (file, path) = start(name);
            file.set_len(7).unwrap();
            file.set_modified(UNIX_EPOCH + Duration::from_secs(age)).unwrap();
            if name != "running" {
                fs::remove_file(path).unwrap();
            }
        }

        Workloads::new(state.path()).prune(1);

        fs::remove_file(state.path().join("running")).unwrap();
        let length = |name| start(name).0.metadata().unwrap().len();
        assert_eq!(["running", "old", "recent"].map(length), [7, 0, 7]);
    }
}
