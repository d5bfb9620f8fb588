//! The programs that a guest is made with.

use std::env;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::PathBuf;
use std::process::{Command, Output};

use rustix::fs::{Access, MemfdFlags, access, memfd_create};

use super::sys;
use crate::Error;
use crate::error::During;

/// Looks for `program` on `PATH` and among the system's tools. Debian has it in `package`.
pub(super) fn find(program: &'static str, package: &'static str) -> Result<PathBuf, Error> {
    let path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    env::split_paths(&path)
        .chain(["/usr/sbin", "/sbin"].map(PathBuf::from))
        // We are root: never run what happens to lie in the current folder.
        .filter(|folder| folder.is_absolute())
        .map(|folder| folder.join(program))
        .find(|program| program.is_file() && access(program, Access::EXEC_OK).is_ok())
        .ok_or(Error::NoTool { program, package })
}

/// Runs `command` to its end, or to ours, and gives its output.
pub(super) fn run(command: &mut Command) -> io::Result<Vec<u8>> {
    sys::die_with_thread(command);
    let Output { status, stdout, stderr } = command.output()?;
    if status.success() {
        return Ok(stdout);
    }
    let said = String::from_utf8_lossy(&stderr);
    let program = command.get_program().display();
    Err(io::Error::other(format!("{program} failed ({status}): {}", said.trim().escape_debug())))
}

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
