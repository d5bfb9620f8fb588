//! What the user of a sandbox may choose of its network: less than its policy allows, and headers.

use ipnet::IpNet;
use outgate_policy::{Errors, Source};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::secret::Secret;

/// A layer of a policy that can only take away.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Narrowing {
    /// A policy's `only`: the names and ranges outside which nothing passes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub only: Option<Vec<String>>,
    /// Ranges to deny.
    #[serde(default)]
    #[schema(value_type = Vec<String>)]
    pub deny: Vec<IpNet>,
}

/// What replaces a sandbox's `narrow` layers, and those of its secrets that have a `header`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewNarrowing {
    /// The layer, if there is to be one.
    #[serde(default)]
    pub narrow: Option<Narrowing>,
    /// Each has a `host`, a `value` and a `header`.
    #[serde(default)]
    pub secrets: Vec<Secret>,
}

impl NewNarrowing {
    /// Whether each secret is a header that brings its value, so that none reads anything of the host's.
    pub fn has_only_header_secrets(&self) -> bool {
        self.secrets.iter().all(|it| {
            it.header.is_some() && it.value.is_some() && it.file.is_none() && it.command.is_none()
        })
    }
}

impl Narrowing {
    /// The same as a policy file.
    pub fn source(&self) -> Result<Source, Errors> {
        Source::file("narrow", serde_json::json!(self).to_string().as_bytes())
    }
}
