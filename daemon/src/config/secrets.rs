//! The config's `secrets` list.

use std::path::{self, Path, PathBuf};

use anyhow::{Context, bail, ensure};
use outgate_api::secret::{Secret, SecretHost, SecretPlace};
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
    host: SecretHost,
    env: Option<String>,
    file: Option<PathBuf>,
    command: Option<Vec<String>>,
    lifetime: Option<Span>,
    placeholder: Option<String>,
    exclusive: Option<bool>,
    #[serde(default, rename = "in")]
    places: OneOrMore,
    #[serde(default)]
    services: OneOrMore,
    #[serde(default)]
    regions: OneOrMore,
    #[serde(default)]
    credential_calls: bool,
    /// Known only to be refused, since the error for an unknown key would quote its line.
    value: Option<IgnoredAny>,
}

/// One word can stand for a list of one, as in a policy.
#[derive(Clone, Default, Deserialize)]
#[serde(untagged, expecting = "a word, or a list of words")]
enum OneOrMore {
    #[default]
    #[serde(skip)]
    None,
    One(String),
    More(Vec<String>),
}

impl OneOrMore {
    /// An empty list could mean everything or nothing.
    fn into_list(self, key: &str) -> anyhow::Result<Vec<String>> {
        match self {
            Self::None => Ok(Vec::new()),
            Self::One(word) => Ok(vec![word]),
            Self::More(words) if words.is_empty() => bail!("a secret's `{key}` lists nothing"),
            Self::More(words) => Ok(words),
        }
    }
}

impl Item {
    pub(super) fn relative_to(&mut self, folder: &Path) {
        self.file = self.file.take().map(|file| folder.join(file));
    }

    pub(super) fn into_secret(self) -> anyhow::Result<ConfiguredSecret> {
        let Self {
            name, host, env, file, command, lifetime, placeholder, exclusive, value, ..
        } = self;
        let places = self.places.into_list("in")?.into_iter().map(SecretPlace::try_from);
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
            places: places.collect::<Result<_, _>>().map_err(anyhow::Error::msg)?,
            services: self.services.into_list("services")?,
            regions: self.regions.into_list("regions")?,
            credential_calls: self.credential_calls,
        };
        Ok(ConfiguredSecret { secret, env })
    }
}
