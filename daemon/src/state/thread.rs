//! The thread that owns the [`State`]: it runs the changes that others send, follows the kernel and
//! the clock, and publishes a snapshot after each step.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use outgate_common::runtime::block_on;
use outgate_common::text::error_chain;
use outgate_ebpf::{Gateway, HostWatch};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, MissedTickBehavior, interval_at};
use tracing::error;

use super::State;
use crate::children::Recorder;
use crate::desired::{Desired, Update};
use crate::error::Refusal;
use crate::reconciler::Raised;

/// A handle on the thread.
pub(crate) struct StateThread {
    jobs: mpsc::Sender<Job>,
    snapshot: watch::Receiver<Desired>,
}

/// What the thread follows, and where its snapshots go.
pub(crate) struct Inputs {
    pub(crate) host: HostWatch,
    pub(crate) recorder: Recorder,
    /// The snapshot that the worker has reached.
    pub(crate) in_force: watch::Receiver<Desired>,
    /// One for each worker, which empties it within the deadline of one batch.
    pub(crate) updates: Vec<mpsc::UnboundedSender<Update>>,
    /// Each worker raises one at a time.
    pub(crate) questions: mpsc::Receiver<Raised>,
}

enum Job {
    Work(Work),
    /// Ends the thread, which gives up its state.
    End(oneshot::Sender<State>),
}

/// Work on the state. What it returns is called with the generation that has the work's changes.
type Work = Box<dyn FnOnce(&mut State) -> Box<dyn FnOnce(u64) + Send> + Send>;

impl StateThread {
    pub(crate) async fn spawn(state: State, inputs: Inputs) -> io::Result<Self> {
        let ((jobs, queue), (publish, snapshot)) =
            (mpsc::channel(MAX_JOBS), watch::channel(state.desired.clone()));
        let (started, has_started) = oneshot::channel();
        let thread = std::thread::Builder::new().name("state".into());
        let thread = thread.spawn(|| block_on(run(state, inputs, queue, publish, started)))?;
        match has_started.await {
            Ok(()) => Ok(Self { jobs, snapshot }),
            Err(_) => {
                Err(thread.join().ok().and_then(Result::err).unwrap_or(io::ErrorKind::Other.into()))
            }
        }
    }

    /// The latest snapshot. It never waits for a change that is under way.
    pub(crate) fn snapshot(&self) -> Desired {
        self.snapshot.borrow().clone()
    }

    /// Runs `work` after the jobs before it, and returns its result and its generation.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut State) -> T + Send + 'static,
    ) -> Result<(T, u64), Refusal> {
        let (reply, result) = oneshot::channel();
        let work: Work = Box::new(|state| {
            let value = work(state);
            Box::new(|generation| drop(reply.send((value, generation))))
        });
        let _ = self.jobs.send(Job::Work(work)).await;
        result.await.map_err(|_| Refusal::stopping())
    }

    /// Ends the thread after the jobs before this one, and returns its state.
    pub(crate) async fn end(&self) -> io::Result<State> {
        let (reply, state) = oneshot::channel();
        let _ = self.jobs.send(Job::End(reply)).await;
        state.await.map_err(io::Error::other)
    }
}

async fn run(
    mut state: State,
    Inputs { host, recorder, mut in_force, mut updates, mut questions }: Inputs,
    mut jobs: mpsc::Receiver<Job>,
    snapshot: watch::Sender<Desired>,
    started: oneshot::Sender<()>,
) -> io::Result<()> {
    let gateway = &state.parts.gateway;
    let (events, links) = (register(gateway.events_fd())?, register(gateway.links_fd())?);
    let (addresses, mut journal) = (register(host.as_fd())?, recorder.status.clone());
    let [mut tick, mut slow_tick] = [TICK, SLOW_TICK].map(|period| {
        let mut timer = interval_at(Instant::now() + period, period);
        timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
        timer
    });
    let mut host_is_stale = false;
    let _ = started.send(());
    loop {
        let (mut reply, is_live) = (None, state.desired.global.phase.is_live());
        tokio::select! {
            job = jobs.recv() => {
                let job = match job {
                    Some(Job::Work(job)) => job,
                    Some(Job::End(reply)) => {
                        let _ = reply.send(state);
                        return Ok(());
                    }
                    None => return Ok(()),
                };
                // A caller that has waited for a generation expects its changes to be finished.
                let reached = in_force.borrow().generation;
                state.finish_changes(reached);
                reply = Some(job(&mut state));
            }
            Some((raise, worker)) = questions.recv(), if is_live => drop(worker.send(state.raise(raise))),
            Ok(()) = in_force.changed(), if state.awaits_worker() => {
                let reached = in_force.borrow().generation;
                state.finish_changes(reached);
            }
            Ok(mut ready) = events.readable() => {
                if !state.record_kernel_events(Gateway::events) {
                    ready.clear_ready();
                }
            }
            Ok(mut ready) = links.readable(), if is_live => {
                ready.clear_ready();
                state.follow_links();
            }
            Ok(mut ready) = addresses.readable(), if is_live => {
                ready.clear_ready();
                host_is_stale = true;
            }
            Ok(()) = journal.changed(), if is_live => state.follow_journal(recorder.problem()),
            _ = tick.tick(), if is_live => {
                state.follow_journal(recorder.problem());
                state.tick();
            }
            _ = slow_tick.tick(), if is_live => state.slow_tick(),
        }
        if host_is_stale && state.desired.global.phase.is_live() {
            match host.read() {
                Ok(host) => {
                    host_is_stale = false;
                    state.set_host(host);
                }
                Err(error) => {
                    error!(error = error_chain(&error), "cannot follow the host's addresses")
                }
            }
        }
        if let Some(update) = state.publish() {
            snapshot.send_replace(update.0.clone());
            // An old worker ends when it has no connection left.
            updates.retain(|worker| worker.send(update.clone()).is_ok());
        }
        reply.into_iter().for_each(|reply| reply(state.desired.generation));
    }
}

#[allow(unsafe_code)]
fn register(fd: BorrowedFd) -> io::Result<AsyncFd<OwnedFd>> {
    let fd = fd.try_clone_to_owned()?;
    // SAFETY: an `OwnedFd` keeps one descriptor open for as long as it lives.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}

const TICK: Duration = Duration::from_millis(250);
const SLOW_TICK: Duration = Duration::from_secs(1);
/// Further callers wait for room.
const MAX_JOBS: usize = 256;
