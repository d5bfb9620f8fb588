//! Finds and runs the programs that runtimes need.

use std::path::PathBuf;
use std::process::{Command, Output};
use std::{env, io};

use rustix::fs::{Access, access};

use crate::error::Error;
use crate::sys;

pub(crate) fn find_on_path(name: &str) -> Option<PathBuf> {
    find_in(name, [])
}

/// Looks for `program` on `PATH` and among the system's tools. Debian has it in `package`.
pub(crate) fn find(program: &'static str, package: &'static str) -> Result<PathBuf, Error> {
    find_in(program, ["/usr/sbin", "/sbin"]).ok_or(Error::NoTool { program, package })
}

/// Runs `command` to its end, or to ours, and gives its output.
pub(crate) fn run(command: &mut Command) -> io::Result<Vec<u8>> {
    sys::die_with_thread(command);
    let Output { status, stdout, stderr } = command.output()?;
    if status.success() {
        return Ok(stdout);
    }
    let said = String::from_utf8_lossy(&stderr);
    let program = command.get_program().display();
    Err(io::Error::other(format!("{program} failed ({status}): {}", said.trim().escape_debug())))
}

fn find_in<const N: usize>(name: &str, others: [&str; N]) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_else(|| "/usr/sbin:/usr/bin:/sbin:/bin".into());
    env::split_paths(&path)
        .chain(others.map(PathBuf::from))
        // We are root: never run what happens to lie in the current folder.
        .filter(|folder| folder.is_absolute())
        .map(|folder| folder.join(name))
        .find(|program| program.is_file() && access(program, Access::EXEC_OK).is_ok())
}
