//! A gateway for the sandboxes that start while no daemon runs. It saves nothing, runs no exporters,
//! and exits when its last sandbox has gone. [`outgate_api::on_demand`] describes the protocol.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, io};

use outgate_api::channel::{self, Receiver, Sender};
use outgate_api::control::SOCKET;
use outgate_api::inbound;
use outgate_api::on_demand::{LEASE_SOCKET, Lease, MAX_MESSAGE_BYTES, Start};
use outgate_api::server::Server;
use outgate_common::lock::LockedFolder;
use outgate_common::text::error_chain;
use outgate_common::{file, socket};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;

use crate::children::raise_descriptor_limit;
use crate::config::Config;
use crate::error::{Error, Step};
use crate::http;
use crate::supervisor::{Prepared, Supervisor};

/// Names the on-demand gateway that this process may use. Two commands get the same key only if a
/// gateway that one starts would be just like the other's, and would end with the same service.
pub fn sharing_key(config: &Config) -> String {
    let stamp = |path: &Path| {
        let file = fs::metadata(path).ok()?;
        Some((file.dev(), file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
    };
    let presets =
        fs::read_dir(&config.preset_dir).into_iter().flatten().flatten().map(|it| it.path());
    let named = [&config.ceiling, &config.ca_cert, &config.ca_key, &config.upstream_ca];
    let files =
        named.into_iter().flatten().cloned().chain(presets).chain(["/proc/self/exe".into()]);
    let namespaces =
        ["net", "mnt", "pid", "user"].map(|it| fs::read_link(format!("/proc/self/ns/{it}")).ok());
    let everything = json!([
        serde_json::to_value(config).unwrap_or_default(),
        Vec::from_iter(files.map(|path| stamp(&path))),
        namespaces,
        fs::read_to_string("/proc/self/cgroup").ok(),
        fs::read_to_string("/proc/self/limits").ok(),
        rustix::process::getpriority_process(None).ok(),
        gateway_environment(config),
    ]);
    hex::encode(&Sha256::digest(everything.to_string())[..12])
}

/// The variables of this process that an on-demand gateway needs. It is given no others.
pub fn gateway_environment(config: &Config) -> Vec<(OsString, OsString)> {
    // Secrets of the config may come from any variable.
    let is_needed = |name: &[u8]| {
        !config.secrets.is_empty() || name.starts_with(b"SSL_CERT_") || name.starts_with(b"LD_")
    };
    env::vars_os().filter(|(name, _)| is_needed(name.as_encoded_bytes())).collect()
}

/// Is an on-demand gateway, whose first lease is `first`.
pub async fn serve_on_demand(first: OwnedFd, start_logging: fn(&Config)) -> Result<(), Error> {
    let (mut shim, mut from_shim) =
        channel::open(first, MAX_MESSAGE_BYTES).step("reach the shim")?;
    let start = from_shim.recv().await.map_err(io::Error::other).step("hear the shim")?;
    let Some((Start::<Config> { folder, mut config }, _)) = start else { return Ok(()) };
    start_logging(&config);
    config.max_sandboxes = config.max_sandboxes.min(MAX_SANDBOXES);
    let refusal = match OnDemandGateway::start(folder, config).await {
        Ok(Some(gateway)) => return gateway.serve((shim, from_shim)).await,
        Ok(None) => Lease::Busy,
        Err(error) => Lease::Failed(error_chain(&error)),
    };
    // A shim that has gone needs no answer.
    let _ = shim.send(&refusal, &[]).await;
    Ok(())
}

struct OnDemandGateway {
    config: Config,
    supervisor: Arc<Supervisor>,
    leases: UnixListener,
    /// The folder that the recorder writes in.
    journal: File,
    folder: LockedFolder,
}

type LeaseChannel = (Sender<Lease>, Receiver<Start<Config>>);

impl OnDemandGateway {
    /// Returns `None` if another gateway has the folder.
    async fn start(path: PathBuf, config: Config) -> Result<Option<Self>, Error> {
        raise_descriptor_limit()?;
        // Those of gateways that were killed.
        LockedFolder::sweep(path.parent().unwrap_or(&path));
        let step = format!("use {}", path.display());
        let Some(folder) = LockedFolder::try_create(&path).step(&step)? else { return Ok(None) };
        let listen = |name| socket::listen(&path.join(name), None).step(&step);
        let (control, leases) = (listen(SOCKET)?, listen(LEASE_SOCKET)?);
        let inbound = listen(inbound::SOCKET)?.into_std().step(&step)?;
        let supervisor =
            Prepared::new(config.clone(), inbound.into(), None, None).await?.start().await?;
        let journal = File::open(config.state_dir.join("audit")).step("open the journal")?;
        let served =
            control.into_std().and_then(|it| http::serve_api(&supervisor, it, &Server::default()));
        served.step("serve the API")?;
        Ok(Some(Self { config, supervisor, leases, journal, folder }))
    }

    async fn serve(self, first: LeaseChannel) -> Result<(), Error> {
        let mut terminate = signal(SignalKind::terminate()).step("listen for signals")?;
        let mut held = JoinSet::new();
        held.spawn(hold(first, Lease::Granted));
        // The last lease stays open until the end, so that its shim can wait for the journal.
        let _last = loop {
            tokio::select! {
                accepted = self.leases.accept() => {
                    let Some((stream, _)) = outgate_api::http::accepted(accepted).await else { continue };
                    let has_room = held.len() < self.config.max_sandboxes as usize
                        && self.has_its_journal();
                    if let Ok(lease) = stream.into_std().and_then(|it| channel::open(it.into(), 0)) {
                        held.spawn(hold(lease, if has_room { Lease::Granted } else { Lease::Full }));
                    }
                }
                ended = held.join_next() => if held.is_empty() { break ended },
                // Whoever stops a service signals its shims too, and they still need the gateway.
                _ = terminate.recv() => {}
            }
        };
        drop(self.leases);
        // To a command that asks every gateway, this one is gone already.
        let _ = fs::remove_file(self.folder.path().join(SOCKET));
        self.supervisor.stop().await;
        drop(self.folder);
        Ok(())
    }

    /// Whether the journal is still where the options say. If it was deleted or moved, a new sandbox's
    /// records would not be found there.
    fn has_its_journal(&self) -> bool {
        let named = self.config.state_dir.join("audit");
        file::is_at(&self.journal, &named).unwrap_or(false)
    }
}

/// Answers a shim, and returns the channel when the shim has closed its end.
async fn hold(mut channel: LeaseChannel, answer: Lease) -> LeaseChannel {
    if channel.0.send(&answer, &[]).await.is_ok() {
        let _ = channel.1.recv().await;
    }
    channel
}

/// The kernel's maps grow with the capacity, and so does the time to start. Further sandboxes get
/// another gateway.
const MAX_SANDBOXES: u32 = 32;
