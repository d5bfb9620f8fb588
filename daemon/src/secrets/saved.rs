//! What is saved of the secrets that a sandbox has from the config. If one leaves the config, its host
//! still refuses other credentials after a restart.

use std::sync::Arc;

use outgate_api::secret::{Secret, SecretConfig, SecretHost, Usage};
use serde::{Deserialize, Serialize};

use super::{Keyring, Vault};
use crate::error::Refusal;

/// A secret's host. It has no place for a value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SavedHost {
    name: Arc<str>,
    host: SecretHost,
    placeholder: Arc<str>,
    exclusive: bool,
}

impl Keyring {
    /// The hosts of those among `asked` that name none themselves.
    pub(crate) fn hosts_to_save(&self, asked: &[Secret]) -> Vec<SavedHost> {
        let is_named = |it: &SecretConfig| {
            asked.iter().any(|asked| asked.host.is_none() && asked.name == *it.name)
        };
        let saved = |SecretConfig { name, host, placeholder, exclusive, .. }| SavedHost {
            name,
            host,
            placeholder,
            exclusive,
        };
        self.config().into_iter().filter(is_named).map(saved).collect()
    }
}

impl Vault {
    /// Fails if a secret has left the config, and its host was not saved.
    pub(crate) fn restore(
        &mut self,
        asked: &[Secret],
        hosts: &[SavedHost],
    ) -> Result<Keyring, Refusal> {
        let without_value = |SavedHost { name, host, placeholder, exclusive }| SecretConfig {
            name,
            host,
            placeholder,
            exclusive,
            value: None,
            retired: None,
            header: None,
            usage: Usage::default(),
        };
        let keyring = self.reopen(asked, hosts.iter().cloned().map(without_value).collect());
        match asked.iter().find(|it| keyring.config.iter().all(|key| *key.name != it.name)) {
            Some(lost) => {
                Err(Refusal::invalid("secrets", format!("the config has no {}", lost.name)))
            }
            None => Ok(keyring),
        }
    }
}
