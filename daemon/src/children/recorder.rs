//! The line to the recorder.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, chown};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use outgate_api::channel::{self, Sender};
use outgate_api::recorder::{FromRecorder, ToRecorder};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use super::heartbeat::Heartbeat;
use super::process::Process;
use super::{Launch, Role};
use crate::config::Config;

pub(crate) struct Recorder {
    process: Process,
    messages: Sender<ToRecorder>,
    /// `Ready`, and then each `Following`.
    acknowledgements: mpsc::Receiver<()>,
    status: watch::Receiver<JournalStatus>,
    pub(crate) heartbeat: Heartbeat,
}

/// What the recorder last said of the journal.
#[derive(Clone, Default)]
pub(crate) struct JournalStatus {
    /// Why it cannot be written.
    pub(crate) error: Option<String>,
    pub(crate) records: u64,
    pub(crate) bytes: u64,
}

impl Recorder {
    /// The caller may do other work before it waits for [`Self::start`].
    pub(crate) fn spawn(config: &Config, launch: &Launch) -> io::Result<Self> {
        let folder = config.state_dir.join("audit");
        prepare_journal(&folder, launch.uid)?;
        let (process, socket) = Process::spawn(Role::Recorder, &folder, launch)?;
        let (messages, mut replies) = channel::open(socket, MAX_REPLY_BYTES)?;
        let (acknowledge, acknowledgements) = mpsc::channel(1);
        let (publish, status) = watch::channel(JournalStatus::default());
        let alarm = Arc::clone(launch.alarm);
        let heartbeat = Heartbeat::default();
        let heard = heartbeat.clone();
        tokio::spawn(async move {
            while let Ok(Some((reply, _))) = replies.recv().await {
                match reply {
                    FromRecorder::Ready | FromRecorder::Following => drop(acknowledge.try_send(())),
                    FromRecorder::Status { writable, error, records, bytes } => {
                        let error = (!writable).then(|| error.unwrap_or_default());
                        heard.answered();
                        publish.send_replace(JournalStatus { error, records, bytes });
                        alarm.notify_one();
                    }
                }
            }
        });
        Ok(Self { process, messages, acknowledgements, status, heartbeat })
    }

    /// Returns once the first file is open.
    pub(crate) async fn start(&mut self, config: &Config) -> io::Result<()> {
        let start =
            ToRecorder::Start { node: config.node.clone(), max_bytes: config.journal_bytes };
        self.messages.send(&start, &[]).await.map_err(io::Error::other)?;
        self.acknowledged(START_DEADLINE).await
    }

    /// A socket for one `Journal`.
    pub(crate) async fn writer(&mut self) -> io::Result<OwnedFd> {
        self.connect(&ToRecorder::Writer).await.map(Into::into)
    }

    /// A socket that carries each matching line from now on.
    pub(crate) async fn follower(
        &mut self,
        sandbox_id: Option<String>,
        denied_only: bool,
    ) -> io::Result<UnixStream> {
        // One that came too late must not pass for this one's.
        let _ = self.acknowledgements.try_recv();
        let socket = self.connect(&ToRecorder::Follower { sandbox_id, denied_only }).await?;
        self.acknowledged(DEADLINE).await?;
        Ok(socket)
    }

    pub(crate) fn status(&self) -> JournalStatus {
        self.status.borrow().clone()
    }

    /// Asks for fresh figures, and settles for the last ones if none come.
    pub(crate) async fn refresh(&mut self) -> JournalStatus {
        // Questions that nobody reads would fill the socket.
        if self.heartbeat.is_faint() {
            return self.status();
        }
        self.status.mark_unchanged();
        let ask = async {
            (self.messages.send(&ToRecorder::Status, &[]).await, self.status.changed().await)
        };
        let _ = timeout(STATUS_PATIENCE, ask).await;
        self.status()
    }

    /// Asks for a sign of life, without waiting for it.
    pub(crate) async fn probe(&mut self) {
        if self.heartbeat.probe() {
            let _ = timeout(STATUS_PATIENCE, self.messages.send(&ToRecorder::Status, &[])).await;
        }
    }

    pub(crate) fn is_alive(&self) -> bool {
        self.process.is_alive()
    }

    /// Lets it write and sync what it has been sent.
    pub(crate) async fn stop(mut self) {
        drop(self.messages);
        let _ = timeout(START_DEADLINE, self.process.exited()).await;
        self.process.kill().await;
    }

    async fn connect(&mut self, message: &ToRecorder) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        timeout(DEADLINE, self.messages.send(message, &[theirs.as_fd()]))
            .await?
            .map_err(io::Error::other)?;
        Ok(ours)
    }

    async fn acknowledged(&mut self, deadline: Duration) -> io::Result<()> {
        timeout(deadline, self.acknowledgements.recv())
            .await?
            .ok_or(io::Error::other("it has exited"))
    }
}

/// The folder is the recorder's. Its group is the operator's to choose, and new files take it, so
/// that a shipper can read them.
pub(crate) fn prepare_journal(folder: &Path, uid: u32) -> io::Result<()> {
    if !folder.is_dir() {
        folder.parent().map_or(Ok(()), fs::create_dir_all)?;
        DirBuilder::new().recursive(true).mode(0o750).create(folder)?;
        fs::set_permissions(folder, fs::Permissions::from_mode(0o2750))?;
    }
    chown(folder, Some(uid), None)
}

const DEADLINE: Duration = Duration::from_secs(2);
const START_DEADLINE: Duration = Duration::from_secs(10);
const STATUS_PATIENCE: Duration = Duration::from_millis(200);
const MAX_REPLY_BYTES: usize = 64 << 10;
