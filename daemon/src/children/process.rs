//! Starts this same binary as a child.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{ExitStatus, Stdio};

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};
use tracing::warn;

use super::Role;
use crate::config::Config;

/// Dropping it kills the process.
pub(crate) struct Process {
    name: &'static str,
    /// Readable once the process has ended. It is absent once another supervisor has it.
    pidfd: Option<pipe::Receiver>,
    /// Absent if an earlier supervisor started it.
    child: Option<Child>,
}

impl Process {
    /// Also returns our end of the socket that is the child's standard input.
    pub(crate) fn spawn(role: Role, folder: &Path, config: &Config) -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = UnixStream::pair()?;
        let (uid, stdout) = match role {
            Role::Worker => (config.worker_uid, Stdio::null()),
            Role::Recorder | Role::Reader => (config.recorder_uid, Stdio::null()),
            Role::Exporter(_) => (config.exporter_uid, Stdio::inherit()),
            Role::Server => return Err(io::Error::other("only `outgate serve` starts a server")),
        };
        // By this path, an upgrade on disk cannot pair us with a child of another version.
        let child = Command::new("/proc/self/exe")
            .arg0("outgate")
            .arg(format!("__{}", role.name()))
            .env_clear()
            .env("OUTGATE_CHILD_UID", uid.to_string())
            .env("OUTGATE_CHILD_JSON", config.json_logs.to_string())
            .current_dir(folder)
            .stdin(OwnedFd::from(theirs))
            .stdout(stdout)
            // Ctrl-C is for us to act on.
            .process_group(0)
            .spawn()?;
        let pid = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        let pidfd = pidfd_open(pid.ok_or(io::Error::other("it has exited"))?, PidfdFlags::empty())?;
        let mut process = Self::take_over(role, pidfd)?;
        process.child = Some(child);
        Ok((process, ours.into()))
    }

    pub(crate) fn take_over(role: Role, pidfd: OwnedFd) -> io::Result<Self> {
        let pidfd = Some(pipe::Receiver::from_owned_fd_unchecked(pidfd)?);
        Ok(Self { name: role.name(), pidfd, child: None })
    }

    /// Leaves the process running, and returns its pidfd.
    pub(crate) fn hand_over(mut self) -> io::Result<OwnedFd> {
        self.pidfd.take().ok_or(ErrorKind::NotFound)?.into_nonblocking_fd()
    }

    /// Leaves the process to end by itself. The future resolves when it has.
    pub(crate) fn let_go(mut self) -> io::Result<impl Future<Output = ()>> {
        let (pidfd, child) = (self.pidfd.take().ok_or(ErrorKind::NotFound)?, self.child.take());
        Ok(async move { drop((pidfd.readable().await, child)) })
    }

    /// Its id, if it is our child and still runs.
    pub(crate) fn id(&self) -> Option<u32> {
        self.child.as_ref()?.id()
    }

    /// Waits for the process to exit by itself, and logs it if that is a failure.
    pub(crate) async fn exited(&mut self) {
        if let Some(status) = self.wait().await.filter(|status| !status.success()) {
            warn!(process = self.name, %status, "a child process died");
        }
    }

    /// Returns once the process is dead, and its connections with it.
    pub(crate) async fn kill(mut self) {
        self.send_kill();
        self.wait().await;
    }

    async fn wait(&mut self) -> Option<ExitStatus> {
        match &mut self.child {
            Some(child) => child.wait().await.ok(),
            None => self.pidfd.as_ref()?.readable().await.ok().and(None),
        }
    }

    fn send_kill(&self) {
        // It fails only if the process has ended.
        let _ = self.pidfd.as_ref().map(|pidfd| pidfd_send_signal(pidfd, Signal::KILL));
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.send_kill();
    }
}
