//! A container's `chmod` that sets a setuid or setgid bit, carried out on its behalf.
//!
//! Packages need those bits in the root, and a group's shared folders need setgid. But a file in a
//! writable mount is stored as the person's, and must never come to run with their rights on the host.
//!
//! We are root here. So the file is opened once, and is changed only if it is the sandbox's own.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, StatVfsMountFlags, StatxFlags, chmod, fstat, fstatvfs, openat,
    readlinkat, statx,
};
use rustix::io::Errno;
use rustix::thread::CapabilitySet;

use super::allowed::SYS_FCHMODAT2;
use crate::ids::IdRange;
use crate::tree::{Tree, path_of};
use crate::unprivileged::open_inside;
use crate::user::User;

/// The arguments of one of the `chmod` calls.
pub(super) struct Call {
    /// The file, or the folder where a relative path starts.
    descriptor: i32,
    /// Where the path is in the caller's memory.
    path: Option<u64>,
    mode: u32,
    flags: i32,
}

/// What `/proc/PID/status` says of the caller, in the host's ids.
struct Credentials {
    uid: u32,
    groups: Vec<u32>,
    capabilities: CapabilitySet,
}

impl Call {
    /// Returns `None` for any other call.
    pub(super) fn decode(
        number: i64,
        [first, second, third, fourth, ..]: [u64; 6],
    ) -> Option<Self> {
        let word =
            |argument: u64| u32::try_from(argument & u64::from(u32::MAX)).unwrap_or_default();
        let (descriptor, path, mode, flags) = match number {
            libc::SYS_fchmod => (word(first).cast_signed(), None, second, 0),
            libc::SYS_fchmodat => (word(first).cast_signed(), Some(second), third, 0),
            SYS_FCHMODAT2 => (word(first).cast_signed(), Some(second), third, fourth),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_chmod => (libc::AT_FDCWD, Some(first), second, 0),
            _ => return None,
        };
        Some(Self { descriptor, path, mode: word(mode) & 0o7777, flags: word(flags).cast_signed() })
    }
}

/// Carries the call out for the process whose `/proc` folder is `caller`. A file outside the sandbox's
/// root gets the rest of the mode.
///
/// Under gVisor the caller is the runtime, which holds the root by descriptors and has not mounted it.
/// No program of the host can send it one, unless root has mounted a socket.
pub(super) fn change(caller: &File, call: &Call, ids: &IdRange, is_gvisor: bool) -> io::Result<()> {
    let who = Credentials::of(caller)?;
    let itself = User { uid: who.uid, gid: who.groups.first().copied().unwrap_or(who.uid) };
    let users = ids.is_unprivileged.then(|| [&[itself][..], &ids.main_users()].concat());
    let file = open_target(caller, call, users.as_deref())?;
    let found = fstat(&file)?;
    let may = |capability| who.capabilities.contains(capability) && ids.contains(found.st_uid);
    if found.st_uid != who.uid && !may(CapabilitySet::FOWNER) {
        return Err(Errno::PERM.into());
    }
    let (mut mode, is_folder) =
        (call.mode, FileType::from_raw_mode(found.st_mode) == FileType::Directory);
    let is_in_root = !fstatvfs(&file)?.f_flag.contains(StatVfsMountFlags::NOSUID)
        && (is_gvisor || is_on_own_mount(caller, &file)?);
    if !is_folder && !is_in_root {
        mode &= !(libc::S_ISUID | libc::S_ISGID);
    }
    // A folder keeps the bit, since the person may be in its group although the caller is not.
    let is_member = who.groups.contains(&found.st_gid)
        || (may(CapabilitySet::FSETID) && ids.contains(found.st_gid));
    if !(is_member || is_folder && found.st_mode & libc::S_ISGID != 0) {
        mode &= !libc::S_ISGID;
    }
    Ok(chmod(path_of(&file), mode.into())?)
}

/// A descriptor that a program of the host has sent in is on none of the caller's mounts.
fn is_on_own_mount(caller: &File, file: &OwnedFd) -> io::Result<bool> {
    let mount = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?.stx_mnt_id.to_string();
    let mounts = read_text(caller, "mountinfo")?;
    Ok(mounts.lines().any(|line| line.split(' ').next() == Some(&mount)))
}

fn read_text(caller: &File, name: &str) -> io::Result<String> {
    let file = File::from(openat(caller, name, OFlags::CLOEXEC, Mode::empty())?);
    Ok(String::from_utf8_lossy(&outgate_common::file::read_all(file, MAX_TEXT_BYTES)?).into())
}

/// Resolves the path as the caller would, and never leaves the caller's root. With `users`, it has
/// only their rights in the host's folders.
fn open_target(caller: &File, call: &Call, users: Option<&[User]>) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let open = |name: &str| openat(caller, name, flags, Mode::empty());
    let start = match call.descriptor {
        libc::AT_FDCWD => "cwd".to_owned(),
        number => format!("fd/{number}"),
    };
    let Some(address) = call.path else { return Ok(open(&start).map_err(|_| Errno::BADF)?) };
    let path = read_path(caller, address)?;
    // The C library changes a file that it holds by this path.
    let held =
        path.strip_prefix("/proc/self/fd").ok().and_then(|it| it.to_str()?.parse::<u32>().ok());
    if let Some(number) = held {
        return Ok(open(&format!("fd/{number}"))?);
    }
    if path.as_os_str().is_empty() {
        let is_meant = call.flags & libc::AT_EMPTY_PATH != 0;
        return Ok(if is_meant { open(&start)? } else { return Err(Errno::NOENT.into()) });
    }
    let whole = match path.is_absolute() {
        true => path,
        false => {
            Path::new(OsStr::from_bytes(readlinkat(caller, &start, [])?.as_bytes())).join(path)
        }
    };
    let follows = call.flags & libc::AT_SYMLINK_NOFOLLOW == 0;
    let flags = if follows { flags } else { flags | OFlags::NOFOLLOW };
    let root = Tree::look_at(path_of(&open("root")?).as_ref())?;
    match users {
        Some(users) => open_inside(&root, &whole, flags, users),
        None => Ok(root.open(&whole, flags)?),
    }
}

fn read_path(caller: &File, address: u64) -> io::Result<PathBuf> {
    let memory = File::from(openat(caller, "mem", OFlags::CLOEXEC, Mode::empty())?);
    // No byte stops the search for the zero but one that was read.
    let mut bytes = [1; PATH_MAX];
    memory.read_at(&mut bytes, address).map_err(|_| Errno::FAULT)?;
    let path = CStr::from_bytes_until_nul(&bytes).map_err(|_| Errno::NAMETOOLONG)?;
    Ok(OsStr::from_bytes(path.to_bytes()).into())
}

impl Credentials {
    fn of(caller: &File) -> io::Result<Self> {
        let status = read_text(caller, "status")?;
        let field =
            |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
        let ids = |name| field(name).split_whitespace().filter_map(|id| id.parse::<u32>().ok());
        // The fourth id is the one for files.
        let uid = ids("Uid:").nth(3).ok_or(Errno::PERM)?;
        let capabilities = u64::from_str_radix(field("CapEff:").trim(), 16).unwrap_or_default();
        let groups = ids("Gid:").nth(3).into_iter().chain(ids("Groups:")).collect();
        Ok(Self { uid, groups, capabilities: CapabilitySet::from_bits_retain(capabilities) })
    }
}

const PATH_MAX: usize = 4096;
/// Room for the 65,536 groups that a process can have, and for tens of thousands of mounts.
const MAX_TEXT_BYTES: usize = 8 << 20;
