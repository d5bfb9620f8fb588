//! What all threads share. Readers take no lock: the main thread swaps in whole new values.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use arc_swap::{ArcSwap, ArcSwapOption};
use outgate_api::tls::Verifier;
use outgate_api::worker::{Alias, Host, HostNames};
use outgate_policy::{Hostname, Policy};
use rpds::HashTrieMapSync;

use crate::dns::Upstream;
use crate::identity::Authority;
use crate::metrics::Metrics;
use crate::sandbox::Sandbox;

pub(crate) struct SharedState {
    pub(crate) host: ArcSwap<Host>,
    pub(crate) upstream: ArcSwap<Upstream>,
    /// The host's search domains.
    pub(crate) search: ArcSwap<Vec<Hostname>>,
    pub(crate) ceiling: ArcSwapOption<Policy>,
    pub(crate) authority: ArcSwapOption<Authority>,
    pub(crate) sandboxes: ArcSwap<HashTrieMapSync<Alias, Arc<Sandbox>>>,
    pub(crate) metrics: Metrics,
    /// Of all sandboxes.
    pub(crate) open_flows: AtomicUsize,
    pub(crate) stopping: AtomicBool,
    descriptor_limit: usize,
}

impl SharedState {
    pub(crate) fn new(descriptor_limit: usize) -> io::Result<Self> {
        Ok(Self {
            host: ArcSwap::default(),
            upstream: ArcSwap::from_pointee(Upstream::default()),
            search: ArcSwap::default(),
            ceiling: ArcSwapOption::empty(),
            authority: ArcSwapOption::empty(),
            sandboxes: ArcSwap::default(),
            metrics: Metrics::new().map_err(io::Error::other)?,
            open_flows: AtomicUsize::new(0),
            stopping: AtomicBool::new(false),
            descriptor_limit,
        })
    }

    pub(crate) fn set_host(&self, host: Host) {
        if self.host.load().resolvers != host.resolvers {
            self.upstream.store(Arc::new(self.upstream.load().with_servers(&host.resolvers)));
        }
        self.host.store(Arc::new(host));
    }

    pub(crate) fn set_names(&self, names: HostNames) {
        self.upstream.store(Arc::new(self.upstream.load().with_hosts(&names.hosts)));
        self.search.store(Arc::new(names.search));
    }

    pub(crate) fn authority(&self) -> Result<Arc<Authority>, String> {
        self.authority.load_full().ok_or_else(|| "the gateway has no CA".into())
    }

    /// Who may vouch for an inspected origin. They are fetched on first use, and after a reload.
    pub(crate) async fn origin_roots(&self) -> Result<Arc<Verifier>, String> {
        self.authority()?.roots().await
    }

    /// For the main thread alone.
    pub(crate) fn edit_sandboxes<T>(
        &self,
        edit: impl FnOnce(&mut HashTrieMapSync<Alias, Arc<Sandbox>>) -> T,
    ) -> T {
        let mut sandboxes = HashTrieMapSync::clone(&self.sandboxes.load());
        let result = edit(&mut sandboxes);
        self.sandboxes.store(Arc::new(sandboxes));
        result
    }

    /// The sandbox that a packet from `source` came from, unless it has gone since.
    pub(crate) fn sandbox(&self, source: IpAddr) -> Option<Arc<Sandbox>> {
        self.sandboxes.load().get(&Alias::of(source)).cloned()
    }

    /// How many flows our descriptors suffice for, at two each.
    pub(crate) fn flow_capacity(&self) -> usize {
        self.descriptor_limit.saturating_sub(SPARE_DESCRIPTORS + self.sandboxes.load().size()) / 2
    }

    /// The address that stands for `name`, if the operator offers services under it.
    ///
    /// It is from a withdrawn range that the guard never lets us dial, and the same in every run.
    pub(crate) fn service_address(&self, name: &Hostname) -> Option<IpAddr> {
        let index = self.host.load().services.iter().position(|service| service.name == *name)?;
        Some(Ipv4Addr::new(192, 88, 99, u8::try_from(index + 1).ok()?).into())
    }

    /// The inverse of [`Self::service_address`].
    pub(crate) fn service_at(&self, address: IpAddr) -> Option<Hostname> {
        let IpAddr::V4(address) = address else { return None };
        let [192, 88, 99, number] = address.octets() else { return None };
        Some(self.host.load().services.get(usize::from(number).checked_sub(1)?)?.name.clone())
    }

    pub(crate) fn service_target(&self, name: &Hostname, port: u16) -> Option<SocketAddr> {
        let host = self.host.load();
        let service = host.services.iter().find(|s| s.name == *name && s.port == port)?;
        Some(service.target)
    }
}

/// For pipes, upstream DNS, parallel dials and our own sockets.
const SPARE_DESCRIPTORS: usize = 512;
