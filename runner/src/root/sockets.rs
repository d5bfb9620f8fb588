//! Hides the host's sockets and FIFOs in a writable mount. Each would be a way round the firewall.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use rustix::fs::FileType;
use rustix::mount::{MoveMountFlags, move_mount};

use crate::tree::{clone_mount, path_of, seal};
use crate::walk::{handle, walk};

/// Covers those in `mount`, which is attached, with an empty file.
pub(super) fn hide(mount: &OwnedFd) -> io::Result<()> {
    let mut covered = 0;
    walk(mount.as_fd(), &mut |folder, name, kind| {
        let file = matches!(kind, FileType::Socket | FileType::Fifo).then(|| handle(folder, name));
        let is_open = |file: &OwnedFd| kind == FileType::Fifo || !is_dead(file);
        let Some(file) = file.transpose()?.flatten().filter(is_open) else { return Ok(()) };
        covered += 1;
        if covered > MAX_COVERS {
            return Err(io::Error::other(format!(
                "there are over {MAX_COVERS} sockets and FIFOs, such as {name:?}"
            )));
        }
        cover(&file)
    })
}

/// A socket's file never comes back to life, and a server in the sandbox must be able to remove one
/// that an earlier run left. A stream server does not notice this question.
fn is_dead(socket: &OwnedFd) -> bool {
    let asked = UnixDatagram::unbound().and_then(|probe| probe.connect(path_of(socket)));
    asked.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

fn cover(target: &OwnedFd) -> io::Result<()> {
    if !Path::new(COVER).exists() {
        File::create(COVER)?;
    }
    let cover = clone_mount(COVER, false)?;
    seal(&cover)?;
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(move_mount(cover, "", target, "", flags)?)
}

/// Each is a mount.
const MAX_COVERS: usize = 4096;
/// In the bundle.
const COVER: &str = "hidden";
