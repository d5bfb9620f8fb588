//! A worker from before a take-over. It serves its open connections to their end, and follows every
//! change meanwhile.

use std::collections::HashSet;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use outgate_api::journal::Journal;
use outgate_api::worker::{Alias, Query, QueryReply, Usage};
use outgate_common::descriptors::{Descriptors, Index};
use outgate_common::text::error_chain;
use outgate_ebpf::{ConnectFilter, FilterState};
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::batch::{Batch, Sent};
use super::follower::Follower;
use super::services::Services;
use super::worker::{Changes, MAX_QUERIES, PendingQuery, Queries, WorkerProcess, ask};
use crate::authority::Authority;
use crate::children::Heartbeat;
use crate::desired::{Desired, Phase, Update};
use crate::sandbox::AttachedSandbox;

/// A handle on one. It stays valid when the worker has ended.
#[derive(Clone)]
pub(super) struct OldWorker {
    /// The generation that it has reached. This closes when it has ended, or is ready to be handed over.
    reached: watch::Receiver<u64>,
    batches: mpsc::Sender<(Batch, oneshot::Sender<()>)>,
    pending: mpsc::Sender<PendingQuery>,
    /// Its connections, and the bytes that the metrics have yet to count.
    usage: Arc<Mutex<Usage>>,
}

/// A worker that waits between two batches, for a successor.
pub(crate) struct IdleWorker {
    pub(super) worker: WorkerProcess,
    pub(super) follower: Follower,
    /// How long ago it was replaced.
    pub(super) age: Duration,
}

/// A worker, on its way to a successor.
#[derive(Serialize, Deserialize)]
pub(crate) struct WorkerState {
    process: [Index; 2],
    filter: Option<FilterState>,
    sandboxes: HashSet<Alias>,
    pub(super) age: Duration,
}

/// What a worker's task is given, beside the worker.
pub(super) struct Context<'a> {
    pub(super) desired: &'a Desired,
    pub(super) authority: &'a Arc<Authority>,
    pub(super) services: &'a Arc<Services>,
    pub(super) journal: &'a Journal,
    pub(super) idle: &'a mpsc::UnboundedSender<IdleWorker>,
}

struct Task {
    follower: Follower,
    services: Arc<Services>,
    reached: watch::Sender<u64>,
    batches: mpsc::Receiver<(Batch, oneshot::Sender<()>)>,
    /// When it was taken over, and its age then.
    since: (Instant, Duration),
    /// It is one more than there may be.
    is_surplus: bool,
}

impl IdleWorker {
    pub(crate) fn hand_over(self, descriptors: &mut Descriptors) -> io::Result<WorkerState> {
        Ok(WorkerState {
            sandboxes: self.follower.sent.sandboxes().map(AttachedSandbox::alias).collect(),
            filter: self.follower.filter.map(|filter| filter.hand_over(descriptors)).transpose()?,
            process: self.worker.hand_over(descriptors)?,
            age: self.age,
        })
    }
}

impl OldWorker {
    /// Also returns where its updates are to be sent. One that `is_surplus` is ended at once.
    pub(super) fn take_over(
        state: WorkerState,
        is_surplus: bool,
        descriptors: &mut Descriptors,
        context: &Context,
    ) -> io::Result<(Self, mpsc::UnboundedSender<Update>)> {
        let worker = WorkerProcess::take_over(state.process, descriptors)?;
        let filter =
            state.filter.map(|it| ConnectFilter::take_over(it, descriptors)).transpose()?;
        let (mut follower, updates) =
            Follower::new(context.desired.clone(), filter, Arc::clone(context.authority));
        follower.reset(Sent::inherited(context.desired, state.sandboxes));

        let ((publish, reached), (batches, queue)) = (watch::channel(0), mpsc::channel(1));
        let (pending, asked) = mpsc::channel(MAX_QUERIES);
        let handle = Self { reached, batches, pending, usage: Arc::default() };
        let since = (Instant::now(), state.age);
        let services = Arc::clone(context.services);
        let task = Task { follower, services, reached: publish, batches: queue, since, is_surplus };
        let (journal, idle) = (context.journal.clone(), context.idle.clone());
        tokio::spawn(task.run(worker, handle.clone(), asked, journal, idle));
        Ok((handle, updates))
    }

    pub(super) fn is_running(&self) -> bool {
        self.reached.has_changed().is_ok()
    }

    /// Waits until `generation` is in force for its connections, or they have ended.
    pub(super) async fn reach(&self, generation: u64) {
        let _ = self.reached.clone().wait_for(|&reached| reached >= generation).await;
    }

    /// Returns once the worker has carried the batch out, or has ended.
    pub(super) async fn commit(&self, batch: Batch) {
        let (done, is_done) = oneshot::channel();
        let _ = self.batches.send((batch, done)).await;
        let _ = is_done.await;
    }

    pub(super) async fn ask(&self, query: Query) -> Option<QueryReply> {
        ask(&self.pending, query).await
    }

    /// Its open connections, and the bytes that it has relayed since the last call.
    pub(super) fn take_usage(&self) -> Usage {
        let mut usage = self.usage.lock().unwrap_or_else(PoisonError::into_inner);
        let connections = if self.is_running() { usage.connections } else { 0 };
        Usage {
            connections,
            ..std::mem::replace(&mut usage, Usage { connections, ..Usage::default() })
        }
    }

    /// Resolves when the worker has nothing left to do. Most are done within moments.
    async fn finished(&self) {
        let mut pause = SHORTEST_PAUSE;
        loop {
            sleep(pause).await;
            pause = (2 * pause).min(LONGEST_PAUSE);
            if let Some(QueryReply::Activity { usage: new, is_done }) =
                self.ask(Query::Activity).await
            {
                let mut usage = self.usage.lock().unwrap_or_else(PoisonError::into_inner);
                usage.connections = new.connections;
                usage.bytes_out = usage.bytes_out.saturating_add(new.bytes_out);
                usage.bytes_in = usage.bytes_in.saturating_add(new.bytes_in);
                if is_done {
                    return;
                }
            }
        }
    }
}

impl Task {
    async fn run(
        mut self,
        mut worker: WorkerProcess,
        handle: OldWorker,
        mut pending: mpsc::Receiver<PendingQuery>,
        journal: Journal,
        idle: mpsc::UnboundedSender<IdleWorker>,
    ) {
        let (heartbeat, is_busy) = (Heartbeat::default(), Arc::clone(&self.follower.is_busy));
        let serve = async {
            let (mut queries, first) = Queries::open(&self.services)?;
            // Its channels end with it. It is watched by those, so that a batch is never cut short.
            tokio::select! {
                biased;
                ended = self.follow(&mut worker.changes, first, &handle) => ended,
                failed = queries.serve(&mut pending, &heartbeat, &is_busy) => failed.map(|()| false),
            }
        };
        match serve.await {
            Ok(true) => {
                let age = self.age();
                let _ = idle.send(IdleWorker { worker, follower: self.follower, age });
            }
            Ok(false) => worker.process.kill().await,
            Err(error) => {
                warn!(error = error_chain(&error), "ending an old worker, and its connections");
                worker.process.kill().await;
                self.follower.record_gaps(&journal, heartbeat.silence());
            }
        }
    }

    /// Returns whether the worker is to be handed over. Otherwise it has no connection left.
    async fn follow(
        &mut self,
        changes: &mut Changes,
        first: Batch,
        handle: &OldWorker,
    ) -> io::Result<bool> {
        let (mut first, mut finished) = (Some(first), std::pin::pin!(handle.finished()));
        while !self.is_surplus {
            self.follower
                .reconcile(changes, first.take().unwrap_or_default(), Batch::default())
                .await?;
            if self.follower.has_ended() {
                return Ok(self.follower.desired.global.phase == Phase::HandingOver);
            }
            self.reached.send_replace(self.follower.desired.generation);
            let time_left =
                self.follower.desired.global.config.old_worker_timeout.saturating_sub(self.age());
            tokio::select! {
                biased;
                () = &mut finished => {
                    info!("an old worker has finished");
                    return self.end(changes).await;
                }
                Some((batch, done)) = self.batches.recv() => {
                    self.follower.commit(changes, batch).await?;
                    drop(done);
                }
                () = self.follower.changed() => {}
                () = sleep(time_left) => {
                    warn!("resetting the connections of an old worker, after `old_worker_timeout`");
                    return self.end(changes).await;
                }
            }
        }
        warn!(
            "resetting the connections of the oldest worker, since {MAX_OLD_WORKERS} newer ones have some too"
        );
        self.end(changes).await
    }

    /// Has the worker write its last records.
    async fn end(&self, changes: &mut Changes) -> io::Result<bool> {
        self.follower.commit(changes, self.follower.sent.removal()).await.map(|()| false)
    }

    fn age(&self) -> Duration {
        self.since.0.elapsed() + self.since.1
    }
}

/// Each holds the policies and the pins of the sandboxes that it had.
pub(crate) const MAX_OLD_WORKERS: usize = 16;
/// Between two queries whether it has finished.
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
