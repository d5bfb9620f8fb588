//! Networks, which Docker describes only once. Each is saved as `docker/ID.json`, version 1.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use ipnet::IpNet;
use outgate_api::control::Layer;
use outgate_api::record::Labels;
use outgate_common::file;
use serde::{Deserialize, Serialize};

use super::container::{Id, Info};

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct GuardedNetwork {
    version: u32,
    policies: Vec<String>,
    pub(super) labels: Labels,
    pub(super) gateways: Vec<IpAddr>,
    /// What Docker said of itself at the last join, for the joins before its API is up.
    pub(super) engine: Option<Info>,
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
        if request.options.internal {
            bail!("--internal: use a policy that allows nothing instead");
        }
        let pools = [&request.v4, &request.v6].map(|pools| pools.as_deref().unwrap_or_default());
        if pools.iter().any(|pools| pools.len() > 1) {
            bail!("--subnet: give at most one for each IP version");
        }
        let gateways = pools.into_iter().flatten().map(|pool| pool.gateway.addr()).collect();
        let (mut policies, mut labels) = (Vec::new(), Labels::new());
        for (key, value) in request.options.given.iter().flatten() {
            match key.strip_prefix("label.").filter(|label| !label.is_empty()) {
                Some(label) => drop(labels.insert(label.into(), value.clone())),
                None if key == "policy" => policies = value.split(',').map(Into::into).collect(),
                None => bail!("-o: {key:?} is unknown; there are `policy` and `label.KEY`"),
            }
        }
        if policies.is_empty() {
            bail!("policy: name one with -o policy=NAME");
        }
        if labels.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() > LABEL_BYTES {
            bail!("labels: they exceed {LABEL_BYTES} bytes");
        }
        Ok(Self { version: VERSION, policies, labels, gateways, engine: None })
    }

    pub(super) fn layers(&self) -> Vec<Layer> {
        self.policies.iter().cloned().map(Layer::Name).collect()
    }

    fn parse(bytes: &[u8]) -> io::Result<Self> {
        match serde_json::from_slice(bytes)? {
            network @ Self { version: VERSION, .. } => Ok(network),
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

    pub(super) fn contains(&self, id: &Id) -> bool {
        self.path(id).exists()
    }

    pub(super) fn is_empty(&self) -> bool {
        fs::read_dir(&self.0).into_iter().flatten().next().is_none()
    }

    fn path(&self, id: &Id) -> PathBuf {
        self.0.join(format!("{}.json", id.as_str()))
    }
}

const VERSION: u32 = 1;
/// The rest of a record's room for labels is the container's.
const LABEL_BYTES: usize = 1024;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_read_and_a_later_one_refused() {
        let text = include_str!("../../fixtures/docker-network-v1.json");
        assert_eq!(
            GuardedNetwork::parse(text.as_bytes()).unwrap().layers(),
            [Layer::Name("ci".into())]
        );
        let error = GuardedNetwork::parse(text.replacen(":1,", ":2,", 1).as_bytes()).err().unwrap();
        assert_eq!(error.to_string(), "its version 2 needs a newer Outgate");
    }
}
