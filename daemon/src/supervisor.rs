//! A running gateway, as the API uses it. Reads use the latest snapshot. A change runs on the state's
//! thread, and its caller then waits until the worker has reached the change's generation.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use outgate_api::control::{self, Attachment, Usage};
use outgate_api::journal::Unavailable;
use outgate_api::worker::{Alias, Query, QueryReply};
use outgate_ebpf::{Gateway, HostWatch, PendingCgroup};
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::authority::Authority;
use crate::children::{Recorder, RecorderProcess};
use crate::config::Config;
use crate::desired::{Desired, HostNetwork, Phase};
use crate::error::{Error, Refusal, Step};
use crate::exporters::{Exporters, place_leases};
use crate::metrics::Metrics;
use crate::policies::PolicyLoader;
use crate::reconciler::{Resources, Worker, WorkerProcess, connect_filter};
use crate::secrets::Vault;
use crate::spools::{ManifestFile, Spools, recovery};
use crate::state::{Attaching, Inputs, Parts, State, StateThread, load_ceiling};
use crate::store::Store;

pub(crate) struct Supervisor {
    pub(crate) config: Arc<Config>,
    pub(crate) authority: Arc<Authority>,
    pub(crate) recorder: Recorder,
    pub(crate) worker: Worker,
    pub(crate) metrics: Arc<Metrics>,
    /// An on-demand gateway runs none.
    pub(crate) exporters: Exporters,
    state: StateThread,
}

impl Supervisor {
    /// Returns with the children running, and any saved sandboxes taken over. Only a daemon has a
    /// `store`.
    pub(crate) async fn start(config: Config, store: Option<Store>) -> Result<Arc<Self>, Error> {
        config.check()?;
        let (config, is_daemon, host) = (Arc::new(config), store.is_some(), HostWatch::new()?);
        let vault = Vault::new(&config.secrets)?;
        let mut loader = PolicyLoader::new(config.policy_dir.clone(), config.preset_dir.clone());
        let ceiling =
            config.ceiling.as_deref().map(|path| load_ceiling(path, &mut loader)).transpose()?;
        let network = HostNetwork {
            host: host.read()?,
            resolvers: config.current_resolvers()?,
            upstream_proxy: config.current_upstream_proxy()?,
        };
        let authority = Authority::new(&config, is_daemon)?;
        let metrics = Arc::new(Metrics::new().map_err(io::Error::other).step("register metrics")?);
        // Before the recorder starts, and prunes.
        place_leases(&config, is_daemon).step("keep the journal for its exporters")?;

        // The children load while the kernel verifies our programs.
        let in_journal =
            format!("start the recorder in {}", config.state_dir.join("audit").display());
        let recorder = RecorderProcess::spawn(&config).step(in_journal)?;
        let worker = WorkerProcess::spawn(&config).step("start the worker")?;
        let cgroup = PendingCgroup::begin(Some(worker.process.id));
        let mut gateway = Gateway::new(config.max_sandboxes)?;
        let (listeners, filter) =
            (gateway.listen(config.threads)?, connect_filter::attach(&mut gateway, cgroup));
        metrics.worker_fenced.set(filter.is_some().into());
        let restarts = |process| metrics.restarts.with_label_values(&[process]);
        let in_spools = format!("keep records in {}", config.spool_dir.display());
        let spools = Arc::new(Spools::create(&config).step(&in_spools)?);
        let manifest = ManifestFile::create(&config, &spools, gateway.flow_map_ids());
        let manifest = manifest.step(&in_spools)?;
        let recorder = Recorder::start(recorder, Arc::clone(&config), spools, restarts("recorder"));
        let recorder = recorder.await.step("start the recorder")?;
        let recovered = recovery::start(&config.state_dir, &recorder.spools, &recorder.journal);
        recovered.await.step("look for the records of gateways that died")?;

        let parts = Parts {
            config: Arc::clone(&config),
            gateway,
            journal: recorder.journal.clone(),
            manifest,
            loader,
            vault,
            authority: Arc::clone(&authority),
            store,
            metrics: Arc::clone(&metrics),
        };
        let mut state = State::new(parts, network, ceiling);
        let resources = Resources {
            config: Arc::clone(&config),
            listeners,
            filter,
            authority: Arc::clone(&authority),
            recorder: recorder.clone(),
            restarts: restarts("worker"),
        };
        let (updates, queue) = mpsc::unbounded_channel();
        let worker = Worker::start(worker, resources, state.desired().clone(), queue).await;
        let worker = worker.step("start the worker")?;
        let exporters = if is_daemon {
            Exporters::start(&config, &metrics.registry)?
        } else {
            Exporters::default()
        };
        state.open_restored();

        let inputs =
            Inputs { host, recorder: recorder.clone(), in_force: worker.in_force.clone(), updates };
        let state = StateThread::spawn(state, inputs).await.step("start a thread")?;
        Ok(Arc::new(Self { config, authority, recorder, worker, metrics, exporters, state }))
    }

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
        journal.or_else(|| self.worker.problem().map(Into::into))
    }

    /// What one sandbox, or each, has used. Returns `None` if the worker does not answer soon.
    pub(crate) async fn usage(&self, alias: Option<Alias>) -> Option<HashMap<Alias, Usage>> {
        match self.worker.ask(Query::Usage(alias)).await? {
            QueryReply::Usage(usage) => Some(usage),
            QueryReply::Done | QueryReply::Metrics(_) => None,
        }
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
        self.worker.reach(generation).await;
        // The change's records are written before any later job.
        self.state.run(|_| ()).await?;
        self.flush_journal().await;
        outcome
    }

    /// Begins or ends the quarantine of one sandbox, or of all.
    pub(crate) async fn quarantine(
        &self,
        name: Option<String>,
        on: bool,
        uid: u32,
    ) -> Result<Vec<control::Sandbox>, Refusal> {
        let work = move |state: &mut State| state.quarantine(name.as_deref(), on, uid);
        if !on {
            return self.change(work).await;
        }
        // The kernel enforces it. A worker that is well also resets the connections meanwhile.
        let (outcome, generation) = self.run(work).await?;
        let _ =
            tokio::join!(timeout(PATIENCE, self.worker.reach(generation)), self.flush_journal());
        outcome
    }

    /// Returns once the sandbox's allowed traffic can pass.
    pub(crate) async fn attach(
        &self,
        name: String,
        attachment: Attachment,
        uid: u32,
    ) -> Result<control::Sandbox, Refusal> {
        let _timer = self.metrics.attach_seconds.start_timer();
        // Files and commands may be slow. The state finds their values in this keyring's feeds.
        let (secrets, mut keyring) = (attachment.secrets.clone(), None);
        if !secrets.is_empty() {
            keyring = self.with_state(move |state| state.vault().open(&secrets, uid)).await.ok();
        }
        if let Some(keyring) = &keyring {
            keyring.settled().await;
        }
        loop {
            let (wanted, attachment, problem) = (name.clone(), attachment.clone(), self.problem());
            let (begun, generation) =
                self.run(move |state| state.attach(&wanted, attachment, uid, problem)).await?;
            let (begun, recorded) = (begun?, self.recorder.journal.flush());
            self.worker.reach(generation).await;
            match begun {
                Attaching::Retry => {}
                Attaching::Done(sandbox) => {
                    let _ = timeout(PATIENCE, recorded).await;
                    return Ok(*sandbox);
                }
                Attaching::Closed(id) => {
                    let recorded = recorded.await.map_err(|error| self.unrecorded(error));
                    return self
                        .with_state(move |state| state.finish_attach(&name, &id, uid, recorded))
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
        uid: u32,
    ) -> Result<Option<control::Sandbox>, Refusal> {
        let (detaching, generation) =
            self.run(move |state| Ok(state.detach(&name, open, uid))).await?;
        let Some((sandbox, outcome)) = detaching? else {
            // It may be leaving already, because its interface has vanished.
            self.worker.reach(generation).await;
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

    /// Refuses new connections and new sandboxes, and returns once no connection is open.
    pub(crate) async fn drain(&self) {
        self.enter(Phase::Draining).await;
        while self.usage(None).await.is_none_or(|all| all.values().any(|it| it.connections > 0)) {
            tokio::time::sleep(DRAIN_POLL).await;
        }
    }

    /// Ends every connection and every child. The sandboxes stay closed, and saved for a successor.
    pub(crate) async fn stop(&self) {
        self.enter(Phase::Stopped).await;
        self.worker.reach(u64::MAX).await;
        let _ = self.state.run(State::close_all).await;
        self.recorder.stop().await;
        self.exporters.stop().await;
    }

    async fn enter(&self, phase: Phase) {
        if let Ok(((), generation)) = self.state.run(move |state| state.enter(phase)).await {
            self.worker.reach(generation).await;
        }
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut State) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<(Result<T, Refusal>, u64), Refusal> {
        let unless_stopped = |state: &mut State| match state.desired().global.phase {
            Phase::Running | Phase::Draining => work(state),
            Phase::Stopped => Err(Refusal::stopping()),
        };
        self.state.run(unless_stopped).await
    }
}

/// How long a caller waits for what its change does not depend on.
const PATIENCE: Duration = Duration::from_millis(500);
const DRAIN_POLL: Duration = Duration::from_millis(50);
