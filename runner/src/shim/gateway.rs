//! The gateway that guards a shim's sandbox, and the lease that keeps an on-demand one running.

use std::ffi::OsString;
use std::fs::File;
use std::future::pending;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use outgate_api::actor::Claim;
use outgate_api::channel::{self, Receiver, Sender};
use outgate_api::client::Client;
use outgate_api::control::{Attachment, Sandbox};
use outgate_api::on_demand::{FOLDER, LEASE_SOCKET, Lease, MAX_MESSAGE_BYTES, ROLE, Start};
use outgate_api::secret::Secret;
use outgate_common::socket;
use serde_json::Value;
use tokio::process::Command;
use tokio::time::{sleep, timeout};

use super::git;
use super::messages::GatewayChoice;
use crate::error::{During, Error};
use crate::registry::{Registration, Registry};
use crate::spec::SandboxSpec;
use crate::sys;

pub(super) struct GatewayHandle {
    pub(super) client: Client,
    lease: Option<LeaseChannel>,
}

type LeaseChannel = (Sender<Start<Value>>, Receiver<Lease>);

impl GatewayHandle {
    /// Returns once the gateway is ready.
    pub(super) async fn join(
        choice: GatewayChoice,
        registry: &Registry,
        registration: &Registration,
    ) -> Result<Self, Error> {
        let GatewayChoice::OnDemand { key, config, env } = choice else {
            return Ok(Self { client: registry.daemon(), lease: None });
        };
        let (folder, lease) = lease(registry, &key, &config, &env).await?;
        registration.link_gateway(&folder).during("register the sandbox's gateway")?;
        Ok(Self { client: Client::on_demand(folder), lease: Some(lease) })
    }

    /// Has the records of its changes name this person.
    pub(super) fn acting_for(self, claim: Claim) -> Self {
        Self { client: self.client.acting_for(claim), ..self }
    }

    /// Attaches a sandbox, and sets each secret's variable in `spec` to its placeholder. Only the
    /// gateway knows the placeholders of the secrets in its config.
    pub(super) async fn attach(
        &self,
        spec: &mut SandboxSpec,
        mut attachment: Attachment,
    ) -> Result<Sandbox, Error> {
        let sandbox = self.client.attach(&spec.name, &attachment).await?;
        let mut agree = true;
        for secret in attachment.secrets.iter_mut().filter(|it| it.header.is_none()) {
            let usual = Secret::usual_placeholder(&secret.name);
            let mut all = sandbox
                .secrets
                .iter()
                .filter(|it| it.name == secret.name)
                .map(|it| &it.placeholder);
            let chosen = all.clone().find(|&it| *it != usual).unwrap_or(&usual);
            agree &= all.all(|it| it == chosen);
            spec.env.push((secret.name.as_str().into(), chosen.into()));
            secret.placeholder = Some(chosen.clone());
        }
        let mut held = sandbox.secrets.clone();
        held.retain(|it| {
            attachment.secrets.iter().any(|own| own.name == it.name && own.header.is_none())
        });
        spec.env.extend(git::variables(spec, &held));
        // Items of the config that share a name share one variable, and so need one placeholder.
        Ok(if agree { sandbox } else { self.client.attach(&spec.name, &attachment).await? })
    }

    /// Refuses a network whose other members have another gateway, where no rule could reach them.
    pub(super) async fn check_network(
        &self,
        registry: &Registry,
        network: &str,
    ) -> Result<(), Error> {
        let members = async |gateway: &Client| {
            let all = gateway.sandboxes().await.unwrap_or_default().into_iter();
            Vec::from_iter(
                all.filter(|it| it.network.as_deref() == Some(network)).map(|it| it.name),
            )
        };
        for gateway in registry.on_demand_gateways().into_iter().chain([registry.daemon()]) {
            let (before, theirs) = (members(&self.client).await, members(&gateway).await);
            // Asking twice keeps one that is just coming or going here from looking foreign.
            let ours = [before, members(&self.client).await].concat();
            if let Some(name) = theirs.iter().find(|name| !ours.contains(name)) {
                return Err(Error::Invalid(format!(
                    "{name} is on the network {network}, but has another gateway; create both with \
                     the same gateway options and resource limits, or start a daemon before either"
                )));
            }
        }
        Ok(())
    }

    /// Waits until an on-demand gateway has died. A daemon that dies may come back.
    pub(super) async fn died(&mut self) -> Error {
        let Some((_, answers)) = &mut self.lease else { return pending().await };
        let _ = answers.recv().await;
        Error::Reported("the sandbox's gateway has died".into())
    }

    /// If no other sandbox uses an on-demand gateway, returns once it has synced the journal.
    pub(super) async fn leave(self) {
        if let Some((ours, mut answers)) = self.lease {
            drop(ours);
            let _ = timeout(JOIN_DEADLINE, answers.recv()).await;
        }
    }
}

/// Keeps an on-demand gateway running while it has no sandbox, so that the next one starts sooner.
pub struct GatewayLease {
    key: String,
    _lease: LeaseChannel,
}

impl GatewayLease {
    /// Makes `held` a lease on the gateway of `choice`, or none if that is the daemon.
    pub async fn renew(
        held: &mut Option<Self>,
        registry: &Registry,
        choice: &GatewayChoice,
    ) -> Result<(), Error> {
        match choice {
            GatewayChoice::Daemon { .. } => *held = None,
            GatewayChoice::OnDemand { key, .. }
                if held.as_ref().is_some_and(|it| it.key == *key) => {}
            GatewayChoice::OnDemand { key, config, env } => {
                *held = Some(Self {
                    key: key.clone(),
                    _lease: lease(registry, key, config, env).await?.1,
                });
            }
        }
        Ok(())
    }
}

/// Finds or starts a gateway that has room, and returns its folder too.
async fn lease(
    registry: &Registry,
    key: &str,
    config: &Value,
    env: &[(OsString, OsString)],
) -> Result<(PathBuf, LeaseChannel), Error> {
    let join = async {
        let mut number = 0;
        loop {
            let folder = registry.runtime_dir.join(FOLDER).join(format!("{key}-{number}"));
            match request_lease(&folder, config, env).await.during("start a gateway")? {
                (Lease::Granted, lease) => break Ok((folder, lease)),
                (Lease::Busy, _) => sleep(BUSY_PAUSE).await,
                (Lease::Full, _) => number += 1,
                (Lease::Failed(why), _) => break Err(Error::Reported(why)),
            }
        }
    };
    timeout(JOIN_DEADLINE, join).await.during("start a gateway")?
}

/// Asks the gateway that has `folder`, and starts one if there is none.
async fn request_lease(
    folder: &Path,
    config: &Value,
    env: &[(OsString, OsString)],
) -> io::Result<(Lease, LeaseChannel)> {
    let (stream, is_new) = match socket::connect(folder, LEASE_SOCKET) {
        Err(error) if socket::is_absent(&error) => (spawn(folder, env)?, true),
        stream => (stream?, false),
    };
    let (mut sender, mut receiver) = channel::open(stream.into(), MAX_MESSAGE_BYTES)?;
    if is_new {
        sender
            .send(&Start { folder: folder.into(), config: config.clone() }, &[])
            .await
            .map_err(io::Error::other)?;
    }
    let answer = match receiver.recv().await.map_err(io::Error::other)? {
        Some((answer, _)) => answer,
        None if is_new => return Err(io::Error::other("it ended before it was ready")),
        // It was leaving.
        None => Lease::Busy,
    };
    Ok((answer, (sender, receiver)))
}

fn spawn(folder: &Path, env: &[(OsString, OsString)]) -> io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    // Its warnings go where ours do, but a reader that stalls must not stall other sandboxes.
    let stderr = File::options().write(true).custom_flags(libc::O_NONBLOCK).open("/proc/self/fd/2");
    let mut command = Command::new("/proc/self/exe");
    command.arg0("outgate").arg(ROLE).arg(folder).current_dir("/");
    command.env_clear().envs(env.iter().cloned());
    // Other sandboxes may come to use it, so it must survive the killing of our process tree.
    sys::start_detached(command.as_std_mut());
    command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
    command.stderr(stderr.map_or_else(|_| Stdio::null(), Stdio::from)).spawn().map(|_| ours)
}

/// A gateway starts and stops within a second on an idle machine.
const JOIN_DEADLINE: Duration = Duration::from_secs(60);
const BUSY_PAUSE: Duration = Duration::from_millis(10);
