//! What the kernel lets the worker reach: all that the guard can open, and what the operator named.

use outgate_api::chain::ProxyHost;
use outgate_api::worker::Host;
use outgate_ebpf::{ConnectFilter, FilterRules, Gateway, PendingCgroup};
use tracing::warn;

use crate::error::chain;

/// The fence stands behind the worker's own guard, so a host that cannot have one is still served.
pub(super) fn raise(gateway: &mut Gateway, pending_cgroup: PendingCgroup) -> Option<ConnectFilter> {
    let complain = |error: &outgate_ebpf::Error| {
        warn!(
            error = chain(error),
            "the worker is not fenced: if subverted, it could reach metadata and loopback \
             addresses; see `outgate doctor`"
        );
    };
    ConnectFilter::attach(gateway, pending_cgroup).inspect_err(complain).ok()
}

pub(super) fn bounds(host: &Host) -> FilterRules {
    let mut bounds = FilterRules::new(host.guard.outline());
    for resolver in &host.resolvers {
        bounds.open_udp(resolver.ip(), resolver.port());
        bounds.open_tcp(resolver.ip(), resolver.port());
    }
    for service in &host.services {
        bounds.open_tcp(service.target.ip(), service.target.port());
    }
    if let Some(proxy) = &host.upstream_proxy {
        match proxy.host {
            ProxyHost::Address(address) => bounds.open_tcp(address, proxy.port),
            // Only the worker looks the name up, and its word must open nothing.
            ProxyHost::Name(_) => {
                host.guard.own_ranges().for_each(|range| bounds.open_tcp(range, proxy.port));
            }
        }
    }
    bounds
}
