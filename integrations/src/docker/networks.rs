//! Networks, which Docker describes only once. Each is saved as `docker/ID.json`.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use ipnet::IpNet;
use outgate_api::control::Layer;
use outgate_api::record::Labels;
use outgate_api::secret::Secret;
use outgate_common::file;
use serde::{Deserialize, Serialize};

use super::container::{Id, Info, JoiningContainer, NetworkKind};

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct GuardedNetwork {
    version: u32,
    policies: Vec<String>,
    pub(super) labels: Labels,
    pub(super) gateways: Vec<IpAddr>,
    /// What Docker said of itself at the last join, for the joins before its API is up.
    pub(super) engine: Option<Info>,
    /// Its containers reach only each other. Since version 2.
    #[serde(default)]
    pub(super) internal: bool,
    /// Saved only for an internal network.
    #[serde(default)]
    subnets: Vec<IpNet>,
    /// Names in the daemon's config. Since version 2.
    #[serde(default)]
    secrets: Vec<String>,
}

/// The body of `CreateNetwork`.
#[derive(Deserialize)]
pub(super) struct NewNetwork {
    #[serde(rename = "NetworkID")]
    pub(super) id: Id,
    #[serde(rename = "Options")]
    options: NetworkOptions,
    #[serde(rename = "IPv4Data")]
    v4: Option<Vec<Pool>>,
    #[serde(rename = "IPv6Data")]
    v6: Option<Vec<Pool>>,
}

#[derive(Deserialize)]
struct NetworkOptions {
    #[serde(rename = "com.docker.network.generic")]
    given: Option<BTreeMap<String, String>>,
    #[serde(default, rename = "com.docker.network.internal")]
    internal: bool,
}

#[derive(Deserialize)]
struct Pool {
    #[serde(rename = "Gateway")]
    gateway: IpNet,
}

#[derive(Clone)]
pub(super) struct Networks(PathBuf);

impl GuardedNetwork {
    pub(super) fn new(request: &NewNetwork) -> Result<Self> {
        let pools = [&request.v4, &request.v6].map(|pools| pools.as_deref().unwrap_or_default());
        if pools.iter().any(|pools| pools.len() > 1) {
            bail!("--subnet: give at most one for each IP version");
        }
        let pools = pools.into_iter().flatten().map(|pool| pool.gateway);
        let gateways = pools.clone().map(|pool| pool.addr()).collect();
        let (mut policies, mut secrets, mut labels) = (Vec::new(), Vec::new(), Labels::new());
        for (key, value) in request.options.given.iter().flatten() {
            match key.strip_prefix("label.").filter(|label| !label.is_empty()) {
                Some(label) => drop(labels.insert(label.into(), value.clone())),
                None if key == "policy" => policies = value.split(',').map(Into::into).collect(),
                None if key == "secret" => secrets = secret_names(value)?,
                None => {
                    bail!("-o: {key:?} is unknown; there are `policy`, `secret` and `label.KEY`")
                }
            }
        }
        if policies.is_empty() {
            bail!("policy: name one with -o policy=NAME");
        }
        if labels.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() > LABEL_BYTES {
            bail!("labels: they exceed {LABEL_BYTES} bytes");
        }
        let internal = request.options.internal;
        if internal && !secrets.is_empty() {
            bail!("secret: an internal network reaches no host; name it on another network");
        }
        let subnets = pools.filter(|_| internal).map(|pool| pool.trunc()).collect();
        // An older daemon must refuse a network that it would misread, and can serve any other.
        let version = if internal || !secrets.is_empty() { VERSION } else { 1 };
        Ok(Self { version, policies, labels, gateways, engine: None, internal, subnets, secrets })
    }

    /// An internal network denies every host and address, which no allow, grant or mode undoes.
    pub(super) fn layers(&self) -> Vec<Layer> {
        let closed = ["*", "0.0.0.0/0", "::/0"].into_iter().filter(|_| self.internal);
        let named = self.policies.iter().cloned().map(Layer::Name);
        named.chain(closed.map(|rule| Layer::Deny(rule.into()))).collect()
    }

    pub(super) fn secrets(&self) -> Vec<Secret> {
        self.secrets.iter().map(|name| Secret { name: name.clone(), ..Secret::default() }).collect()
    }

    fn parse(bytes: &[u8]) -> io::Result<Self> {
        match serde_json::from_slice(bytes)? {
            network @ Self { version: 1..=VERSION, .. } => Ok(network),
            Self { version, .. } => {
                Err(io::Error::other(format!("its version {version} needs a newer Outgate")))
            }
        }
    }
}

impl Networks {
    pub(super) fn new(state_dir: &Path) -> Self {
        Self(state_dir.join("docker"))
    }

    /// A network outlives the machine's boot, so it is synced.
    pub(super) fn save(&self, id: &Id, network: &GuardedNetwork) -> Result<()> {
        let save = || {
            fs::create_dir_all(&self.0)?;
            file::replace_synced(&self.path(id), &serde_json::to_vec(network)?, 0o600)
        };
        save().context("cannot save the network")
    }

    pub(super) fn load(&self, id: &Id) -> Result<GuardedNetwork> {
        let path = self.path(id);
        let step = format!("cannot read {} (create the network again)", path.display());
        fs::read(&path).and_then(|bytes| GuardedNetwork::parse(&bytes)).context(step)
    }

    pub(super) fn remove(&self, id: &Id) -> Result<()> {
        file::if_present(fs::remove_file(self.path(id)))
            .map(drop)
            .context("cannot forget the network")
    }

    pub(super) fn kind(&self, id: &Id) -> Result<NetworkKind> {
        if !self.path(id).exists() {
            return Ok(NetworkKind::Unguarded);
        }
        Ok(if self.load(id)?.internal { NetworkKind::Internal } else { NetworkKind::Ordinary })
    }

    pub(super) fn internal_subnets(&self, container: &JoiningContainer) -> Result<Vec<IpNet>> {
        let mut subnets = Vec::new();
        for network in container.networks.iter().filter(|it| it.kind == NetworkKind::Internal) {
            let id = Id::try_from(network.id.clone()).map_err(anyhow::Error::msg)?;
            subnets.extend(self.load(&id)?.subnets);
        }
        Ok(subnets)
    }

    pub(super) fn is_empty(&self) -> bool {
        fs::read_dir(&self.0).into_iter().flatten().next().is_none()
    }

    fn path(&self, id: &Id) -> PathBuf {
        self.0.join(format!("{}.json", id.as_str()))
    }
}

/// The error repeats no text, in case someone has written a value in place of a name.
fn secret_names(list: &str) -> Result<Vec<String>> {
    let mut names: Vec<String> = list.split(',').map(|name| name.trim().into()).collect();
    if !names.iter().all(|name| Secret::is_name(name)) {
        bail!("secret: give names of secrets in the daemon's config, as in -o secret=MODEL_KEY");
    }
    names.sort_unstable();
    names.dedup();
    Ok(names)
}

const VERSION: u32 = 2;
/// The rest of a record's room for labels is the container's.
const LABEL_BYTES: usize = 1024;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_1_and_2_are_read_and_a_later_one_refused() {
        let text = include_str!("../../fixtures/docker-network-v1.json");
        assert_eq!(
            GuardedNetwork::parse(text.as_bytes()).unwrap().layers(),
            [Layer::Name("ci".into())]
        );
        let second = include_bytes!("../../fixtures/docker-network-v2.json");
        assert!(GuardedNetwork::parse(second).unwrap().layers().contains(&Layer::Deny("*".into())));
        let error = GuardedNetwork::parse(text.replacen(":1,", ":3,", 1).as_bytes()).err().unwrap();
        assert_eq!(error.to_string(), "its version 3 needs a newer Outgate");
    }
}
