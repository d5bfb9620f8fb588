//! `outgate quarantine` and `outgate release`.

use std::collections::BTreeSet;

use anyhow::{Context, ensure};
use jiff::Timestamp;
use outgate_api::actor::Actor;
use outgate_api::client::{self, Client};
use outgate_api::control::{Gateway, Sandbox, StandingQuarantine};
use outgate_api::record::Labels;
use outgate_common::text::escaped;
use outgate_daemon::{Config, Options, Quarantines};
use outgate_runner::Registry;

use super::{Change, everywhere};
use crate::flags::parse_label;
use crate::output::warn;

#[derive(clap::Args)]
pub(crate) struct Whom {
    #[arg(required_unless_present_any = ["all", "label"])]
    pub(super) name: Option<String>,
    /// Every sandbox, and those that come later
    #[arg(long, conflicts_with_all = ["name", "label"])]
    all: bool,
    /// Every sandbox with this label, and those that come later; if several are given, with all
    #[arg(long, value_name = "K=V", value_parser = parse_label, conflicts_with = "name")]
    label: Vec<(String, String)>,
    #[command(flatten)]
    pub(super) change: Change,
}

impl Whom {
    /// Begins the quarantine if `on`, and otherwise ends it.
    pub(super) async fn perform(
        self,
        client: &Client,
        registry: &Registry,
        options: &Options,
        on: bool,
    ) -> anyhow::Result<()> {
        let state = if on { "quarantined" } else { "released" };
        if let Some(name) = &self.name {
            let sandbox = client.quarantine(name, on).await?;
            warn_once(sandbox.as_slice());
            return self.change.output.show(&sandbox, format!("{name} is {state}"));
        }
        let labels = Labels::from_iter(self.label.iter().cloned());
        ensure!(
            self.label.iter().all(|(key, value)| labels.get(key) == Some(value)),
            "--label gives one key two values, which no sandbox has"
        );
        let actor = Actor::of(rustix::process::getuid().as_raw(), None, self.change.claim());
        let standing = StandingQuarantine { labels, sandbox: None, since: Timestamp::now(), actor };
        if !on && !self.all {
            let daemon = client.gateway().await.ok();
            let stands = |it: &StandingQuarantine| it.is_released_by(&standing.labels);
            if !all_standing(daemon.as_ref(), &options.gateway).iter().any(stands) {
                let arguments = standing.arguments();
                warn(&format!(
                    "no `quarantine {arguments}` stands; `outgate ps` shows those that do"
                ));
            }
        }
        let change = async |gateway: &Client| {
            gateway
                .clone()
                .acting_for(self.change.claim())
                .quarantine_all(&standing.labels, on)
                .await
        };
        let mut all = match everywhere(registry, change).await {
            Err(client::Error::NoDaemon(_)) => {
                change_files(options, &standing, on)?;
                // One may have started meanwhile.
                everywhere(registry, change).await.unwrap_or_default()
            }
            all => all?,
        };
        all.sort_by(|one, other| one.name.cmp(&other.name));
        warn_once(&all);
        if on && !self.all && all.is_empty() {
            warn("no sandbox has such labels now; `outgate ps` shows theirs");
        }
        for name in
            registry.names().filter(|name| self.all && all.iter().all(|it| it.name != *name))
        {
            warn(&format!(
                "no gateway lists {name}, so it is not {state}; `outgate rm {name}` ends it"
            ));
        }
        let (count, arguments) =
            (all.iter().filter(|it| it.quarantined == on).count(), standing.arguments());
        let later = format!(", and any that come before `outgate release {arguments}`");
        let which = if self.all {
            format!("all {count} attached")
        } else {
            format!("{count} with {arguments}")
        };
        self.change
            .output
            .show(&all, escaped(&format!("{state}: {which}{}", if on { &later } else { "" })))
    }
}

/// As the daemon has them, or else as the files do.
pub(super) fn all_standing(daemon: Option<&Gateway>, config: &Config) -> Vec<StandingQuarantine> {
    let mut files = Quarantines::new(config);
    match daemon {
        Some(daemon) => daemon.quarantines.clone(),
        None => files.refresh().map(|()| files.all()).unwrap_or_default(),
    }
}

/// Does without a gateway, since each reads these files before it lets a sandbox start.
fn change_files(options: &Options, standing: &StandingQuarantine, on: bool) -> anyhow::Result<()> {
    let mut files = Quarantines::new(&options.gateway);
    let is_meant = |it: &StandingQuarantine| it.is_released_by(&standing.labels);
    let changed = if on { files.add(standing.clone()) } else { files.remove(is_meant).map(drop) };
    changed.context("no gateway is running, and the standing quarantines cannot be changed")?;
    let kept = if on { "" } else { ", and a sandbox that was quarantined by name stays so" };
    warn(&format!("no gateway is running, so this has no record{kept}"));
    Ok(())
}

fn warn_once(sandboxes: &[Sandbox]) {
    BTreeSet::from_iter(sandboxes.iter().flat_map(|it| &it.warnings))
        .into_iter()
        .for_each(|it| warn(it));
}
