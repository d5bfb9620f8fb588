//! Keeps a recorder running, and gives it the spools and the followers.

use std::collections::VecDeque;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, chown};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use outgate_api::channel::{self, Receiver, Sender};
use outgate_api::journal::{Journal, OpenFlow};
use outgate_api::record::Entry;
use outgate_api::recorder::{FromRecorder, ToRecorder, Topics};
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
use crate::spools::Spools;

/// A handle on whichever recorder is running.
#[derive(Clone)]
pub(crate) struct Recorder {
    /// For the supervisor's own records.
    pub(crate) journal: Journal,
    pub(crate) spools: Arc<Spools>,
    pub(crate) status: watch::Receiver<Status>,
    requests: mpsc::Sender<Request>,
    heartbeat: Heartbeat,
}

/// What the recorder last said of the journal.
#[derive(Clone, Default)]
pub(crate) struct Status {
    is_running: bool,
    /// Why the journal cannot be written.
    error: Option<String>,
    pub(crate) records: u64,
    pub(crate) bytes: u64,
}

enum Request {
    /// The last part is told when the message is sent or, for a follower, acknowledged.
    Send(ToRecorder, Option<UnixStream>, oneshot::Sender<()>),
    Stop,
    /// Stops without draining the spools. The sender is dropped once no recorder touches them.
    Release(oneshot::Sender<()>),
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
    spools: Arc<Spools>,
    /// The present recorder has been given the spools before this one.
    next_spool: u64,
    status: watch::Sender<Status>,
    requests: mpsc::Receiver<Request>,
    heartbeat: Heartbeat,
}

impl Recorder {
    /// `first` has opened the journal, and is replaced whenever it dies or is stuck. This also returns
    /// the flows that the supervisor before us left open.
    pub(crate) async fn start(
        mut first: RecorderProcess,
        config: Arc<Config>,
        spools: Arc<Spools>,
        restarts: IntCounter,
    ) -> io::Result<(Self, Vec<(Entry, OpenFlow)>)> {
        let ((publish, status), (requests, queue)) =
            (watch::channel(Status::default()), mpsc::channel(MAX_QUEUED));
        let (file, socket) = spools.for_supervisor()?;
        let (journal, open_flows) = Journal::open(&file, socket)?;
        let recorder = Self { journal, spools, status, requests, heartbeat: Heartbeat::default() };
        let (spools, heartbeat) = (Arc::clone(&recorder.spools), recorder.heartbeat.clone());
        let mut task =
            Task { config, spools, next_spool: 0, status: publish, requests: queue, heartbeat };
        let first = task.introduce(&mut first).await.map(|()| first);
        tokio::spawn(task.run(first, restarts));
        Ok((recorder, open_flows))
    }

    /// Why the journal cannot be written, if it cannot.
    pub(crate) fn problem(&self) -> Option<String> {
        let Status { is_running, error, .. } = self.status.borrow().clone();
        if !is_running {
            return Some("the recorder is not running".into());
        }
        if self.heartbeat.is_late() {
            return Some("the recorder does not answer".into());
        }
        error.or_else(|| {
            (!self.journal.is_available()).then(|| "the recorder has fallen behind".into())
        })
    }

    /// A socket that carries each matching line from now on.
    pub(crate) async fn follower(
        &self,
        sandbox_id: Option<String>,
        topics: Topics,
    ) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        let message = ToRecorder::Follower { sandbox_id, topics };
        timeout(DEADLINE, self.send(message, Some(theirs))).await??;
        Ok(ours)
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

    /// Returns once the recorder has written and synced all that it can. The rest stays in the spools.
    pub(crate) async fn stop(&self) {
        let _ = self.journal.flush().await;
        self.journal.close();
        let _ = self.requests.send(Request::Stop).await;
        self.stopped().await;
        self.spools.remove_folder();
    }

    /// Returns once nothing here reads or writes any spool, so that another supervisor can.
    pub(crate) async fn release_spools(&self) {
        let (released, is_released) = oneshot::channel();
        let _ = self.requests.send(Request::Release(released)).await;
        let _ = is_released.await;
        self.journal.close();
    }

    /// Returns once the last recorder has synced its files and exited.
    pub(crate) async fn stopped(&self) {
        self.requests.closed().await;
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

    /// Returns once it has opened its first file.
    pub(crate) async fn open_journal(&mut self, config: &Config) -> io::Result<()> {
        let start =
            ToRecorder::Start { node: config.node.clone(), max_bytes: config.journal_bytes };
        self.send(&start, &[]).await?;
        match timeout(START_DEADLINE, self.replies.recv()).await?.map_err(io::Error::other)? {
            Some((FromRecorder::Ready, _)) => Ok(()),
            Some(_) | None => Err(io::Error::other("it has exited")),
        }
    }

    async fn send(
        &mut self,
        message: &ToRecorder,
        descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        timeout(DEADLINE, self.messages.send(message, descriptors)).await?.map_err(io::Error::other)
    }
}

impl Task {
    async fn run(mut self, first: io::Result<RecorderProcess>, count: IntCounter) {
        let (mut next, mut restarts) = (first, Restarts::new(LONGEST_PAUSE));
        loop {
            match next {
                Ok(mut recorder) => {
                    let error = match self.serve(&mut recorder).await {
                        Ok(released) => return self.finish(recorder, released).await,
                        Err(error) => error,
                    };
                    // Nothing is lost: what it did not write is still in the spools.
                    warn!(error = error_chain(&error), "replacing the recorder");
                    self.status.send_replace(Status::default());
                    recorder.process.kill().await;
                }
                Err(error) => error!(error = error_chain(&error), "cannot restart the recorder"),
            }
            restarts.pause().await;
            // The requests that were meant for the last recorder fail.
            if std::iter::from_fn(|| self.requests.try_recv().ok())
                .any(|it| matches!(it, Request::Stop | Request::Release(_)))
            {
                return;
            }
            count.inc();
            next = self.restart().await;
        }
    }

    async fn restart(&mut self) -> io::Result<RecorderProcess> {
        let mut recorder = RecorderProcess::spawn(&self.config)?;
        recorder.open_journal(&self.config).await?;
        self.introduce(&mut recorder).await.map(|()| recorder)
    }

    /// Gives a new recorder the spools.
    async fn introduce(&mut self, recorder: &mut RecorderProcess) -> io::Result<()> {
        self.next_spool = 0;
        self.send_spools(recorder).await?;
        self.heartbeat.reset();
        self.status.send_modify(|status| status.is_running = true);
        Ok(())
    }

    async fn send_spools(&mut self, recorder: &mut RecorderProcess) -> io::Result<()> {
        for (id, spool) in self.spools.since(self.next_spool) {
            let message = ToRecorder::Spool { id, open_slots: spool.open_slots };
            recorder.send(&message, &[spool.file.as_fd(), spool.socket.as_fd()]).await?;
            self.next_spool = id + 1;
        }
        Ok(())
    }

    /// Returns when it is told to stop, with the sender of a release. It fails when the recorder must
    /// be replaced.
    async fn serve(
        &mut self,
        recorder: &mut RecorderProcess,
    ) -> io::Result<Option<oneshot::Sender<()>>> {
        let (mut timer, mut followers) =
            (Heartbeat::timer(), VecDeque::<oneshot::Sender<()>>::new());
        loop {
            tokio::select! {
                reply = recorder.replies.recv() => {
                    if self.note(reply)? == FromRecorder::Following {
                        let _ = followers.pop_front().map(|follower| follower.send(()));
                    }
                }
                () = self.spools.added.notified() => self.send_spools(recorder).await?,
                request = self.requests.recv() => {
                    let (message, socket, done) = match request {
                        Some(Request::Send(message, socket, done)) => (message, socket, done),
                        Some(Request::Release(released)) => return Ok(Some(released)),
                        Some(Request::Stop) | None => return Ok(None),
                    };
                    let socket = Vec::from_iter(socket.as_ref().map(AsFd::as_fd));
                    // If it is stuck, this request fails, and the heartbeat decides the rest.
                    match (recorder.send(&message, &socket).await, message) {
                        (Ok(()), ToRecorder::Follower { .. }) => followers.push_back(done),
                        (Ok(()), _) => drop(done.send(())),
                        (Err(_), _) => {}
                    }
                }
                _ = timer.tick() => {
                    if !self.heartbeat.is_pending() {
                        let _ = recorder.send(&ToRecorder::Status, &[]).await;
                    }
                    self.heartbeat.miss()?;
                }
            }
        }
    }

    /// Lets the last recorder drain the spools, or else release them, and then sync and exit.
    async fn finish(
        &mut self,
        mut recorder: RecorderProcess,
        released: Option<oneshot::Sender<()>>,
    ) {
        if released.is_none() {
            let _ = self.send_spools(&mut recorder).await;
        } else if !matches!(
            timeout(RELEASE_DEADLINE, self.release(&mut recorder)).await,
            Ok(Ok(()))
        ) {
            return recorder.process.kill().await;
        }
        drop((released, recorder.messages));
        let finish = async {
            while self.note(recorder.replies.recv().await).is_ok() {}
            recorder.process.exited().await;
        };
        let _ = timeout(START_DEADLINE, finish).await;
        recorder.process.kill().await;
    }

    async fn release(&self, recorder: &mut RecorderProcess) -> io::Result<()> {
        recorder.send(&ToRecorder::Release, &[]).await?;
        while self.note(recorder.replies.recv().await)? != FromRecorder::Released {}
        Ok(())
    }

    /// Publishes a reply if it is a status, and forgets a spool that is drained.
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
                *status = Status { is_running: status.is_running, error, records, bytes }
            });
        }
        if let FromRecorder::Drained(id) = reply {
            self.spools.remove(id);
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
/// The control API waits meanwhile, and killing the recorder loses nothing.
const RELEASE_DEADLINE: Duration = Duration::from_millis(250);
const STATUS_PATIENCE: Duration = Duration::from_millis(200);
/// Well within the time after which new connections are refused for want of a recorder.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const MAX_REPLY_BYTES: usize = 64 << 10;
/// Further callers wait for room.
const MAX_QUEUED: usize = 64;
