//! Gives the person the files that other users of a container have made in a writable mount.
//!
//! A mount can store only one of the sandbox's ids as the person's. The rest are stored as they are
//! on the host, where they mean nothing once the sandbox has gone.

use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{AtFlags, Gid, Uid, chownat, fstat};

use crate::user::User;
use crate::walk::{handle, walk};

/// A writable mount, with its ids as they are stored.
pub(crate) struct WritableMount {
    pub(super) tree: OwnedFd,
    pub(super) owner: User,
}

impl WritableMount {
    /// Replaces every user and group id that `is_sandboxes` with the owner's. It blocks.
    pub(crate) fn reclaim(&self, is_sandboxes: impl Fn(u32) -> bool) {
        let give = |file: &OwnedFd| {
            let found = fstat(file)?;
            let uid = is_sandboxes(found.st_uid).then(|| Uid::from_raw(self.owner.uid));
            let gid = is_sandboxes(found.st_gid).then(|| Gid::from_raw(self.owner.gid));
            if uid.is_some() || gid.is_some() {
                chownat(file, "", uid, gid, AtFlags::EMPTY_PATH)?;
            }
            Ok(())
        };
        // What cannot be changed keeps an id that gives no rights to anyone.
        let _ = give(&self.tree);
        let _ = walk(self.tree.as_fd(), &mut |folder, name, _| {
            handle(folder, name)?.iter().try_for_each(give)
        });
    }
}
