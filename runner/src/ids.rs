//! A container's own ids on the host, and the user namespace that maps them.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use outgate_common::random;
use rustix::process::{Gid, Uid};
use rustix::thread::{
    CapabilitiesSecureBits, set_capabilities_secure_bits, set_thread_res_gid, set_thread_res_uid,
};

use crate::sys;
use crate::thread::on_new_thread;
use crate::user::User;

/// A block of the host's user and group ids, which no other sandbox has while this lives.
///
/// Inside, they are the ids below 65,535, and the sandbox's user if that is higher.
#[derive(Clone)]
pub(crate) struct IdRange {
    first: u32,
    user: User,
    /// The sandbox's user has the same ids on the host.
    is_user_kept: bool,
    /// The sandbox was made without sudo.
    pub(crate) is_unprivileged: bool,
    _lock: Arc<File>,
}

/// One line of an id map: the first id inside, the first on the host, and how many there are.
pub(crate) type Extent = (u32, u32, u32);

impl IdRange {
    /// The search starts at random, since other runtime folders do not see these locks.
    pub(crate) fn reserve(runtime_dir: &Path, user: User) -> io::Result<Self> {
        let mut options = File::options();
        let lock = options.write(true).create(true).mode(0o600).open(runtime_dir.join(LOCK))?;
        let start = u32::from_str_radix(&random::id::<2>(), 16).unwrap_or_default();
        for block in (0..BLOCKS).map(|step| (start + step) % BLOCKS) {
            if sys::try_lock_byte(&lock, block)? {
                let first = FIRST + block * BLOCK;
                return Ok(Self {
                    first,
                    user,
                    is_user_kept: false,
                    is_unprivileged: false,
                    _lock: Arc::new(lock),
                });
            }
        }
        Err(io::Error::other(format!("all {BLOCKS} ranges are in use")))
    }

    /// Lets the sandbox's user keep its ids, for a mount whose file system cannot map them.
    pub(crate) fn keep_user(&mut self) {
        self.is_user_kept = true;
    }

    /// The sandbox's root, as the host knows it. Its group has the same number.
    pub(crate) fn root(&self) -> u32 {
        self.first
    }

    /// The sandbox's user, as the host knows it.
    pub(crate) fn user(&self) -> User {
        User { uid: self.on_host(self.user.uid), gid: self.on_host(self.user.gid) }
    }

    /// The sandbox's user and its root, as the host knows them.
    pub(crate) fn main_users(&self) -> [User; 2] {
        [self.user(), User { uid: self.first, gid: self.first }]
    }

    /// Whether a user or group id of the host is in the block.
    pub(crate) fn contains(&self, id: u32) -> bool {
        (self.first..self.first + BLOCK).contains(&id)
    }

    /// The maps of users and of groups.
    pub(crate) fn maps(&self) -> [Vec<Extent>; 2] {
        [self.user.uid, self.user.gid].map(|id| {
            let (below, next) = (id.min(COMMON), id.min(COMMON - 1) + 1);
            let extents = [
                (0, self.first, below),
                (id, self.on_host(id), 1),
                (next, self.first + next, COMMON - next),
            ];
            extents.into_iter().filter(|(.., count)| *count > 0).collect()
        })
    }

    /// Makes the sandbox's user namespace.
    ///
    /// The kernel also counts a namespace's inotify instances and the like against its maker. If that
    /// were the host's root, all sandboxes would share one quota again.
    pub(crate) fn namespace(&self) -> io::Result<File> {
        let [uids, gids] = self.maps();
        on_new_thread(|| become_id(self.first).and_then(|()| user_namespace(&uids, &gids)))?
    }

    /// The map from the ids on the sandbox's disk to the host's.
    ///
    /// A folder whose file system cannot map ids keeps the host's, and an overlay copies it to the
    /// disk when something in it changes. So the disk can store those too, above all others.
    pub(crate) fn disk_namespace(&self) -> io::Result<File> {
        let (mut maps, users) = (self.maps(), [self.user().uid, self.user().gid]);
        for (map, user) in maps.iter_mut().zip(users) {
            let kept = user.min(FIRST);
            let hosts = [0..kept, kept + 1..FIRST].into_iter().filter(|ids| !ids.is_empty());
            map.extend(
                hosts.map(|ids| (STORED_HOST_IDS + ids.start, ids.start, ids.end - ids.start)),
            );
        }
        user_namespace(&maps[0], &maps[1])
    }

    fn on_host(&self, users_id: u32) -> u32 {
        if self.is_user_kept { users_id } else { self.first + users_id.min(COMMON) }
    }
}

/// Makes `id` the calling thread's user and group. The thread keeps its capabilities.
pub(crate) fn become_id(id: u32) -> io::Result<()> {
    set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
    set_thread_res_gid(None, Gid::from_raw(id), None)?;
    Ok(set_thread_res_uid(None, Uid::from_raw(id), None)?)
}

/// Makes a user namespace with these maps and no process in it.
pub(crate) fn user_namespace(uids: &[Extent], gids: &[Extent]) -> io::Result<File> {
    let line = |(inside, host, count): &Extent| format!("{inside} {host} {count}\n");
    let [uids, gids] = [uids, gids].map(|map| String::from_iter(map.iter().map(line)));
    sys::user_namespace(&uids, &gids)
}

/// In the runtime folder. Each block has the lock on one byte.
const LOCK: &str = "ids.lock";
/// Above the ranges of people, services and other container runtimes, and those of our VMMs.
const FIRST: u32 = 0x7100_0000;
const STORED_HOST_IDS: u32 = 1 << 31;
const BLOCK: u32 = 1 << 16;
const BLOCKS: u32 = 3584;
/// The ids that every sandbox has. The last of a block is for a user whose id is higher.
const COMMON: u32 = BLOCK - 1;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_map_covers_the_common_ids_and_the_user_within_one_block() {
        let folder = tempfile::tempdir().unwrap();
        let ids = IdRange::reserve(folder.path(), User { uid: 0, gid: 1_000_000 }).unwrap();
        let first = ids.root();
        assert_eq!(ids.maps()[0], [(0, first, 1), (1, first + 1, 65_534)]);
        assert_eq!(ids.maps()[1], [(0, first, 65_535), (1_000_000, first + 65_535, 1)]);
    }

    #[test]
    fn no_block_is_given_twice() {
        let (folder, user) = (tempfile::tempdir().unwrap(), User { uid: 1, gid: 1 });
        let all: Vec<_> =
            (0..300).map(|_| IdRange::reserve(folder.path(), user).unwrap()).collect();
        assert_eq!(
            std::collections::HashSet::<u32>::from_iter(all.iter().map(IdRange::root)).len(),
            300
        );
    }
}
