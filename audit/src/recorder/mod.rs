//! The recorder process: the only writer of its stream.

mod chain;
mod files;
mod follower;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod leases;
mod retention;
mod stream;
mod sync_thread;
mod writer;

use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use outgate_api::channel::{self, Receiver, Sender};
use outgate_api::recorder::{FromRecorder, ToRecorder};
use tokio::sync::watch;
use tokio::task::{JoinSet, LocalSet};
use tokio::time::{Instant, sleep_until, timeout};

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
            writers: JoinSet::new(),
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
    #[error("the last records are lost: cannot write the journal")]
    Unwritten(#[source] io::Error),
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
    writers: JoinSet<()>,
    followers: JoinSet<()>,
    stopping: watch::Sender<bool>,
}

impl Recorder {
    async fn serve(&mut self, mut requests: Receiver<ToRecorder>) -> Result<(), Error> {
        let mut writable = self.stream.borrow().watch_writable();
        let mut next_retry = Instant::now();
        self.reply(FromRecorder::Ready).await;
        loop {
            let failing = !*writable.borrow();
            tokio::select! {
                request = requests.recv() => match request.map_err(Error::Control)? {
                    Some((request, descriptors)) => self.handle(request, descriptors).await?,
                    None => return Ok(()),
                },
                _ = writable.changed() => {
                    next_retry = Instant::now() + RETRY_PAUSE;
                    self.report().await;
                }
                () = sleep_until(next_retry), if failing => {
                    next_retry = Instant::now() + RETRY_PAUSE;
                    self.stream.borrow_mut().write();
                }
                Some(_) = self.writers.join_next() => {}
                Some(_) = self.followers.join_next() => {}
            }
        }
    }

    async fn handle(
        &mut self,
        request: ToRecorder,
        descriptors: Vec<OwnedFd>,
    ) -> Result<(), Error> {
        let descriptor = <[OwnedFd; 1]>::try_from(descriptors)
            .map(|[only]| only)
            .map_err(|_| Error::Protocol("a writer or a follower needs exactly one descriptor"));
        match request {
            ToRecorder::Start { .. } => return Err(Error::Protocol("a second `start`")),
            ToRecorder::Writer => {
                let stream = Rc::clone(&self.stream);
                let serve = writer::serve(descriptor?, stream, self.stopping.subscribe());
                self.writers.spawn_local(serve);
            }
            ToRecorder::Follower { sandbox_id, denied_only } => {
                let feed = self.stream.borrow_mut().followers.add(sandbox_id, denied_only);
                self.followers.spawn_local(follower::serve(descriptor?, feed));
                self.reply(FromRecorder::Following).await;
            }
            ToRecorder::Status => self.report().await,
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

    async fn drain(self) -> Result<(), Error> {
        self.stream.borrow_mut().write();
        self.stopping.send_replace(true);
        finish(self.writers).await;
        self.stream.borrow_mut().followers.end_all();
        finish(self.followers).await;
        self.stream.borrow_mut().take_fault().map_or(Ok(()), |error| Err(Error::Unwritten(error)))
    }
}

async fn finish(mut tasks: JoinSet<()>) {
    let all_done = async { while tasks.join_next().await.is_some() {} };
    if timeout(DRAIN_DEADLINE, all_done).await.is_err() {
        tasks.shutdown().await;
    }
}
