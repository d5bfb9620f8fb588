//! The server's tasks. The server may have been subverted, so each is checked here.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use outgate_api::channel;
use outgate_api::control::Layer;
use outgate_api::roles::KEY_LABEL;
use outgate_api::secret::Secret;
use outgate_runner::{GatewayChoice, GatewayLease, Given, Registry, Shim, Snapshot, Snapshots};
use tokio::sync::{Mutex, Semaphore};
use tokio::task::spawn_blocking;
use tracing::warn;

use super::Options;
use super::files::Files;
use crate::e2b::keys::Key;
use crate::e2b::messages::{Answer, Done, KeyTask, MAX_MESSAGE_BYTES, Order, Saved, Task, is_id};
use crate::e2b::problem::{Kind, Problem};
use crate::e2b::snapshot_name::SnapshotName;

pub(super) struct Broker<F> {
    options: Options,
    registry: Registry,
    files: Files,
    choose_gateway: F,
    lease: Mutex<Option<GatewayLease>>,
    /// More starts at once than this would only make each one slower.
    starts: Semaphore,
    /// The daemon turns away someone who asks it for many at once.
    connects: Semaphore,
}

impl<F: AsyncFn() -> anyhow::Result<GatewayChoice>> Broker<F> {
    pub(super) fn new(
        options: Options,
        registry: Registry,
        files: Files,
        choose_gateway: F,
    ) -> Self {
        let starts =
            Semaphore::new(4 * std::thread::available_parallelism().map_or(1, usize::from));
        Self {
            options,
            registry,
            files,
            choose_gateway,
            lease: Mutex::default(),
            starts,
            connects: Semaphore::new(16),
        }
    }

    /// The gateway for a new sandbox. One that is started on demand stays for as long as we do.
    pub(super) async fn gateway(&self) -> anyhow::Result<GatewayChoice> {
        let choice = (self.choose_gateway)().await?;
        GatewayLease::renew(&mut *self.lease.lock().await, &self.registry, &choice).await?;
        Ok(choice)
    }

    pub(super) async fn answer(&self, socket: OwnedFd) -> Option<()> {
        let (mut answers, mut tasks) =
            channel::open::<Answer, _>(socket, MAX_MESSAGE_BYTES).ok()?;
        let mut shim = None;
        let answer = match tasks.recv().await.ok()??.0 {
            Task::Credentials => Ok(Done::Credentials(self.files.read_again())),
            Task::Ids => self.ids().await.map(Done::Ids),
            Task::For(key, task) => self.perform(key, task, &mut shim).await,
        };
        answers.send(&answer, shim.as_ref().map(AsFd::as_fd).as_slice()).await.ok()
    }

    async fn ids(&self) -> Result<Vec<String>, Problem> {
        let mut names = Vec::from_iter(self.registry.names());
        if !Registry::is_privileged() {
            let own =
                self.registry.daemon().sandboxes().await.map_err(|it| Kind::Failed.because(it))?;
            names = own.into_iter().map(|sandbox| sandbox.name).collect();
        }
        Ok(names.into_iter().filter(|name| is_id(name)).collect())
    }

    async fn perform(&self, key: Key, task: KeyTask, shim: &mut Option<OwnedFd>) -> Answer {
        let registry = self.registry.clone().acting_for(key.name.clone(), "e2b");
        match task {
            KeyTask::Connect(id) | KeyTask::Remove(id) | KeyTask::Snapshot(id, _)
                if !is_id(&id) =>
            {
                return Err(Problem::gone());
            }
            KeyTask::Create(order) => self.create(&registry, key, *order).await?,
            KeyTask::Connect(id) => {
                let (uid, _turn) = (self.options.server_uid, self.connects.acquire().await);
                *shim = Some(blocking(move || registry.connect_for(&id, uid)).await?);
            }
            KeyTask::Remove(id) => blocking(move || outgate_runner::remove(&registry, &id)).await?,
            KeyTask::Snapshot(id, name) => {
                let (before, tag) = (self.snapshots(&key).await?, name.new_tag(&key.owner));
                Shim { registry: &registry, name: &id }.snapshot(&tag).await?;
                self.remove_snapshots(before, &name).await?;
            }
            KeyTask::Snapshots => {
                let describe = |(name, snapshot): (_, Snapshot)| Saved {
                    name,
                    size: snapshot.size(),
                    sandbox: snapshot.manifest.sandbox,
                    created: snapshot.manifest.created,
                };
                return Ok(Done::Snapshots(
                    self.snapshots(&key).await?.into_iter().map(describe).collect(),
                ));
            }
            KeyTask::RemoveSnapshot(name) => {
                if self.remove_snapshots(self.snapshots(&key).await?, &name).await? == 0 {
                    return Err(Kind::NotFound.because("there is no such snapshot"));
                }
            }
        }
        Ok(Done::Nothing)
    }

    async fn create(&self, registry: &Registry, key: Key, order: Order) -> Result<(), Problem> {
        let Order { id, template, resources, seconds, env, network, note } = order;
        let most = self.options.limits.most;
        let is_header = |it: &Secret| {
            it.header.is_some() && it.value.is_some() && it.file.is_none() && it.command.is_none()
        };
        if !is_id(&id)
            || resources.memory > most.memory
            || resources.cpus > most.cpus
            || !network.secrets.iter().all(is_header)
        {
            return Err(Kind::Forbidden.because("the operator does not allow such a sandbox"));
        }
        let mut spec = match self.options.templates.get(&template) {
            Some(spec) => spec.clone(),
            None => {
                let mut spec = self.options.base.clone();
                spec.use_snapshot(&self.find_snapshot(&key, &template).await?)?;
                spec
            }
        };
        spec.env.extend(env.into_iter().map(|(name, value)| (name.into(), value.into())));
        (spec.memory, spec.cpus, spec.disk) =
            (resources.memory, resources.cpus.into(), Some(most.disk));
        spec.given = Given {
            memory: Some(spec.memory),
            cpus: Some(spec.cpus),
            plain_user: true,
            ..Given::default()
        };
        (spec.name, spec.note, spec.ttl) = (id, note, Some(Duration::from_secs(seconds)));
        spec.attachment
            .labels
            .extend([(KEY_LABEL.into(), key.name), (TEMPLATE_LABEL.into(), template)]);
        spec.attachment.policy.extend(network.narrow.map(Layer::Narrow));
        spec.attachment.secrets = network.secrets;
        if Registry::is_privileged() {
            spec.delegate = Some(self.options.server_uid);
            spec.choose_plain_user()?;
        }

        let _turn = self.starts.acquire().await;
        let gateway =
            self.gateway().await.map_err(|error| Kind::Failed.because(format!("{error:#}")))?;
        let created =
            outgate_runner::create(registry, spec, gateway).await.map(drop).map_err(Problem::from);
        created.inspect_err(|Problem(kind, error)| {
            if *kind == Kind::Failed {
                warn!(?error, "a sandbox did not start");
            }
        })
    }

    async fn find_snapshot(&self, key: &Key, template: &str) -> Result<String, Problem> {
        let wanted = SnapshotName::parse(template).ok();
        let found =
            self.snapshots(key).await?.into_iter().find(|(name, _)| Some(name) == wanted.as_ref());
        found.map(|(_, snapshot)| snapshot.tag).ok_or_else(|| {
            let names =
                Vec::from_iter(self.options.templates.keys().map(String::as_str)).join(", ");
            Kind::NotFound.because(format!(
                "there is no template or snapshot {template:?}; the templates are {names}"
            ))
        })
    }

    /// The key's own, the newest first.
    async fn snapshots(&self, key: &Key) -> Result<Vec<(SnapshotName, Snapshot)>, Problem> {
        if !Registry::is_privileged() {
            return Ok(Vec::new());
        }
        let store = Snapshots::new(&self.options.base.state_dir);
        let all = blocking(move || store.list()).await?.into_iter();
        Ok(all.filter_map(|it| Some((SnapshotName::of_tag(&it.tag, &key.owner)?, it))).collect())
    }

    /// Removes those that have this name, and counts them.
    async fn remove_snapshots(
        &self,
        mut all: Vec<(SnapshotName, Snapshot)>,
        name: &SnapshotName,
    ) -> Result<usize, Problem> {
        all.retain(|(own, _)| own == name);
        let store = Snapshots::new(&self.options.base.state_dir);
        blocking(move || {
            all.iter().try_for_each(|(_, it)| store.remove(&it.tag)).map(|()| all.len())
        })
        .await
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, outgate_runner::Error> + Send + 'static,
) -> Result<T, Problem> {
    Ok(spawn_blocking(work).await.map_err(std::io::Error::from)??)
}

const TEMPLATE_LABEL: &str = "e2b.template";
