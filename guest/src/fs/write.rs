//! Writes a file from stdin. It arrives under another name, so an upload that fails changes nothing.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use super::{Caller, open_regular, require_regular};
use crate::records::copy_pieces;

/// How the name of a file that is still arriving starts.
pub(super) const PARTIAL: &str = ".outgate-upload-";
/// How that name ends if it replaces no file.
pub(super) const NEW: &str = "-new";

pub(super) fn write(caller: &Caller, path: &Path) -> io::Result<()> {
    caller.make_parents(path)?;
    let path = &follow_links(path)?;
    let old = fs::metadata(path).ok();
    old.iter().try_for_each(require_regular)?;
    let ending = if old.is_some() { "" } else { NEW };
    let partial = &path.with_file_name(format!("{PARTIAL}{}{ending}", std::process::id()));
    // A snapshot may have kept one.
    let _ = fs::remove_file(partial);
    let mut file = File::options().read(true).write(true).create_new(true).open(partial)?;

    let mut receive = || {
        let user = (caller.user.uid, caller.user.gid);
        let (uid, gid) = old.as_ref().map_or(user, |old| (old.uid(), old.gid()));
        fchown(&file, Some(uid), Some(gid))?;
        old.iter().try_for_each(|old| file.set_permissions(old.permissions()))?;
        copy_pieces(&mut io::stdin().lock(), &mut file)?;
        if old.as_ref().is_some_and(|old| old.nlink() > 1) {
            return overwrite(path, &mut file);
        }
        match fs::rename(partial, path) {
            // It is a mount point.
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => overwrite(path, &mut file),
            renamed => renamed,
        }
    };
    let outcome = receive();
    let _ = fs::remove_file(partial);
    outcome
}

/// For a file that has other names, which a rename would leave with the old content.
fn overwrite(path: &Path, content: &mut File) -> io::Result<()> {
    let (mut file, size) =
        (open_regular(File::options().write(true), path)?, content.metadata()?.len());
    if fallocate(&file, FallocateFlags::KEEP_SIZE, 0, size) == Err(Errno::NOSPC) {
        return Err(Errno::NOSPC.into());
    }
    content.rewind()?;
    io::copy(content, &mut file)?;
    file.set_len(size)
}

/// What `path` leads to, which need not exist.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        match fs::read_link(&path) {
            Ok(target) => path.set_file_name(target),
            Err(_) => return Ok(path),
        }
    }
    Err(Errno::LOOP.into())
}

/// As many as Linux follows.
const MAX_LINKS: usize = 40;
