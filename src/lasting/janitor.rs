//! A process that sleeps while a keeper lives, and sweeps up if it is killed.
//!
//! The kernel ends the sandbox by itself. What it leaves is folders and empty cgroups.

use std::env;
use std::io::{self, stdin};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitCode, Stdio};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use super::home;

/// Dropping it dismisses the janitor.
pub(super) struct Janitor(Child);

impl Janitor {
    pub(super) fn hire(runtime_dir: &Path) -> io::Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("outgate").arg(ROLE).arg(runtime_dir).process_group(0);
        command.stdin(pidfd_open(getpid(), PidfdFlags::empty())?);
        command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().map(Self)
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Is the janitor, if a keeper started this process as one.
pub(crate) fn run_as_janitor() -> Option<anyhow::Result<ExitCode>> {
    let mut arguments = env::args_os().skip(1);
    let runtime_dir = arguments.next().filter(|role| role == ROLE).and(arguments.next())?;
    Some(sweep_after_keeper(runtime_dir.as_ref()))
}

fn sweep_after_keeper(runtime_dir: &Path) -> anyhow::Result<ExitCode> {
    rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&stdin(), PollFlags::IN)], None))?;
    drop(home::sweep(runtime_dir)?);
    outgate_runner::sweep(runtime_dir)?;
    Ok(ExitCode::SUCCESS)
}

const ROLE: &str = "__janitor";
