//! Unpacks the parts of a guest's kernel.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::process::Command;

use rustix::fs::{MemfdFlags, memfd_create};

use crate::Error;
use crate::error::During;
use crate::programs::{find, run};

/// Unpacks `bytes` if they are compressed in one of the ways that kernels and modules are.
pub(super) fn unpack(bytes: Vec<u8>) -> Result<Vec<u8>, Error> {
    let Some((_, program, package)) = PACKERS.iter().find(|it| bytes.starts_with(it.0)) else {
        return Ok(bytes);
    };
    let mut command = Command::new(find(program, package)?);
    in_memory(&bytes)
        .and_then(|input| run(command.arg("-dc").stdin(input)))
        .during("unpack a part of the guest's kernel")
}

/// A file that holds `bytes` and has no name.
pub(super) fn in_memory(bytes: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create("outgate", MemfdFlags::CLOEXEC)?);
    file.write_all(bytes)?;
    file.rewind()?;
    Ok(file)
}

/// How a stream begins, the program that unpacks it, and that program's package.
const PACKERS: [(&[u8], &str, &str); 4] = [
    (b"\x1f\x8b", "gzip", "gzip"),
    (b"\x02\x21\x4c\x18", "lz4", "lz4"),
    (b"\xfd7zXZ\0", "xz", "xz-utils"),
    (b"\x28\xb5\x2f\xfd", "zstd", "zstd"),
];
