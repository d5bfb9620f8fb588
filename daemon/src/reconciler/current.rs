//! Keeps the worker running that takes new connections.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use outgate_api::worker::ToWorker;
use outgate_common::text::error_chain;
use outgate_ebpf::ConnectFilter;
use prometheus::IntCounter;
use tokio::sync::{mpsc, watch};
use tracing::{error, warn};

use super::batch::{Batch, Sent};
use super::follower::Follower;
use super::old_worker::{IdleWorker, OldWorker};
use super::services::Services;
use super::worker::{Changes, PendingQuery, Queries, START_TIME, WorkerProcess};
use crate::children::{Heartbeat, Recorder, Restarts};
use crate::desired::{Desired, Phase};

pub(super) struct CurrentWorker {
    pub(super) follower: Follower,
    /// The sockets of each of its threads. They stay open while it restarts, so connections queue.
    pub(super) listeners: Arc<[Vec<OwnedFd>]>,
    /// The listener for published ports, which all its threads share.
    pub(super) inbound: OwnedFd,
    pub(super) services: Arc<Services>,
    pub(super) recorder: Recorder,
    pub(super) restarts: IntCounter,
    pub(super) old: Vec<OldWorker>,
    pub(super) in_force: watch::Sender<Desired>,
    pub(super) health: Arc<Health>,
    pub(super) idle: mpsc::UnboundedSender<IdleWorker>,
}

#[derive(Default)]
pub(super) struct Health {
    /// How the start of the first worker went.
    pub(super) first_start: watch::Sender<Option<Result<(), String>>>,
    pub(super) is_running: AtomicBool,
    pub(super) heartbeat: Heartbeat,
}

impl CurrentWorker {
    /// Runs until the gateway stops, or is handed over.
    pub(super) async fn run(
        mut self,
        mut first: WorkerProcess,
        mut pending: mpsc::Receiver<PendingQuery>,
    ) {
        let introduced = self.introduce(&mut first).await;
        let outcome = introduced.as_ref().map(drop).map_err(|error| error_chain(error));
        self.health.first_start.send_replace(Some(outcome));
        let mut next = introduced.ok().map(|queries| (first, queries));
        let mut restarts = Restarts::new(LONGEST_PAUSE);
        loop {
            if let Some((worker, queries)) = next
                && let Some(worker) = self.serve(worker, queries, &mut pending).await
            {
                self.reach_old_workers(u64::MAX).await;
                let idle = IdleWorker { worker, follower: self.follower, age: Duration::ZERO };
                return drop(self.idle.send(idle));
            }
            self.follower.catch_up();
            if self.follower.has_ended() {
                return self.reach_old_workers(u64::MAX).await;
            }
            restarts.pause().await;
            self.follower.catch_up();
            next = self.restart().await;
            // If there is no worker, nothing passes, and that satisfies any change.
            self.publish().await;
        }
    }

    /// Runs one worker until it must be replaced or the gateway ends. Returns it if it is to be handed over.
    async fn serve(
        &mut self,
        mut worker: WorkerProcess,
        mut queries: Queries,
        pending: &mut mpsc::Receiver<PendingQuery>,
    ) -> Option<WorkerProcess> {
        let (health, is_busy) = (Arc::clone(&self.health), Arc::clone(&self.follower.is_busy));
        let outcome = tokio::select! {
            biased;
            () = worker.process.exited() => Err(io::Error::other("it has exited")),
            ended = self.follow(&mut worker.changes) => ended,
            failed = queries.serve(pending, &health.heartbeat, &is_busy) => failed,
        };
        if outcome.is_ok() && self.follower.desired.global.phase == Phase::HandingOver {
            return Some(worker);
        }
        health.is_running.store(false, Ordering::Relaxed);
        worker.process.kill().await;
        if let Err(error) = outcome {
            warn!(error = error_chain(&error), "replacing the worker");
            self.follower.record_gaps(&self.recorder.journal, health.heartbeat.silence());
        }
        None
    }

    async fn restart(&mut self) -> Option<(WorkerProcess, Queries)> {
        self.restarts.inc();
        let start = async {
            let mut worker = WorkerProcess::spawn(&self.follower.desired.global.config)?;
            if let Some((filter, id)) = self.follower.filter.as_ref().zip(worker.process.id()) {
                filter.admit(id).map_err(io::Error::other)?;
            }
            self.introduce(&mut worker).await.map(|queries| (worker, queries))
        };
        let report = |error: &io::Error| {
            error!(
                error = error_chain(error),
                "sandboxes stay closed until the worker can be restarted"
            );
        };
        start.await.inspect_err(report).ok()
    }

    /// Tells a new worker everything. Its threads come last, so that the connections which have
    /// queued meanwhile find their sandboxes. Until then, the worker before it may still accept.
    async fn introduce(&mut self, worker: &mut WorkerProcess) -> io::Result<Queries> {
        self.follower.set_filter(ConnectFilter::set).map_err(io::Error::other)?;
        self.follower.reset(Sent::default());
        let (spool, socket) = self.recorder.spools.for_worker()?;
        let share = self.follower.desired.global.config.journal_share_bytes;
        let journal = Batch::of(ToWorker::Journal { share }, [spool.into(), socket]);
        let (queries, channels) = Queries::open(&self.services)?;
        let mut last = Batch { extra_time: START_TIME, ..channels };
        last.push_with(ToWorker::Processes, [self.services.process_table.try_clone()?]);
        let mut threads = Batch { extra_time: START_TIME, ..Batch::default() };
        for sockets in self.listeners.iter() {
            let sockets: Vec<_> = [&self.inbound]
                .into_iter()
                .chain(sockets)
                .map(OwnedFd::try_clone)
                .collect::<Result<_, _>>()?;
            threads.push_with(ToWorker::Thread, sockets);
        }

        // What an old worker learns after this it tells the new one, which finds the rest in the state files.
        let mut links = Vec::new();
        for old in self.old.iter().filter(|old| old.is_running()) {
            let (theirs, ours) = UnixStream::pair()?;
            links.push(old.commit(Batch::of(ToWorker::Peer, [theirs.into()])));
            last.push_with(ToWorker::Peer, [ours.into()]);
        }
        join_all(links).await;
        self.follower.reconcile(&mut worker.changes, journal, last).await?;
        join_all(self.old.iter().map(|old| old.commit(Batch::of(ToWorker::Retire, [])))).await;
        self.follower.commit(&mut worker.changes, threads).await?;

        self.health.heartbeat.reset();
        self.health.is_running.store(true, Ordering::Relaxed);
        self.publish().await;
        Ok(queries)
    }

    /// Reconciles whenever the desired state changes, until the gateway ends.
    async fn follow(&mut self, changes: &mut Changes) -> io::Result<()> {
        while !self.follower.has_ended() {
            self.follower.changed().await;
            self.follower.reconcile(changes, Batch::default(), Batch::default()).await?;
            self.publish().await;
        }
        Ok(())
    }

    /// Says that our snapshot is in force, once the old workers have reached it too.
    async fn publish(&self) {
        let desired = &self.follower.desired;
        self.reach_old_workers(desired.generation).await;
        self.in_force.send_if_modified(|reached| {
            std::mem::replace(reached, desired.clone()).generation != desired.generation
        });
    }

    async fn reach_old_workers(&self, generation: u64) {
        for old in &self.old {
            old.reach(generation).await;
        }
    }
}

/// Connections queue while there is no worker.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
