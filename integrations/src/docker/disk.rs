//! Docker's data folder. It has what the API does not show, and is all there is to go by while
//! dockerd starts: containers with a restart policy join before the API is served.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use outgate_api::record::Labels;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::container::{Id, Info, JoinedNetwork, JoiningContainer, NetworkSettings};
use super::networks::Networks;
use super::resolv_conf::ResolvConfFile;

/// The flags of `docker run` that concern us.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct HostConfig {
    pub(super) dns: Option<Vec<String>>,
    pub(super) port_bindings: Option<BTreeMap<String, Option<Vec<PortBinding>>>>,
    pub(super) publish_all_ports: bool,
}

/// The host's side of a `-p`. What was not given is empty.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct PortBinding {
    pub(super) host_ip: String,
    pub(super) host_port: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedContainer {
    name: String,
    state: SavedState,
    config: SavedConfig,
    network_settings: NetworkSettings,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedState {
    running: bool,
    restarting: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedConfig {
    image: String,
    labels: Option<Labels>,
}

pub(super) fn host_config(engine: &Info, container: &Id) -> Result<HostConfig> {
    read(&folder(engine, container).join("hostconfig.json"))
}

/// The aliases on `network` that the container had when Docker last saved it.
pub(super) fn aliases(container: &JoiningContainer, network: &Id) -> Result<Vec<String>> {
    let saved = saved(&container.engine, &container.id)?;
    let name = container.networks.iter().find(|it| it.id == network.as_str()).map(|it| &*it.name);
    Ok(saved.network_settings.aliases(network, name))
}

pub(super) fn resolv_conf(engine: &Info, container: &Id) -> ResolvConfFile {
    ResolvConfFile(folder(engine, container).join("resolv.conf"))
}

/// The starting container whose namespace is `sandbox_key`. `engine` is as it was last seen.
pub(super) fn joining(
    mut engine: Info,
    sandbox_key: &Path,
    ours: &Networks,
) -> Result<JoiningContainer> {
    let store = engine.docker_root_dir.join("network/files/local-kv.db");
    let bytes = fs::read(&store).context(format!("cannot read {}", store.display()))?;
    let id = owner(&bytes, sandbox_key).context(IDENTIFY)?;
    let saved = saved(&engine, &id)?;
    if saved.state.running && !saved.state.restarting {
        return Err(io::Error::other("it is running, so its files may be behind"))
            .context(IDENTIFY);
    }
    // An upgrade is a common reason for dockerd to start.
    if !resolv_conf(&engine, &id).could_be_by(&engine.server_version) {
        engine.server_version.clear();
    }
    let mut networks = Vec::new();
    for (name, membership) in saved.network_settings.networks.into_iter().flatten() {
        // The id is empty until the container's first start, which only the API can ask for.
        let id = Id::try_from(membership.network).ok().context(IDENTIFY)?;
        networks.push(JoinedNetwork { name, kind: ours.kind(&id)?, id: id.as_str().into() });
    }
    Ok(JoiningContainer {
        id,
        name: saved.name.trim_start_matches('/').into(),
        image: saved.config.image,
        labels: saved.config.labels.unwrap_or_default(),
        networks,
        is_running: false,
        engine,
    })
}

/// A namespace is named by the start of its sandbox's id. Docker keeps its database locked, but each
/// value in it is JSON in one piece, where no name or label can hold a bare quote. Ids are never
/// used again, so a freed page does not mislead.
fn owner(store: &[u8], sandbox_key: &Path) -> Option<Id> {
    #[derive(Deserialize)]
    struct NamespaceRecord {
        #[serde(rename = "Cid")]
        container: Id,
    }
    let prefix = sandbox_key.file_name()?.to_str().filter(|it| it.len() >= SHORT_ID_CHARS)?;
    let start = format!(r#"{{"ID":"{prefix}"#);
    let places = store.windows(start.len()).enumerate().filter(|(_, it)| *it == start.as_bytes());
    let mut owners = places.filter_map(|(at, _)| {
        let mut values = serde_json::Deserializer::from_slice(store.get(at..)?).into_iter();
        values.next()?.ok().map(|it: NamespaceRecord| it.container)
    });
    owners.next().filter(|first| owners.all(|other| other == *first))
}

fn saved(engine: &Info, container: &Id) -> Result<SavedContainer> {
    read(&folder(engine, container).join("config.v2.json"))
}

fn folder(engine: &Info, container: &Id) -> PathBuf {
    engine.docker_root_dir.join("containers").join(container.as_str())
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || io::Result::Ok(serde_json::from_slice(&fs::read(path)?)?);
    read().context(format!("cannot read {}", path.display()))
}

const IDENTIFY: &str = "cannot tell from Docker's files which container is joining";
const SHORT_ID_CHARS: usize = 12;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_has_one_owner_or_none() {
        let entry = |sandbox: &str, container: &str| {
            format!(
                "\0key{{\"ID\":\"{}\",\"Cid\":\"{}\"}}",
                sandbox.repeat(64),
                container.repeat(64)
            )
        };
        let find = |store: &str, key: &str| owner(store.as_bytes(), Path::new(key));
        let store = [entry("1", "a"), entry("2", "b"), entry("2", "b")].concat();
        assert_eq!(find(&store, "/netns/222222222222").unwrap().as_str(), "b".repeat(64));
        assert_eq!(find(&store, "/netns/333333333333"), None);
        assert_eq!(find(&store, "/netns/2"), None);
        assert_eq!(find(&store[..100], "/netns/111111111111"), None);
        assert_eq!(find(&(store + &entry("2", "c")), "/netns/222222222222"), None);
    }
}
