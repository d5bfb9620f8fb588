//! `outgate cni install` and `uninstall`: the plugin's place on a node.

mod files;
mod network;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tracing::{Level, info, warn};

use self::files::Change;
use self::network::{CHAINED, Network};
use crate::options::Options;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Copy this binary to the node's CNI plugins, and chain it after the primary network
    Install(Common),
    /// Remove both, so that new pods start unguarded
    Uninstall {
        #[command(flatten)]
        common: Common,
        /// Also detach the daemon's pods, so that they reach everything
        #[arg(long)]
        open: bool,
        /// Leave the binary, for a runtime that calls it to delete the pods that it added
        #[arg(long)]
        keep_binary: bool,
    },
}

#[derive(clap::Args)]
pub(crate) struct Common {
    /// The node's CNI plugins
    #[arg(long, value_name = "DIR", default_value = "/opt/cni/bin")]
    bin_dir: PathBuf,
    /// The node's CNI configs
    #[arg(long, value_name = "DIR", default_value = "/etc/cni/net.d")]
    conf_dir: PathBuf,
    /// Do so again each second until SIGTERM, which undoes nothing
    #[arg(long)]
    watch: bool,
    /// Change nothing, and exit 1 if something is left to do
    #[arg(long, conflicts_with = "watch")]
    check: bool,
}

pub(crate) fn run(command: &Command, options: &Options) -> Result<ExitCode> {
    crate::gateway::start_logging(Level::INFO, options.gateway.json_logs);
    let (Command::Install(common) | Command::Uninstall { common, .. }) = command;
    let exempt = options.gateway.kubernetes.exempt.clone();
    let mut node = Node { common, options, exempt, binary_is_ours: false };
    crate::block_on(async {
        if common.watch {
            return node.watch(command).await.map(|()| ExitCode::SUCCESS);
        }
        match node.settle(command).await {
            Err(error) if common.check => {
                anstream::println!("{error:#}");
                Ok(ExitCode::FAILURE)
            }
            outcome => outcome.map(|()| ExitCode::SUCCESS),
        }
    })
}

struct Node<'a> {
    common: &'a Common,
    options: &'a Options,
    exempt: Vec<String>,
    /// The installed binary has been compared with ours, byte for byte.
    binary_is_ours: bool,
}

impl Node<'_> {
    async fn watch(&mut self, command: &Command) -> Result<()> {
        let mut terminate = signal(SignalKind::terminate()).context("cannot listen for signals")?;
        let mut reported = None;
        loop {
            let problem = self.settle(command).await.err().map(|error| format!("{error:#}"));
            if let Some(error) = problem.as_ref().filter(|_| problem != reported) {
                warn!(error, "trying again each second");
            }
            reported = problem;
            if tokio::time::timeout(WATCH_INTERVAL, terminate.recv()).await.is_ok() {
                return Ok(());
            }
            // Like the daemon, which says what is wrong, we keep the last config that was valid.
            if let Ok(options) = self.options.read_again() {
                self.exempt = options.gateway.kubernetes.exempt;
            }
        }
    }

    async fn settle(&mut self, command: &Command) -> Result<()> {
        match *command {
            Command::Install(_) => self.install(),
            Command::Uninstall { open, keep_binary, .. } => {
                self.uninstall(keep_binary)?;
                if open { self.open_pods().await } else { Ok(()) }
            }
        }
    }

    /// The binary goes in first: a runtime calls it the instant that a config names it.
    fn install(&mut self) -> Result<()> {
        let (ours, installed) = (Path::new("/proc/self/exe"), self.common.bin_dir.join(BINARY));
        // Reading both is too much for each second, or for a probe.
        let trusts_size = self.binary_is_ours || self.common.check;
        if !(files::is_like(&installed, ours) && (trusts_size || files::is_same(&installed, ours)))
        {
            self.make(&installed, &Change::CopyProgram(ours))?;
        }
        self.binary_is_ours = true;

        // Without a usable primary, an earlier copy stays: were it removed, pods would start open
        // as soon as the primary came back.
        let chained = Network::primary(&self.common.conf_dir)?.with_plugin(json!({
            "type": BINARY,
            "runtimeDir": self.options.listen.runtime_dir.to_string_lossy(),
            "exemptNamespaces": self.exempt,
            "capabilities": { "io.kubernetes.cri.pod-annotations": true },
        }));
        self.gate().into_iter().try_for_each(|gate| self.write(&gate, &chained))?;
        self.write(&self.common.conf_dir.join(CHAINED), &chained)?;
        chained.check_precedence()
    }

    fn uninstall(&self, keep_binary: bool) -> Result<()> {
        // A runtime that reads only the gate must be left with a network.
        if let Some(gate) = self.gate() {
            self.write(&gate, &Network::primary(&self.common.conf_dir)?)?;
        }
        self.remove(&self.common.conf_dir.join(CHAINED))?;
        if keep_binary { Ok(()) } else { self.remove(&self.common.bin_dir.join(BINARY)) }
    }

    async fn open_pods(&self) -> Result<()> {
        let client = self.options.client();
        let mut pods = client.sandboxes().await?;
        pods.retain(|sandbox| sandbox.labels.contains_key(MARK));
        for pod in pods {
            ensure!(!self.common.check, "{} is still attached", pod.name);
            client.detach(&pod.name, true).await?;
            info!(sandbox = pod.name, "opened");
        }
        Ok(())
    }

    /// Our config's place in the folder that holds nothing else, if the node has one.
    fn gate(&self) -> Option<PathBuf> {
        let folder = self.common.conf_dir.join(GATE);
        folder.is_dir().then(|| folder.join(CHAINED))
    }

    fn write(&self, path: &Path, network: &Network) -> Result<()> {
        let text = network.to_string();
        if files::read(path).is_ok_and(|old| old == text.as_bytes()) {
            return Ok(());
        }
        self.make(path, &Change::Write(&text))
    }

    fn remove(&self, path: &Path) -> Result<()> {
        let exists = path.try_exists().with_context(|| format!("cannot find {}", path.display()));
        if exists? { self.make(path, &Change::Remove) } else { Ok(()) }
    }

    fn make(&self, path: &Path, change: &Change) -> Result<()> {
        let (verb, place) = (change.verb(), path.display());
        ensure!(!self.common.check, "has yet to {verb} {place}");
        change.make(path).with_context(|| format!("cannot {verb} {place}"))?;
        info!(file = %place, change = verb, "changed");
        Ok(())
    }
}

/// The plugin's `type`, and so its file's name.
const BINARY: &str = "outgate";
/// A runtime that takes this for its folder of configs has no network until we are part of it.
const GATE: &str = "outgate.d";
/// A label that the plugin gives each of its sandboxes.
const MARK: &str = "cni.container";
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
