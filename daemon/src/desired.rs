//! What should be in force: a snapshot that never changes once it is published.
//!
//! Its maps share their structure with the previous snapshot's, so publishing costs what changed.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use jiff::Timestamp;
use outgate_api::chain::UpstreamProxy;
use outgate_api::control::{self, Layer};
use outgate_api::worker::{self, HostNames};
use outgate_ebpf::Host;
use outgate_policy::{Guard, Judge, Policy};
use rpds::RedBlackTreeMapSync;

use crate::config::{Config, Kubernetes};
use crate::error::Refusal;
use crate::policies::{Compiled, PolicyFolder};
use crate::sandbox::AttachedSandbox;

#[derive(Clone)]
pub(crate) struct Desired {
    /// Counts the snapshots. A change is in force once the worker has committed its generation.
    pub(crate) generation: u64,
    /// By name.
    pub(crate) sandboxes: RedBlackTreeMapSync<String, AttachedSandbox>,
    /// With the addresses of the host and of every sandbox.
    pub(crate) guard: Guard,
    pub(crate) global: Arc<Global>,
}

/// A new snapshot, and the names of the sandboxes that differ from the one before.
pub(crate) type Update = (Desired, BTreeSet<String>);

/// What concerns all sandboxes.
#[derive(Clone)]
pub(crate) struct Global {
    pub(crate) phase: Phase,
    pub(crate) network: HostNetwork,
    pub(crate) host_names: Arc<HostNames>,
    pub(crate) ceiling: Option<Ceiling>,
    /// Grows when the CA's files are read again.
    pub(crate) authority_revision: u64,
    pub(crate) kubernetes: Kubernetes,
    /// An on-demand gateway has none.
    pub(crate) policy_folder: Option<Arc<PolicyFolder>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Phase {
    Running,
    /// New connections and new sandboxes are refused.
    Draining,
    /// Every connection is ended.
    Stopped,
}

/// How the host reaches the outside.
#[derive(Clone, PartialEq)]
pub(crate) struct HostNetwork {
    pub(crate) host: Host,
    pub(crate) resolvers: Vec<SocketAddr>,
    pub(crate) upstream_proxy: Option<UpstreamProxy>,
}

#[derive(Clone)]
pub(crate) struct Ceiling {
    pub(crate) layers: [Layer; 1],
    pub(crate) compiled: Arc<Compiled>,
    /// Why the file, as it now is, was not taken.
    pub(crate) error: Option<String>,
    /// When one of its rules next runs out.
    pub(crate) expiry: Option<Timestamp>,
    /// Grows whenever open connections must be judged again.
    pub(crate) revision: u64,
}

impl Desired {
    pub(crate) fn sandbox(&self, name: &str) -> Result<&AttachedSandbox, Refusal> {
        self.sandboxes.get(name).ok_or_else(|| Refusal::NoSandbox(name.into()))
    }

    pub(crate) fn ceiling(&self) -> Option<&Arc<Policy>> {
        self.global.ceiling.as_ref().map(|ceiling| &ceiling.compiled.policy)
    }

    /// Judges as the worker does under `policy` at this moment.
    pub(crate) fn judge<'a>(&'a self, policy: &'a Policy) -> Judge<'a> {
        let ceiling = self.ceiling().map(|ceiling| &**ceiling);
        Judge { policy, ceiling, guard: &self.guard, now: Timestamp::now() }
    }

    /// Whether any of a sandbox's TLS is inspected.
    pub(crate) fn is_inspected(&self, sandbox: &AttachedSandbox) -> bool {
        sandbox.effective.policy.inspects_anything()
            || !sandbox.state.attachment.secrets.is_empty()
            || self.ceiling().is_some_and(|ceiling| ceiling.inspects_anything())
    }

    /// The hash of the named policies and the ceiling.
    pub(crate) fn policies_hash(&self) -> Option<String> {
        let stale = self.sandboxes.values().filter(|sandbox| sandbox.policy_error.is_some());
        let layers = stale.flat_map(|sandbox| &sandbox.state.attachment.policy);
        let names = layers.filter_map(|layer| match layer {
            Layer::Name(name) => Some(name.as_str()),
            _ => None,
        });
        Some(self.global.policy_folder.as_ref()?.hash(self.ceiling().map(|it| &**it.hash()), names))
    }

    /// What the worker is told of the host.
    pub(crate) fn worker_host(&self, config: &Config) -> worker::Host {
        let HostNetwork { host, resolvers, upstream_proxy } = self.global.network.clone();
        let (guard, services) = (self.guard.clone(), config.services.clone());
        worker::Host { guard, ipv6: host.ipv6, upstream_proxy, resolvers, services }
    }

    /// What the API shows of the gateway, but for the hash of the policies in force.
    pub(crate) fn describe(&self, config: &Config) -> control::Gateway {
        let proxy = self.global.network.upstream_proxy.as_ref();
        control::Gateway {
            preset_dir: config.preset_dir.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            node: config.node.clone(),
            state_dir: config.state_dir.clone(),
            resolvers: self.global.network.resolvers.clone(),
            public_ranges: config.public_ranges.clone(),
            upstream_proxy: proxy.map(ToString::to_string),
            upstream_proxy_by_name: proxy.is_some_and(|proxy| proxy.by_name),
            upstream_proxy_bypass: proxy.map(|proxy| proxy.bypass.clone()).unwrap_or_default(),
            services: config.services.clone(),
            ca_cert: config.ca_cert.clone(),
            upstream_ca: config.upstream_ca.clone(),
            ceiling: self.ceiling().map(|ceiling| ceiling.hash().to_string()),
            policies: None,
        }
    }
}
