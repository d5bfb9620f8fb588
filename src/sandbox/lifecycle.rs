//! `outgate pause`, `resume`, `extend`, `forward` and `rm`.

use std::net::TcpListener;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::ensure;
use futures_util::future::select_all;
use outgate_api::client;
use outgate_api::control::{Sandbox, matches};
use outgate_api::record::Labels;
use outgate_common::duration::parse_duration;
use outgate_runner::{Call, Publish, Registry, Shim};
use serde_json::json;

use super::flags::parse_publish;
use crate::control::{Output, sandboxes};
use crate::flags::{ReasonArg, parse_label};
use crate::output::{conclude, warn};

#[derive(clap::Args)]
pub(crate) struct Pause {
    /// The sandbox
    name: String,
    #[command(flatten)]
    pub(super) why: ReasonArg,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
pub(crate) struct Extend {
    /// The sandbox
    name: String,
    /// End it this long from now, such as 2h
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    ttl: Duration,
    #[command(flatten)]
    pub(super) why: ReasonArg,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
pub(crate) struct Forward {
    /// The sandbox
    name: String,
    /// Where to listen, and the port in the sandbox; ADDR defaults to 127.0.0.1, and HOSTPORT 0 is any
    #[arg(required = true, value_name = "[ADDR:]HOSTPORT:PORT", value_parser = parse_publish)]
    ports: Vec<Publish>,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
pub(crate) struct Rm {
    #[arg(required_unless_present = "label", value_name = "NAME")]
    names: Vec<String>,
    /// Every sandbox with this label; if several are given, with all
    #[arg(long, value_name = "K=V", value_parser = parse_label, conflicts_with = "names")]
    label: Vec<(String, String)>,
    #[command(flatten)]
    pub(super) why: ReasonArg,
}

impl Pause {
    pub(super) async fn perform(self, registry: &Registry, paused: bool) -> anyhow::Result<()> {
        let name = &self.name;
        Shim { registry, name }.set_paused(paused).await?;
        let state = if paused { "paused" } else { "running" };
        self.output.show(&json!({ "name": name, "paused": paused }), format!("{name} is {state}"))
    }
}

impl Extend {
    pub(super) async fn perform(self, registry: &Registry) -> anyhow::Result<()> {
        ensure!(
            !self.ttl.is_zero(),
            "--ttl must be longer than zero; `outgate rm` ends a sandbox now"
        );
        let name = &self.name;
        let expires = Shim { registry, name }.extend(self.ttl).await?.expires.unwrap_or_default();
        self.output.show(
            &json!({ "name": name, "expires": expires }),
            format!("{name} ends at {expires:.0}"),
        )
    }
}

impl Forward {
    /// Returns when the sandbox has ended.
    pub(super) async fn perform(self, registry: &Registry) -> anyhow::Result<()> {
        let (name, mut calls, mut routes) = (&self.name, Vec::new(), Vec::new());
        let shim = Shim { registry, name };
        for route in &self.ports {
            let listener = route.bind()?;
            routes.push(Publish { listen: listener.local_addr()?, ..*route });
            calls.push(Box::pin(keep_forwarding(
                shim,
                shim.forward(&listener, route.port).await?,
                listener,
                route.port,
            )));
        }
        let line =
            |Publish { listen, port }: &Publish| format!("{listen} leads to port {port} of {name}");
        self.output.show(&routes, Vec::from_iter(routes.iter().map(line)).join("\n"))?;
        select_all(calls).await;
        anstream::eprintln!("outgate: {name} has ended");
        Ok(())
    }
}

impl Rm {
    /// One that cannot be removed does not save the others.
    pub(super) async fn perform(mut self, registry: &Registry) -> anyhow::Result<ExitCode> {
        if !self.label.is_empty() {
            self.names = labelled(registry, &self.label).await?;
            if self.names.is_empty() {
                warn("no sandbox of `run` or `create` has such labels; `outgate ps` shows theirs");
            }
        }
        let failures =
            self.names.iter().filter_map(|name| outgate_runner::remove(registry, name).err());
        Ok(failures.fold(ExitCode::SUCCESS, |_, error| conclude(Err(error.into()), 1)))
    }
}

/// Asks again whenever the shim hangs up, as it does when gVisor boots a second time.
async fn keep_forwarding(shim: Shim<'_>, first: Call, listener: TcpListener, port: u16) {
    first.ended().await;
    while let Ok(call) = shim.forward(&listener, port).await {
        call.ended().await;
    }
}

/// The sandboxes of `run` and `create` that have all of these labels.
async fn labelled(registry: &Registry, labels: &[(String, String)]) -> anyhow::Result<Vec<String>> {
    let mut ours = Vec::from_iter(registry.names());
    let all = match sandboxes(registry).await {
        Err(client::Error::NoDaemon(_)) if ours.is_empty() => Vec::new(),
        all => all?,
    };
    let has = |own: &Labels| labels.iter().all(|label| matches(&[label.clone()].into(), own));
    // Without root, the registry is closed, and only a shim can say that it is there.
    for Sandbox { name, labels, .. } in all.iter().filter(|_| !Registry::is_privileged()) {
        if has(labels) && (Shim { registry, name }).status().await.is_ok() {
            ours.push(name.clone());
        }
    }
    Ok(all
        .into_iter()
        .filter(|it| has(&it.labels) && ours.contains(&it.name))
        .map(|it| it.name)
        .collect())
}
