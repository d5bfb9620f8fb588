//! Reads the config and all that it names again.

use std::sync::Arc;

use outgate_api::control::Reloaded;
use outgate_common::text::error_chain;
use tokio::task::spawn_blocking;
use tracing::{error, warn};

use super::Supervisor;
use crate::authority::Authority;
use crate::check::{CheckExporter, live_checks};
use crate::config::{FixedOptions, Options};
use crate::error::{Error, Refusal, Step};
use crate::exporters::{Exporters, place_leases};
use crate::policies::file;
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
    pub(crate) async fn reload(&self, uid: Option<u32>) -> Result<Reloaded, Refusal> {
        let mut options = self.options.lock().await;
        let config = match &mut *options {
            Some(options) => self.reload_config(options, uid).await,
            None => Ok(Reloaded::default()),
        };
        let files = self.change(move |state| state.reload(uid)).await;
        match (config, files) {
            (Ok(config), Ok(Reloaded { changed, ceiling_changed, deleted, .. })) => {
                Ok(Reloaded { changed, ceiling_changed, deleted, ..config })
            }
            (Ok(_), Err(refusal)) => Err(refusal),
            (Err(error), files) => {
                error!(error, "the config was not taken; the old one stays");
                let others = files.err().map(|refusal| format!("\n{refusal}")).unwrap_or_default();
                let refusal = Refusal::Rejected(format!("the old config stays: {error}{others}"));
                self.state.run(move |state| state.reject_config(&error, uid)).await?;
                self.flush_journal().await;
                Err(refusal)
            }
        }
    }

    /// Runs the exporters of the config in force.
    pub(crate) async fn start_exporters(&self) -> Result<bool, Error> {
        self.exporters.apply(&self.snapshot().global.config).await
    }

    async fn reload_config(
        &self,
        current: &mut DaemonOptions,
        uid: Option<u32>,
    ) -> Result<Reloaded, String> {
        let old = current.clone();
        let (new, mut reloaded) =
            spawn_blocking(move || old.read_again()).await.map_err(|it| it.to_string())??;
        if !reloaded.config.is_empty() {
            let vault = Vault::new(&new.gateway.secrets).map_err(|error| error_chain(&error))?;
            let config = NewConfig {
                config: Arc::new(new.gateway.clone()),
                vault,
                changed: reloaded.config.clone(),
            };
            self.set_config(config, uid).await.map_err(|refusal| refusal.to_string())?;
        }
        current.options = new;
        let exporters = async {
            place_leases(&current.options.gateway, true)
                .step("keep the journal for its exporters")?;
            self.start_exporters().await
        };
        // A new token alone restarts an exporter.
        if exporters.await.map_err(|error| error_chain(&error))?
            && !reloaded.config.iter().any(|key| key == "export")
        {
            reloaded.config.push("export".into());
        }
        for (keys, remedy) in
            [(&reloaded.needs_take_over, "a take-over"), (&reloaded.needs_restart, "a restart")]
        {
            if !keys.is_empty() {
                warn!(keys = keys.join(", "), "some changes to the config wait for {remedy}");
            }
        }
        Ok(reloaded)
    }

    async fn set_config(&self, new: NewConfig, uid: Option<u32>) -> Result<(), Refusal> {
        let (secrets, new) =
            self.with_state(|state| Ok((state.prefetch_secrets(&new), new))).await?;
        secrets.settled().await;
        self.with_state(move |state| Ok(state.set_config(new, uid)?)).await
    }
}

impl DaemonOptions {
    /// The options as the file now has them, less what a reload cannot change, and what differs. It blocks.
    fn read_again(&self) -> Result<(Options, Reloaded), String> {
        let (old, path) = (&self.options, &self.options.gateway.file);
        let text = file::read(path);
        let mut new = old.read_again().map_err(|error| format!("{error:#}"))?;
        let needs_restart = FixedOptions::of(&old.gateway).impose(&mut new.gateway);
        let needs_take_over = old.impose_until_take_over(&mut new);
        let changed = old.live_changes(&new);
        // The first half of a config is a valid one, and may lack the ceiling.
        match text {
            _ if changed.is_empty() => {}
            Ok(text) if !text.is_empty() => {}
            Ok(_) => {
                return Err(format!(
                    "{} is empty; for the defaults, write `version: 1`",
                    path.display()
                ));
            }
            Err(error) => return Err(format!("cannot read {}: {error}", path.display())),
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
