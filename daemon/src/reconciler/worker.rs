//! One worker process, and the two channels to it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use outgate_api::channel::{self, Receiver, Sender};
use outgate_api::worker::{Committed, Query, QueryReply, ToWorker};
use outgate_common::descriptors::{Descriptors, Index};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::batch::Batch;
use super::services::Services;
use crate::children::{Heartbeat, Process, Role};
use crate::config::Config;

pub(crate) struct WorkerProcess {
    pub(crate) process: Process,
    pub(super) changes: Changes,
}

/// The channel that carries batches.
pub(super) struct Changes(Sender<ToWorker>, Receiver<Committed>);

/// The channel that carries queries.
pub(super) struct Queries(Sender<Query>, Receiver<QueryReply>);

/// A query, and where its reply goes.
pub(super) type PendingQuery = (Query, oneshot::Sender<QueryReply>);

impl WorkerProcess {
    /// The caller may do other work while the process loads.
    pub(crate) fn spawn(config: &Config) -> io::Result<Self> {
        let (process, socket) = Process::spawn(Role::Worker, Path::new("/"), config)?;
        Self::new(process, socket)
    }

    /// Returns once a new worker has confined itself, and answers.
    pub(crate) async fn await_start(&mut self) -> io::Result<()> {
        self.changes.exchange(Batch { extra_time: START_TIME, ..Batch::default() }).await
    }

    /// Leaves it running, between two batches.
    pub(super) fn hand_over(self, descriptors: &mut Descriptors) -> io::Result<[Index; 2]> {
        let socket = channel::into_socket(self.changes.0, self.changes.1)?;
        Ok([descriptors.push(self.process.hand_over()?), descriptors.push(socket)])
    }

    pub(super) fn take_over(
        [pidfd, socket]: [Index; 2],
        descriptors: &mut Descriptors,
    ) -> io::Result<Self> {
        Self::new(
            Process::take_over(Role::Worker, descriptors.take(pidfd)?)?,
            descriptors.take(socket)?,
        )
    }

    fn new(process: Process, socket: OwnedFd) -> io::Result<Self> {
        let (sender, receiver) = channel::open(socket, MAX_REPLY_BYTES)?;
        Ok(Self { process, changes: Changes(sender, receiver) })
    }
}

impl Changes {
    /// Returns once the batch is in force. After an error the worker must be killed: that ends all
    /// its connections, so the batch is in force that way.
    pub(super) async fn commit(&mut self, batch: Batch) -> io::Result<()> {
        if batch.messages.is_empty() { Ok(()) } else { self.exchange(batch).await }
    }

    async fn exchange(&mut self, mut batch: Batch) -> io::Result<()> {
        batch.push(ToWorker::Commit);
        let exchange = async {
            for (message, descriptors) in &batch.messages {
                self.0.send(message, &Vec::from_iter(descriptors.iter().map(AsFd::as_fd))).await?;
            }
            self.1.recv().await
        };
        let committed = timeout(DEADLINE + batch.extra_time, exchange).await;
        expect_reply(committed.map_err(|_| io::Error::other("it is late to acknowledge"))?)
            .map(drop)
    }
}

impl Queries {
    /// Also returns the batch that gives the worker its end, and a channel on which to ask for `sockets`.
    pub(super) fn open(services: &Arc<Services>) -> io::Result<(Self, Batch)> {
        let (ours, theirs) = UnixStream::pair()?;
        let (sender, receiver) = channel::open(ours.into(), MAX_REPLY_BYTES)?;
        let channels = services.serve()?.into_iter().chain([theirs.into()]);
        Ok((Self(sender, receiver), Batch::of(ToWorker::Queries, channels)))
    }

    /// Passes the `pending` queries on one at a time, and pings the worker in between. It ends only when the
    /// worker has been silent for long; a query that waits in vain has no other effect.
    ///
    /// Silence is not counted while the worker `is_busy` with a batch, which has its own deadline.
    pub(super) async fn serve(
        &mut self,
        pending: &mut mpsc::Receiver<PendingQuery>,
        heartbeat: &Heartbeat,
        is_busy: &AtomicBool,
    ) -> io::Result<()> {
        let mut timer = Heartbeat::timer();
        loop {
            let (query, asker) = tokio::select! {
                Some((query, asker)) = pending.recv() => (query, Some(asker)),
                _ = timer.tick() => heartbeat.miss().map(|()| (Query::Ping, None))?,
            };
            if asker.as_ref().is_some_and(oneshot::Sender::is_closed) {
                continue;
            }
            self.0.send(&query, &[]).await.map_err(io::Error::other)?;
            let reply = loop {
                tokio::select! {
                    biased;
                    reply = self.1.recv() => break expect_reply(reply)?,
                    _ = timer.tick() => if !is_busy.load(Ordering::Relaxed) { heartbeat.miss()? },
                }
            };
            heartbeat.reset();
            let _ = asker.map(|asker| asker.send(reply));
        }
    }
}

/// Returns `None` if the worker does not answer soon, which costs the worker nothing.
pub(super) async fn ask(pending: &mpsc::Sender<PendingQuery>, query: Query) -> Option<QueryReply> {
    let (asker, reply) = oneshot::channel();
    let ask = async {
        pending.send((query, asker)).await.ok()?;
        reply.await.ok()
    };
    timeout(QUERY_PATIENCE, ask).await.ok()?
}

fn expect_reply<T>(received: Result<Option<(T, Vec<OwnedFd>)>, channel::Error>) -> io::Result<T> {
    Ok(received.map_err(io::Error::other)?.ok_or(io::Error::other("it has exited"))?.0)
}

/// A new process may take a while to be scheduled and paged in.
pub(super) const START_TIME: Duration = Duration::from_secs(20);
/// Well within the timeout of a metrics scrape.
const QUERY_PATIENCE: Duration = Duration::from_secs(2);
/// Further askers wait for room, within their patience.
pub(super) const MAX_QUERIES: usize = 64;
/// A change takes milliseconds. Past this, killing the worker is the only way to put it in force.
const DEADLINE: Duration = Duration::from_secs(2);
/// Ample for its metrics, and for the usage of the most sandboxes.
const MAX_REPLY_BYTES: usize = 16 << 20;
