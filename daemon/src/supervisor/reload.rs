//! Reads the config and all that it names again.

use std::sync::Arc;

use outgate_api::actor::Actor;
use outgate_api::control::Reloaded;
use outgate_common::text::error_chain;
use tokio::task::spawn_blocking;
use tracing::{error, warn};

use super::Supervisor;
use crate::authority::Authority;
use crate::check::{CheckExporter, live_checks};
use crate::config::{FixedOptions, Options, without_quotes};
use crate::error::{Error, Refusal, Step};
use crate::exporters::{Exporters, place_leases};
use crate::secrets::Vault;
use crate::state::NewConfig;

/// The options that a daemon has in force, and what it needs to check new ones.
#[derive(Clone)]
pub(crate) struct DaemonOptions {
    pub(crate) options: Options,
    pub(crate) check_exporter: CheckExporter,
}

impl Supervisor {
    /// The config is taken whole or not at all. Either way, the policy files and the CA's are read.
    pub(crate) async fn reload(&self, actor: Option<Actor>) -> Result<Reloaded, Refusal> {
        let mut options = self.options.lock().await;
        let config = match &mut *options {
            Some(options) => self.reload_config(options, actor.clone()).await,
            None => Ok(Reloaded::default()),
        };
        let exporters = match (&config, &*options) {
            (Ok(_), Some(DaemonOptions { options, .. })) => self.reload_exporters(options).await,
            _ => Ok(false),
        };
        let asker = actor.clone();
        let files = self.change(move |state| state.reload(asker.as_ref())).await;
        let mut reloaded = match config {
            Ok(reloaded) => reloaded,
            Err(error) => {
                error!(error, "the config was not taken; the old one stays");
                let others = files.err().map(|refusal| format!("\n{refusal}")).unwrap_or_default();
                let refusal = Refusal::Rejected(format!("the old config stays: {error}{others}"));
                self.state.run(move |state| state.reject_config(&error, actor.as_ref())).await?;
                self.flush_journal().await;
                return Err(refusal);
            }
        };
        // A new token alone restarts an exporter.
        if matches!(exporters, Ok(true)) && !reloaded.config.iter().any(|key| key == "export") {
            reloaded.config.push("export".into());
        }
        let exporters = exporters.map_err(|error| Refusal::Rejected(error_chain(&error)));
        match files.and_then(|files| exporters.map(|_| files)) {
            Ok(Reloaded { changed, ceiling_changed, deleted, .. }) => {
                let ceiling_changed =
                    ceiling_changed || reloaded.config.iter().any(|key| key == "ceiling");
                Ok(Reloaded { changed, ceiling_changed, deleted, ..reloaded })
            }
            Err(Refusal::Rejected(why)) => Err(Refusal::Rejected(why + &outcome(&reloaded))),
            Err(refusal) => Err(refusal),
        }
    }

    /// Runs the exporters of the config in force, once no earlier daemon's are left.
    pub(crate) async fn start_exporters(&self) -> Result<(), Error> {
        let _no_reload = self.options.lock().await;
        self.exporters.start(&self.snapshot().global.config).await
    }

    /// Returns whether any started or stopped.
    async fn reload_exporters(&self, options: &Options) -> Result<bool, Error> {
        place_leases(&options.gateway, true).step("keep the journal for its exporters")?;
        self.exporters.apply(&self.snapshot().global.config).await
    }

    async fn reload_config(
        &self,
        current: &mut DaemonOptions,
        actor: Option<Actor>,
    ) -> Result<Reloaded, String> {
        let old = current.clone();
        let (new, reloaded) =
            spawn_blocking(move || old.read_again()).await.map_err(|it| it.to_string())??;
        if !reloaded.config.is_empty() {
            let vault = Vault::new(&new.gateway.secrets).map_err(|error| error_chain(&error))?;
            let config = NewConfig {
                config: Arc::new(new.gateway.clone()),
                vault,
                changed: reloaded.config.clone(),
            };
            self.set_config(config, actor).await.map_err(|refusal| refusal.to_string())?;
        }
        // The roles are in force whatever the sockets' modes are.
        if new.gateway.roles != current.options.gateway.roles
            && let Err(error) = new.gateway.roles.open_sockets(&new.gateway.runtime_dir)
        {
            error!(error = error_chain(&error), "some who have a role may be unable to connect");
        }
        current.options = new;
        for (keys, remedy) in
            [(&reloaded.needs_take_over, "a take-over"), (&reloaded.needs_restart, "a restart")]
        {
            if !keys.is_empty() {
                warn!(keys = keys.join(", "), "some changes to the config wait for {remedy}");
            }
        }
        Ok(reloaded)
    }

    async fn set_config(&self, new: NewConfig, actor: Option<Actor>) -> Result<(), Refusal> {
        let ((secrets, before), new) =
            self.with_state(|state| Ok((state.prefetch_secrets(&new), new))).await?;
        secrets.settled().await;
        if let Some(loss) = secrets.loss_since(&before) {
            return Err(Refusal::Rejected(format!("the secret {loss}")));
        }
        self.with_state(move |state| Ok(state.set_config(new, actor.as_ref())?)).await
    }
}

impl DaemonOptions {
    /// The options as the file now has them, less what a reload cannot change, and what differs. It blocks.
    fn read_again(&self) -> Result<(Options, Reloaded), String> {
        let old = &self.options;
        let mut new = old.read_again().map_err(|error| without_quotes(&format!("{error:#}")))?;
        let needs_restart = FixedOptions::of(&old.gateway).impose(&mut new.gateway);
        let needs_take_over = old.impose_until_take_over(&mut new);
        new.gateway.roles = new.listen.find_roles().map_err(|error| error_chain(&error))?;
        let changed = old.live_changes(&new);
        if new.digest != old.digest || !changed.is_empty() {
            new.check_is_whole()?;
        }
        let mut outcomes = live_checks(&new.gateway, self.check_exporter);
        if changed.iter().any(|key| ["ca_cert", "ca_key", "upstream_ca"].contains(&&**key)) {
            outcomes.push(Authority::new(&new.gateway, true).map(drop));
        }
        let checked = outcomes.into_iter().collect::<Result<(), _>>();
        checked
            .and_then(|()| Exporters::prepare(&new.gateway))
            .map_err(|error| error_chain(&error))?;
        Ok((
            new,
            Reloaded { config: changed, needs_take_over, needs_restart, ..Reloaded::default() },
        ))
    }
}

/// What became of the config, for a reload that fails on account of another file.
fn outcome(Reloaded { config, needs_take_over, needs_restart, .. }: &Reloaded) -> String {
    let lists = [
        ("these keys of the config were taken", config),
        ("these wait for a take-over", needs_take_over),
        ("these wait for a restart", needs_restart),
    ];
    let lists = lists.into_iter().filter(|(_, keys)| !keys.is_empty());
    lists.map(|(what, keys)| format!("\n{what}: {}", keys.join(", "))).collect()
}
