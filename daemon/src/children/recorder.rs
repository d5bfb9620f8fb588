//! Keeps a recorder running, and connects writers and followers to it.

use std::collections::VecDeque;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, chown};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use outgate_api::channel::{self, Receiver, Sender};
use outgate_api::journal::Journal;
use outgate_api::recorder::{FromRecorder, ToRecorder};
use outgate_common::text::error_chain;
use prometheus::IntCounter;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;
use tracing::{error, warn};

use super::Role;
use super::heartbeat::Heartbeat;
use super::process::Process;
use super::restart::Restarts;
use crate::config::Config;

/// A handle on whichever recorder is running.
#[derive(Clone)]
pub(crate) struct Recorder {
    /// For the supervisor's own records.
    pub(crate) journal: Journal,
    pub(crate) status: watch::Receiver<Status>,
    requests: mpsc::Sender<Request>,
    heartbeat: Heartbeat,
}

/// What the recorder last said of the journal.
#[derive(Clone, Default)]
pub(crate) struct Status {
    /// Counts the recorders. It is `None` while none runs.
    pub(crate) serial: Option<u64>,
    /// Why the journal cannot be written.
    error: Option<String>,
    pub(crate) records: u64,
    pub(crate) bytes: u64,
}

enum Request {
    /// The last part is told when the message is sent or, for a follower, acknowledged.
    Send(ToRecorder, Option<UnixStream>, oneshot::Sender<()>),
    Stop,
}

/// One recorder.
pub(crate) struct RecorderProcess {
    process: Process,
    messages: Sender<ToRecorder>,
    replies: Receiver<FromRecorder>,
}

/// The task behind a [`Recorder`].
struct Task {
    config: Arc<Config>,
    journal: Journal,
    status: watch::Sender<Status>,
    requests: mpsc::Receiver<Request>,
    heartbeat: Heartbeat,
    started: u64,
}

impl Recorder {
    /// Returns once `first` has opened the journal. It is replaced whenever it dies or is stuck.
    pub(crate) async fn start(
        mut first: RecorderProcess,
        config: Arc<Config>,
        restarts: IntCounter,
    ) -> io::Result<Self> {
        let ((publish, status), (requests, queue)) =
            (watch::channel(Status::default()), mpsc::channel(MAX_QUEUED));
        let recorder =
            Self { journal: Journal::new(), status, requests, heartbeat: Heartbeat::default() };
        let (journal, heartbeat) = (recorder.journal.clone(), recorder.heartbeat.clone());
        let mut task =
            Task { config, journal, status: publish, requests: queue, heartbeat, started: 0 };
        task.open(&mut first).await?;
        tokio::spawn(task.run(first, restarts));
        Ok(recorder)
    }

    /// Why the journal cannot be written, if it cannot.
    pub(crate) fn problem(&self) -> Option<String> {
        let Status { serial, error, .. } = self.status.borrow().clone();
        if serial.is_none() {
            return Some("the recorder is not running".into());
        }
        if self.heartbeat.is_late() {
            return Some("the recorder does not answer".into());
        }
        error.or_else(|| {
            (!self.journal.is_available()).then(|| "the recorder has fallen behind".into())
        })
    }

    /// A socket for one `Journal`.
    pub(crate) async fn writer(&self) -> io::Result<OwnedFd> {
        self.connect(ToRecorder::Writer).await.map(Into::into)
    }

    /// A socket that carries each matching line from now on.
    pub(crate) async fn follower(
        &self,
        sandbox_id: Option<String>,
        denied_only: bool,
    ) -> io::Result<UnixStream> {
        self.connect(ToRecorder::Follower { sandbox_id, denied_only }).await
    }

    /// Asks for fresh figures, and settles for the last ones if none come soon.
    pub(crate) async fn fresh_status(&self) -> Status {
        let mut status = self.status.clone();
        // Questions that nobody reads would fill the socket.
        if !self.heartbeat.is_late() {
            status.mark_unchanged();
            let ask = async { (self.send(ToRecorder::Status, None).await, status.changed().await) };
            let _ = timeout(STATUS_PATIENCE, ask).await;
        }
        self.status.borrow().clone()
    }

    /// Returns once the recorder has written and synced all that it was sent.
    pub(crate) async fn stop(&self) {
        let _ = self.journal.flush().await;
        let _ = self.requests.send(Request::Stop).await;
        self.requests.closed().await;
    }

    async fn connect(&self, message: ToRecorder) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        timeout(DEADLINE, self.send(message, Some(theirs))).await??;
        Ok(ours)
    }

    async fn send(&self, message: ToRecorder, socket: Option<UnixStream>) -> io::Result<()> {
        let (done, is_done) = oneshot::channel();
        let _ = self.requests.send(Request::Send(message, socket, done)).await;
        is_done.await.map_err(|_| io::Error::other("it is not running"))
    }
}

impl RecorderProcess {
    /// The caller may do other work while the process loads.
    pub(crate) fn spawn(config: &Config) -> io::Result<Self> {
        let folder = config.state_dir.join("audit");
        prepare_journal(&folder, config.recorder_uid)?;
        let (process, socket) = Process::spawn(Role::Recorder, &folder, config)?;
        let (messages, replies) = channel::open(socket, MAX_REPLY_BYTES)?;
        Ok(Self { process, messages, replies })
    }

    async fn send(&mut self, message: &ToRecorder, socket: Option<&UnixStream>) -> io::Result<()> {
        let sockets = Vec::from_iter(socket.map(AsFd::as_fd));
        timeout(DEADLINE, self.messages.send(message, &sockets)).await?.map_err(io::Error::other)
    }
}

impl Task {
    async fn run(mut self, first: RecorderProcess, count: IntCounter) {
        let (mut next, mut restarts) = (io::Result::Ok(first), Restarts::new(LONGEST_PAUSE));
        loop {
            match next {
                Ok(mut recorder) => {
                    let Err(error) = self.serve(&mut recorder).await else {
                        drop(recorder.messages);
                        let _ = timeout(START_DEADLINE, recorder.process.exited()).await;
                        return recorder.process.kill().await;
                    };
                    // Nothing is lost: writers send what it did not acknowledge to its successor.
                    warn!(error = error_chain(&error), "replacing the recorder");
                    self.status.send_replace(Status::default());
                    recorder.process.kill().await;
                }
                Err(error) => error!(error = error_chain(&error), "cannot restart the recorder"),
            }
            restarts.pause().await;
            // The requests that were meant for the last recorder fail.
            if std::iter::from_fn(|| self.requests.try_recv().ok())
                .any(|it| matches!(it, Request::Stop))
            {
                return;
            }
            count.inc();
            next = self.restart().await;
        }
    }

    async fn restart(&mut self) -> io::Result<RecorderProcess> {
        let mut recorder = RecorderProcess::spawn(&self.config)?;
        self.open(&mut recorder).await.map(|()| recorder)
    }

    /// Has a new recorder open its first file, and connects the supervisor's journal to it.
    async fn open(&mut self, recorder: &mut RecorderProcess) -> io::Result<()> {
        let Config { node, journal_bytes, .. } = &*self.config;
        recorder
            .send(&ToRecorder::Start { node: node.clone(), max_bytes: *journal_bytes }, None)
            .await?;
        while !matches!(
            timeout(START_DEADLINE, self.receive(recorder)).await??,
            FromRecorder::Ready
        ) {}
        let (ours, theirs) = UnixStream::pair()?;
        recorder.send(&ToRecorder::Writer, Some(&theirs)).await?;
        self.journal.connect(ours.into());
        self.started += 1;
        self.heartbeat.reset();
        self.status.send_modify(|status| status.serial = Some(self.started));
        Ok(())
    }

    /// Returns when it is told to stop, and fails when the recorder must be replaced.
    async fn serve(&mut self, recorder: &mut RecorderProcess) -> io::Result<()> {
        let (mut timer, mut followers) =
            (Heartbeat::timer(), VecDeque::<oneshot::Sender<()>>::new());
        loop {
            tokio::select! {
                reply = recorder.replies.recv() => {
                    if self.note(reply)? == FromRecorder::Following {
                        let _ = followers.pop_front().map(|follower| follower.send(()));
                    }
                }
                request = self.requests.recv() => {
                    let Some(Request::Send(message, socket, done)) = request else { return Ok(()) };
                    // If it is stuck, this request fails, and the heartbeat decides the rest.
                    match (recorder.send(&message, socket.as_ref()).await, message) {
                        (Ok(()), ToRecorder::Follower { .. }) => followers.push_back(done),
                        (Ok(()), _) => drop(done.send(())),
                        (Err(_), _) => {}
                    }
                }
                _ = timer.tick() => {
                    if !self.heartbeat.is_pending() {
                        let _ = recorder.send(&ToRecorder::Status, None).await;
                    }
                    self.heartbeat.miss()?;
                }
            }
        }
    }

    async fn receive(&self, recorder: &mut RecorderProcess) -> io::Result<FromRecorder> {
        self.note(recorder.replies.recv().await)
    }

    /// Publishes a reply if it is a status.
    fn note(
        &self,
        reply: Result<Option<(FromRecorder, Vec<OwnedFd>)>, channel::Error>,
    ) -> io::Result<FromRecorder> {
        let (reply, _) =
            reply.map_err(io::Error::other)?.ok_or(io::Error::other("it has exited"))?;
        if let FromRecorder::Status { writable, error, records, bytes } = reply.clone() {
            let error = (!writable).then(|| error.unwrap_or_default());
            self.heartbeat.reset();
            self.status.send_modify(|status| {
                *status = Status { serial: status.serial, error, records, bytes }
            });
        }
        Ok(reply)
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
/// New connections wait while there is no recorder.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const MAX_REPLY_BYTES: usize = 64 << 10;
/// Further callers wait for room.
const MAX_QUEUED: usize = 64;
