//! What we ask Docker. It holds a container's lock during a join, so inspecting the container would
//! wait for our own answer; the calls of a join do not take that lock.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::Method;
use outgate_api::http;
use outgate_api::record::Labels;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::container::{Id, JoinedNetwork, JoiningContainer, NetworkKind, NetworkSettings};

/// Docker's API, by its socket.
#[derive(Clone)]
pub(super) struct DockerApi(pub(super) PathBuf);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Container {
    pub(super) id: Id,
    names: Vec<String>,
    image: String,
    state: String,
    labels: Option<Labels>,
    network_settings: Option<NetworkSettings>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Network {
    pub(super) id: String,
    pub(super) name: String,
    pub(super) driver: String,
    #[serde(default)]
    internal: bool,
    containers: Option<BTreeMap<String, NetworkMember>>,
}

#[derive(Deserialize)]
struct NetworkMember {
    #[serde(rename = "Name")]
    name: String,
    #[serde(rename = "EndpointID")]
    endpoint: String,
}

impl DockerApi {
    pub(super) async fn joining(&self, network: &Id, endpoint: &Id) -> Result<JoiningContainer> {
        let (container, engine, all) = tokio::try_join!(
            self.owner(network, endpoint),
            self.call("/info", None),
            self.networks()
        )?;
        let mut networks: Vec<_> = container.networks(&all).collect();
        // A running container is not yet listed on the network that it is joining.
        if !networks.iter().any(|(_, it)| it.is_some_and(|it| it.id == network.as_str())) {
            let joined = all.iter().find(|it| it.id == network.as_str());
            networks.extend(joined.map(|it| (it.name.as_str(), Some(it))));
        }
        let describe = |(name, it): (&str, Option<&Network>)| JoinedNetwork {
            name: name.into(),
            id: it.map(|it| it.id.clone()).unwrap_or_default(),
            kind: it.map_or(NetworkKind::Unguarded, Network::kind),
        };
        let networks = networks.into_iter().map(describe).collect();
        Ok(JoiningContainer {
            name: container.name().into(),
            is_running: !["created", "exited", "restarting"].contains(&container.state.as_str()),
            id: container.id,
            image: container.image,
            labels: container.labels.unwrap_or_default(),
            networks,
            engine,
        })
    }

    /// The container's aliases on a network. The answer waits for a join that is under way.
    pub(super) async fn aliases(&self, container: &Id, network: &Id) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Details {
            network_settings: NetworkSettings,
        }
        let path = format!("/containers/{}/json", container.as_str());
        Ok(self.call::<Details>(&path, None).await?.network_settings.aliases(network, None))
    }

    pub(super) async fn networks(&self) -> Result<Vec<Network>> {
        self.call("/networks", None).await
    }

    pub(super) async fn running(&self) -> Result<Vec<Container>> {
        self.call("/containers/json", None).await
    }

    /// A join names no container, but an endpoint is named after its own.
    async fn owner(&self, network: &Id, endpoint: &Id) -> Result<Container> {
        let network: Network = self.call(&format!("/networks/{}", network.as_str()), None).await?;
        let mut members = network.containers.into_iter().flat_map(BTreeMap::into_values);
        let name = members.find(|it| it.endpoint == endpoint.as_str()).map(|it| it.name);
        let all: Vec<Container> = self.call("/containers/json?all=1", None).await?;
        let owner = all.into_iter().find(|it| Some(it.name()) == name.as_deref());
        owner.context("cannot tell which container is joining")
    }

    pub(super) async fn disconnect(&self, network: &str, container: &Id) -> Result<()> {
        let body = json!({ "Container": container.as_str(), "Force": true });
        self.call(&format!("/networks/{network}/disconnect"), Some(body)).await
    }

    /// A GET, or a POST of `body`.
    async fn call<T: DeserializeOwned>(&self, path: &str, body: Option<Value>) -> Result<T> {
        let exchange = async {
            let method = if body.is_some() { Method::POST } else { Method::GET };
            let stream = UnixStream::connect(&self.0)?;
            let response =
                http::request(stream, method, path, Default::default(), body.as_ref()).await?;
            if !response.status().is_success() {
                let said = http::read(response.into_body()).await?;
                return Err(String::from_utf8_lossy(&said).trim().into());
            }
            http::read_json(response.into_body()).await
        };
        let outcome = timeout(PATIENCE, exchange).await.unwrap_or_else(|late| Err(late.into()));
        let step =
            format!("cannot ask Docker for {path} at {} (--docker-socket)", self.0.display());
        outcome.map_err(io::Error::other).context(step)
    }
}

impl Container {
    /// Its other names are those of links, which have a second slash.
    pub(super) fn name(&self) -> &str {
        let mut names = self.names.iter().map(|name| name.trim_start_matches('/'));
        names.find(|name| !name.contains('/')).unwrap_or(self.id.as_str())
    }

    /// Docker lists a network by its name, or until the first start by what the user typed.
    pub(super) fn networks<'a>(
        &'a self,
        all: &'a [Network],
    ) -> impl Iterator<Item = (&'a str, Option<&'a Network>)> {
        let keys = self.network_settings.iter().flat_map(|it| it.networks.iter().flatten());
        keys.map(|(key, _)| {
            let by_id = || all.iter().find(|it| it.id.starts_with(key));
            (key.as_str(), all.iter().find(|it| it.name == *key).or_else(by_id))
        })
    }
}

impl Network {
    pub(super) fn is_guarded(&self) -> bool {
        self.driver == super::NAME
    }

    fn kind(&self) -> NetworkKind {
        match (self.is_guarded(), self.internal) {
            (false, _) => NetworkKind::Unguarded,
            (true, false) => NetworkKind::Ordinary,
            (true, true) => NetworkKind::Internal,
        }
    }
}

/// Docker gives up on a plugin after 30 seconds.
const PATIENCE: Duration = Duration::from_secs(20);
