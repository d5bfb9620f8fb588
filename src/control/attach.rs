//! `outgate attach` and `outgate policy set`, which both name policies to the daemon.

use std::net::{IpAddr, SocketAddr};
use std::path::{self, PathBuf};

use anyhow::Context;
use outgate_api::client::Client;
use outgate_api::control::{Attachment, Layer, Network};
use outgate_daemon::Options;

use super::{Change, is_inspected, warn_of_distrust};
use crate::flags::LabelArgs;
use crate::layers::{self, Rules};
use crate::output::warn_of_restrictions;
use crate::secrets::SecretArgs;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The sandbox's name in the log
    #[arg(long)]
    name: String,
    /// The host's end of its veth, or its tap
    #[arg(long, value_name = "IF")]
    interface: String,
    /// The network namespace that holds the interface [default: the daemon's]
    #[arg(long, value_name = "PATH")]
    netns: Option<PathBuf>,
    /// A policy file, or the name of one in the daemon's --policy-dir; several add up
    #[arg(long, value_name = "FILE|NAME")]
    policy: Vec<PathBuf>,
    #[command(flatten)]
    rules: Rules,
    #[command(flatten)]
    labels: LabelArgs,
    #[command(flatten)]
    secrets: Box<SecretArgs>,
    /// A TCP service of the host that the sandbox reaches directly, from its real address
    #[arg(long, value_name = "ADDR:PORT")]
    passthrough: Vec<SocketAddr>,
    /// The sandbox's own address, for neighbours, and inbound and passthrough flows [default: found out]
    #[arg(long, value_name = "ADDR")]
    address: Vec<IpAddr>,
    /// Join this network, whose sandboxes reach each other by name where a `peer` rule allows it
    #[arg(long, value_name = "NAME")]
    network: Option<String>,
    /// Its clients trust what `outgate ca` prints, so `grant` need not warn of that
    #[arg(long)]
    trusts_ca: bool,
    #[command(flatten)]
    pub(super) change: Change,
}

#[derive(clap::Args)]
pub(crate) struct SetPolicy {
    pub(super) name: String,
    /// Policy files, or names of ones in the daemon's --policy-dir; they add up
    #[arg(required = true, value_name = "FILE|NAME")]
    policy: Vec<PathBuf>,
    #[command(flatten)]
    pub(super) change: Change,
}

impl Args {
    pub(super) async fn perform(self, client: &Client, options: &Options) -> anyhow::Result<()> {
        let attachment = Attachment {
            interface: self.interface,
            netns: self.netns.map(path::absolute).transpose().context("--netns")?,
            policy: layers(&self.policy, client, options)
                .await?
                .into_iter()
                .chain(self.rules.layers())
                .collect(),
            labels: self.labels.into(),
            passthrough: self.passthrough,
            addresses: self.address,
            secrets: self.secrets.read()?,
            network: self.network.map(|name| Network { name, aliases: Vec::new() }),
            trusts_ca: self.trusts_ca,
            ..Attachment::default()
        };
        let sandbox = client.attach(&self.name, &attachment).await?;
        let warning = if attachment.policy.is_empty() {
            ", with no policy: everything is denied"
        } else {
            ""
        };
        warn_of_restrictions(&sandbox);
        let mut text = format!("{} is guarded on {}{warning}", sandbox.name, sandbox.interface);
        for secret in &sandbox.secrets {
            text +=
                &format!("\nfor {}, give it {}={}", secret.host, secret.name, secret.placeholder);
        }
        self.change.output.show(&sandbox, text)
    }
}

impl SetPolicy {
    pub(super) async fn perform(self, client: &Client, options: &Options) -> anyhow::Result<()> {
        let was_inspected = is_inspected(client, &self.name).await;
        let sandbox =
            client.set_policy(&self.name, layers(&self.policy, client, options).await?).await?;
        if !was_inspected {
            warn_of_distrust(client, &sandbox).await;
        }
        self.change.output.show(&sandbox, format!("{} now runs {}", sandbox.name, sandbox.policy))
    }
}

/// What looks like a path is one, whether or not it exists: a stray file in the working folder must
/// not stand in for a named policy. The daemon reads it, so that it closes the interface on an error.
async fn layers(
    policies: &[PathBuf],
    client: &Client,
    options: &Options,
) -> anyhow::Result<Vec<Layer>> {
    let mut all = Vec::new();
    for policy in policies {
        let is_stream = policy.starts_with("/dev")
            || policy.metadata().is_ok_and(|it| !it.is_file() && !it.is_dir());
        all.push(match layers::as_name(policy) {
            Some(name) => Layer::Name(name.into()),
            None if rustix::process::geteuid().is_root() && !is_stream => {
                Layer::File(path::absolute(policy)?)
            }
            None => match layers::name_in(&layers::policy_dir(client, options).await, policy) {
                Some(name) => Layer::Name(name),
                None => layers::text_layer(&layers::read(policy)?),
            },
        });
    }
    Ok(all)
}
