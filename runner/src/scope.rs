//! A transient scope of systemd, whose cgroup is delegated to us.
//!
//! systemd owns every other cgroup of its machine: it switches off controllers that no unit uses,
//! and under version 1 moves processes back to their units.

use std::fs;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use crate::programs::find_on_path;

/// Whether systemd is process 1, and the cgroups that we see are the ones that it manages.
pub fn is_under_systemd() -> bool {
    let is_init = |list: String| list.lines().any(|line| line.ends_with(":/init.scope"));
    Path::new("/run/systemd/system").is_dir()
        && fs::read_to_string("/proc/1/cgroup").is_ok_and(is_init)
}

/// A scope lasts while it has a process, so it holds a `cat` that ends when we do. That leaves us in
/// our caller's cgroup, and the sandbox's own readable after its last process has gone.
pub(crate) struct Scope(Child);

impl Scope {
    /// The cgroup of the scope `name`, from the top of a hierarchy.
    pub(crate) fn path(name: &str) -> String {
        format!("{SLICE}/{name}.scope")
    }

    /// Returns once systemd has made the cgroup.
    pub(crate) fn start(name: &str) -> io::Result<Self> {
        let program = |name| find_on_path(name).unwrap_or(Path::new("/usr/bin").join(name));
        let mut command = Command::new(program("systemd-run"));
        command.args(["--scope", "--quiet", "--collect", "--description=Outgate sandbox"]);
        command.args([format!("--unit={name}.scope"), format!("--slice={SLICE}")]);
        command.args(PROPERTIES.map(|property| format!("--property={property}")));
        command.arg(program("cat")).env_clear().current_dir("/").process_group(0);
        let (greeting, mut stdin) = io::pipe()?;
        stdin.write_all(b".")?;
        command.stdin(greeting).stdout(Stdio::piped()).stderr(Stdio::piped());
        let missing = |error| io::Error::other(format!("systemd-run does not start: {error}"));
        let mut child = command.spawn().map_err(missing)?;
        child.stdin = Some(OwnedFd::from(stdin).into());

        // `cat` runs only in a scope that is ready.
        if child.stdout.as_mut().is_some_and(|echo| echo.read_exact(&mut [0]).is_ok()) {
            return Ok(Self(child));
        }
        let said = child.wait_with_output()?.stderr;
        let said = String::from_utf8_lossy(&said).trim().replace(char::is_control, " ");
        Err(io::Error::other(format!("systemd-run said: {said}")))
    }

    pub(crate) fn pid(&self) -> u32 {
        self.0.id()
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

const SLICE: &str = "system.slice";
const PROPERTIES: [&str; 3] = [
    "Delegate=yes",
    // The default would cap `--pids`.
    "TasksMax=infinity",
    // At shutdown we end the sandbox ourselves, after copying its files back.
    "DefaultDependencies=no",
];
