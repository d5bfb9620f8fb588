//! A walk through a mount, whose contents may be hostile and may change meanwhile.

use std::ffi::CStr;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, openat, statat};
use rustix::io::Errno;

/// What is called with the folder, the name and the type of each entry.
type Visit<'a> = dyn FnMut(BorrowedFd, &CStr, FileType) -> io::Result<()> + 'a;

/// Visits everything below `top`, and follows no link. It goes on after an error, and returns the
/// first. What has vanished, and a folder that root may not enter, is no error.
pub(crate) fn walk(top: BorrowedFd, visit: &mut Visit) -> io::Result<()> {
    descend(top, c".", MAX_DEPTH, visit)
}

/// A descriptor that can only tell what has this name, or `None` if it has vanished.
pub(crate) fn handle(folder: BorrowedFd, name: &CStr) -> io::Result<Option<OwnedFd>> {
    open(folder, name, OFlags::PATH)
}

fn descend(parent: BorrowedFd, name: &CStr, levels: usize, visit: &mut Visit) -> io::Result<()> {
    let Some(folder) = open(parent, name, OFlags::DIRECTORY)? else { return Ok(()) };
    let too_deep =
        || io::Error::other(format!("folders are nested over {MAX_DEPTH} deep, at {name:?}"));
    let (levels, mut entries, mut outcome) =
        (levels.checked_sub(1).ok_or_else(too_deep)?, Dir::new(folder)?, Ok(()));
    while let Some(entry) = entries.read() {
        let (entry, folder) = (entry?, entries.fd()?);
        let name = entry.file_name();
        let kind = match entry.file_type() {
            _ if [c".", c".."].contains(&name) => continue,
            FileType::Unknown => statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)
                .map_or(FileType::Unknown, |it| FileType::from_raw_mode(it.st_mode)),
            kind => kind,
        };
        outcome = outcome.and(visit(folder, name, kind));
        if kind == FileType::Directory {
            outcome = outcome.and(descend(folder, name, levels, visit));
        }
    }
    outcome
}

fn open(folder: BorrowedFd, name: &CStr, flags: OFlags) -> io::Result<Option<OwnedFd>> {
    match openat(folder, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::ACCESS) => Ok(None),
        opened => Ok(Some(opened?)),
    }
}

/// Each level holds a descriptor.
const MAX_DEPTH: usize = 256;
