//! The server's tasks. The server may have been subverted, so each is checked here.

use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use outgate_api::channel;
use outgate_api::control::Layer;
use outgate_api::roles::KEY_LABEL;
use outgate_runner::requests::Request;
use outgate_runner::{
    Call, GatewayChoice, GatewayLease, Given, Registry, Shim, Snapshot, Snapshots,
};
use tokio::sync::{Mutex, Semaphore};
use tokio::task::spawn_blocking;
use tracing::warn;

use super::Options;
use super::files::Files;
use crate::e2b::keys::Key;
use crate::e2b::messages::{
    Answer, Done, KeyTask, MAX_MESSAGE_BYTES, SandboxOrder, Saved, Task, is_id,
};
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
        let mut sockets = Vec::new();
        let answer = match tasks.recv().await.ok()??.0 {
            Task::Credentials => Ok(Done::Credentials(self.files.read_again())),
            Task::Ids => self.ids().await.map(Done::Ids),
            Task::SocketPair => socket_pair().map_err(Problem::from).map(|pair| {
                sockets.extend(pair.map(OwnedFd::from));
                Done::Nothing
            }),
            Task::For(key, task) => self.perform(key, task, &mut sockets).await,
        };
        answers.send(&answer, &Vec::from_iter(sockets.iter().map(AsFd::as_fd))).await.ok()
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

    async fn perform(&self, key: Key, task: KeyTask, sockets: &mut Vec<OwnedFd>) -> Answer {
        let registry = self.registry.clone().acting_for(key.name.clone(), "e2b");
        match task {
            KeyTask::Create(order) => self.create(&registry, key, *order).await?,
            KeyTask::Connect(id) => sockets.push(self.connect(&registry, &id).await?),
            KeyTask::Remove(id) => {
                self.require_own(&registry, &id).await?;
                blocking(move || outgate_runner::remove(&registry, &id)).await?;
            }
            KeyTask::Snapshot(id, name) => {
                self.require_own(&registry, &id).await?;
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

    /// A connection to a shim, which answers only if the sandbox was made for the server's uid.
    async fn connect(&self, registry: &Registry, id: &str) -> Result<OwnedFd, Problem> {
        if !is_id(id) {
            return Err(Problem::gone());
        }
        let (registry, id, uid) = (registry.clone(), id.to_owned(), self.options.server_uid);
        let _turn = self.connects.acquire().await;
        blocking(move || registry.connect_for(&id, uid)).await
    }

    /// Fails unless the server could reach the sandbox itself.
    async fn require_own(&self, registry: &Registry, id: &str) -> Result<(), Problem> {
        let call = Call::send(id, self.connect(registry, id).await?, &Request::Status, &[]).await;
        call.map_err(|_| Problem::gone())?.next().await.map(drop).ok_or_else(Problem::gone)
    }

    async fn create(
        &self,
        registry: &Registry,
        key: Key,
        order: SandboxOrder,
    ) -> Result<(), Problem> {
        let SandboxOrder { id, template, resources, seconds, env, network, note } = order;
        let most = self.options.limits.most;
        if !is_id(&id)
            || resources.memory > most.memory
            || resources.cpus > most.cpus
            || !network.has_only_header_secrets()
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

/// Two ends of a connection over loopback, since the gateway takes only TCP.
fn socket_pair() -> io::Result<[TcpStream; 2]> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let client = TcpStream::connect_timeout(&listener.local_addr()?, Duration::from_secs(1))?;
    client.set_nodelay(true)?;
    loop {
        // Anyone on the host could have connected first.
        let (server, peer) = listener.accept()?;
        if peer == client.local_addr()? {
            return Ok([server, client]);
        }
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, outgate_runner::Error> + Send + 'static,
) -> Result<T, Problem> {
    Ok(spawn_blocking(work).await.map_err(io::Error::from)??)
}

const TEMPLATE_LABEL: &str = "e2b.template";
