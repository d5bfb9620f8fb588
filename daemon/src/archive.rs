//! Keeps every policy that a record may name, for `outgate policy show`.
//!
//! Several gateways may share the folder: a file appears whole or not at all, and its name fixes
//! its meaning. Its modification time is its last use.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use outgate_api::archive::{FOLDER, file_name};
use outgate_policy::Policy;
use tracing::error;

pub(crate) struct Archive {
    path: PathBuf,
    /// The hashes that were stored or found since the last tidying.
    kept: HashSet<Arc<str>>,
    tidied: Instant,
    has_grown: bool,
    is_behind: bool,
}

impl Archive {
    pub(crate) fn new(state_dir: &Path) -> Self {
        let path = state_dir.join("audit").join(FOLDER);
        Self {
            path,
            kept: HashSet::new(),
            tidied: Instant::now(),
            has_grown: false,
            is_behind: false,
        }
    }

    /// Stores a policy unless it is there. A failure is left for [`Self::maintain`] to fix, because a
    /// full disk must not hold up a revocation.
    pub(crate) fn keep(&mut self, policy: &Policy) {
        if self.kept.contains(policy.hash()) {
            return;
        }
        match Folder::open(&self.path).and_then(|folder| folder.store(policy)) {
            Ok(is_new) => {
                self.has_grown |= is_new;
                self.kept.insert(Arc::clone(policy.hash()));
            }
            Err(error) => {
                if !std::mem::replace(&mut self.is_behind, true) {
                    error!(%error, folder = %self.path.display(), "cannot archive a policy");
                }
            }
        }
    }

    /// Stores what could not be stored. Now and then, and when `is_last`, it also marks what is in
    /// use and makes room.
    pub(crate) fn maintain<'a>(&mut self, used: impl Iterator<Item = &'a Policy>, is_last: bool) {
        let is_due = is_last || self.tidied.elapsed() > TIDY_EVERY;
        if !is_due && !self.is_behind {
            return;
        }
        if is_due {
            self.kept.clear();
            self.tidied = Instant::now();
        }
        let mut is_behind = false;
        for policy in used {
            self.keep(policy);
            is_behind |= !self.kept.contains(policy.hash());
        }
        self.is_behind = is_behind;
        if is_due && std::mem::take(&mut self.has_grown) {
            let prune = |folder: Folder| folder.prune(&self.kept, MAX_BYTES);
            if let Err(error) = Folder::open(&self.path).and_then(prune) {
                error!(%error, folder = %self.path.display(), "cannot remove old policies");
            }
        }
    }
}

/// Held by descriptor: its parent belongs to the recorder, which must not steer root's writes.
struct Folder(File);

impl Folder {
    fn open(path: &Path) -> io::Result<Self> {
        match fs::create_dir(path) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            Ok(()) | Err(_) => {}
        }
        let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
        let folder = File::options().read(true).custom_flags(flags).open(path)?;
        let metadata = folder.metadata()?;
        if metadata.uid() != rustix::process::geteuid().as_raw() {
            return Err(io::Error::other("the folder belongs to another user"));
        }
        // The journal's folder decides who gets this far.
        if metadata.mode() & 0o777 != 0o755 {
            folder.set_permissions(Permissions::from_mode(0o755))?;
        }
        Ok(Self(folder))
    }

    /// Says whether the policy is new.
    fn store(&self, policy: &Policy) -> io::Result<bool> {
        let path = self.path().join(file_name(policy.hash()).ok_or(ErrorKind::InvalidInput)?);
        // A power cut may leave a file empty.
        if let Ok(file) = File::open(&path)
            && file.metadata()?.len() > 0
        {
            return file.set_modified(SystemTime::now()).map(|()| false);
        }
        let file = outgate_common::file::replace(&path, &serde_json::to_vec(policy)?, 0o644)?;
        // As with the journal, nobody waits for the disk.
        drop(std::thread::Builder::new().spawn(move || file.sync_all()));
        Ok(true)
    }

    /// Removes what has been out of use for longest, until the rest fits.
    fn prune(&self, used: &HashSet<Arc<str>>, max_bytes: u64) -> io::Result<()> {
        let used: HashSet<_> = used.iter().filter_map(|hash| file_name(hash)).collect();
        let mut files = Vec::new();
        for entry in fs::read_dir(self.path())? {
            let entry = entry?;
            let Ok(metadata) = entry.metadata() else { continue };
            files.push((metadata.modified()?, metadata.len().max(MIN_CHARGE), entry.file_name()));
        }
        files.sort_unstable();
        let mut total: u64 = files.iter().map(|(_, bytes, _)| bytes).sum();
        for (_, bytes, name) in files {
            if total > max_bytes && !used.contains(&*name.to_string_lossy()) {
                match fs::remove_file(self.path().join(name)) {
                    Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                    Ok(()) | Err(_) => total -= bytes,
                }
            }
        }
        Ok(())
    }

    fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}

/// Some fifty policies of 100,000 rules.
const MAX_BYTES: u64 = 256 << 20;
/// What the smallest file counts as, which bounds them to 16,384 and keeps a listing quick.
const MIN_CHARGE: u64 = 16 << 10;
const TIDY_EVERY: Duration = Duration::from_secs(60);

#[cfg(test)]
mod tests {
    use outgate_policy::Source;

    use super::*;

    #[test]
    fn the_longest_unused_go_first_and_those_in_use_never() {
        let state = tempfile::tempdir().unwrap();
        let folder = Folder::open(&state.path().join(FOLDER)).unwrap();
        let policies = ["a.test", "b.test", "c.test", "d.test"].map(policy);
        let path = |policy: &Policy| folder.path().join(file_name(policy.hash()).unwrap());
        for (age, policy) in (1..).zip(&policies) {
            assert!(folder.store(policy).unwrap());
            let then = SystemTime::UNIX_EPOCH + Duration::from_secs(age);
            File::open(path(policy)).unwrap().set_modified(then).unwrap();
        }
        assert!(!folder.store(&policies[1]).unwrap());

        folder.prune(&[Arc::clone(policies[0].hash())].into(), 3 * MIN_CHARGE).unwrap();
        assert_eq!(policies.each_ref().map(|it| path(it).exists()), [true, true, false, true]);
    }

    #[test]
    fn a_link_is_not_followed_and_the_policy_is_stored_once_it_is_gone() {
        let (state, elsewhere) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (mut archive, policy) = (Archive::new(state.path()), policy("a.test"));
        fs::create_dir(state.path().join("audit")).unwrap();
        std::os::unix::fs::symlink(elsewhere.path(), &archive.path).unwrap();

        archive.keep(&policy);
        assert_eq!(fs::read_dir(elsewhere.path()).unwrap().count(), 0);
        fs::remove_file(&archive.path).unwrap();
        archive.maintain([&policy].into_iter(), false);
        assert!(archive.path.join(file_name(policy.hash()).unwrap()).exists());
    }

    fn policy(rule: &str) -> Policy {
        Policy::compile(&[Source::allow(rule)]).unwrap()
    }
}
