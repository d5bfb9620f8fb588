//! A walk through a mount, whose contents may be hostile and may change meanwhile.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, openat2, statat};

/// Calls `visit` with the path and the type of everything below `top`. It follows no link, and passes
/// over what has vanished or cannot be listed.
pub(super) fn walk(top: impl AsFd, mut visit: impl FnMut(&Path, FileType)) {
    let mut folders = vec![PathBuf::from(".")];
    while let Some(folder) = folders.pop() {
        let Some(opened) = open(&top, &folder, OFlags::DIRECTORY) else { continue };
        for entry in Dir::read_from(&opened).into_iter().flatten().flatten() {
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name == "." || name == ".." {
                continue;
            }
            let kind = match entry.file_type() {
                FileType::Unknown => statat(&opened, name, AtFlags::SYMLINK_NOFOLLOW)
                    .map_or(FileType::Unknown, |it| FileType::from_raw_mode(it.st_mode)),
                kind => kind,
            };
            let path = folder.join(name);
            visit(&path, kind);
            folders.extend((kind == FileType::Directory).then_some(path));
        }
    }
}

/// Opens what is at `path` without leaving `top` or following a link.
pub(super) fn open(top: impl AsFd, path: &Path, flags: OFlags) -> Option<OwnedFd> {
    let (flags, resolve) = (flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, ResolveFlags::BENEATH);
    openat2(top, path, flags, Mode::empty(), resolve | ResolveFlags::NO_SYMLINKS).ok()
}
