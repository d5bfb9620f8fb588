//! The files that a VMM sees: the host's programs and libraries, and three devices.
//!
//! Without this, a guest that took its VMM over could read what anyone on the host can, and reach
//! every socket that anyone can.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, chown, chroot};
use std::path::{Path, PathBuf};
use std::{env, io};

use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::mount::{MountFlags, mount, mount_bind_recursive};

use crate::root::{SYSTEM, leave_host_mounts};

/// Gives the calling thread and its children a new root, built on the empty folder `at`, in which
/// `user` can run `program`.
pub(super) fn enter(at: &Path, program: &Path, user: u32) -> io::Result<()> {
    let installation = installation(program);
    leave_host_mounts()?;
    mount("outgate", at, "tmpfs", MountFlags::NOSUID, c"mode=755")?;
    let inside = |path: &Path| at.join(path.strip_prefix("/").unwrap_or(path));
    for folder in ["dev", "etc", "proc"] {
        fs::create_dir(at.join(folder))?;
    }
    mount("proc", at.join("proc"), "proc", MountFlags::NOSUID, c"hidepid=invisible")?;

    let shown = SYSTEM.into_iter().chain(["/etc/ld.so.cache"]).map(PathBuf::from);
    for path in shown.chain(installation).filter(|path| path.exists()) {
        if path.is_dir() {
            fs::create_dir_all(inside(&path))?;
        } else {
            File::create(inside(&path))?;
        }
        mount_bind_recursive(&path, inside(&path))?;
    }
    // Nodes of its own, so that it needs no group of the host's.
    for path in DEVICES.map(Path::new) {
        if let Ok(device) = fs::metadata(path) {
            let mode = Mode::RUSR | Mode::WUSR;
            mknodat(CWD, inside(path), FileType::CharacterDevice, mode, device.rdev())?;
            chown(inside(path), Some(user), None)?;
        }
    }
    chroot(at)?;
    env::set_current_dir("/")
}

/// The folder that holds `program` and its firmware, unless that is among the system's.
fn installation(program: &Path) -> Option<PathBuf> {
    let folder = program.parent()?;
    let prefix = if folder.ends_with("bin") { folder.parent()? } else { folder };
    let is_system = SYSTEM.iter().any(|system| program.starts_with(system));
    (!is_system && prefix.parent().is_some()).then(|| prefix.into())
}

const DEVICES: [&str; 3] = ["/dev/kvm", "/dev/null", "/dev/urandom"];
