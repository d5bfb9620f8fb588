//! The process that the operator starts. It reads their files, starts the server, and does for it the few
//! things that need privilege. It reads no byte from the network.

mod files;
mod tasks;

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, bail, ensure};
use futures_util::stream::{FuturesUnordered, StreamExt};
use outgate_api::channel;
use outgate_api::control::Layer;
use outgate_api::roles::Role;
use outgate_runner::{
    GatewayChoice, Registry, Runtime, SandboxSpec, find_firecracker, find_qemu, find_runc,
    find_runsc,
};
use rustix::net::sockopt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};
use tracing::{info, warn};

use self::files::Files;
use self::tasks::Broker;
use super::messages::{Domain, Limits, Setup};

/// The first argument of the server's process. Its uid follows, and whether it logs JSON.
pub const SERVER: &str = "__server";

/// What the operator has chosen.
pub struct Options {
    /// Where the server listens.
    pub listen: SocketAddr,
    /// The API keys.
    pub key_file: PathBuf,
    /// The files of the certificates and of their key.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// The name to route by.
    pub domain: Option<Domain>,
    /// A sandbox of the host's own files, with the policy, the labels and the runtime.
    pub base: SandboxSpec,
    /// The same with other roots, by name.
    pub templates: BTreeMap<String, SandboxSpec>,
    /// What callers may have.
    pub limits: Limits,
    /// Whom the server runs as, if we are root.
    pub server_uid: u32,
    /// Whether it logs JSON.
    pub json_logs: bool,
}

/// Serves until SIGTERM or SIGINT. `choose_gateway` is asked for each new sandbox.
pub async fn serve(
    mut options: Options,
    registry: Registry,
    choose_gateway: impl AsyncFn() -> anyhow::Result<GatewayChoice>,
) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let files = Files::open(options.key_file.clone(), options.tls.clone())?;
    if !Registry::is_privileged() {
        let roles = registry.daemon().gateway().await.map(|it| it.roles).unwrap_or_default();
        ensure!(
            roles.contains(&Role::User) || roles.contains(&Role::Admin),
            outgate_runner::Error::Unprivileged
        );
    }
    if options.base.attachment.policy.is_empty() {
        warn!("there is no --policy, so sandboxes reach nothing");
    }
    let usual = options.limits.usual;
    let mut trial = options.base.clone();
    (trial.memory, trial.cpus, trial.disk) = (usual.memory, usual.cpus.into(), Some(usual.disk));
    trial.validate()?;
    if Registry::is_privileged() {
        match trial.runtime {
            Runtime::Container => find_runc(),
            Runtime::Gvisor(_) => find_runsc(),
            Runtime::Qemu => find_qemu(),
            Runtime::Firecracker => find_firecracker(),
        }?;
    }
    complete_templates(&mut options);
    let listener =
        listen(options.listen).with_context(|| format!("cannot listen on {}", options.listen))?;
    let address = listener.local_addr()?;
    let setup = Setup {
        domain: options.domain.clone(),
        port: address.port(),
        templates: options.templates.keys().cloned().collect(),
        limits: options.limits,
        credentials: files.current(),
    };
    let (mut server, socket) = start_server(&options).context("cannot start the server")?;
    let broker = Broker::new(options, registry, files, choose_gateway);
    broker.gateway().await?;
    let (mut to_server, mut from_server) = channel::open::<_, ()>(socket, 16)?;
    to_server.send(&setup, &[listener.as_fd()]).await.context("the server has ended")?;
    drop(listener);
    info!(%address, tls = setup.credentials.tls.is_some(), keys = setup.credentials.keys.len(), "ready");

    let mut tasks = FuturesUnordered::new();
    loop {
        tokio::select! {
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            Some(_) = tasks.next() => {}
            call = from_server.recv() => match call {
                Ok(Some(((), mut sockets))) => tasks.extend(sockets.pop().map(|it| broker.answer(it))),
                Ok(None) | Err(_) => {
                    let _ = server.start_kill();
                    bail!("the server has ended ({})", server.wait().await?);
                }
            },
        }
    }
    Ok(server.kill().await?)
}

/// Adds the templates that the SDKs ask for by default, and keeps all sandboxes from our own names.
fn complete_templates(Options { base, templates, domain, .. }: &mut Options) {
    let usual = templates.entry("base".into()).or_insert_with(|| base.clone()).clone();
    templates.entry("code-interpreter-v1".into()).or_insert(usual);
    for policy in templates.values_mut().chain([base]).map(|spec| &mut spec.attachment.policy) {
        // The guard closes this host's addresses, but not those of a proxy in front of it.
        policy.extend(domain.iter().map(|it| Layer::Deny(format!("*.{}", it.name))));
    }
}

/// Connections inherit these options, which the server could not set.
fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let listener = TcpListener::bind(address)?;
    sockopt::set_tcp_nodelay(&listener, true)?;
    sockopt::set_socket_keepalive(&listener, true)?;
    sockopt::set_tcp_keepidle(&listener, std::time::Duration::from_secs(60))?;
    rustix::net::listen(&listener, BACKLOG)?;
    listener.set_nonblocking(true).map(|()| listener)
}

fn start_server(options: &Options) -> std::io::Result<(Child, OwnedFd)> {
    // Each task under way takes a few.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let (ours, theirs) = UnixStream::pair()?;
    let mut command = Command::new("/proc/self/exe");
    command.arg0("outgate").args([
        SERVER,
        &options.server_uid.to_string(),
        &options.json_logs.to_string(),
    ]);
    // Ctrl-C is for us to act on.
    command.env_clear().current_dir("/").process_group(0).kill_on_drop(true);
    Ok((command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn()?, ours.into()))
}

const BACKLOG: i32 = 1024;
