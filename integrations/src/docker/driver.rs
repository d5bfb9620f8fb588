//! A container's way onto a network and off it. Each endpoint is a sandbox on a veth of its own.

use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result};
use ipnet::IpNet;
use outgate_api::client::{self, Client};
use outgate_api::control::{Attachment, RefusedContainer, Sandbox};
use outgate_ebpf::VethPair;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::RwLock;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tracing::{info, warn};

use super::admission::{self, Admission};
use super::container::{Id, JoiningContainer};
use super::endpoints::Endpoints;
use super::engine::DockerApi;
use super::networks::{GuardedNetwork, Networks, NewNetwork};
use super::publisher::Publisher;
use super::{disk, routes};

pub(super) struct NetworkDriver {
    gateway: Client,
    engine: DockerApi,
    networks: Networks,
    endpoints: Endpoints,
    publisher: Arc<Publisher>,
    /// Each leave holds it, so that an update cannot attach a sandbox that has just left.
    leaving: RwLock<()>,
}

#[derive(Deserialize)]
pub(super) struct OldNetwork {
    #[serde(rename = "NetworkID")]
    id: Id,
}

#[derive(Deserialize)]
pub(super) struct EndpointRequest {
    #[serde(rename = "NetworkID")]
    network: Id,
    #[serde(rename = "EndpointID")]
    id: Id,
    #[serde(default, rename = "Interface")]
    interface: Value,
    #[serde(default, rename = "SandboxKey")]
    sandbox_key: PathBuf,
}

impl NetworkDriver {
    pub(super) fn new(
        gateway: Client,
        engine: DockerApi,
        networks: Networks,
        endpoints: Endpoints,
        publisher: Arc<Publisher>,
    ) -> Self {
        Self { gateway, engine, networks, endpoints, publisher, leaving: RwLock::default() }
    }

    pub(super) async fn create_network(&self, request: NewNetwork) -> Result<()> {
        let network = GuardedNetwork::new(&request)?;
        self.gateway.check_policy(network.layers()).await?;
        self.networks.save(&request.id, &network)
    }

    pub(super) fn delete_network(&self, network: &OldNetwork) -> Result<()> {
        self.networks.remove(&network.id)
    }

    pub(super) fn create_endpoint(&self, endpoint: &EndpointRequest) -> Result<()> {
        let address = |key| endpoint.interface[key].as_str()?.parse().ok();
        let ranges = ["Address", "AddressIPv6"].into_iter().filter_map(address);
        self.endpoints.save(&endpoint.id, ranges.map(|range: IpNet| range.addr()))
    }

    /// Docker learns the veth's name from the answer, and so cannot use it before it is guarded.
    pub(super) async fn join(self: &Arc<Self>, endpoint: EndpointRequest) -> Result<Value> {
        let mut network = self.networks.load(&endpoint.network)?;
        let container = self.identify(&endpoint, &mut network).await?;
        let pair = endpoint.pair();
        let aliases = disk::aliases(&container, &endpoint.network)?;
        let attachment = Attachment {
            interface: pair.outer.clone(),
            policy: network.layers(),
            labels: admission::labels(&container, &endpoint.network, network.labels.clone()),
            addresses: self.endpoints.addresses(&endpoint.id)?,
            secrets: network.secrets(),
            network: Some(admission::membership(&container, &endpoint.network, &aliases)),
            ..Attachment::default()
        };
        let name: String = container.name.chars().take(MAX_NAME_CHARS).collect();
        let Admission { dns, ports } = match admission::admit(&container, &network) {
            Ok(admission) => admission,
            Err(error) => return Err(self.refuse(name, attachment, error).await),
        };
        let internal = self.networks.internal_subnets(&container)?;
        pair.create()?;
        let sandbox = match self.gateway.attach(&name, &attachment).await {
            // A container on two of our networks is two sandboxes.
            Err(client::Error::Refused(problem)) if problem.field.as_deref() == Some("name") => {
                self.gateway.attach(&format!("{name}.{}", pair.outer), &attachment).await?
            }
            attached => attached?,
        };
        if let Err(error) = self.publisher.open(&endpoint.id, &container.id, &sandbox, ports).await
        {
            // Docker sends no leave after a join that failed.
            let _ = self.gateway.detach(&sandbox.name, false).await;
            return Err(self.refuse(sandbox.name, attachment, error).await);
        }
        if container.is_running {
            tokio::spawn(Arc::clone(self).add_aliases(
                container,
                endpoint.network,
                sandbox,
                attachment,
            ));
        }
        // With no routes, a container uses an internal network only for its neighbours.
        let gateways = if network.internal { &[][..] } else { &network.gateways };
        Ok(routes::joined(&pair, gateways, dns, &internal))
    }

    /// Records why a container may not start.
    async fn refuse(&self, name: String, attachment: Attachment, error: Error) -> Error {
        let refused =
            RefusedContainer { name, labels: attachment.labels, reason: format!("{error:#}") };
        // Docker must hear the cause even if the daemon cannot record it.
        let _ = self.gateway.report_refusal(&refused).await;
        error
    }

    /// Docker shows the aliases of a running container only once it has joined.
    async fn add_aliases(
        self: Arc<Self>,
        container: JoiningContainer,
        network: Id,
        sandbox: Sandbox,
        attachment: Attachment,
    ) {
        let add = async {
            let aliases = self.engine.aliases(&container.id, &network).await?;
            let network = Some(admission::membership(&container, &network, &aliases));
            let _no_leave = self.leaving.write().await;
            if network != attachment.network
                && self.gateway.sandbox(&sandbox.name).await?.id == sandbox.id
            {
                self.gateway.attach(&sandbox.name, &Attachment { network, ..attachment }).await?;
            }
            anyhow::Ok(())
        };
        if let Err(error) = add.await {
            warn!(sandbox = sandbox.name, error = format!("{error:#}"), "cannot add its aliases");
        }
    }

    /// A dockerd that is starting accepts connections to its API, and answers none until its
    /// containers have joined. So its files are read too if the API is slow.
    async fn identify(
        &self,
        endpoint: &EndpointRequest,
        network: &mut GuardedNetwork,
    ) -> Result<JoiningContainer> {
        let mut asking = pin!(self.engine.joining(&endpoint.network, &endpoint.id));
        let early = timeout(API_HEAD_START, &mut asking).await;
        if !matches!(early, Ok(Ok(_)))
            && let Some(joining) = self.identify_on_disk(endpoint, network).await
        {
            return Ok(joining);
        }
        let joining = match early {
            Ok(answer) => answer?,
            Err(_) => asking.await?,
        };
        if network.engine.as_ref() != Some(&joining.engine) {
            network.engine = Some(joining.engine.clone());
            self.networks.save(&endpoint.network, network)?;
        }
        Ok(joining)
    }

    async fn identify_on_disk(
        &self,
        endpoint: &EndpointRequest,
        network: &GuardedNetwork,
    ) -> Option<JoiningContainer> {
        let (engine, ours) = (network.engine.clone()?, self.networks.clone());
        let key = endpoint.sandbox_key.clone();
        let read = move || {
            // A read may cross a write of Docker's, for another container that is starting.
            let attempt = || disk::joining(engine.clone(), &key, &ours);
            (1..DISK_ATTEMPTS).fold(attempt(), |outcome, _| outcome.or_else(|_| attempt()))
        };
        let outcome = spawn_blocking(read).await.ok()?;
        outcome
            .inspect_err(|it| info!(cause = format!("{it:#}"), "a join depends on Docker's API"))
            .ok()
    }

    pub(super) async fn leave(&self, endpoint: &EndpointRequest) -> Result<()> {
        self.publisher.close(&endpoint.id).await;
        let (outer, _leaving) = (endpoint.pair().outer, self.leaving.read().await);
        if let Some(sandbox) =
            self.gateway.sandboxes().await?.iter().find(|it| it.interface == outer)
        {
            self.gateway.detach(&sandbox.name, false).await?;
        }
        Ok(())
    }

    pub(super) async fn delete_endpoint(&self, endpoint: EndpointRequest) -> Result<()> {
        self.publisher.close(&endpoint.id).await;
        self.endpoints.remove(&endpoint.id);
        let deleted = spawn_blocking(move || endpoint.pair().delete()).await;
        Ok(deleted.context("cannot delete the veth")??)
    }
}

impl EndpointRequest {
    /// The names follow from the id, so a restarted daemon needs no record of them.
    fn pair(&self) -> VethPair {
        let id = self.id.short();
        VethPair { outer: format!("ogd{id}"), inner: format!("ogc{id}") }
    }
}

/// Leaves room for a suffix in a sandbox's name.
const MAX_NAME_CHARS: usize = 100;
const API_HEAD_START: Duration = Duration::from_millis(500);
const DISK_ATTEMPTS: usize = 3;
