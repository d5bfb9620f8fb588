//! Where a secret is used: on one host or, if it signs requests, on every name below a domain.

use std::fmt;
use std::str::FromStr;

use outgate_policy::{Hostname, InvalidHostname};
use serde::{Deserialize, Serialize};

/// `api.example.com`, or `*.example.com`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct SecretHost {
    name: Hostname,
    is_wildcard: bool,
}

/// Why some text is not a [`SecretHost`].
#[derive(Debug, thiserror::Error)]
pub enum InvalidSecretHost {
    /// It is no name.
    #[error(transparent)]
    Name(#[from] InvalidHostname),
    /// Anyone could have a name below it.
    #[error("a wildcard needs a domain of at least two labels after its `*.`")]
    TooWide,
}

impl SecretHost {
    /// Whether requests to `name` are the secret's.
    pub fn matches(&self, name: &Hostname) -> bool {
        match name.as_str().strip_suffix(self.name.as_str()) {
            Some(front) if self.is_wildcard => front.ends_with('.'),
            Some(front) => front.is_empty(),
            None => false,
        }
    }

    /// Its one name, unless it is a wildcard.
    pub fn exact(&self) -> Option<&Hostname> {
        (!self.is_wildcard).then_some(&self.name)
    }
}

impl From<Hostname> for SecretHost {
    fn from(name: Hostname) -> Self {
        Self { name, is_wildcard: false }
    }
}

impl FromStr for SecretHost {
    type Err = InvalidSecretHost;

    fn from_str(text: &str) -> Result<Self, InvalidSecretHost> {
        let domain = text.strip_prefix("*.");
        let name: Hostname = domain.unwrap_or(text).parse()?;
        if domain.is_some() && !name.as_str().contains('.') {
            return Err(InvalidSecretHost::TooWide);
        }
        Ok(Self { name, is_wildcard: domain.is_some() })
    }
}

impl TryFrom<String> for SecretHost {
    type Error = InvalidSecretHost;

    fn try_from(text: String) -> Result<Self, InvalidSecretHost> {
        text.parse()
    }
}

impl From<SecretHost> for String {
    fn from(host: SecretHost) -> Self {
        host.to_string()
    }
}

impl fmt::Display for SecretHost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.is_wildcard { "*." } else { "" }, self.name)
    }
}
