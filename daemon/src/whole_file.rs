//! Reads a policy or the config, which someone may be rewriting.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use outgate_common::file::{open_regular, read_all};
use outgate_policy::MAX_FILE_BYTES;

/// Reads a whole file, unless someone has it open for writing: the first half of a policy may well
/// be a valid one, without its denials.
pub(crate) fn read(path: &Path) -> io::Result<Vec<u8>> {
    let file = open_regular(path)?;
    if is_being_written(&file) {
        return Err(io::Error::other("it is still being written"));
    }
    read_all(file, MAX_FILE_BYTES)
}

/// Asks for a read lease, which the kernel refuses while the file has a writer. While we hold it, a
/// new writer waits. File systems that have no leases say no.
#[allow(unsafe_code)]
pub(crate) fn is_being_written(file: &File) -> bool {
    const F_SETSIG: libc::c_int = 10;
    // SAFETY: neither command takes a pointer, and the descriptor is open.
    let leased = unsafe {
        // That writer would otherwise send us SIGIO, which kills; SIGURG is ignored.
        libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG) == 0
            && libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) == 0
    };
    let is_local =
        || rustix::fs::fstatfs(file).is_ok_and(|fs| fs.f_type != rustix::fs::NFS_SUPER_MAGIC);
    !leased && io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock && is_local()
}
