//! Keeps a worker running, and in step with the desired state.
//!
//! Each round sends one batch: the differences between the latest snapshot and the one that the
//! worker has. A new worker has none, and so is sent everything by the same code.

mod batch;
pub(crate) mod connect_filter;
mod worker;

use std::collections::BTreeSet;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use outgate_api::worker::{Query, QueryReply, ToWorker};
use outgate_common::text::error_chain;
use outgate_ebpf::{ConnectFilter, Listeners};
use prometheus::IntCounter;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{sleep, timeout};
use tracing::{error, warn};

use self::batch::{Batch, Sent};
pub(crate) use self::worker::WorkerProcess;
use self::worker::{Changes, Queries, Question};
use crate::authority::Authority;
use crate::children::{Heartbeat, Recorder, Restarts};
use crate::config::Config;
use crate::desired::{Desired, Phase, Update};
use crate::spools::recovery;

/// A handle on whichever worker is running.
#[derive(Clone)]
pub(crate) struct Worker {
    /// The latest snapshot that is in force. It closes when the last worker has stopped.
    pub(crate) in_force: watch::Receiver<Desired>,
    questions: mpsc::Sender<Question>,
    health: Arc<Health>,
}

#[derive(Default)]
struct Health {
    is_running: AtomicBool,
    is_busy: AtomicBool,
    heartbeat: Heartbeat,
}

/// What every worker is given.
pub(crate) struct Resources {
    pub(crate) config: Arc<Config>,
    /// For each of its threads. They stay open while it restarts, so connections queue.
    pub(crate) listeners: Vec<Vec<Listeners>>,
    /// Absent on a host that cannot have one.
    pub(crate) filter: Option<ConnectFilter>,
    pub(crate) authority: Arc<Authority>,
    pub(crate) recorder: Recorder,
    pub(crate) restarts: IntCounter,
}

/// The task behind a [`Worker`].
pub(crate) struct Reconciler {
    resources: Resources,
    updates: mpsc::UnboundedReceiver<Update>,
    desired: Desired,
    /// The sandboxes that differ between `desired` and what was sent.
    changed: BTreeSet<String>,
    sent: Sent,
    /// The kernel did not take the connect filter's latest rules.
    filter_is_stale: bool,
    in_force: watch::Sender<Desired>,
    health: Arc<Health>,
}

impl Worker {
    /// Returns once `first` has all of `desired`. From then on it follows `updates`.
    pub(crate) async fn start(
        mut first: WorkerProcess,
        resources: Resources,
        desired: Desired,
        updates: mpsc::UnboundedReceiver<Update>,
    ) -> io::Result<Self> {
        let ((publish, in_force), (questions, queue)) =
            (watch::channel(desired.clone()), mpsc::channel(MAX_QUESTIONS));
        let worker = Self { in_force, questions, health: Arc::default() };
        let mut reconciler = Reconciler {
            resources,
            updates,
            desired,
            changed: BTreeSet::new(),
            sent: Sent::default(),
            filter_is_stale: false,
            in_force: publish,
            health: Arc::clone(&worker.health),
        };
        let queries = reconciler.introduce(&mut first).await?;
        tokio::spawn(reconciler.run((first, queries), queue));
        Ok(worker)
    }

    /// Waits until `generation` is in force.
    pub(crate) async fn reach(&self, generation: u64) {
        // Once the last worker has stopped, nothing passes at all.
        let _ = self.in_force.clone().wait_for(|it| it.generation >= generation).await;
    }

    pub(crate) fn snapshot_in_force(&self) -> Desired {
        self.in_force.borrow().clone()
    }

    /// Returns `None` if the worker does not answer soon, which costs the worker nothing.
    pub(crate) async fn ask(&self, query: Query) -> Option<QueryReply> {
        let (asker, reply) = oneshot::channel();
        let ask = async {
            self.questions.send((query, asker)).await.ok()?;
            reply.await.ok()
        };
        if self.problem().is_some() { None } else { timeout(QUERY_PATIENCE, ask).await.ok()? }
    }

    /// Why the worker cannot pass traffic now, if it cannot.
    pub(crate) fn problem(&self) -> Option<&'static str> {
        if !self.health.is_running.load(Ordering::Relaxed) {
            return Some("the worker is not running");
        }
        self.health.heartbeat.is_late().then_some("the worker does not answer")
    }
}

impl Reconciler {
    async fn run(
        mut self,
        first: (WorkerProcess, Queries),
        mut questions: mpsc::Receiver<Question>,
    ) {
        let (mut next, mut restarts) = (Some(first), Restarts::new(LONGEST_PAUSE));
        loop {
            if let Some((worker, queries)) = next {
                self.serve(worker, queries, &mut questions).await;
            }
            self.catch_up();
            if self.desired.global.phase == Phase::Stopped {
                return;
            }
            restarts.pause().await;
            self.catch_up();
            next = self.restart().await;
            // If there is no worker, nothing passes, and that satisfies any change.
            self.in_force.send_replace(self.desired.clone());
        }
    }

    /// Runs one worker until the gateway stops, or until the worker must be replaced.
    async fn serve(
        &mut self,
        mut worker: WorkerProcess,
        mut queries: Queries,
        questions: &mut mpsc::Receiver<Question>,
    ) {
        let health = Arc::clone(&self.health);
        let outcome = tokio::select! {
            biased;
            () = worker.process.exited() => Err(io::Error::other("it has exited")),
            stopped = self.follow(&mut worker.changes) => stopped,
            failed = queries.serve(questions, &health.heartbeat, &health.is_busy) => failed,
        };
        health.is_running.store(false, Ordering::Relaxed);
        worker.process.kill().await;
        if let Err(error) = outcome {
            warn!(error = error_chain(&error), "replacing the worker");
            self.record_gaps(Timestamp::now() - health.heartbeat.silence());
        }
    }

    /// The recorder closes a dead worker's connections. This marks what it cannot know.
    fn record_gaps(&self, alive: Timestamp) {
        let detail = "the worker died; its connections were reset, and denials from this time may \
            have no record";
        for sandbox in self.in_force.borrow().sandboxes.values() {
            let gap = recovery::gap(Some(&sandbox.state.identity()), alive, detail);
            self.resources.recorder.journal.append(&gap);
        }
    }

    async fn restart(&mut self) -> Option<(WorkerProcess, Queries)> {
        self.resources.restarts.inc();
        let start = async {
            let mut worker = WorkerProcess::spawn(&self.resources.config)?;
            if let Some(filter) = &self.resources.filter {
                filter.admit(worker.process.id).map_err(io::Error::other)?;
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
    /// queued meanwhile find their sandboxes.
    async fn introduce(&mut self, worker: &mut WorkerProcess) -> io::Result<Queries> {
        self.set_filter(ConnectFilter::set).map_err(io::Error::other)?;
        (self.sent, self.changed) =
            (Sent::default(), self.desired.sandboxes.keys().cloned().collect());
        let (mut batch, (spool, socket)) =
            (Batch::default(), self.resources.recorder.spools.for_worker()?);
        let share = self.resources.config.journal_share_bytes;
        batch.push_with(ToWorker::Journal { share }, [spool.into(), socket]);
        batch.append(self.differences()?);
        for families in &self.resources.listeners {
            let sockets = families.iter().flat_map(|set| [&set.tcp, &set.dns, &set.udp, &set.raw]);
            let sockets: Vec<_> =
                sockets.map(|it| it.as_fd().try_clone_to_owned()).collect::<Result<_, _>>()?;
            batch.push_with(ToWorker::Thread, sockets);
        }
        let (queries, socket) = Queries::open()?;
        batch.push_with(ToWorker::Queries, [socket]);
        batch.extra_time += START_TIME;
        worker.changes.commit(batch).await?;
        self.health.heartbeat.reset();
        self.health.is_running.store(true, Ordering::Relaxed);
        self.in_force.send_replace(self.desired.clone());
        Ok(queries)
    }

    /// Reconciles whenever the desired state changes, until the gateway stops.
    async fn follow(&mut self, changes: &mut Changes) -> io::Result<()> {
        while self.desired.global.phase != Phase::Stopped {
            tokio::select! {
                Some((desired, changed)) = self.updates.recv() => {
                    self.desired = desired;
                    self.changed.extend(changed);
                }
                () = sleep(FILTER_RETRY), if self.filter_is_stale => {}
                else => break,
            }
            self.catch_up();
            self.reconcile(changes).await?;
        }
        Ok(())
    }

    async fn reconcile(&mut self, changes: &mut Changes) -> io::Result<()> {
        let sent_network = self.sent.desired.as_ref().map(|sent| &sent.global.network);
        let moves_filter =
            self.filter_is_stale || sent_network != Some(&self.desired.global.network);
        let batch = self.differences()?;

        // The filter opens before the worker is told and closes after, so that it never refuses what
        // the worker rightly dials.
        let widened = moves_filter.then(|| self.set_filter(ConnectFilter::widen));
        self.health.is_busy.store(true, Ordering::Relaxed);
        let committed = changes.commit(batch).await;
        self.health.is_busy.store(false, Ordering::Relaxed);
        committed?;
        if let Some(widened) = widened {
            let set = widened.and(self.set_filter(ConnectFilter::set));
            if let Some(error) = set.as_ref().err().filter(|_| !self.filter_is_stale) {
                error!(error = error_chain(error), "the worker's connect filter is out of date");
            }
            self.filter_is_stale = set.is_err();
        }
        self.in_force.send_if_modified(|reached| {
            std::mem::replace(reached, self.desired.clone()).generation != self.desired.generation
        });
        Ok(())
    }

    fn differences(&mut self) -> io::Result<Batch> {
        let sent_revision = self.sent.desired.as_ref().map(|sent| sent.global.authority_revision);
        let changed = std::mem::take(&mut self.changed);
        let mut batch = self.sent.advance(&self.desired, &changed, &self.resources.config);
        // A new socket to the authority makes the worker forget the leaves and roots of the old one.
        if sent_revision != Some(self.desired.global.authority_revision) {
            batch.push_with(ToWorker::Authority, [self.resources.authority.listen()?]);
        }
        Ok(batch)
    }

    /// Takes in the updates that are waiting, so that one batch covers them all.
    fn catch_up(&mut self) {
        while let Ok((desired, changed)) = self.updates.try_recv() {
            self.desired = desired;
            self.changed.extend(changed);
        }
    }

    fn set_filter(
        &mut self,
        change: fn(
            &mut ConnectFilter,
            &outgate_ebpf::FilterRules,
        ) -> Result<(), outgate_ebpf::Error>,
    ) -> Result<(), outgate_ebpf::Error> {
        let rules = connect_filter::rules(&self.desired.worker_host(&self.resources.config));
        self.resources.filter.as_mut().map_or(Ok(()), |filter| change(filter, &rules))
    }
}

/// A new process may take a while to be scheduled and paged in.
const START_TIME: Duration = Duration::from_secs(20);
/// Connections queue while there is no worker.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const FILTER_RETRY: Duration = Duration::from_secs(1);
/// Well within the timeout of a metrics scrape.
const QUERY_PATIENCE: Duration = Duration::from_secs(2);
/// Further askers wait for room, within their patience.
const MAX_QUESTIONS: usize = 64;
