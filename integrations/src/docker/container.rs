//! What the driver knows of a container, whether Docker's API or its files said so.

use std::path::PathBuf;

use outgate_api::record::Labels;
use serde::{Deserialize, Serialize};

/// A container that asks to join, as Docker's API or its files describe it.
pub(super) struct JoiningContainer {
    pub(super) id: Id,
    pub(super) name: String,
    pub(super) image: String,
    pub(super) labels: Labels,
    /// By name, and whether each is guarded.
    pub(super) networks: Vec<(String, bool)>,
    pub(super) is_running: bool,
    pub(super) engine: Info,
}

/// Docker's id for a network, an endpoint or a container. It is safe in a path.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Id(String);

/// What Docker says of itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Info {
    pub(super) server_version: String,
    pub(super) docker_root_dir: PathBuf,
}

impl Id {
    pub(super) fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Id {
    type Error = &'static str;

    fn try_from(id: String) -> Result<Self, Self::Error> {
        let is_id = id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_id.then_some(Self(id)).ok_or("an id must be 64 hexadecimal digits")
    }
}
