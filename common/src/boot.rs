//! Telling one boot of the machine from another.

use std::{fs, io};

/// The kernel's random id of this boot.
pub fn id() -> io::Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().into())
}
