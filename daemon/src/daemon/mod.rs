//! The daemon's life: its sockets, its signals, and its two ways in and out.

mod handles;
mod predecessor;
mod protocol;
mod successor;

use std::fs;
use std::net::TcpListener;
use std::os::unix::net::UnixListener;
use std::sync::Arc;

use outgate_api::control::SOCKET;
use outgate_api::inbound;
use outgate_api::server::Server;
use outgate_common::descriptors::Descriptors;
use outgate_common::socket;
use outgate_common::text::error_chain;
use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::{error, info, warn};

use self::handles::Handles;
use self::predecessor::{Answer, Predecessor};
use self::successor::Negotiator;
use crate::check::{CheckExporter, live_checks};
use crate::children::raise_descriptor_limit;
use crate::config::Options;
use crate::error::{Error, Step};
use crate::store::Store;
use crate::supervisor::{DaemonOptions, Offer, Prepared, Supervisor};
use crate::webhook;
use crate::{broker, http};

/// What a daemon needs of the crates that it does not know.
#[derive(Clone, Copy)]
pub struct Plugins {
    /// Checks each exporter of a config.
    pub check_exporter: CheckExporter,
    /// Spawns the task that serves Docker's network driver.
    pub serve_docker: fn(&Options, tokio::net::UnixListener, Server),
}

/// How [`run_daemon`] ended.
pub enum Outcome {
    /// It was stopped, or another daemon took over.
    Ended,
    /// It never ran: the daemon of a systemd unit has started this program in that unit instead.
    Delegated,
}

/// A daemon that has its folders and its sockets. Callers wait in their queues until it serves.
struct Daemon {
    options: Options,
    plugins: Plugins,
    handles: Handles,
    control: UnixListener,
    broker: UnixListener,
    take_over: UnixListener,
    probes: Option<TcpListener>,
    answers: Option<TcpListener>,
    docker: Option<UnixListener>,
}

#[derive(Default)]
struct Servers {
    api: Server,
    probes: Server,
    answers: Server,
    docker: Server,
}

/// SIGHUP, SIGTERM and SIGINT.
type Signals = [Signal; 3];

/// Runs until SIGTERM or SIGINT, which leave its sandboxes closed, or until another daemon takes over.
/// With `take_over`, it replaces the running daemon if there is one.
pub async fn run_daemon(
    options: Options,
    take_over: bool,
    plugins: Plugins,
) -> Result<Outcome, Error> {
    raise_descriptor_limit()?;
    let runtime_dir = &options.gateway.runtime_dir;
    let Some(mut predecessor) =
        take_over.then(|| Predecessor::connect(runtime_dir)).transpose()?.flatten()
    else {
        if take_over && socket::connect(runtime_dir, SOCKET).is_ok() {
            return Err(Error::NoHandover(
                "it is stopping, or is of a release without take-overs".into(),
            ));
        }
        let signals = listen_for_signals()?;
        let (daemon, prepared) =
            Daemon::prepare(options, plugins, Handles::default(), None).await?;
        let supervisor = prepared.start().await?;
        supervisor.start_exporters().await?;
        return daemon.serve(supervisor, signals, None).await;
    };
    let Answer::Offer(offer, handles, descriptors) = predecessor.greet().await? else {
        return Ok(Outcome::Delegated);
    };
    let start = async {
        let mut offered = descriptors;
        let (daemon, prepared) = tokio::select! {
            prepared = Daemon::prepare(options, plugins, handles, Some((*offer, &mut offered))) => prepared?,
            error = predecessor.gave_up() => return Err(error),
        };
        // Until now a signal has ended only us, and the running daemon would have gone on.
        let signals = listen_for_signals()?;
        let (handover, mut descriptors) = predecessor.ask_for_handover().await?;
        Ok((daemon, prepared.take_over(handover, &mut descriptors).await?, signals))
    };
    match start.await {
        Ok((daemon, supervisor, signals)) => {
            daemon.serve(supervisor, signals, Some(predecessor)).await
        }
        Err(error) => {
            predecessor.report(&error).await;
            Err(error)
        }
    }
}

impl Daemon {
    /// The sockets come before the gateway starts, so that a run which begins meanwhile waits for the
    /// daemon. It would otherwise start its own gateway, perhaps without the daemon's ceiling.
    async fn prepare(
        mut options: Options,
        plugins: Plugins,
        mut handles: Handles,
        offer: Option<(Offer, &mut Descriptors)>,
    ) -> Result<(Self, Prepared), Error> {
        if let Some((Offer { config, .. }, _)) = &offer {
            let kept = config.pass_to(&mut options).map_err(Error::Config)?;
            if !kept.is_empty() {
                warn!(keys = kept.join(", "), "some changes to the config wait for a restart");
            }
        }
        options.gateway.roles = options.listen.find_roles()?;
        let (config, listen) = (&options.gateway, &options.listen);
        live_checks(config, plugins.check_exporter).into_iter().collect::<Result<(), _>>()?;
        handles.lock(&config.runtime_dir)?;
        let store = Store::open(&config.state_dir, &config.runtime_dir)?;
        handles.lock(store.folder())?;
        let probes = listen.metrics.map(|address| handles.listen_on(address)).transpose()?;
        listen.answers.iter().try_for_each(webhook::check_listener)?;
        let answers =
            listen.answers.as_ref().map(|it| handles.listen_on(it.address)).transpose()?;
        let take_over = handles.listen_at(&config.runtime_dir.join(protocol::SOCKET))?;
        let control = handles.listen_at(&config.runtime_dir.join(SOCKET))?;
        let broker = handles.listen_at(&config.runtime_dir.join(outgate_api::broker::SOCKET))?;
        // Until a take-over is certain, the running daemon's roles stand.
        if offer.is_none() {
            config.roles.open_sockets(&config.runtime_dir)?;
        }
        let inbound = handles.listen_at(&config.runtime_dir.join(inbound::SOCKET))?;
        let mut docker = None;
        if let Some(options) = &listen.docker {
            let socket = options.plugin_dir.join(DOCKER_SOCKET);
            match handles.lock(&options.plugin_dir).and_then(|()| handles.listen_at(&socket)) {
                Ok(listener) => docker = Some(listener),
                Err(error) if options.required => return Err(error),
                Err(error) => {
                    warn!(error = error_chain(&error), "running without the Docker driver")
                }
            }
        }
        handles.drop_unused();

        let in_force =
            DaemonOptions { options: options.clone(), check_exporter: plugins.check_exporter };
        let prepared =
            Prepared::new(config.clone(), inbound.into(), Some((in_force, store)), offer).await?;
        Ok((
            Self { options, plugins, handles, control, broker, take_over, probes, answers, docker },
            prepared,
        ))
    }

    async fn serve(
        self,
        supervisor: Arc<Supervisor>,
        signals: Signals,
        predecessor: Option<Predecessor>,
    ) -> Result<Outcome, Error> {
        let Self { options, plugins, handles, control, broker, take_over, probes, answers, docker } =
            self;
        let (servers, folder) = (Servers::default(), &options.gateway.runtime_dir);
        http::serve_api(&supervisor, control, &servers.api).step("serve the API")?;
        broker::serve(&supervisor, broker, &servers.api).step("serve the broker")?;
        if let Some(listener) = probes {
            http::serve_probes(&supervisor, listener, &servers.probes).step("serve the probes")?;
        }
        let answers = answers.zip(options.listen.answers.clone());
        let (in_force, registry) =
            (supervisor.workers.in_force.clone(), supervisor.metrics.registry.clone());
        webhook::start(in_force, registry, answers, &servers.answers).step("start the webhook")?;
        if let Some(listener) = docker {
            let listener = tokio::net::UnixListener::from_std(listener).step("serve Docker")?;
            (plugins.serve_docker)(&options, listener, servers.docker.clone());
        }
        let take_over =
            tokio::net::UnixListener::from_std(take_over).step("listen for a successor")?;
        if predecessor.is_some() {
            options.gateway.roles.open_sockets(folder)?;
            if let Err(error) = supervisor.finish_take_over().await {
                error!(%error, "the old worker goes on until a new one can start");
            }
        }
        info!(socket = %folder.join(SOCKET).display(), version = env!("CARGO_PKG_VERSION"), "ready");
        notify(NotifyState::Ready);

        let [hangup, mut terminate, mut interrupt] = signals;
        let mut told_to_stop =
            async || tokio::select! { _ = terminate.recv() => (), _ = interrupt.recv() => () };
        tokio::spawn(reload_on(hangup, Arc::clone(&supervisor)));
        let successor = async {
            if let Some(predecessor) = predecessor {
                // Its exporters hold the cursors.
                predecessor.await_exit().await;
                if let Err(error) = supervisor.start_exporters().await {
                    error!(error = error_chain(&error), "cannot start the exporters");
                }
            }
            Negotiator {
                listener: take_over,
                supervisor: &supervisor,
                handles: &handles,
                servers: &servers,
            }
            .next()
            .await
        };
        let successor = tokio::select! { successor = successor => Some(successor), () = told_to_stop() => None };
        if let Some(successor) = successor {
            successor.hand_over(&supervisor, &servers).await.step("hand over")?;
            return Ok(Outcome::Ended);
        }

        info!("draining; signal again to stop at once");
        notify(NotifyState::Stopping);
        // One that stays refuses connections, and the next daemon replaces it.
        let _ = fs::remove_file(folder.join(protocol::SOCKET));
        tokio::select! { () = supervisor.drain() => {}, () = told_to_stop() => {} }
        supervisor.stop().await;
        let _ = fs::remove_file(folder.join(SOCKET));
        let _ = fs::remove_file(folder.join(outgate_api::broker::SOCKET));
        info!("stopped; the sandboxes stay closed until a daemon restores them");
        Ok(Outcome::Ended)
    }
}

fn listen_for_signals() -> Result<Signals, Error> {
    let on = |kind| signal(kind).step("listen for signals");
    Ok([on(SignalKind::hangup())?, on(SignalKind::terminate())?, on(SignalKind::interrupt())?])
}

async fn reload_on(mut hangup: Signal, supervisor: Arc<Supervisor>) {
    while hangup.recv().await.is_some() {
        // What is wrong with a file is logged and recorded.
        let _ = supervisor.reload(None).await;
    }
}

/// Tells systemd, if it started us.
fn notify(state: NotifyState) {
    let _ = sd_notify::notify(false, &[state]);
}

/// Docker names a driver after its socket.
const DOCKER_SOCKET: &str = "outgate.sock";
