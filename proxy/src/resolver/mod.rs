//! Resolves a name as the host would: from its `/etc/hosts`, or else from its DNS servers.

mod cache;
mod hosts;
mod query;
mod servers;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use hickory_proto::rr::{RData, RecordType};
use outgate_policy::Hostname;

use self::cache::AnswerCache;
pub(crate) use self::cache::Resolution;
use self::hosts::HostsFile;

pub(crate) struct UpstreamResolver {
    hosts: Arc<HostsFile>,
    cache: Arc<AnswerCache>,
}

impl Default for UpstreamResolver {
    fn default() -> Self {
        Self { hosts: Arc::default(), cache: Arc::new(AnswerCache::new(&[])) }
    }
}

impl UpstreamResolver {
    /// Returns a copy with other servers and an empty cache.
    pub(crate) fn with_servers(&self, servers: &[SocketAddr]) -> Self {
        Self { hosts: Arc::clone(&self.hosts), cache: Arc::new(AnswerCache::new(servers)) }
    }

    /// Returns a copy with this text of `/etc/hosts`.
    pub(crate) fn with_hosts(&self, text: &str) -> Self {
        Self { hosts: Arc::new(HostsFile::parse(text)), cache: Arc::clone(&self.cache) }
    }

    /// Resolves a name from the operator's config, which no policy covers. IPv6 is the last resort.
    pub(crate) async fn addresses_of(&self, name: &Hostname) -> Result<Vec<IpAddr>, String> {
        for kind in [RecordType::A, RecordType::AAAA] {
            let found = match self.known(name, kind) {
                Some(found) => found,
                None => self.fetch(name, kind).await,
            };
            match found {
                Resolution::Records { data, .. } if !data.is_empty() => {
                    return Ok(data.iter().filter_map(RData::ip_addr).collect());
                }
                Resolution::Records { .. } | Resolution::NoSuchName => {}
                Resolution::Failed(cause) => return Err(format!("its lookup failed: {cause}")),
            }
        }
        Ok(Vec::new())
    }

    /// Asks the servers. The lookup stops when the last future that waits for it is dropped.
    pub(crate) fn fetch(
        &self,
        name: &Hostname,
        kind: RecordType,
    ) -> impl Future<Output = Resolution> + use<> {
        self.cache.fetch(name, kind)
    }

    /// Answers without a server, if it can. A name in `/etc/hosts` has no other addresses at all.
    pub(crate) fn known(&self, name: &Hostname, kind: RecordType) -> Option<Resolution> {
        let Some(addresses) = self.hosts.addresses(name).filter(|_| kind.is_ip_addr()) else {
            return self.cache.get(name, kind);
        };
        let data = addresses.iter().map(|&address| RData::from(address));
        let data = data.filter(|data| data.record_type() == kind).collect();
        Some(Resolution::Records { data, ttl: HOSTS_TTL })
    }
}

pub(crate) const HEADER_BYTES: usize = 12;
pub(crate) const IS_RESPONSE: u8 = 0x80;
/// A reply of this size fits the smallest IPv6 link. The datapath passes no fragments.
pub(crate) const MAX_UDP_BYTES: u16 = 1232;
/// The supervisor reads `/etc/hosts` again each second.
const HOSTS_TTL: u32 = 1;
