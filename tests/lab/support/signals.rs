//! Killing and stopping the gateway's processes.

use std::fs::{self, DirEntry};

use outgate_lab::Process;
use rustix::process::Signal;

use super::{Context, Result, wait_until};

/// Kills a supervisor and its children so that none can act on another's death.
pub(crate) fn kill_all(supervisor: Process) -> Result<()> {
    stop(supervisor)?;
    let mut all = supervisor.children();
    all.iter().copied().try_for_each(stop)?;
    all.push(supervisor);
    kill(&all)
}

pub(crate) fn kill(processes: &[Process]) -> Result<()> {
    processes.iter().try_for_each(|process| process.signal(Signal::KILL))?;
    Ok(wait_until("they die", || !processes.iter().any(|process| process.is_alive()))?)
}

pub(crate) fn stop(process: Process) -> Result<()> {
    process.signal(Signal::STOP)?;
    let is_stopped = || process.status("State").is_some_and(|it| it.starts_with('T'));
    Ok(wait_until("it stop", || is_stopped() || !process.is_alive())?)
}

/// One thread of a process, which stands still until this is dropped.
pub(crate) struct StoppedThread(libc::pid_t);

impl StoppedThread {
    pub(crate) fn stop(process: Process, name: &str) -> Result<Self> {
        let is_named = |task: &DirEntry| {
            fs::read_to_string(task.path().join("comm")).is_ok_and(|it| it.trim() == name)
        };
        let task = fs::read_dir(format!("/proc/{}/task", process.0))?.flatten().find(is_named);
        let id: u32 = task.context("no such thread")?.file_name().to_string_lossy().parse()?;
        let thread = Self(id.try_into()?);
        anyhow::ensure!(thread.ask(libc::PTRACE_SEIZE) && thread.ask(libc::PTRACE_INTERRUPT));
        wait_until("it stop", || {
            Process(id).status("State").is_some_and(|it| it.starts_with('t'))
        })?;
        Ok(thread)
    }

    #[allow(unsafe_code)]
    fn ask(&self, request: libc::c_uint) -> bool {
        // SAFETY: none of our requests reads or writes through the two pointers.
        unsafe { libc::ptrace(request, self.0, 0_usize, 0_usize) == 0 }
    }
}

impl Drop for StoppedThread {
    fn drop(&mut self) {
        self.ask(libc::PTRACE_DETACH);
    }
}
