//! A container's way onto a network and off it. Each endpoint is a sandbox on a veth of its own.

use std::net::IpAddr;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use ipnet::IpNet;
use outgate_api::client::{self, Client};
use outgate_api::control::{Attachment, RefusedContainer, Tampering};
use outgate_ebpf::VethPair;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tracing::{debug, error, info};

use super::admission::{self, CONTAINER_ID};
use super::container::{Id, JoiningContainer};
use super::disk;
use super::dns::Dns;
use super::endpoints::Endpoints;
use super::engine::DockerApi;
use super::networks::{GuardedNetwork, Networks, NewNetwork};

pub(super) struct NetworkDriver {
    gateway: Client,
    engine: DockerApi,
    networks: Networks,
    endpoints: Endpoints,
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
    ) -> Self {
        Self { gateway, engine, networks, endpoints }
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
    pub(super) async fn join(&self, endpoint: EndpointRequest) -> Result<Value> {
        let addresses = self.endpoints.addresses(&endpoint.id)?;
        let mut network = self.networks.load(&endpoint.network)?;
        let container = self.identify(&endpoint, &mut network).await?;
        let (admitted, pair) = (admission::admit(&container), endpoint.pair());
        let gateways = network.gateways.clone();
        network
            .labels
            .insert(NETWORK_ID.into(), endpoint.network.as_str().chars().take(12).collect());
        let attachment = Attachment {
            interface: pair.outer.clone(),
            policy: network.layers(),
            labels: admission::labels(&container, network.labels),
            addresses,
            ..Attachment::default()
        };
        let name: String = container.name.chars().take(MAX_NAME_CHARS).collect();
        let dns = match admitted {
            Ok(dns) => dns,
            Err(error) => {
                let refused = RefusedContainer {
                    name,
                    labels: attachment.labels,
                    reason: format!("{error:#}"),
                };
                // Docker must hear the cause even if the daemon cannot record it.
                let _ = self.gateway.report_refusal(&refused).await;
                return Err(error);
            }
        };
        pair.create()?;
        match self.gateway.attach(&name, &attachment).await {
            // A container on two of our networks is two sandboxes.
            Err(client::Error::Refused(problem)) if problem.field.as_deref() == Some("name") => {
                self.gateway.attach(&format!("{name}.{}", pair.outer), &attachment).await?
            }
            attached => attached?,
        };
        Ok(joined(&pair, &gateways, dns))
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
        let outer = endpoint.pair().outer;
        if let Some(sandbox) =
            self.gateway.sandboxes().await?.iter().find(|it| it.interface == outer)
        {
            self.gateway.detach(&sandbox.name, false).await?;
        }
        Ok(())
    }

    pub(super) async fn delete_endpoint(&self, endpoint: EndpointRequest) -> Result<()> {
        self.endpoints.remove(&endpoint.id);
        let deleted = spawn_blocking(move || endpoint.pair().delete()).await;
        Ok(deleted.context("cannot delete the veth")??)
    }

    /// Docker does not ask us before it connects a running container to another network.
    pub(super) async fn watch_for_other_networks(self: Arc<Self>) {
        loop {
            if !self.networks.is_empty()
                && let Err(refusal) = self.disconnect_unguarded().await
            {
                debug!(%refusal, "cannot look for unguarded networks");
            }
            tokio::time::sleep(WATCH_INTERVAL).await;
        }
    }

    async fn disconnect_unguarded(&self) -> Result<()> {
        let (containers, all) = (self.engine.running().await?, self.engine.networks().await?);
        for container in &containers {
            let networks = container.networks(&all).filter_map(|(_, network)| network);
            let (ours, others): (Vec<_>, Vec<_>) = networks.partition(|it| it.is_guarded());
            for other in others.iter().filter(|_| !ours.is_empty()) {
                let outcome = match self.engine.disconnect(&other.id, &container.id).await {
                    Ok(()) => "disconnected".into(),
                    Err(error) => format!("{error:#}"),
                };
                let detail = format!("it was on the unguarded network {:?}; {outcome}", other.name);
                error!(container = container.name(), detail, "a container had a second way out");
                let labels = [(CONTAINER_ID.into(), container.id.as_str().into())].into();
                self.gateway.report_tampering(&Tampering { labels, detail }).await?;
            }
        }
        Ok(())
    }
}

/// The answer to a join.
fn joined(pair: &VethPair, gateways: &[IpAddr], dns: Dns) -> Value {
    let mut reply = json!({
        "InterfaceName": { "SrcName": pair.inner, "DstPrefix": "eth" },
        "DisableGatewayService": true,
    });
    let mut routes = Vec::new();
    for gateway in gateways {
        let (key, halves) = match gateway {
            IpAddr::V4(_) => ("Gateway", ["0.0.0.0/1", "128.0.0.0/1"]),
            IpAddr::V6(_) => ("GatewayIPv6", ["::/1", "8000::/1"]),
        };
        match dns {
            Dns::Forwarded => reply[key] = json!(gateway),
            Dns::Direct => {
                routes
                    .extend(halves.map(|half| json!({ "Destination": half, "NextHop": gateway })));
            }
        }
    }
    reply["StaticRoutes"] = routes.into();
    reply
}

impl EndpointRequest {
    /// The names follow from the id, so a restarted daemon needs no record of them.
    fn pair(&self) -> VethPair {
        let id: String = self.id.as_str().chars().take(12).collect();
        VethPair { outer: format!("ogd{id}"), inner: format!("ogc{id}") }
    }
}

/// The label that tells a container's sandboxes apart.
const NETWORK_ID: &str = "docker.network";
/// Leaves room for a suffix in a sandbox's name.
const MAX_NAME_CHARS: usize = 100;
const API_HEAD_START: Duration = Duration::from_millis(500);
const DISK_ATTEMPTS: usize = 3;
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
