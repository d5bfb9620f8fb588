//! The host's resolver, behind a cache that all sandboxes share.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use hickory_proto::rr::{Name, RData, RecordType};
use hickory_resolver::TokioResolver;
use hickory_resolver::config::{
    NameServerConfig, ResolveHosts, ResolverConfig, ResolverOpts, ServerOrderingStrategy,
};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use outgate_policy::{Hostname, Reason};

use crate::sandbox::Sandbox;
use crate::shard::Shard;

pub(crate) struct Upstream(TokioResolver);

pub(super) enum Found {
    /// The records of the type asked for, at the end of any aliases; possibly none.
    Records {
        data: Vec<RData>,
        ttl: u32,
    },
    NoSuchName,
    Fault(String),
}

impl Found {
    const NOTHING: Self = Self::Records { data: Vec::new(), ttl: 0 };
}

impl Upstream {
    pub(crate) fn new(servers: &[SocketAddr]) -> io::Result<Self> {
        let server = |address: &SocketAddr| {
            let mut server = NameServerConfig::udp_and_tcp(address.ip());
            server.connections.iter_mut().for_each(|connection| connection.port = address.port());
            server
        };
        let config = ResolverConfig::from_name_servers(servers.iter().map(server).collect());
        let mut options = ResolverOpts::default();
        options.use_hosts_file = ResolveHosts::Never;
        options.timeout = TIMEOUT;
        options.attempts = 1;
        options.cache_size = CACHED_ANSWERS;
        options.max_active_requests = MAX_REQUESTS_A_CONNECTION;
        // As resolv.conf means them: later servers may see another view of private zones.
        options.server_ordering_strategy = ServerOrderingStrategy::UserProvidedOrder;
        options.num_concurrent_reqs = 1;
        let builder = TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
        builder.with_options(options).build().map(Self).map_err(io::Error::other)
    }

    /// Resolves a name of the operator's, which no policy speaks of. IPv6 is the last resort.
    pub(crate) async fn addresses_of(&self, name: &Hostname) -> Result<Vec<IpAddr>, String> {
        for kind in [RecordType::A, RecordType::AAAA] {
            match self.ask(name, kind).await {
                Found::Records { data, .. } if !data.is_empty() => {
                    return Ok(data.iter().filter_map(RData::ip_addr).collect());
                }
                Found::Records { .. } | Found::NoSuchName => {}
                Found::Fault(cause) => return Err(format!("its lookup failed: {cause}")),
            }
        }
        Ok(Vec::new())
    }

    async fn ask(&self, name: &Hostname, kind: RecordType) -> Found {
        let name = match Name::from_labels(name.as_str().split('.').map(str::as_bytes)) {
            Ok(name) => name,
            Err(error) => return Found::Fault(error.to_string()),
        };
        match self.0.lookup(name, kind).await {
            Ok(lookup) => {
                let records = lookup.answers().iter().filter(|record| record.record_type() == kind);
                let ttl = lookup.valid_until().saturating_duration_since(Instant::now());
                Found::Records {
                    data: records.take(MAX_RECORDS).map(|record| record.data.clone()).collect(),
                    ttl: (ttl + Duration::from_millis(500))
                        .as_secs()
                        .try_into()
                        .unwrap_or(u32::MAX),
                }
            }
            Err(error) if error.is_nx_domain() => Found::NoSuchName,
            Err(error) if error.is_no_records_found() => Found::NOTHING,
            Err(error) => Found::Fault(error.to_string()),
        }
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
    let _share = sandbox.lookups.take().ok_or(Reason::QueryLimit)?;
    let _timer = shard.world.metrics.lookup_seconds.start_timer();
    let upstream = shard.world.upstream.load_full();
    Ok(tokio::select! {
        biased;
        found = Box::pin(upstream.ask(name, kind)) => found,
        () = tokio::time::sleep(DEADLINE) => Found::Fault("timed out".into()),
        () = sandbox.recall.notified() => Found::Fault("the sandbox was cut off".into()),
    })
}

/// For one server.
const TIMEOUT: Duration = Duration::from_secs(2);
/// For all of them. Clients give up after five seconds, and should hear SERVFAIL before that.
const DEADLINE: Duration = Duration::from_millis(4500);
const CACHED_ANSWERS: u64 = 8192;
const MAX_REQUESTS_A_CONNECTION: usize = 1024;
/// Each address of an answer becomes a pin and part of a record.
const MAX_RECORDS: usize = 256;
