//! Hides the host's sockets and FIFOs in a writable mount. Each would be a way round the firewall.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use rustix::fs::{FileType, OFlags};
use rustix::mount::{MoveMountFlags, move_mount};

use super::walk::{open, walk};
use crate::tree::{clone_mount, path_of, seal};

/// Covers those in `mount`, which is attached, with an empty file.
pub(super) fn hide(mount: &OwnedFd) -> io::Result<()> {
    let mut found = Vec::new();
    walk(mount, |path, kind| {
        if matches!(kind, FileType::Socket | FileType::Fifo) {
            found.push((path.to_owned(), kind));
        }
    });
    for (path, kind) in found {
        match open(mount, &path, OFlags::PATH) {
            Some(file) if kind == FileType::Fifo || !is_dead(&file) => cover(&file)?,
            Some(_) | None => {}
        }
    }
    Ok(())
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

/// In the bundle.
const COVER: &str = "hidden";
