//! A running gateway, as the API uses it. Reads use the latest snapshot. A change runs on the state's
//! thread, and its caller then waits until the worker has reached the change's generation.

mod hand_over;
mod reload;
mod shares;
mod start;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use outgate_api::actor::Actor;
use outgate_api::control::{self, Attachment};
use outgate_api::journal::{Journal, Unavailable};
use outgate_ebpf::SandboxTable;
use tokio::sync::Mutex;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

pub(crate) use self::hand_over::{FrozenConfig, Handover, Offer};
pub(crate) use self::reload::DaemonOptions;
pub(crate) use self::start::Prepared;
use crate::authority::Authority;
use crate::children::Recorder;
use crate::desired::{Desired, Phase};
use crate::error::Refusal;
use crate::exporters::Exporters;
use crate::metrics::Metrics;
use crate::reconciler::Workers;
use crate::sandbox::AttachedSandbox;
use crate::state::{Attaching, Selection, State, StateThread};

pub(crate) struct Supervisor {
    pub(crate) authority: Arc<Authority>,
    pub(crate) recorder: Recorder,
    pub(crate) workers: Workers,
    pub(crate) metrics: Arc<Metrics>,
    /// An on-demand gateway runs none.
    pub(crate) exporters: Exporters,
    /// An on-demand gateway has none. The lock is held for the whole of a reload.
    options: Arc<Mutex<Option<DaemonOptions>>>,
    pub(crate) metrics_address: Option<SocketAddr>,
    state: StateThread,
    sandbox_table: SandboxTable,
    /// The task that looks for the records of other gateways that die.
    recovery: AbortHandle,
    user_shares: std::sync::Mutex<HashMap<shares::Payer, Journal>>,
}

impl Supervisor {
    pub(crate) fn snapshot(&self) -> Desired {
        self.state.snapshot()
    }

    /// Why allowed traffic cannot pass now, if it cannot.
    pub(crate) fn problem(&self) -> Option<String> {
        if self.snapshot().global.phase != Phase::Running {
            return Some(Refusal::stopping().to_string());
        }
        let journal =
            self.recorder.problem().map(|it| format!("the journal cannot be written: {it}"));
        journal.or_else(|| self.workers.problem().map(Into::into))
    }

    /// Runs `work` on the state, and waits for nothing else.
    pub(crate) async fn with_state<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut State) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        self.run(work).await?.0
    }

    /// Makes a change, and returns once it is in force and recorded.
    pub(crate) async fn change<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut State) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let (outcome, generation) = self.run(work).await?;
        self.workers.reach(generation).await;
        // The change's records are written before any later job.
        self.state.run(|_| ()).await?;
        self.flush_journal().await;
        outcome
    }

    /// Cuts the sandboxes off in the kernel at once, and returns once that is saved and recorded.
    pub(crate) async fn quarantine(
        &self,
        selection: Selection,
        actor: Actor,
    ) -> Result<Vec<control::Sandbox>, Refusal> {
        // The state's thread may be busy. A sandbox that is not in the snapshot yet is opened by a
        // job that comes after ours.
        let desired = self.snapshot();
        let workload = match &selection {
            Selection::Name(name) => desired.sandboxes.get(name),
            Selection::Labels(_) => None,
        };
        let workload = workload.and_then(|it| it.state.attachment.workload());
        let selected = desired.sandboxes.values().filter(|sandbox| {
            selection.includes(sandbox) || workload.iter().any(|it| sandbox.has_labels(it))
        });
        let cut = |sandbox: &AttachedSandbox| {
            sandbox.flag_quarantine(true);
            (self.sandbox_table.quarantine(sandbox.slot), sandbox.state.name.clone())
        };
        let (guards, names): (Vec<_>, Vec<_>) = selected.map(cut).unzip();
        let work = move |state: &mut State| {
            let outcome = state.quarantine(&selection, workload, &actor);
            // Only now do the sandboxes' own settings keep them cut off.
            drop(guards);
            state.settle_quarantine_flags(&names);
            outcome
        };
        let (outcome, generation) = self.run(work).await?;
        // A worker that is well also resets the connections meanwhile.
        let _ =
            tokio::join!(timeout(PATIENCE, self.workers.reach(generation)), self.flush_journal());
        outcome
    }

    /// Returns once the sandbox's allowed traffic can pass.
    pub(crate) async fn attach(
        &self,
        name: String,
        attachment: Attachment,
        actor: Actor,
    ) -> Result<control::Sandbox, Refusal> {
        let _timer = self.metrics.attach_seconds.start_timer();
        // After a take-over, the API answers a moment before the worker does.
        let _ = self.workers.started().await;
        // Files and commands may be slow. The state finds their values in this keyring's feeds.
        let (secrets, mut keyring) = (attachment.secrets.clone(), None);
        if !secrets.is_empty() {
            let uid = actor.uid;
            keyring = self.with_state(move |state| state.vault().open(&secrets, uid)).await.ok();
        }
        if let Some(keyring) = &keyring {
            keyring.settled().await;
        }
        loop {
            let (wanted, attachment, problem) = (name.clone(), attachment.clone(), self.problem());
            let asker = actor.clone();
            let (begun, generation) =
                self.run(move |state| state.attach(&wanted, attachment, &asker, problem)).await?;
            let (begun, recorded) = (begun?, self.recorder.journal.flush());
            self.workers.reach(generation).await;
            match begun {
                Attaching::Retry => {}
                Attaching::Done(sandbox) => {
                    let _ = timeout(PATIENCE, recorded).await;
                    return Ok(*sandbox);
                }
                Attaching::Closed(id) => {
                    let recorded = recorded.await.map_err(|error| self.unrecorded(error));
                    return self
                        .with_state(move |state| state.finish_attach(&name, &id, &actor, recorded))
                        .await;
                }
            }
        }
    }

    /// Returns the sandbox as it was, if there was one, once its connections are reset.
    pub(crate) async fn detach(
        &self,
        name: String,
        open: bool,
        actor: Actor,
    ) -> Result<Option<control::Sandbox>, Refusal> {
        let (detaching, generation) =
            self.run(move |state| Ok(state.detach(&name, open, &actor))).await?;
        let Some((sandbox, outcome)) = detaching? else {
            // It may be leaving already, because its interface has vanished.
            self.workers.reach(generation).await;
            return Ok(None);
        };
        let outcome = outcome.await.map_err(|_| Refusal::stopping())?;
        self.flush_journal().await;
        outcome.map(|()| Some(sandbox))
    }

    /// The refusal of a request whose record could not be written.
    pub(crate) fn unrecorded(&self, error: Unavailable) -> Refusal {
        Refusal::Unavailable(self.problem().unwrap_or(error.to_string()))
    }

    /// Gives the records so far a moment to be written. A journal that is down holds nothing up.
    pub(crate) async fn flush_journal(&self) {
        let _ = timeout(PATIENCE, self.recorder.journal.flush()).await;
    }

    /// Refuses new sandboxes, and returns once no connection is open or the drain's time is up. New
    /// connections are served, but for the last moment, in which the short ones can finish.
    pub(crate) async fn drain(&self) {
        let time = self
            .options
            .lock()
            .await
            .as_ref()
            .map(|it| it.options.listen.drain)
            .unwrap_or_default();
        for (phase, time) in
            [(Phase::Draining, time.saturating_sub(CLOSING)), (Phase::Closing, time.min(CLOSING))]
        {
            let drain = async {
                self.enter(phase).await;
                while self
                    .workers
                    .usage(None)
                    .await
                    .is_none_or(|all| all.values().any(|it| it.connections > 0))
                {
                    sleep(DRAIN_POLL).await;
                }
            };
            let _ = timeout(time, drain).await;
        }
    }

    /// Ends every connection and every child. The sandboxes stay closed, and saved for a successor.
    pub(crate) async fn stop(&self) {
        self.enter(Phase::Stopped).await;
        self.workers.reach(u64::MAX).await;
        let _ = self.state.run(State::close_all).await;
        self.recorder.stop().await;
        self.exporters.stop().await;
    }

    async fn enter(&self, phase: Phase) {
        if let Ok(((), generation)) = self.state.run(move |state| state.enter(phase)).await {
            self.workers.reach(generation).await;
        }
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut State) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<(Result<T, Refusal>, u64), Refusal> {
        let unless_stopped = |state: &mut State| match state.desired().global.phase.is_live() {
            true => work(state),
            false => Err(Refusal::stopping()),
        };
        self.state.run(unless_stopped).await
    }
}

/// How long a caller waits for what its change does not depend on.
const PATIENCE: Duration = Duration::from_millis(500);
/// The end of a drain, in which new connections are refused.
const CLOSING: Duration = Duration::from_millis(500);
const DRAIN_POLL: Duration = Duration::from_millis(50);
