//! Starting this same binary as a child, and knowing when it has gone.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;

use tokio::process::Command;
use tokio::sync::{Notify, oneshot};
use tokio::task::JoinHandle;
use tracing::warn;

use super::Role;

/// Dropping it kills the child.
pub(crate) struct Process {
    pub(crate) id: u32,
    kill: oneshot::Sender<()>,
    reaper: JoinHandle<()>,
}

/// What every child is started with.
pub(crate) struct Launch<'a> {
    pub(crate) uid: u32,
    pub(crate) json_logs: bool,
    /// Notified when the child dies or has news.
    pub(crate) alarm: &'a Arc<Notify>,
}

impl Process {
    /// Returns our end of the socket that is the child's standard input.
    pub(crate) fn spawn(role: Role, folder: &Path, launch: &Launch) -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = UnixStream::pair()?;
        // By this path, an upgrade on disk cannot pair us with a child of another version.
        let mut child = Command::new("/proc/self/exe")
            .arg0("outgate")
            .arg(format!("__{}", role.name()))
            .env_clear()
            .env("OUTGATE_CHILD_UID", launch.uid.to_string())
            .env("OUTGATE_CHILD_JSON", launch.json_logs.to_string())
            .current_dir(folder)
            .stdin(OwnedFd::from(theirs))
            .stdout(if matches!(role, Role::Exporter(_)) {
                Stdio::inherit()
            } else {
                Stdio::null()
            })
            // Ctrl-C is for us to act on.
            .process_group(0)
            .spawn()?;
        let (name, id) = (role.name(), child.id().ok_or(io::Error::other("it has exited"))?);
        let (kill, killed) = oneshot::channel();
        let alarm = Arc::clone(launch.alarm);
        let reaper = tokio::spawn(async move {
            tokio::select! {
                status = child.wait() => {
                    if let Some(status) = status.ok().filter(|status| !status.success()) {
                        warn!(process = name, %status, "a child process died");
                    }
                    alarm.notify_one();
                }
                _ = killed => drop(child.kill().await),
            }
        });
        Ok((Self { id, kill, reaper }, ours.into()))
    }

    pub(crate) fn is_alive(&self) -> bool {
        !self.kill.is_closed()
    }

    /// Waits for the child to exit by itself.
    pub(crate) async fn exited(&mut self) {
        self.kill.closed().await;
    }

    /// Returns once the child is dead, and its connections with it.
    pub(crate) async fn kill(self) {
        drop(self.kill);
        let _ = self.reaper.await;
    }
}
