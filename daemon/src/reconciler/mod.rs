//! Keeps a worker running, and all workers in step with the desired state.
//!
//! Each round sends one batch: the differences between the latest snapshot and the one that the
//! worker has. A new worker has none, and so is sent everything by the same code. After a take-over,
//! each old worker follows in a task of its own, and a change is in force once all have it.

mod batch;
pub(crate) mod connect_filter;
mod current;
mod follower;
mod old_worker;
mod services;
mod worker;

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::future::join_all;
use outgate_api::worker::{Alias, Query, QueryReply, Usage};
use outgate_common::descriptors::Descriptors;
use outgate_ebpf::ConnectFilter;
use prometheus::IntCounter;
use tokio::sync::{Mutex, mpsc, watch};

use self::current::{CurrentWorker, Health};
use self::follower::Follower;
use self::old_worker::{Context, IdleWorker, OldWorker};
pub(crate) use self::old_worker::{MAX_OLD_WORKERS, WorkerState};
pub(crate) use self::services::{Raised, Services};
pub(crate) use self::worker::WorkerProcess;
use self::worker::{MAX_QUERIES, PendingQuery};
use crate::authority::Authority;
use crate::children::Recorder;
use crate::desired::{Desired, Update};

/// A handle on whichever workers are running.
pub(crate) struct Workers {
    /// The latest snapshot that is in force. It closes when no worker follows us any more.
    pub(crate) in_force: watch::Receiver<Desired>,
    pub(crate) listeners: Arc<[Vec<OwnedFd>]>,
    pending: mpsc::Sender<PendingQuery>,
    health: Arc<Health>,
    old: Vec<OldWorker>,
    idle: Mutex<mpsc::UnboundedReceiver<IdleWorker>>,
}

/// What the workers are given.
pub(crate) struct Resources {
    /// It has been spawned, and told nothing.
    pub(crate) first: WorkerProcess,
    /// The sockets of each thread.
    pub(crate) listeners: Vec<Vec<OwnedFd>>,
    /// The listener on which connections to published ports are handed over.
    pub(crate) inbound: OwnedFd,
    pub(crate) services: Arc<Services>,
    /// Absent on a host that cannot have one.
    pub(crate) filter: Option<ConnectFilter>,
    pub(crate) authority: Arc<Authority>,
    pub(crate) recorder: Recorder,
    pub(crate) restarts: IntCounter,
}

impl Workers {
    /// Starts to bring a new worker, and the `inherited` ones, to `desired`. They then follow the
    /// updates that are sent to each of the returned channels.
    pub(crate) fn start(
        resources: Resources,
        desired: &Desired,
        mut inherited: Vec<WorkerState>,
        descriptors: &mut Descriptors,
    ) -> io::Result<(Self, Vec<mpsc::UnboundedSender<Update>>)> {
        let Resources {
            first,
            listeners,
            inbound,
            services,
            filter,
            authority,
            recorder,
            restarts,
        } = resources;
        let (idle, idle_workers) = mpsc::unbounded_channel();
        let context = Context {
            desired,
            authority: &authority,
            services: &services,
            journal: &recorder.journal,
            idle: &idle,
        };
        inherited.sort_by_key(|worker| worker.age);
        let old = inherited.into_iter().enumerate().map(|(newer, worker)| {
            OldWorker::take_over(worker, newer >= MAX_OLD_WORKERS, descriptors, &context)
        });
        let (old, mut updates): (Vec<_>, Vec<_>) = old.collect::<io::Result<_>>()?;

        let (follower, own_updates) = Follower::new(desired.clone(), filter, authority);
        updates.push(own_updates);
        let ((publish, in_force), (pending, queue)) =
            (watch::channel(desired.clone()), mpsc::channel(MAX_QUERIES));
        let (listeners, health) = (Arc::from(listeners), Arc::default());
        let workers = Self {
            in_force,
            listeners: Arc::clone(&listeners),
            pending,
            health: Arc::clone(&health),
            old: old.clone(),
            idle: Mutex::new(idle_workers),
        };
        let current = CurrentWorker {
            follower,
            listeners,
            inbound,
            services,
            recorder,
            restarts,
            old,
            in_force: publish,
            health,
            idle,
        };
        tokio::spawn(current.run(first, queue));
        Ok((workers, updates))
    }

    /// Waits until the first worker accepts connections, or has failed to.
    pub(crate) async fn started(&self) -> io::Result<()> {
        let mut first_start = self.health.first_start.subscribe();
        let outcome = first_start.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        outcome.unwrap_or(Ok(())).map_err(io::Error::other)
    }

    /// Waits until `generation` is in force.
    pub(crate) async fn reach(&self, generation: u64) {
        // Once the last worker has stopped, nothing passes at all.
        let _ = self.in_force.clone().wait_for(|it| it.generation >= generation).await;
    }

    pub(crate) fn snapshot_in_force(&self) -> Desired {
        self.in_force.borrow().clone()
    }

    /// How many workers from before a take-over still run.
    pub(crate) fn count_old(&self) -> usize {
        self.old.iter().filter(|old| old.is_running()).count()
    }

    /// What one sandbox, or each, has used. Returns `None` if the worker does not answer soon.
    pub(crate) async fn usage(&self, alias: Option<Alias>) -> Option<HashMap<Alias, Usage>> {
        let (current, old) = self.ask_all(|| Query::Usage(alias)).await;
        let Some(QueryReply::Usage(mut all)) = current else { return None };
        for reply in old {
            let Some(QueryReply::Usage(more)) = reply else { continue };
            // The workers share their counts of bytes.
            for (alias, more) in more {
                all.entry(alias).and_modify(|it| {
                    it.connections = it.connections.saturating_add(more.connections)
                });
            }
        }
        Some(all)
    }

    /// Waits a while for the records that the workers have queued.
    pub(crate) async fn flush(&self) {
        self.ask_all(|| Query::Flush).await;
    }

    /// The worker's metrics, with the old workers' connections and bytes.
    pub(crate) async fn metrics(&self) -> Option<String> {
        let old =
            self.old.iter().map(OldWorker::take_usage).fold(Usage::default(), |sum, it| Usage {
                connections: sum.connections.saturating_add(it.connections),
                bytes_out: sum.bytes_out.saturating_add(it.bytes_out),
                bytes_in: sum.bytes_in.saturating_add(it.bytes_in),
            });
        let Some(QueryReply::Metrics(text)) = self.ask(Query::Metrics(old)).await else {
            return None;
        };
        Some(text)
    }

    /// Why the worker cannot pass traffic now, if it cannot.
    pub(crate) fn problem(&self) -> Option<&'static str> {
        if !self.health.is_running.load(Ordering::Relaxed) {
            return Some("the worker is not running");
        }
        self.health.heartbeat.is_late().then_some("the worker does not answer")
    }

    /// Gives up each worker, once it has reached the snapshot that says so.
    pub(crate) async fn hand_over(
        &self,
        descriptors: &mut Descriptors,
    ) -> io::Result<Vec<WorkerState>> {
        let (mut idle, mut all) = (self.idle.lock().await, Vec::new());
        while let Some(worker) = idle.recv().await {
            all.push(worker.hand_over(descriptors)?);
        }
        Ok(all)
    }

    async fn ask(&self, query: Query) -> Option<QueryReply> {
        let _ = self.started().await;
        if self.problem().is_some() { None } else { worker::ask(&self.pending, query).await }
    }

    async fn ask_all(
        &self,
        query: impl Fn() -> Query,
    ) -> (Option<QueryReply>, Vec<Option<QueryReply>>) {
        tokio::join!(self.ask(query()), join_all(self.old.iter().map(|old| old.ask(query()))))
    }
}
