//! The recorder process: the only writer of its stream.

mod chain;
mod files;
mod follower;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod last_line;
mod leases;
mod retention;
mod spool;
mod stream;
mod sync_thread;

use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use outgate_api::channel::{self, Receiver, Sender};
use outgate_api::recorder::{FromRecorder, ToRecorder};
use tokio::sync::watch;
use tokio::task::{JoinError, JoinSet, LocalSet};
use tokio::time::{Instant, sleep_until, timeout};

use self::spool::SpoolTask;
use self::stream::Stream;

/// How often a journal that cannot be written is tried again.
const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// How long writers, and then followers, may delay the exit.
const DRAIN_DEADLINE: Duration = Duration::from_secs(2);

/// The supervisor's messages hold a name at most.
const MAX_CONTROL_BYTES: usize = 64 << 10;

/// Writes a new stream into `dir`, as the supervisor directs over `control`, until that closes.
///
/// It blocks, starts one helper thread, and opens nothing outside `dir`.
pub fn record(dir: &Path, control: OwnedFd) -> Result<(), Error> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::Start)?;
    LocalSet::new().block_on(&runtime, async {
        let (replies, mut requests) =
            channel::open(control, MAX_CONTROL_BYTES).map_err(Error::Start)?;
        let stream = match requests.recv().await.map_err(Error::Control)? {
            Some((ToRecorder::Start { node, max_bytes }, _)) => Stream::new(dir, &node, max_bytes)?,
            Some(_) => return Err(Error::Protocol("the first message is not `start`")),
            None => return Ok(()),
        };
        let mut recorder = Recorder {
            stream: Rc::new(RefCell::new(stream)),
            replies,
            spools: JoinSet::new(),
            followers: JoinSet::new(),
            stopping: watch::Sender::new(false),
        };
        let served = recorder.serve(requests).await;
        let drained = recorder.drain().await;
        served.and(drained)
    })
}

/// Why the recorder stopped.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// It lacks a descriptor, a thread or randomness.
    #[error("cannot start the recorder")]
    Start(#[source] io::Error),
    /// The stream's first file could not be made.
    #[error("cannot create a journal file in {}", dir.display())]
    Create {
        /// The journal's folder.
        dir: PathBuf,
        /// The cause.
        source: io::Error,
    },
    /// The journal was still unwritable at the end.
    #[error("cannot write the journal; the last records wait in their spool for the next gateway")]
    Unwritten(#[source] io::Error),
    /// A spool that the supervisor sent cannot be used.
    #[error("cannot read a spool")]
    Spool(#[source] io::Error),
    /// The supervisor's socket failed.
    #[error("cannot hear the supervisor")]
    Control(#[source] channel::Error),
    /// The supervisor said something out of turn.
    #[error("the supervisor broke the protocol: {0}")]
    Protocol(&'static str),
}

struct Recorder {
    stream: Rc<RefCell<Stream>>,
    replies: Sender<FromRecorder>,
    /// Each ends with its id, if it is drained.
    spools: JoinSet<Option<u64>>,
    followers: JoinSet<()>,
    stopping: watch::Sender<bool>,
}

impl Recorder {
    async fn serve(&mut self, mut requests: Receiver<ToRecorder>) -> Result<(), Error> {
        let mut health = self.stream.borrow().watch_health();
        let mut next_retry = Instant::now();
        self.reply(FromRecorder::Ready).await;
        loop {
            let failing = !health.borrow().is_writable;
            tokio::select! {
                request = requests.recv() => match request.map_err(Error::Control)? {
                    Some((request, descriptors)) => self.handle(request, descriptors).await?,
                    None => return Ok(()),
                },
                _ = health.changed() => {
                    next_retry = Instant::now() + RETRY_PAUSE;
                    self.report().await;
                }
                () = sleep_until(next_retry), if failing => {
                    next_retry = Instant::now() + RETRY_PAUSE;
                    self.stream.borrow_mut().write();
                }
                Some(ended) = self.spools.join_next() => self.report_spool(ended).await,
                Some(_) = self.followers.join_next() => {}
            }
        }
    }

    async fn handle(
        &mut self,
        request: ToRecorder,
        descriptors: Vec<OwnedFd>,
    ) -> Result<(), Error> {
        match request {
            ToRecorder::Start { .. } => return Err(Error::Protocol("a second `start`")),
            ToRecorder::Spool { id, open_slots } => {
                let (stream, stopping) = (Rc::clone(&self.stream), self.stopping.subscribe());
                let task = SpoolTask::new(exactly(descriptors)?, stream, stopping);
                let task = task.map_err(Error::Spool)?;
                self.spools.spawn_local(async move { task.run(open_slots).await.map(|()| id) });
            }
            ToRecorder::Follower { sandbox_id, topics } => {
                let [descriptor] = exactly(descriptors)?;
                let feed = self.stream.borrow_mut().followers.add(sandbox_id, topics);
                self.followers.spawn_local(follower::serve(descriptor, feed));
                self.reply(FromRecorder::Following).await;
            }
            ToRecorder::Release => {
                // To a spool this is as if we were killed, which it is made to bear.
                self.spools.shutdown().await;
                self.stream.borrow_mut().discard_unwritten();
                self.reply(FromRecorder::Released).await;
            }
            ToRecorder::Status => {
                self.stream.borrow().publish_health();
                self.report().await;
            }
        }
        Ok(())
    }

    async fn report(&mut self) {
        let status = self.stream.borrow().status();
        self.reply(status).await;
    }

    async fn reply(&mut self, reply: FromRecorder) {
        // A supervisor that is gone may have left requests to read; their end stops us.
        if let Err(error) = self.replies.send(&reply, &[]).await {
            tracing::debug!(%error, "cannot answer the supervisor");
        }
    }

    async fn report_spool(&mut self, ended: Result<Option<u64>, JoinError>) {
        if let Ok(Some(id)) = ended {
            self.reply(FromRecorder::Drained(id)).await;
        }
    }

    /// What is not written in time stays in its spool, for the next gateway.
    async fn drain(mut self) -> Result<(), Error> {
        self.stream.borrow_mut().write();
        self.stopping.send_replace(true);
        let spools = async {
            while let Some(ended) = self.spools.join_next().await {
                self.report_spool(ended).await;
            }
        };
        let _ = timeout(DRAIN_DEADLINE, spools).await;
        self.spools.shutdown().await;
        self.stream.borrow_mut().followers.end_all();
        let _ = timeout(DRAIN_DEADLINE, self.followers.join_all()).await;
        self.stream.borrow_mut().take_fault().map_or(Ok(()), |error| Err(Error::Unwritten(error)))
    }
}

fn exactly<const N: usize>(descriptors: Vec<OwnedFd>) -> Result<[OwnedFd; N], Error> {
    descriptors.try_into().map_err(|_| Error::Protocol("the wrong number of descriptors"))
}
