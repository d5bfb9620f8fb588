//! Resolving a name as the host would: from its `/etc/hosts`, or else from its DNS servers.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use hickory_proto::rr::{RData, RecordType};
use outgate_policy::{Hostname, Reason};

use super::cache::{Cache, Found};
use super::hosts::Hosts;
use crate::sandbox::Sandbox;
use crate::shard::Shard;

pub(crate) struct Upstream {
    hosts: Arc<Hosts>,
    cache: Arc<Cache>,
}

impl Default for Upstream {
    fn default() -> Self {
        Self { hosts: Arc::default(), cache: Arc::new(Cache::new(&[])) }
    }
}

impl Upstream {
    /// The same with other servers, and an empty cache.
    pub(crate) fn with_servers(&self, servers: &[SocketAddr]) -> Self {
        Self { hosts: Arc::clone(&self.hosts), cache: Arc::new(Cache::new(servers)) }
    }

    /// The same with this text of `/etc/hosts`.
    pub(crate) fn with_hosts(&self, text: &str) -> Self {
        Self { hosts: Arc::new(Hosts::parse(text)), cache: Arc::clone(&self.cache) }
    }

    /// Resolves a name of the operator's, which no policy speaks of. IPv6 is the last resort.
    pub(crate) async fn addresses_of(&self, name: &Hostname) -> Result<Vec<IpAddr>, String> {
        for kind in [RecordType::A, RecordType::AAAA] {
            let found = match self.known(name, kind) {
                Some(found) => found,
                None => self.cache.fetch(name, kind).await,
            };
            match found {
                Found::Records { data, .. } if !data.is_empty() => {
                    return Ok(data.iter().filter_map(RData::ip_addr).collect());
                }
                Found::Records { .. } | Found::NoSuchName => {}
                Found::Fault(cause) => return Err(format!("its lookup failed: {cause}")),
            }
        }
        Ok(Vec::new())
    }

    /// An answer that needs no server. A name in `/etc/hosts` has no other addresses, in either family.
    fn known(&self, name: &Hostname, kind: RecordType) -> Option<Found> {
        let Some(addresses) = self.hosts.addresses(name).filter(|_| kind.is_ip_addr()) else {
            return self.cache.get(name, kind);
        };
        let data = addresses.iter().map(|&address| RData::from(address));
        let data = data.filter(|data| data.record_type() == kind).collect();
        Some(Found::Records { data, ttl: HOSTS_TTL })
    }
}

/// Resolves an allowed name on a sandbox's behalf.
pub(super) async fn look_up(
    shard: &Shard,
    sandbox: &Sandbox,
    name: &Hostname,
    kind: RecordType,
) -> Result<Found, Reason> {
    // A query can carry data, so none leaves that could not be recorded.
    if !shard.journal.is_available() {
        return Err(Reason::JournalUnavailable);
    }
    let _timer = shard.shared.metrics.lookup_seconds.start_timer();
    if let Some(found) = shard.shared.upstream.load().known(name, kind) {
        return Ok(found);
    }
    let _share = sandbox.lookups.take().ok_or(Reason::QueryLimit)?;
    let lookup = shard.shared.upstream.load().cache.fetch(name, kind);
    Ok(tokio::select! {
        biased;
        found = lookup => found,
        () = sandbox.recall.notified() => {
            Found::Fault("no server had answered when the sandbox was cut off".into())
        }
    })
}

/// The file is read again each second.
const HOSTS_TTL: u32 = 1;
