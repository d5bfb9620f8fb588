//! Starts this same binary as a child.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Stdio;

use tokio::process::{Child, Command};
use tracing::warn;

use super::Role;
use crate::config::Config;

/// Dropping it kills the child.
pub(crate) struct Process {
    pub(crate) id: u32,
    name: &'static str,
    child: Child,
}

impl Process {
    /// Also returns our end of the socket that is the child's standard input.
    pub(crate) fn spawn(role: Role, folder: &Path, config: &Config) -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = UnixStream::pair()?;
        let (uid, stdout) = match role {
            Role::Worker => (config.worker_uid, Stdio::null()),
            Role::Recorder => (config.recorder_uid, Stdio::null()),
            Role::Exporter(_) => (config.exporter_uid, Stdio::inherit()),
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
            .kill_on_drop(true)
            .spawn()?;
        let id = child.id().ok_or(io::Error::other("it has exited"))?;
        Ok((Self { id, name: role.name(), child }, ours.into()))
    }

    /// Waits for the child to exit by itself, and logs it if that is a failure.
    pub(crate) async fn exited(&mut self) {
        if let Some(status) = self.child.wait().await.ok().filter(|status| !status.success()) {
            warn!(process = self.name, %status, "a child process died");
        }
    }

    /// Returns once the child is dead, and its connections with it.
    pub(crate) async fn kill(mut self) {
        let _ = self.child.kill().await;
    }
}
