//! What the driver knows of a container, whether Docker's API or its files said so.

use std::collections::BTreeMap;
use std::path::PathBuf;

use outgate_api::record::Labels;
use serde::{Deserialize, Serialize};

/// A container that asks to join, as Docker's API or its files describe it.
pub(super) struct JoiningContainer {
    pub(super) id: Id,
    pub(super) name: String,
    pub(super) image: String,
    pub(super) labels: Labels,
    /// With the one that it is joining.
    pub(super) networks: Vec<JoinedNetwork>,
    pub(super) is_running: bool,
    pub(super) engine: Info,
}

/// One of a container's networks.
pub(super) struct JoinedNetwork {
    pub(super) name: String,
    /// Empty if Docker knows no network of that name.
    pub(super) id: String,
    pub(super) kind: NetworkKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum NetworkKind {
    /// It is another driver's.
    Unguarded,
    /// It leads out, as its policy allows.
    Ordinary,
    /// It leads only to its other containers.
    Internal,
}

/// A container's networks, as both the API and the files have them.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct NetworkSettings {
    /// By the network's name, or until the first start by what the user typed.
    pub(super) networks: Option<BTreeMap<String, Membership>>,
}

#[derive(Deserialize)]
pub(super) struct Membership {
    #[serde(default, rename = "NetworkID")]
    pub(super) network: String,
    #[serde(rename = "Aliases")]
    aliases: Option<Vec<String>>,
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

impl JoiningContainer {
    /// How many of its networks are of this kind.
    pub(super) fn count(&self, kind: NetworkKind) -> usize {
        self.networks.iter().filter(|network| network.kind == kind).count()
    }
}

impl NetworkSettings {
    /// The aliases on one network. `key` finds a network whose id Docker has yet to fill in.
    pub(super) fn aliases(self, network: &Id, key: Option<&str>) -> Vec<String> {
        let memberships = self.networks.into_iter().flatten();
        let wanted = memberships.filter(|(own, it)| it.network == network.0 || Some(&**own) == key);
        wanted.flat_map(|(_, it)| it.aliases.unwrap_or_default()).collect()
    }
}

impl Id {
    /// As Docker's commands show it.
    pub(super) fn short(&self) -> &str {
        &self.0[..12]
    }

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
