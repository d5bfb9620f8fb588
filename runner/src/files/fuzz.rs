//! The host's end of a transfer without a sandbox, for `fuzz/`.

use std::io;
use std::path::Path;

use super::Summary;
use super::mount::Copied;
use crate::{Error, Mount, User};

/// Copies what an archive holds into `folder`.
pub fn copy_out(archive: &[u8], folder: &Path, owner: User) -> Result<Summary, Error> {
    super::unpack(archive, Path::new("."), folder, owner)
}

/// Sends `folder` as a mount, lets the host work on it, and merges an archive back.
pub fn bring_back(
    archive: &[u8],
    folder: &Path,
    owner: User,
    meanwhile: impl FnOnce(),
) -> Result<Summary, Error> {
    let mount = Mount { source: folder.into(), destination: "/work".into(), writable: true };
    let (copied, _) = Copied::send(&mount, owner, io::sink())?;
    meanwhile();
    copied.bring_back(archive, &[])
}
