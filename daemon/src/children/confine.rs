//! How a child gives up everything that it does not need, before it reads its first message.

use std::ffi::CString;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use landlock::{
    ABI, Access, AccessFs, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr,
    make_bitflags,
};
use outgate_api::exporter::FOLDER;
use rustix::process::{Gid, Resource, Rlimit, Uid, getrlimit, setrlimit};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use super::{Role, syscalls};
use crate::error::{Error, Step};

/// Confines this process, which must have no other thread yet, and returns its control socket.
///
/// It is left with its own uid, no capabilities, a seccomp filter, and where the kernel has
/// Landlock no files, but for the journal, which is the working folder: the recorder may add to it,
/// and an exporter or a reader read it.
pub fn confine(role: Role, uid: u32) -> Result<OwnedFd, Error> {
    let control = io::stdin().as_fd().try_clone_to_owned().step("take the control socket")?;
    let name = CString::new(format!("outgate-{}", role.name())).step("name the process")?;
    thread::set_name(&name).step("name the process")?;
    raise_descriptor_limit()?;
    let groups = match role {
        Role::Exporter(_) => vec![Gid::from_raw(fs::metadata(".").step("find the journal")?.gid())],
        Role::Worker | Role::Recorder | Role::Reader | Role::Server => Vec::new(),
    };
    // Someone with the role `user` can start a server, which then keeps their ids.
    if role != Role::Server || rustix::process::geteuid().is_root() {
        become_user(uid, &groups).step(format!("become uid {uid}"))?;
    }
    restrict_files(role).map_err(io::Error::other).step("apply Landlock")?;
    syscalls::restrict(role).map_err(io::Error::other).step("apply the seccomp filter")?;
    Ok(control)
}

pub(crate) fn raise_descriptor_limit() -> Result<(), Error> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })
        .step("raise the limit on open files")
}

fn become_user(id: u32, groups: &[Gid]) -> rustix::io::Result<()> {
    for capability in CapabilitySet::all().iter_names().map(|(_, capability)| capability) {
        // An older kernel does not know them all, and `no_new_privs` makes the set moot anyway.
        let _ = thread::remove_capability_from_bounding_set(capability);
    }
    let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
    thread::set_thread_groups(groups)?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    let none = CapabilitySet::empty();
    thread::set_capabilities(
        None,
        CapabilitySets { effective: none, permitted: none, inheritable: none },
    )?;
    thread::set_no_new_privs(true)
}

fn restrict_files(role: Role) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let mut ruleset = Ruleset::default().handle_access(AccessFs::from_all(ABI::V5))?.create()?;
    let read = make_bitflags!(AccessFs::{ReadFile | ReadDir});
    let write = read | make_bitflags!(AccessFs::{WriteFile | MakeReg | RemoveFile | Truncate});
    match role {
        Role::Worker | Role::Server => {}
        Role::Recorder => ruleset = ruleset.add_rule(PathBeneath::new(PathFd::new(".")?, write))?,
        Role::Reader => ruleset = ruleset.add_rule(PathBeneath::new(PathFd::new(".")?, read))?,
        Role::Exporter(name) => {
            let own = PathFd::new(Path::new(FOLDER).join(name))?;
            ruleset = ruleset.add_rule(PathBeneath::new(PathFd::new(".")?, read))?;
            ruleset = ruleset.add_rule(PathBeneath::new(own, write))?;
            // For the C library's resolver. Folders, since `resolv.conf` is replaced as it changes.
            let target = fs::canonicalize("/etc/resolv.conf").unwrap_or_default();
            let folders = [Some(Path::new("/etc")), target.parent()].into_iter().flatten();
            for folder in folders.filter_map(|folder| PathFd::new(folder).ok()) {
                ruleset = ruleset.add_rule(PathBeneath::new(folder, AccessFs::ReadFile))?;
            }
        }
    }
    ruleset.restrict_self()?;
    Ok(())
}
