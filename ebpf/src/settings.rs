//! What the kernel needs to know of one sandbox's policy and circumstances.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::layout::{self, MAX_ADDRESSES, MAX_RULES, MAX_UDP_RANGES, RawAddress};
use crate::process::Attribution;

/// A sandbox's settings. By default DNS and IPv4 TCP reach the proxy, and nothing else moves.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// Nothing passes in either direction.
    pub quarantined: bool,
    /// The host can dial IPv6.
    pub ipv6: bool,
    /// New direct flows can be recorded.
    pub recording: bool,
    /// The proxy's uid, whose connections never count as the host's.
    pub worker_uid: u32,
    /// SYNs past this rate are shed. Without one, none is.
    pub connections_per_second: Option<u32>,
    /// UDP to these ports goes to the proxy to be judged.
    pub udp_ports: Vec<RangeInclusive<u16>>,
    /// The addresses that its direct flows may use; of a family that has none, the first it uses.
    pub addresses: Vec<IpAddr>,
    /// Which direct flows may begin.
    pub rules: Vec<DirectRule>,
    /// What is told of the processes behind its packets.
    pub attribution: Attribution,
}

/// Lets TCP pass the proxy by.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum DirectRule {
    /// In, from the namespace that holds the interface.
    FromHost(RangeInclusive<u16>),
    /// In, from these addresses.
    FromNetwork(IpNet, RangeInclusive<u16>),
    /// Out, to this service.
    ToService(SocketAddr),
}

impl Settings {
    /// How many `addresses` fit.
    pub const MAX_ADDRESSES: usize = MAX_ADDRESSES;

    /// Fails if these settings do not fit the kernel's tables.
    pub fn check(&self) -> Result<(), Error> {
        if self.rules.len() > MAX_RULES {
            let what = "ingress port ranges and passthroughs";
            return Err(Error::TooMany { what, limit: MAX_RULES });
        }
        if self.addresses.len() > MAX_ADDRESSES {
            return Err(Error::TooMany { what: "addresses", limit: MAX_ADDRESSES });
        }
        Ok(())
    }

    /// Writes the settings' share of a map entry.
    pub(crate) fn encode(&self, entry: &mut layout::SandboxEntry) {
        let flag = |on, flag| if on { flag } else { 0 };
        entry.flags |= flag(self.quarantined, layout::QUARANTINED)
            | flag(!self.ipv6, layout::NO_IPV6)
            | flag(!self.recording, layout::UNRECORDED)
            | flag(self.attribution == Attribution::Nothing, layout::NO_PROCESSES)
            | flag(self.attribution == Attribution::Step, layout::HAS_STEPS);
        entry.worker_uid = self.worker_uid;
        entry.connections_per_second = self.connections_per_second.unwrap_or(u32::MAX).max(1);
        for (slot, range) in entry.udp.iter_mut().zip(cover(&self.udp_ports)) {
            *slot = range;
        }
        for (slot, &address) in entry.addresses.iter_mut().zip(&self.addresses) {
            *slot = address.into();
        }
        for (slot, rule) in entry.rules.iter_mut().zip(&self.rules) {
            *slot = rule.encode();
            entry.rule_count += 1;
        }
    }

    /// Whether the programs still let an entry of the flow table pass.
    pub(crate) fn covers(&self, key: &layout::FlowKey, flow: &layout::FlowState) -> bool {
        let kinds = u32::from(flow.kinds);
        let peer = SocketAddr::new(key.peer.into(), key.peer_port);
        let covers = |rule: &DirectRule| match rule {
            DirectRule::FromHost(ports) => {
                kinds & layout::FROM_HOST != 0 && ports.contains(&key.own_port)
            }
            DirectRule::FromNetwork(network, ports) => {
                kinds != layout::TO_SERVICE
                    && network.contains(&peer.ip())
                    && ports.contains(&key.own_port)
            }
            DirectRule::ToService(service) => kinds == layout::TO_SERVICE && *service == peer,
        };
        !self.quarantined && self.rules.iter().any(covers)
    }
}

impl DirectRule {
    fn encode(&self) -> layout::RawRule {
        let (kind, network, ports) = match self {
            Self::FromHost(ports) => (layout::FROM_HOST, None, ports.clone()),
            Self::FromNetwork(network @ IpNet::V4(_), ports) => {
                (layout::FROM_IPV4, Some(*network), ports.clone())
            }
            Self::FromNetwork(network @ IpNet::V6(_), ports) => {
                (layout::FROM_IPV6, Some(*network), ports.clone())
            }
            Self::ToService(service) => {
                (layout::TO_SERVICE, Some(service.ip().into()), service.port()..=service.port())
            }
        };
        let mask = |network: IpNet| {
            let host_bits = u32::from(network.max_prefix_len() - network.prefix_len());
            RawAddress(u128::MAX.checked_shl(host_bits).unwrap_or(0).to_be_bytes())
        };
        layout::RawRule {
            network: network.map(|network| network.network().into()).unwrap_or_default(),
            mask: network.map(mask).unwrap_or_default(),
            ports: [*ports.start(), *ports.end()],
            kind,
        }
    }
}

/// As many ranges as the kernel holds. The last takes in all that remain, which is safe because the
/// proxy judges whatever it is given.
fn cover(ranges: &[RangeInclusive<u16>]) -> Vec<[u16; 2]> {
    let mut ranges: Vec<_> = ranges.iter().map(|range| [*range.start(), *range.end()]).collect();
    ranges.sort_unstable();
    if ranges.len() > MAX_UDP_RANGES {
        let rest = ranges.split_off(MAX_UDP_RANGES - 1);
        ranges.extend(rest.into_iter().reduce(|all, next| [all[0], all[1].max(next[1])]));
    }
    ranges
}
