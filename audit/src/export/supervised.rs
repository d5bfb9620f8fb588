//! An exporter as a child of the daemon, which reports its progress on a socket.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process;
use std::time::Duration;

use outgate_api::exporter::{FOLDER, Progress};
use rustix::event::{PollFd, PollFlags, poll};
use serde_json::json;

use super::{ExportError, ExportTarget, Exporter, ProgressHandler};

/// Exports the journal in the working folder, until the supervisor closes its half of `socket`.
pub fn export_supervised(
    name: &str,
    target: ExportTarget,
    socket: OwnedFd,
) -> Result<(), ExportError> {
    let exporter = Exporter::open(Path::new("."), Path::new(FOLDER), name, target)?;
    exporter.run(true, &mut ProgressSocket { socket: socket.into(), told: None })
}

struct ProgressSocket {
    socket: UnixStream,
    told: Option<Progress>,
}

impl ProgressHandler for ProgressSocket {
    fn report(&mut self, progress: &Progress) {
        let is_news = self.told.replace(*progress) != Some(*progress);
        if is_news && self.socket.write_all(format!("{}\n", json!(progress)).as_bytes()).is_err() {
            // It is dead, and its successor's exporter needs the cursor.
            process::exit(0);
        }
    }

    /// The supervisor asks us to finish by closing its half of the socket.
    fn pause(&mut self, span: Duration) -> bool {
        let polls = &mut [PollFd::new(&self.socket, PollFlags::IN)];
        !poll(polls, Some(&span.try_into().unwrap_or_default())).is_ok_and(|ready| ready > 0)
    }

    fn patience(&self) -> Option<Duration> {
        None
    }
}
