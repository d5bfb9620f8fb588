//! Killing and stopping the gateway's processes.

use outgate_lab::Process;
use rustix::process::Signal;

use super::{Result, wait_until};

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
