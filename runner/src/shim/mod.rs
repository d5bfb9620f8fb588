//! The shim: one process that owns one sandbox, from its creation to its removal.
//!
//! It builds the root, has a gateway guard the network, boots the runtime, and then serves clients.
//! It outlives the daemon and, unless the sandbox is a `run`'s, the command that started it.

pub(crate) mod calls;
mod command;
mod control;
pub(crate) mod gateway;
mod git;
mod job_log;
mod jobs;
mod late_records;
pub(crate) mod messages;
mod notices;
mod ports;
mod processes;
pub mod requests;
mod serve;
mod session;
mod tools;

use std::fs::File;
use std::future::pending;
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use futures_util::future::join_all;
use outgate_api::actor::Claim;
use outgate_api::channel::{self, Receiver, Sender};
use outgate_api::client::Client;
use outgate_api::control::{Attachment, Attribution, Command, Sandbox};
use outgate_common::runtime::block_on;
use outgate_common::text::error_chain;
use outgate_ebpf::SandboxNetwork;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::timeout;

use self::command::Commands;
use self::gateway::GatewayHandle;
use self::late_records::LateRecords;
use self::messages::{Create, Event, GatewayChoice, MAX_MESSAGE_BYTES, PROGRAM};
use self::ports::Listener;
use self::serve::{Clients, Stop, serve};
use self::session::{Expiry, Session};
use crate::ca::Trust;
use crate::driver::Network;
use crate::error::{During, Error};
use crate::exit::OWN_FAILURE;
use crate::instance::Instance;
use crate::mux::Connection;
use crate::process::Init;
use crate::registry::{REMOVED, Registration, Registry};
use crate::spec::{Publish, Runtime, SandboxSpec};
use crate::thread::in_parallel;
use crate::{sys, unprivileged};

/// Runs as a shim, if this process was started as one.
pub fn run_as_shim() -> Option<io::Result<()>> {
    std::env::args_os().next().filter(|name| name == PROGRAM)?;
    Some(block_on(run()))
}

/// What the shim has acquired so far. [`Self::release`] gives it back, however far the start got.
#[derive(Default)]
struct Shim {
    registration: Option<Registration>,
    /// The sandbox and its network, while they are being built.
    building: Option<JoinHandle<Result<(Instance, SandboxNetwork), Error>>>,
    instance: Option<Instance>,
    network: Option<SandboxNetwork>,
    gateway: Option<GatewayHandle>,
    /// The sandbox's name, once it is attached.
    attached: Option<String>,
    /// The `sandbox_id` of its records.
    id: String,
    late_records: Option<LateRecords>,
    session: Session,
    clients: Clients,
}

/// The command that started the shim.
pub(crate) struct Creator {
    pub(crate) events: Sender<Event>,
    pub(crate) messages: Receiver<Create>,
}

/// Why a sandbox ends before its commands or its time limits say so.
enum Interruption {
    /// As `outgate rm` does.
    Signal,
    /// Its `run` has gone, so nothing is copied back.
    Aborted,
    Failed(Error),
}

async fn run() -> io::Result<()> {
    // Signals from the terminal are for the command that started us.
    rustix::process::setsid()?;
    sys::close_inherited_on_exec();
    let (events, messages) =
        channel::open(io::stdin().as_fd().try_clone_to_owned()?, MAX_MESSAGE_BYTES)?;
    let mut creator = Creator { events, messages };
    let Some((create, _)) = creator.messages.recv().await.map_err(io::Error::other)? else {
        return Ok(());
    };
    own(create, creator, None).await
}

/// Makes a sandbox, and owns it until it ends. A launcher's `place` is held for just that long.
pub(crate) async fn own(
    create: Create,
    mut creator: Creator,
    place: Option<File>,
) -> io::Result<()> {
    let mut signals = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
    let (mut shim, is_run) = (Shim::default(), create.spec.attachment.one_command);
    // The reason for making a sandbox is no reason for its time limit to end it.
    let reason = create.claim.reason.clone().filter(|_| is_run);
    let last_claim = Claim { reason, ..create.claim.clone() };
    let started = tokio::select! {
        started = shim.start(create) => started,
        () = creator.gone() => Err(Error::Reported("the start was interrupted".into())),
        () = any(&mut signals) => Err(Error::Reported("the shim was told to stop".into())),
    };
    let outcome = match started {
        Ok((sandbox, init, listener)) => {
            let ready = Event::Ready(sandbox.into());
            match timeout(CREATOR_PATIENCE, creator.events.send(&ready, &[])).await {
                Ok(Ok(())) => {
                    shim.serve(init, listener, is_run.then_some(&mut creator), &mut signals).await
                }
                Ok(Err(_)) | Err(_) => Ok(()),
            }
        }
        Err(error) => Err(error),
    };
    let outcome = outcome.map_err(|error| error_chain(&error));
    // Freeing a disk takes longer the more was written to it, and a `run` need not wait for that.
    let _disk = shim.instance.as_ref().filter(|_| is_run).and_then(Instance::keep_disk);
    let Clients { removers, readers, .. } = shim.release(outcome.as_ref().err(), last_claim).await;
    drop(place);

    for mut remover in removers {
        let _ = remover.write_all(outcome.as_ref().err().map_or(REMOVED, |it| it).as_bytes()).await;
    }
    let _ = timeout(CREATOR_PATIENCE, creator.events.send(&Event::Ended(outcome), &[])).await;
    // The reader of a run's output may take as long as it likes.
    if is_run {
        creator.gone().await;
    }
    let _ = timeout(LAST_CALL, join_all(readers.iter().map(Connection::closed))).await;
    Ok(())
}

impl Shim {
    /// No command starts before its network is guarded.
    async fn start(&mut self, create: Create) -> Result<(Sandbox, Init, UnixListener), Error> {
        let Create { mut spec, gateway, runtime_dir, claim } = create;
        let registry = Registry::new(&runtime_dir);
        let (registration, listener) = registry.register(&spec.name).await?;
        let registration = self.registration.insert(registration);
        let ((ca, trust), attachment) = (Trust::pending(), std::mem::take(&mut spec.attachment));
        (spec.trust, spec.attachment.one_command) = (Some(trust), attachment.one_command);
        let bind = |route: &Publish| match &spec.unprivileged {
            Some(person) => unprivileged::bind(route, person),
            None => route.bind(),
        };
        let sockets = spec.publish.iter().map(bind).collect::<Result<Vec<_>, _>>()?;

        // The root is built while the gateway starts. Its errors come first: they are the user's.
        let building = self.building.insert(spawn_blocking(|| build(spec, runtime_dir)));
        let record_folders = match &gateway {
            GatewayChoice::Daemon { state_dir } => {
                vec![state_dir.clone(), registry.runtime_dir.clone()]
            }
            // Its sandboxes end with it.
            GatewayChoice::OnDemand { .. } => Vec::new(),
        };
        let joined = GatewayHandle::join(gateway, &registry, registration).await;
        let gateway = joined.map(|gateway| &*self.gateway.insert(gateway.acting_for(claim)));
        // A CA that cannot be had stops only a sandbox that needs it at once, below.
        let bundle = async { gateway.as_ref().ok()?.client.ca().await.ok() }.await;
        let trusts_ca = bundle.map(move |bundle| ca.send(bundle.pem)).is_some();
        let built = building.await;
        self.building = None;
        let (instance, network) = built.during("build the sandbox")??;
        let (instance, network, gateway) =
            (self.instance.insert(instance), self.network.insert(network), gateway?);

        let inside = Network { namespace: network.inside() };
        instance.start_early(&inside).await?;
        let (interface, netns) = (SandboxNetwork::INTERFACE.into(), Some(network.outside()));
        // Nothing outside a guest shows its addresses.
        let own = [SandboxNetwork::V4.0.into(), SandboxNetwork::V6.0.into()];
        let addresses = own.into_iter().filter(|_| instance.spec.runtime.is_vm()).collect();
        let attribution = Some(match instance.spec.runtime {
            Runtime::Container => Attribution::Step,
            Runtime::Gvisor(_) | Runtime::Qemu | Runtime::Firecracker => Attribution::Nothing,
        });
        let attachment =
            Attachment { interface, netns, trusts_ca, addresses, attribution, ..attachment };
        if let Some(network) = &attachment.network {
            gateway.check_network(&registry, &network.name).await?;
        }
        let secrets = attachment.secrets.iter().filter(|it| it.value.is_some()).cloned().collect();
        let sandbox = gateway.attach(&mut instance.spec, attachment).await?;
        self.attached = Some(sandbox.name.clone());
        self.id.clone_from(&sandbox.id);
        self.session.secrets.replace(secrets);
        self.session.note.replace(std::mem::take(&mut instance.spec.note));
        self.late_records = Some(LateRecords::new(record_folders, &sandbox));
        record_sockets(&instance.spec, &gateway.client).await?;
        for (socket, Publish { port, .. }) in sockets.into_iter().zip(&instance.spec.publish) {
            self.session
                .listeners
                .push(Listener::open(socket, *port, &gateway.client, &sandbox.name).await?);
        }
        let is_inspected = async { Ok(gateway.client.ca_for(&sandbox.name).await?.is_some()) };
        let (init, is_inspected) = tokio::try_join!(instance.boot(&inside), is_inspected)?;
        if is_inspected {
            instance.expect_inspection(&init).await;
        }
        self.session.expiry.send_replace(instance.spec.ttl.and_then(Expiry::after));
        Ok((sandbox, init, listener))
    }

    /// Serves clients, and then copies back what must be. The sandbox of a `run` ends with it.
    async fn serve(
        &mut self,
        mut init: Init,
        mut listener: UnixListener,
        mut run: Option<&mut Creator>,
        signals: &mut [Signal; 2],
    ) -> Result<(), Error> {
        let (Some(instance), Some(gateway), Some(late_records), Some(network)) =
            (&mut self.instance, &mut self.gateway, &self.late_records, &self.network)
        else {
            return Ok(());
        };
        // Whoever stops a service signals a `run` too, which lets its command end in its own way.
        let heeds_signals = run.is_none();
        let mut aborted = async || match &mut run {
            Some(run) => run.gone().await,
            None => pending().await,
        };
        let (client, session) = (gateway.client.clone(), &self.session);
        let outcome = loop {
            let interrupted = async {
                tokio::select! {
                    () = aborted() => Interruption::Aborted,
                    () = any(signals), if heeds_signals => Interruption::Signal,
                    error = gateway.died() => Interruption::Failed(error),
                }
            };
            let ending = &watch::Sender::new(None);
            let commands =
                Commands { instance, init: &init, gateway: &client, late_records, session, ending };
            listener =
                match serve(listener, commands, &self.id, &mut self.clients, interrupted).await {
                    Stop::BootAgain(listener) => listener,
                    Stop::Interrupted(Interruption::Aborted) => return Ok(()),
                    Stop::Interrupted(Interruption::Failed(error)) => break Err(error),
                    Stop::Interrupted(Interruption::Signal) | Stop::Ended => break Ok(()),
                };
            instance.stop().await;
            network.add_addresses()?;
            init = instance.boot_again(&Network { namespace: network.inside() }).await?;
        };
        tokio::select! {
            biased;
            () = aborted() => Ok(()),
            finished = instance.finish(&init) => outcome.and(finished),
        }
    }

    /// Ends the sandbox, and returns once its records are written and its name is free.
    /// They name `claim`, unless someone has removed it.
    async fn release(mut self, failure: Option<&String>, claim: Claim) -> Clients {
        let claim = self.clients.remover.take().unwrap_or(claim);
        self.gateway = self.gateway.map(|gateway| gateway.acting_for(claim));
        if let Some(building) = self.building {
            // A disk may take minutes to build. The next sweep removes what is left of it.
            let _ = timeout(LAST_CALL, building).await;
        }
        if let Some(instance) = self.instance.take() {
            instance.remove().await;
        }
        if let Some((gateway, name)) = self.gateway.as_ref().zip(self.attached) {
            if failure.is_some() {
                // After --ttl or --idle nobody is listening, so the journal must hear of it.
                let (exit_status, detail) = (Some(OWN_FAILURE), failure.cloned());
                let failure = Command {
                    command: FAILURE_COMMAND.into(),
                    exit_status,
                    detail,
                    ..Command::default()
                };
                let _ = gateway.client.report(&name, &failure).await;
            }
            // Should this fail, the daemon sees the network vanish with us.
            let _ = gateway.client.detach(&name, false).await;
        }
        if let Some(gateway) = self.gateway {
            gateway.leave().await;
        }
        self.clients
    }
}

impl Creator {
    async fn gone(&mut self) {
        let _ = self.messages.recv().await;
    }
}

async fn any([terminate, interrupt]: &mut [Signal; 2]) {
    tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
}

/// A socket of the host is a way out that the firewall does not see, so the journal must hear of it.
async fn record_sockets(spec: &SandboxSpec, gateway: &Client) -> Result<(), Error> {
    for mount in spec.socket_mounts() {
        let source = mount.source.canonicalize().during("find the socket")?;
        let detail = format!(
            "the host's socket {} is shared as {}",
            source.display(),
            mount.destination.display()
        );
        let record =
            Command { command: "mount".into(), detail: Some(detail), ..Command::default() };
        gateway.report(&spec.name, &record).await?;
        gateway.report(&spec.name, &Command { exit_status: Some(0), ..record }).await?;
    }
    Ok(())
}

/// The sandbox and its network. It blocks.
fn build(spec: SandboxSpec, runtime_dir: PathBuf) -> Result<(Instance, SandboxNetwork), Error> {
    let network = if spec.runtime.is_vm() { SandboxNetwork::tap } else { SandboxNetwork::new };
    let (network, instance) =
        in_parallel(network, || Instance::prepare(spec, &runtime_dir)).during("start a thread")?;
    // A kernel that is too old for the datapath refuses the disk too, and gives no reason.
    if let Err(Error::NoDisk(_)) = instance
        && let Err(lack @ outgate_ebpf::Error::Unsupported(_)) = outgate_ebpf::probe_kernel()
    {
        return Err(lack.into());
    }
    Ok((instance?, network?))
}

/// For killed commands to be recorded, and for their clients to hear of it.
const LAST_CALL: Duration = Duration::from_secs(5);
/// A creator that does not read must not keep a sandbox that nobody can remove.
const CREATOR_PATIENCE: Duration = Duration::from_secs(60);
/// The `command` of the record of a shim's own failure. Version 1 of the journal spells it so.
const FAILURE_COMMAND: &str = "outgate-keeper";
