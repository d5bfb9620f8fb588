//! What the kernel lets the worker reach: all that the guard can open, and what the operator named.

use outgate_api::chain::ProxyHost;
use outgate_api::worker::Host;
use outgate_common::text::error_chain;
use outgate_ebpf::{ConnectFilter, FilterRules, Gateway, PendingCgroup};
use tracing::warn;

/// The connect filter stands behind the worker's own guard, so a host that cannot have one is still served.
pub(crate) fn attach(
    gateway: &mut Gateway,
    pending_cgroup: PendingCgroup,
) -> Option<ConnectFilter> {
    let complain = |error: &outgate_ebpf::Error| {
        warn!(
            error = error_chain(error),
            "the worker has no connect filter: if subverted, it could reach metadata and loopback \
             addresses; see `outgate doctor`"
        );
    };
    ConnectFilter::attach(gateway, pending_cgroup).inspect_err(complain).ok()
}

pub(super) fn rules(host: &Host) -> FilterRules {
    let mut rules = FilterRules::new(host.guard.outline());
    for resolver in &host.resolvers {
        rules.open_udp(resolver.ip(), resolver.port());
        rules.open_tcp(resolver.ip(), resolver.port());
    }
    for service in &host.services {
        rules.open_tcp(service.target.ip(), service.target.port());
    }
    if let Some(proxy) = &host.upstream_proxy {
        match proxy.host {
            ProxyHost::Address(address) => rules.open_tcp(address, proxy.port),
            // The worker is untrusted, so its DNS results cannot widen the filter.
            ProxyHost::Name(_) => {
                host.guard.own_ranges().for_each(|range| rules.open_tcp(range, proxy.port));
            }
        }
    }
    rules
}
