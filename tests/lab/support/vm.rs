//! Guests under QEMU.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::Path;

use super::{Lab, Result};

/// Makes the lab use the cache of disks that all tests share, so that the default root is built once.
pub(crate) fn share_vm_cache(lab: &Lab) -> Result<()> {
    let (shared, link) = (Path::new(env!("CARGO_TARGET_TMPDIR")).join("vm"), lab.path("state/vm"));
    fs::create_dir_all(&shared)?;
    fs::create_dir_all(lab.path("state"))?;
    match symlink(shared, link) {
        // A test may ask again, and from several threads at once.
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        linked => Ok(linked?),
    }
}
