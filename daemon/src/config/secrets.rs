//! The config's `secrets` list.

use std::path::{self, Path, PathBuf};

use anyhow::{Context, ensure};
use outgate_api::secret::Secret;
use outgate_policy::Hostname;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::values::Span;

/// A secret in the daemon's config, which sandboxes are given by name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConfiguredSecret {
    /// Its host and source.
    pub secret: Secret,
    /// The variable of our environment that is its source, if none in `secret` is.
    pub env: Option<String>,
}

/// One item, as written. The gateway checks that its keys go together.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Item {
    name: String,
    host: Hostname,
    env: Option<String>,
    file: Option<PathBuf>,
    command: Option<Vec<String>>,
    lifetime: Option<Span>,
    placeholder: Option<String>,
    exclusive: Option<bool>,
    /// Known only to be refused, since the error for an unknown key would quote its line.
    value: Option<IgnoredAny>,
}

impl Item {
    pub(super) fn relative_to(&mut self, folder: &Path) {
        self.file = self.file.take().map(|file| folder.join(file));
    }

    pub(super) fn into_secret(self) -> anyhow::Result<ConfiguredSecret> {
        let Self { name, host, env, file, command, lifetime, placeholder, exclusive, value } = self;
        ensure!(
            value.is_none(),
            "the config takes no secret's `value`; use `env`, `file` or `command`"
        );
        let secret = Secret {
            name,
            host: Some(host),
            value: None,
            header: None,
            file: file.map(path::absolute).transpose().context("cannot use a secret's `file`")?,
            command,
            lifetime: lifetime.map(|span| span.0.as_secs_f64()),
            placeholder,
            exclusive,
        };
        Ok(ConfiguredSecret { secret, env })
    }
}
