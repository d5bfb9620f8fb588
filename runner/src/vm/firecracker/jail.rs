//! The folder in which Firecracker finds its files. Under the jailer it is Firecracker's root.
//!
//! It is in the cache, where the disks can be linked in place of being copied, and is needed
//! only until the guest is up: by then Firecracker has opened all that it will.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{AtFlags, CWD, linkat};

use crate::User;
use crate::vm::cache::{CacheEntry, VmCache};

/// Dropping it removes the folder. What a killed run leaves, the next one sweeps up.
pub(super) struct Jail {
    pub(super) root: PathBuf,
    base: CacheEntry,
    id: String,
    vmm: User,
}

impl Jail {
    /// Makes the folder where the jailer expects it for `firecracker`, a path without links.
    pub(super) fn new(
        cache: &VmCache,
        id: &str,
        firecracker: &Path,
        vmm: User,
    ) -> io::Result<Self> {
        let base = cache.workspace(id)?;
        let program = firecracker.file_name().unwrap_or(OsStr::new("firecracker"));
        let root = base.path().join(program).join(id).join("root");
        fs::create_dir_all(&root)?;
        chown(&root, Some(vmm.uid), Some(vmm.gid))?;
        Ok(Self { root, base, id: id.to_owned(), vmm })
    }

    /// Gives `file` a name in the jail. It keeps its owner and mode.
    pub(super) fn link(&self, name: &str, file: &File) -> io::Result<()> {
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        Ok(linkat(CWD, path, CWD, self.root.join(name), AtFlags::SYMLINK_FOLLOW)?)
    }

    /// The same for a file that is only read. One that is in memory, or was just replaced in the
    /// cache, cannot be linked and is copied.
    pub(super) fn share(&self, name: &str, mut file: &File) -> io::Result<()> {
        self.link(name, file).or_else(|_| file.rewind().and_then(|()| self.write(name, file)))
    }

    pub(super) fn write(&self, name: &str, mut contents: impl io::Read) -> io::Result<()> {
        let mut file = File::create_new(self.root.join(name))?;
        io::copy(&mut contents, &mut file)?;
        file.set_permissions(Permissions::from_mode(0o444))
    }

    /// The jailer's command, ready for Firecracker's own arguments. It is asked for no namespace,
    /// cgroup or fork: it starts in the first two, and must stay the process that we can kill.
    pub(super) fn command(&self, jailer: &Path, firecracker: &Path) -> Command {
        let mut command = Command::new(jailer);
        command.args(["--id", &self.id, "--exec-file"]).arg(firecracker);
        command.args(["--uid", &self.vmm.uid.to_string(), "--gid", &self.vmm.gid.to_string()]);
        command.arg("--chroot-base-dir").arg(self.base.path()).arg("--");
        command
    }
}

impl Drop for Jail {
    fn drop(&mut self) {
        // The next sweep tries again.
        let _ = fs::remove_dir_all(self.base.path());
    }
}
