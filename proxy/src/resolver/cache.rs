//! Caches the answers of the upstream servers. All sandboxes share the cache.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures_util::future::{BoxFuture, FutureExt, Shared, WeakShared};
use hickory_proto::op::{Message, Query, ResponseCode};
use hickory_proto::rr::{Name, RData, RecordType};
use hickory_proto::serialize::binary::BinEncodable;
use moka::policy::EvictionPolicy;
use outgate_policy::Hostname;
use tokio::time::Instant;

use super::servers::{DnsServers, ServerResponse};

pub(super) struct AnswerCache {
    servers: DnsServers,
    answers: moka::sync::Cache<CacheKey, (Resolution, Instant)>,
    /// A client's retry joins the lookup that its first query began.
    pending: Mutex<HashMap<CacheKey, WeakShared<BoxFuture<'static, Resolution>>>>,
}

type CacheKey = (Hostname, RecordType);

#[derive(Clone)]
pub(crate) enum Resolution {
    /// The records of the type asked for, at the end of any aliases; possibly none.
    Records {
        data: Arc<[RData]>,
        ttl: u32,
    },
    NoSuchName,
    Failed(String),
}

impl AnswerCache {
    pub(super) fn new(servers: &[SocketAddr]) -> Self {
        let answers = moka::sync::Cache::builder()
            .max_capacity(CAPACITY_BYTES)
            .weigher(|_, (found, _): &(Resolution, Instant)| found.memory())
            .eviction_policy(EvictionPolicy::lru());
        Self {
            servers: DnsServers::new(servers),
            answers: answers.build(),
            pending: Mutex::default(),
        }
    }

    /// Returns an answer that has not expired, with what is left of its TTL.
    pub(super) fn get(&self, name: &Hostname, kind: RecordType) -> Option<Resolution> {
        let (mut found, expiry) = self.answers.get(&(name.clone(), kind))?;
        let left = expiry.checked_duration_since(Instant::now())?;
        if let Resolution::Records { ttl, .. } = &mut found {
            *ttl = (left + Duration::from_millis(500)).as_secs().try_into().unwrap_or(MAX_TTL);
        }
        Some(found)
    }

    /// Asks the servers. The lookup ends, and sends no more, when nobody awaits it.
    pub(super) fn fetch(
        self: &Arc<Self>,
        name: &Hostname,
        kind: RecordType,
    ) -> Shared<BoxFuture<'static, Resolution>> {
        let key = (name.clone(), kind);
        let mut pending = self.pending();
        if let Some(lookup) = pending.get(&key).and_then(WeakShared::upgrade) {
            return lookup;
        }
        let entry = PendingLookup { cache: Arc::clone(self), key: key.clone() };
        let lookup = entry.run().boxed().shared();
        pending.extend(lookup.downgrade().map(|weak| (key, weak)));
        lookup
    }

    /// Returns the answer, and for how many seconds it may be cached.
    async fn resolve(
        &self,
        name: &Hostname,
        kind: RecordType,
    ) -> Result<(Resolution, u32), String> {
        // These never exist in the DNS (RFC 6761, RFC 7686).
        if matches!(name.as_str().rsplit('.').next(), Some("invalid" | "onion")) {
            return Ok((Resolution::NoSuchName, 0));
        }
        let labels = name.as_str().split('.').map(str::as_bytes);
        let mut name = Name::from_labels(labels).map_err(|error| error.to_string())?;
        let (deadline, mut ttl) = (Instant::now() + DEADLINE, MAX_TTL);
        for _ in 0..MAX_QUERIES {
            let question = Query::query(name, kind);
            let ServerResponse { message, is_fallback } =
                self.servers.ask(&question, deadline).await?;
            ttl = ttl.min(if is_fallback { FALLBACK_TTL } else { MAX_TTL });
            name = follow_aliases(&message, &question, &mut ttl);
            let records =
                message.answers.iter().filter(|it| it.record_type() == kind && it.name == name);
            let records = records.take(MAX_RECORDS);
            let data: Arc<[_]> = records.clone().map(|record| record.data.clone()).collect();
            let negative_ttl = negative_ttl(&message);
            let ttl = ttl.min(records.map(|record| record.ttl).min().or(negative_ttl).unwrap_or(0));
            if message.metadata.response_code == ResponseCode::NXDomain {
                return Ok((Resolution::NoSuchName, ttl));
            }
            // Otherwise the answer ends in an alias, whose target needs another query.
            if !data.is_empty() || negative_ttl.is_some() || name == question.name {
                return Ok((Resolution::Records { data, ttl }, ttl));
            }
        }
        Err("the name has too many aliases".into())
    }

    fn pending(
        &self,
    ) -> MutexGuard<'_, HashMap<CacheKey, WeakShared<BoxFuture<'static, Resolution>>>> {
        crate::lock(&self.pending)
    }
}

/// A lookup's entry in [`AnswerCache::pending`], which is removed when this is dropped.
struct PendingLookup {
    cache: Arc<AnswerCache>,
    key: CacheKey,
}

impl PendingLookup {
    async fn run(self) -> Resolution {
        let (name, kind) = &self.key;
        let resolved = self.cache.resolve(name, *kind).await;
        let (found, ttl) = resolved.unwrap_or_else(|cause| (Resolution::Failed(cause), 0));
        if ttl > 0 {
            let expiry = Instant::now() + Duration::from_secs(ttl.into());
            self.cache.answers.insert(self.key.clone(), (found.clone(), expiry));
        }
        found
    }
}

impl Drop for PendingLookup {
    fn drop(&mut self) {
        self.cache.pending().remove(&self.key);
    }
}

impl Resolution {
    /// Returns the size of the records' data on the wire.
    pub(crate) fn bytes(&self) -> usize {
        self.data().iter().map(|data| data.to_bytes().map_or(0, |bytes| bytes.len())).sum()
    }

    fn memory(&self) -> u32 {
        (ENTRY_BYTES + size_of_val(self.data()) + self.bytes()).try_into().unwrap_or(u32::MAX)
    }

    fn data(&self) -> &[RData] {
        match self {
            Self::Records { data, .. } => data,
            Self::NoSuchName | Self::Failed(_) => &[],
        }
    }
}

/// Returns the name at the end of the answer's aliases, and lowers `ttl` to theirs.
fn follow_aliases(message: &Message, question: &Query, ttl: &mut u32) -> Name {
    let mut name = &question.name;
    for _ in (0..MAX_ALIASES).filter(|_| question.query_type != RecordType::CNAME) {
        let alias = message.answers.iter().find_map(|record| match &record.data {
            RData::CNAME(target) if record.name == *name => Some((&target.0, record.ttl)),
            _ => None,
        });
        let Some((target, alias_ttl)) = alias else { break };
        (name, *ttl) = (target, alias_ttl.min(*ttl));
    }
    name.clone()
}

/// Returns for how long the absence of a name or a type may be cached (RFC 2308).
fn negative_ttl(message: &Message) -> Option<u32> {
    message.authorities.iter().find_map(|record| match &record.data {
        RData::SOA(soa) => Some(record.ttl.min(soa.minimum)),
        _ => None,
    })
}

/// Each address of an answer becomes a pin and part of a record.
pub(super) const MAX_RECORDS: usize = 256;
/// The C library waits this long for one server, in its two tries of five seconds.
const DEADLINE: Duration = Duration::from_secs(10);
/// This holds some 15,000 ordinary answers.
const CAPACITY_BYTES: u64 = 16 << 20;
/// An entry with the longest name takes this much memory beside its records.
const ENTRY_BYTES: usize = 600;
const MAX_TTL: u32 = 86_400;
/// A fallback server's answers expire soon, so that the first server's view returns when it does.
const FALLBACK_TTL: u32 = 5;
/// The most aliases that are followed in one answer.
const MAX_ALIASES: usize = 16;
/// The most queries for one lookup, when each answer ends in another alias.
const MAX_QUERIES: usize = 8;
