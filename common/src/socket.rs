//! Unix sockets in folders. They are reached through the folder's descriptor, because a socket's
//! address has room for only 107 bytes.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::net::UnixStream;
use std::path::Path;

use tokio::net::UnixListener;

/// Listens at `path`, for this user and for `group`. The socket takes its name only once it has its
/// mode, whatever the umask, and replaces one that was left there.
pub fn listen(path: &Path, group: Option<u32>) -> io::Result<UnixListener> {
    let private = tempfile::tempdir_in(path.parent().unwrap_or(path))?;
    fs::set_permissions(private.path(), Permissions::from_mode(0o700))?;
    let folder = File::open(private.path())?;
    let draft = within(&folder, "s");
    let listener = UnixListener::bind(&draft)?;
    set_group(draft.as_ref(), group)?;
    fs::rename(&draft, path).map(|()| listener)
}

/// Opens the socket at `path` to `group`, or to none.
pub fn set_group(path: &Path, group: Option<u32>) -> io::Result<()> {
    chown(path, None, group)?;
    fs::set_permissions(path, Permissions::from_mode(if group.is_some() { 0o660 } else { 0o600 }))
}

/// Opens the socket at `path` to everyone, for a server that checks who is calling.
pub fn open_to_all(path: &Path) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(0o666))
}

/// Connects to the socket `name` in `folder`.
pub fn connect(folder: &Path, name: &str) -> io::Result<UnixStream> {
    UnixStream::connect(within(&File::open(folder)?, name))
}

/// Whether an error of connecting means that nobody listens there.
pub fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused)
}

fn within(folder: &File, name: &str) -> String {
    format!("/proc/self/fd/{}/{name}", folder.as_raw_fd())
}
