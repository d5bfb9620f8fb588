//! What root opens for a person who is not root. The kernel checks each step against their ids.

use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use outgate_api::roles::Credentials;
use rustix::fs::{
    Access, AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, accessat, fstat, openat2, statat,
};
use rustix::io::Errno;
use rustix::process::{Gid, Uid};
use rustix::thread::{
    CapabilitySet, capabilities, set_capabilities, set_thread_groups, set_thread_res_gid,
    set_thread_res_uid,
};

use crate::error::{During, Error};
use crate::spec::{Mount, Publish};
use crate::thread::on_new_thread;
use crate::tree::{Tree, path_of};
use crate::user::{NOBODY, User};
use crate::walk::walk;

/// Does `work` on a thread that has these ids, and no capability.
pub(crate) fn act_as<T: Send>(
    person: &Credentials,
    work: impl FnOnce() -> io::Result<T> + Send,
) -> io::Result<T> {
    on_new_thread(|| {
        set_thread_groups(&Vec::from_iter(person.groups.iter().map(|&id| Gid::from_raw(id))))?;
        set_thread_res_gid(None, Gid::from_raw(person.gid), None)?;
        set_thread_res_uid(None, Uid::from_raw(person.uid), None)?;
        // A thread that builds a root keeps them through a change of user.
        let mut sets = capabilities(None)?;
        sets.effective = CapabilitySet::empty();
        set_capabilities(None, sets)?;
        work()
    })?
}

/// With whose ids the host's files are read for the default root. `person` makes it without sudo.
pub(crate) fn reader(person: Option<&Credentials>) -> Credentials {
    let nobody = Credentials { uid: NOBODY, gid: NOBODY, groups: Vec::new() };
    person.cloned().unwrap_or(nobody)
}

/// Opens the source of a mount. All later steps use the descriptor, and never the path again.
pub(crate) fn open_source(mount: &Mount, person: &Credentials) -> Result<OwnedFd, Error> {
    let open = || {
        // The links in `/proc/self` would lead to what this process has open.
        let (flags, resolve) = (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::NO_MAGICLINKS);
        let source = openat2(CWD, &mount.source, flags, Mode::empty(), resolve)?;
        let mut wanted = match FileType::from_raw_mode(fstat(&source)?.st_mode) {
            FileType::Directory => Access::READ_OK | Access::EXEC_OK,
            FileType::RegularFile => Access::READ_OK,
            _ => {
                return Err(io::Error::other("only files and folders can be mounted without sudo"));
            }
        };
        wanted.set(Access::WRITE_OK, mount.writable);
        accessat(CWD, path_of(&source), wanted, AtFlags::EACCESS)?;
        Ok(source)
    };
    act_as(person, open).during(format_args!("mount {}", mount.source.display()))
}

/// Refuses a folder that has something which everyone else may use, and the person may not: a mode or
/// an ACL shuts them out by name or by group. The sandbox's other users count as everyone else.
pub(crate) fn check_below(
    source: &OwnedFd,
    mount: &Mount,
    person: &Credentials,
) -> Result<(), Error> {
    let check = || {
        walk(source.as_fd(), &mut |folder, name, kind| {
            let Ok(found) = statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) else { return Ok(()) };
            if found.st_uid == person.uid || kind == FileType::Symlink {
                return Ok(());
            }
            let mut others = Access::from_bits_truncate(found.st_mode & 0o7);
            if !mount.writable {
                others.remove(Access::WRITE_OK);
            }
            if kind != FileType::Directory {
                others.remove(Access::EXEC_OK);
            }
            match accessat(folder, name, others, AtFlags::EACCESS | AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::ACCESS) => Err(io::Error::other(format!(
                    "{name:?} in it is closed to you but open to others, as it would be inside"
                ))),
                Ok(()) | Err(_) => Ok(()),
            }
        })
    };
    act_as(person, check).during(format_args!("mount {}", mount.source.display()))
}

/// Opens a path in a sandbox, for root to act on. In the host's folders it finds only what one of
/// `users` can, so that the outcome tells nothing about a folder that is closed to them.
pub(crate) fn open_inside(
    root: &Tree,
    path: &Path,
    flags: OFlags,
    users: &[User],
) -> io::Result<OwnedFd> {
    for &User { uid, gid } in users {
        let user = Credentials { uid, gid, groups: Vec::new() };
        match act_as(&user, || Ok(root.open(path, flags)))? {
            Err(Errno::ACCESS) => {}
            opened => return Ok(opened?),
        }
    }
    let own = root.resolve(path, flags, ResolveFlags::NO_XDEV);
    Ok(own.map_err(|errno| if errno == Errno::XDEV { Errno::ACCESS } else { errno })?)
}

/// Listens for a published port, if the person could.
pub(crate) fn bind(route: &Publish, person: &Credentials) -> Result<TcpListener, Error> {
    let bind = || act_as(person, || TcpListener::bind(route.listen));
    check_loopback(route.listen.ip())?;
    bind().during(format_args!("listen on {}", route.listen))
}

pub(crate) fn check_loopback(address: std::net::IpAddr) -> Result<(), Error> {
    if address.is_loopback() { Ok(()) } else { Err(Error::OnlyForRoot("a port beyond loopback")) }
}
