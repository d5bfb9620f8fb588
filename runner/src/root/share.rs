//! The host's files in the sandbox.
//!
//! Each is an idmapped mount in which the owner and the sandbox's user trade places: the owner's
//! files look like the user's, and what the user creates is stored as the owner's. All other ids lie
//! outside the sandbox's user namespace, so its root has no more rights there than the owner.

use std::fs::File;
use std::os::fd::OwnedFd;

use rustix::fs::{FileType, OFlags, Stat, fstat};

use super::layers::public_view;
use super::owners::WritableMount;
use super::sockets;
use crate::error::During;
use crate::files::groups_of;
use crate::ids::{Extent, IdRange, user_namespace};
use crate::tree::{self, HARMLESS, Tree, clone_mount, path_of};
use crate::{Error, Mount, SandboxSpec, User, sys, unprivileged};

/// A mount that is ready to be attached.
pub(super) struct Share<'a> {
    mount: &'a Mount,
    tree: OwnedFd,
    /// The source, if it is a read-only folder whose ids cannot be mapped.
    unmapped: Option<File>,
    /// Whether sockets in it must be looked for and covered.
    has_open_sockets: bool,
    writable: Option<WritableMount>,
}

impl<'a> Share<'a> {
    pub(super) fn open_all(spec: &'a SandboxSpec, ids: &mut IdRange) -> Result<Vec<Self>, Error> {
        let open = |user| spec.mounts.iter().map(|mount| Self::open(mount, spec, user)).collect();
        match open(ids.user()) {
            Err(Error::Unmappable { owner, .. })
                if owner.uid == spec.user.uid && !spec.user.is_privileged() =>
            {
                ids.keep_user();
                open(ids.user())
            }
            shares => shares,
        }
    }

    /// Attaches every share, outer ones first, and returns the writable ones.
    pub(super) fn attach_all(
        mut shares: Vec<Self>,
        root: &Tree,
        ids: &IdRange,
    ) -> Result<Vec<WritableMount>, Error> {
        shares.sort_by_key(|share| &share.mount.destination);
        // All mount points are made before any share is attached, so that none lands on the host.
        for Self { mount, tree, .. } in &shares {
            let path = &mount.destination;
            root.make_mount_point(tree, path)
                .during(format_args!("make the mount point {}", path.display()))?;
        }
        shares.iter().try_for_each(|share| share.attach(root, ids))?;
        Ok(shares.into_iter().filter_map(|share| share.writable).collect())
    }

    /// `user` is the sandbox's, as the host knows it.
    fn open(mount: &'a Mount, spec: &SandboxSpec, user: User) -> Result<Self, Error> {
        let step = format_args!("mount {}", mount.source.display());
        let person = spec.unprivileged.as_ref();
        let opened = person.map(|person| unprivileged::open_source(mount, person)).transpose()?;
        let path = opened.as_ref().map_or(mount.source.clone(), |it| path_of(it).into());
        let tree = clone_mount(&path, true).during(step)?;
        let flags = if mount.writable { HARMLESS } else { HARMLESS | libc::MOUNT_ATTR_RDONLY };
        sys::restrict_mount(&tree, flags, true).during(step)?;
        let source = fstat(&tree).during(step)?;
        let (owner, kind) =
            (acting_owner(mount, &source, spec)?, FileType::from_raw_mode(source.st_mode));
        // gVisor passes on no socket of the host, unless one is mounted by name.
        let may_hold_sockets =
            kind == FileType::Directory && (spec.gvisor().is_none() || spec.has_socket_mount());

        let (mut uids, mut gids) = (swap(owner.uid, user.uid), swap(owner.gid, user.gid));
        if may_hold_sockets && !mount.writable {
            // A read-only mount still lets a socket be connected to. The kernel refuses that, as it
            // does every write, if the file's user or group has no mapping.
            let is_read_by_group = source.st_uid != owner.uid && source.st_gid == owner.gid;
            *(if is_read_by_group { &mut uids } else { &mut gids }) = vec![NO_IDS];
        }
        let namespace =
            user_namespace(&uids, &gids).during("make the user namespace of a mount")?;
        let is_mapped = sys::map_owners(&tree, &namespace).is_ok();
        if let Some((source, person)) = opened.as_ref().zip(person) {
            if !is_mapped {
                let cause = "it, or a mount below it, is on a file system that cannot map ids";
                return Err(Error::Invalid(format!("cannot {step} without sudo: {cause}")));
            }
            unprivileged::check_below(source, mount, person)?;
        }
        if mount.writable && !is_mapped && owner.uid != user.uid {
            return Err(Error::Unmappable { path: mount.source.clone(), owner });
        }
        let needs_overlay = may_hold_sockets && !mount.writable && !is_mapped;
        let unmapped = needs_overlay.then(|| File::open(&path)).transpose().during(step)?;
        let stored = mount.writable.then(|| clone_mount(&path, true)).transpose().during(step)?;
        let writable = stored.map(|tree| WritableMount { tree, owner });
        Ok(Self {
            mount,
            tree,
            unmapped,
            has_open_sockets: may_hold_sockets && mount.writable,
            writable,
        })
    }

    fn attach(&self, root: &Tree, ids: &IdRange) -> Result<(), Error> {
        let Mount { source, destination, .. } = self.mount;
        let step = format!("mount {} on {}", source.display(), destination.display());
        let view = self.unmapped.as_ref().map(|folder| {
            public_view(&path_of(folder)).and_then(|view| tree::seal(&view).map(|()| view))
        });
        let (view, users) = (view.transpose().during(&step)?, ids.main_users());
        let target = match ids.is_unprivileged {
            true => unprivileged::open_inside(root, destination, OFlags::PATH, &users),
            false => root.open(destination, OFlags::PATH).map_err(Into::into),
        };
        let mount = view.as_ref().unwrap_or(&self.tree);
        match target.and_then(|target| root.attach_on(mount, target, destination)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                let advice = "it lies inside another mount, so create it there first";
                Err(Error::Invalid(format!("cannot mount on {}: {advice}", destination.display())))
            }
            Ok(()) if self.has_open_sockets => sockets::hide(&self.tree)
                .during(format_args!("hide the sockets in {}", source.display())),
            attached => attached.during(step),
        }
    }
}

/// Whose rights the sandbox has in a mount: those of its owner, if they are enough to use it. In a
/// folder that one of the person's groups shares, that group takes the place of their own.
fn acting_owner(mount: &Mount, source: &Stat, spec: &SandboxSpec) -> Result<User, Error> {
    let mut person = spec.owner;
    let is_shared = source.st_mode & libc::S_ISGID != 0 || source.st_uid != person.uid;
    let is_member = || match &spec.unprivileged {
        Some(credentials) => credentials.is_in(source.st_gid),
        None => {
            groups_of(person).is_ok_and(|all| all.iter().any(|it| it.as_raw() == source.st_gid))
        }
    };
    if is_shared && person.uid != 0 && is_member() {
        person.gid = source.st_gid;
    }
    let wanted = if mount.writable { 0o2 } else { 0o4 };
    let granted = source.st_mode >> if source.st_gid == person.gid { 3 } else { 0 };
    if person.uid == 0 && source.st_uid == 0 && is_shared {
        Ok(User { uid: 0, gid: source.st_gid })
    } else if source.st_uid == person.uid || granted & wanted != 0 {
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
fn swap(one: u32, other: u32) -> Vec<Extent> {
    let (low, high) = (one.min(other), one.max(other));
    let mut ranges = vec![(0, 0, low), (low, high, 1), (high + 1, high + 1, u32::MAX - high - 1)];
    if low != high {
        ranges.extend([(low + 1, low + 1, high - low - 1), (high, low, 1)]);
    }
    ranges.retain(|(_, _, count)| *count > 0);
    ranges
}

/// A map cannot be empty, so this one has an id that owns nothing.
const NO_IDS: Extent = (u32::MAX - 1, u32::MAX - 1, 1);

#[cfg(test)]
mod tests {
    use super::swap;

    #[test]
    fn a_swap_covers_every_id_once() {
        assert_eq!(swap(0, 5), [(0, 5, 1), (6, 6, 4_294_967_289), (1, 1, 4), (5, 0, 1)]);
        assert_eq!(swap(8, 7), [(0, 0, 7), (7, 8, 1), (9, 9, 4_294_967_286), (8, 7, 1)]);
        assert_eq!(swap(7, 7), [(0, 0, 7), (7, 7, 1), (8, 8, 4_294_967_287)]);
    }
}
