//! The host's files in the sandbox.
//!
//! Each is an idmapped mount in which the owner and the sandbox's user trade places: the owner's
//! files look like the user's, and what the user creates is stored as the owner's.

use std::fmt::Write;
use std::os::fd::OwnedFd;

use rustix::fs::{Stat, fstat};

use crate::error::During;
use crate::tree::{HARMLESS, Tree, clone_mount};
use crate::{Error, Mount, SandboxSpec, User, sys};

/// A mount that is ready to be attached.
pub(super) struct Share<'a> {
    mount: &'a Mount,
    tree: OwnedFd,
}

impl<'a> Share<'a> {
    pub(super) fn open_all(spec: &'a SandboxSpec) -> Result<Vec<Self>, Error> {
        spec.mounts.iter().map(|mount| Self::open(mount, spec)).collect()
    }

    /// Attaches every share, outer ones first.
    pub(super) fn attach_all(mut shares: Vec<Self>, root: &Tree) -> Result<(), Error> {
        shares.sort_by_key(|share| &share.mount.destination);
        // All mount points are made before any share is attached, so that none lands on the host.
        for Self { mount, tree } in &shares {
            let path = &mount.destination;
            root.make_mount_point(tree, path)
                .during(format_args!("make the mount point {}", path.display()))?;
        }
        for Self { mount: Mount { source, destination, .. }, tree } in &shares {
            let (from, to) = (source.display(), destination.display());
            match root.attach(tree, destination) {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                    let advice = "it lies inside another mount, so create it there first";
                    return Err(Error::Invalid(format!("cannot mount on {to}: {advice}")));
                }
                attached => attached.during(format_args!("mount {from} on {to}"))?,
            }
        }
        Ok(())
    }

    fn open(mount: &'a Mount, spec: &SandboxSpec) -> Result<Self, Error> {
        let step = format_args!("mount {}", mount.source.display());
        let tree = clone_mount(&mount.source, true).during(step)?;
        let flags = if mount.writable { HARMLESS } else { HARMLESS | libc::MOUNT_ATTR_RDONLY };
        sys::restrict_mount(&tree, flags, true).during(step)?;

        let owner = acting_owner(mount, &fstat(&tree).during(step)?, spec.owner)?;
        if owner != spec.user {
            let (uids, gids) = (swap(owner.uid, spec.user.uid), swap(owner.gid, spec.user.gid));
            let mapped = sys::user_namespace(&uids, &gids)
                .during("make the user namespace that maps a mount's owner")
                .and_then(|namespace| {
                    sys::map_owners(&tree, &namespace)
                        .map_err(|_| Error::Unmappable { path: mount.source.clone(), owner })
                });
            // Without the map, a read-only mount still shows what everyone may read.
            if mount.writable {
                mapped?;
            }
        }
        Ok(Self { mount, tree })
    }
}

/// Whose rights the sandbox has in a mount: those of `person`, if they are enough to use it.
fn acting_owner(mount: &Mount, source: &Stat, person: User) -> Result<User, Error> {
    let wanted = if mount.writable { 0o2 } else { 0o4 };
    let granted = source.st_mode >> if source.st_gid == person.gid { 3 } else { 0 };
    if source.st_uid == person.uid || granted & wanted != 0 {
        Ok(person)
    } else if person.uid == 0 {
        // Root's right to other people's files is a capability, which the sandbox does not get.
        Ok(User { uid: source.st_uid, gid: source.st_gid })
    } else if mount.writable {
        Err(Error::Invalid(format!(
            "cannot mount {} writable: user {} may not write to it; change its owner",
            mount.source.display(),
            person.uid,
        )))
    } else {
        Ok(person)
    }
}

/// An id map that exchanges two ids and keeps all others.
fn swap(one: u32, other: u32) -> String {
    let (low, high) = (one.min(other), one.max(other));
    let mut ranges = vec![(0, 0, low), (low, high, 1), (high + 1, high + 1, u32::MAX - high - 1)];
    if low != high {
        ranges.extend([(low + 1, low + 1, high - low - 1), (high, low, 1)]);
    }
    ranges.retain(|(_, _, count)| *count > 0);
    ranges.iter().fold(String::new(), |mut map, (stored, shown, count)| {
        let _ = writeln!(map, "{stored} {shown} {count}");
        map
    })
}

#[cfg(test)]
mod tests {
    use super::swap;

    #[test]
    fn a_swap_covers_every_id_once() {
        assert_eq!(swap(0, 5), "0 5 1\n6 6 4294967289\n1 1 4\n5 0 1\n");
        assert_eq!(swap(8, 7), "0 0 7\n7 8 1\n9 9 4294967286\n8 7 1\n");
        assert_eq!(swap(7, 7), "0 0 7\n7 7 1\n8 8 4294967287\n");
    }
}
