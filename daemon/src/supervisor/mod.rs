//! The supervisor's state. It is changed by one caller at a time, and each change is carried to the
//! kernel, the worker, the disk and the journal, in that order, before it is acknowledged.

mod attach;
mod attachment;
mod authority;
mod change;
mod children;
mod engines;
mod fence;
mod kernel;
mod pods;
mod reload;
mod secrets;
mod status;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::Arc;

use jiff::Timestamp;
use outgate_api::journal::Journal;
use outgate_api::record::Action;
use outgate_api::worker::ToWorker;
use outgate_ebpf::{ConnectFilter, Flow, Gateway, Host, Listeners, PendingCgroup, SandboxId};
use outgate_policy::Policy;
use serde_json::json;
use tokio::sync::Notify;
use tracing::{error, info};

use self::reload::Ceiling;
use crate::archive::Archive;
use crate::authority::Authority;
use crate::children::{Recorder, Worker};
use crate::config::Config;
use crate::error::{Error, Refusal, Step, chain};
use crate::exporters::{Exporters, place_leases};
use crate::host_names::HostNamesWatch;
use crate::metrics::Metrics;
use crate::policies::{Catalogue, Library, Watch};
use crate::sandbox::Sandbox;
use crate::secrets::Vault;
use crate::store::Store;

pub(crate) struct Supervisor {
    config: Config,
    pub(crate) gateway: Gateway,
    /// For each of the worker's threads. They stay open while it restarts, so connections queue.
    listeners: Vec<Vec<Listeners>>,
    /// Absent while it cannot be started, when nothing passes.
    worker: Option<Worker>,
    /// Absent on a host that cannot have one.
    fence: Option<ConnectFilter>,
    /// The kernel did not take its latest bounds.
    fence_lags: bool,
    recorder: Option<Recorder>,
    /// A private gateway runs none.
    exporters: Exporters,
    pub(crate) journal: Journal,
    /// Whether the journal could be written when we last looked.
    recording: bool,
    /// Rung when a child has died or has news.
    pub(crate) alarm: Arc<Notify>,

    sandboxes: BTreeMap<String, Sandbox>,
    names: HashMap<SandboxId, String>,
    /// The ids in the records of open direct flows.
    flow_ids: HashMap<(SandboxId, Flow), Arc<str>>,
    library: Library,
    /// A private gateway has none.
    catalogue: Option<Catalogue>,
    pub(crate) vault: Vault,
    archive: Archive,
    authority: Arc<Authority>,
    watch: Watch,
    mapping: pods::Mapping,
    ceiling: Option<Ceiling>,
    /// A private gateway has none.
    store: Option<Store>,
    /// Some policy may have lost its last user.
    untidy: bool,
    /// Some sandbox is closed because the kernel did not take its settings.
    unopened: bool,

    host: Host,
    resolvers: Vec<std::net::SocketAddr>,
    host_names: HostNamesWatch,
    upstream_proxy: Option<outgate_api::chain::UpstreamProxy>,
    metrics: Metrics,
    stopping: bool,
}

impl Supervisor {
    /// Returns with the children running, and any saved sandboxes taken over.
    pub(crate) async fn start(
        config: Config,
        host: Host,
        store: Option<Store>,
    ) -> Result<Self, Error> {
        config.check()?;
        let vault = Vault::new(&config.secrets)?;
        let mut library = Library::new(config.policy_dir.clone(), config.preset_dir.clone());
        let ceiling =
            config.ceiling.as_deref().map(|path| Ceiling::load(path, &mut library)).transpose()?;
        let resolvers = config.current_resolvers()?;
        let authority = Authority::new(&config, store.is_some())?;
        let upstream_proxy = config.current_upstream_proxy()?;
        // Before the recorder starts, and prunes.
        place_leases(&config, store.is_some()).step("hold the journal for its exporters")?;
        // The children load while the kernel verifies our programs.
        let alarm = Arc::new(Notify::new());
        let (recorder, worker) =
            (children::spawn_recorder(&config, &alarm)?, children::spawn_worker(&config, &alarm)?);
        let pending_cgroup = PendingCgroup::begin(Some(worker.id()));
        let mut gateway = Gateway::new(config.max_sandboxes)?;
        let mut supervisor = Self {
            listeners: gateway.listen(config.threads)?,
            fence: fence::raise(&mut gateway, pending_cgroup),
            fence_lags: false,
            archive: Archive::new(&config.state_dir),
            authority,
            config,
            gateway,
            worker: None,
            recorder: None,
            exporters: Exporters::default(),
            journal: Journal::new(),
            recording: true,
            alarm,
            sandboxes: BTreeMap::new(),
            names: HashMap::new(),
            flow_ids: HashMap::new(),
            library,
            catalogue: store.as_ref().map(|_| Catalogue::default()),
            vault,
            watch: Watch::default(),
            mapping: pods::Mapping::default(),
            ceiling,
            store,
            untidy: false,
            unopened: false,
            host,
            resolvers,
            host_names: HostNamesWatch::new(),
            upstream_proxy,
            metrics: Metrics::new().map_err(io::Error::other).step("register metrics")?,
            stopping: false,
        };
        supervisor.ceiling.iter().for_each(|it| supervisor.archive.keep(&it.compiled.policy));
        supervisor.adopt_recorder(recorder).await?;
        supervisor.take_over().await;
        if let Some(store) = &mut supervisor.store {
            store.strand_all_but(supervisor.sandboxes.values().map(|it| it.facts.id.as_str()));
        }
        supervisor.adopt_worker(worker).await?;
        if supervisor.store.is_some() {
            supervisor.exporters =
                Exporters::start(&supervisor.config, &supervisor.metrics.registry)?;
        }
        supervisor.open_all();
        Ok(supervisor)
    }

    /// Refuses new connections and new sandboxes from now on.
    pub(crate) async fn drain(&mut self) {
        self.stopping = true;
        self.tell(&ToWorker::Drain).await;
    }

    /// Ends every connection and every child. The sandboxes stay closed, and saved for a successor.
    pub(crate) async fn stop(&mut self) {
        self.stopping = true;
        self.tell(&ToWorker::Remove(self.sandboxes.values().map(Sandbox::alias).collect())).await;
        if let Some(worker) = self.worker.take() {
            worker.kill().await;
        }
        self.fence = None;
        for slot in self.names.keys().copied().collect::<Vec<_>>() {
            self.unlatch(slot);
        }
        self.save_again();
        self.tend_archive();
        self.sandboxes.clear();
        if let Some(recorder) = self.recorder.take() {
            let _ = self.journal.flush().await;
            recorder.stop().await;
        }
        self.gateway.remove_gateway_veths();
        self.exporters.stop().await;
    }

    /// The work that nothing announces, done a few times a second.
    pub(crate) async fn tick(&mut self) {
        self.tend_children().await;
        self.expire().await;
        self.refresh_secrets().await;
        self.reload_changed_files().await;
        self.follow_mapping().await;
    }

    /// The same, once a second.
    pub(crate) async fn patrol(&mut self) {
        self.patrol_kernel().await;
        self.probe_children().await;
        self.move_pods(None).await;
        if let Ok(resolvers) = self.config.current_resolvers()
            && resolvers != self.resolvers
        {
            info!(resolvers = %json!(resolvers), "the host's resolvers changed");
            self.resolvers = resolvers;
            self.announce_host().await;
        }
        if self.host_names.refresh() {
            self.tell(&ToWorker::Names(self.host_names.names.clone())).await;
        }
        if let Ok(proxy) = self.config.current_upstream_proxy()
            && proxy != self.upstream_proxy
        {
            info!("the upstream proxy's credentials changed");
            self.upstream_proxy = proxy;
            self.announce_host().await;
        }
        if self.fence_lags {
            self.announce_host().await;
        }
        self.save_again();
        self.tend_archive();
        if std::mem::take(&mut self.unopened) {
            self.open_all();
        }
        if std::mem::take(&mut self.untidy) {
            self.forget_unused_policies().await;
        }
    }

    pub(crate) async fn set_host(&mut self, host: Host) {
        if host != self.host {
            self.host = host;
            self.announce_host().await;
            self.open_all();
        }
    }

    /// Puts a changed sandbox in force, saves it and records the change.
    async fn apply(
        &mut self,
        name: &str,
        action: Action,
        uid: Option<u32>,
        detail: Option<String>,
    ) {
        self.open(name);
        self.brief(name).await;
        self.save(name);
        self.untidy = true;
        if let Some(sandbox) = self.sandboxes.get(name) {
            info!(sandbox = name, action = json!(action).as_str(), uid, detail, "changed");
            self.journal.append(&sandbox.change(action, uid, detail));
        }
    }

    fn save(&mut self, name: &str) {
        let (Some(store), Some(sandbox)) = (&mut self.store, self.sandboxes.get_mut(name)) else {
            return;
        };
        let saved = store.save(&sandbox.facts, &sandbox.base);
        if let Some(error) = saved.as_ref().err().filter(|_| !sandbox.unsaved) {
            error!(
                sandbox = name,
                error = chain(error),
                "cannot save; a restart would leave it closed"
            );
        }
        sandbox.unsaved = saved.is_err();
    }

    /// Saves the sandboxes that the disk had no room for.
    fn save_again(&mut self) {
        let unsaved = self.sandboxes.values().filter(|sandbox| sandbox.unsaved);
        for name in unsaved.map(|sandbox| sandbox.facts.name.clone()).collect::<Vec<_>>() {
            self.save(&name);
        }
    }

    fn tend_archive(&mut self) {
        let ceiling = self.ceiling.iter().map(|ceiling| &ceiling.compiled);
        let used = self.sandboxes.values().map(|sandbox| &sandbox.effective).chain(ceiling);
        self.archive.tend(used.map(|compiled| &*compiled.policy), self.stopping);
    }

    fn sandbox(&self, name: &str) -> Result<&Sandbox, Refusal> {
        self.sandboxes.get(name).ok_or_else(|| Refusal::NoSandbox(name.into()))
    }

    fn ceiling(&self) -> Option<&Arc<Policy>> {
        self.ceiling.as_ref().map(|ceiling| &ceiling.compiled.policy)
    }

    fn all_names(&self) -> Vec<String> {
        self.sandboxes.keys().cloned().collect()
    }
}

/// 64 random bits in hexadecimal.
fn new_id() -> String {
    let mut bytes = Timestamp::now().as_nanosecond().to_le_bytes();
    // Since Linux 5.6 this cannot fail once the system is up; the time would do if it did.
    let _ = rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty());
    hex::encode(&bytes[..8])
}
