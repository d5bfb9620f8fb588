//! A sandbox's view of its network: its neighbours, and the addresses that stand for their names.
//! A name under `ask` gets such an address too, since it is not looked up before it is approved.
//!
//! A stand-in address is pinned to a name like any other, so it keeps its meaning through a new
//! worker, a take-over and a restart. It stands for the name, and so for whichever sandbox has that
//! name at the time of each connection.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;

use outgate_policy::{Hostname, Judge};

use super::SandboxState;
use crate::host::{HostState, Members};
use crate::lock;

impl SandboxState {
    /// The sandboxes on its network, itself among them.
    pub(crate) fn neighbours(&self, host_state: &HostState) -> Members {
        host_state.networks.around(self.config.load().member.as_deref())
    }

    /// Returns the stand-in address for a name, and pins it. There is none if every address stands
    /// for a name that some neighbour has, or that has a question.
    pub(crate) fn stand_in_for(&self, host_state: &HostState, name: &Hostname) -> Option<IpAddr> {
        let _choosing = lock(&self.stand_in_choice);
        // The search starts by the name, so that the two workers of a take-over choose alike.
        let mut hasher = DefaultHasher::new();
        name.hash(&mut hasher);
        let start = usize::from(hasher.finish().to_le_bytes()[0]);
        let services = host_state.host.load().service_names.len();
        let candidates = (STAND_INS.cycle().skip(start).take(STAND_INS.len()))
            .filter(|&last| usize::from(last) > services)
            .map(|last| IpAddr::from(Ipv4Addr::new(192, 88, 99, last)));
        let (neighbours, config) = (self.neighbours(host_state), self.config.load());
        // A client may still use an address, and must not reach another host through it.
        let is_in_use = |name: &Hostname| {
            neighbours.named(name).is_some()
                || config.questions.iter().any(|it| it.host == name.as_str())
        };
        let chosen = {
            let pins = lock(&self.pins);
            let pinned = Vec::from_iter(candidates.map(|address| (address, pins.latest(address))));
            let own = pinned.iter().find(|(_, pin)| pin.is_some_and(|(_, it)| it == name));
            // One that was never given out comes first, and then the one that was given out longest ago.
            let free = pinned.iter().filter(|(_, pin)| pin.is_none_or(|(_, it)| !is_in_use(it)));
            own.or_else(|| free.min_by_key(|(_, pin)| pin.map(|(serial, _)| serial)))
                .map(|&(address, _)| address)
        };
        chosen.inspect(|&address| self.pin(name, address))
    }

    /// Returns the neighbour's name that `address` stands for.
    pub(crate) fn neighbour_behind(
        &self,
        host_state: &HostState,
        address: IpAddr,
    ) -> Option<Hostname> {
        if !is_stand_in(address) || host_state.service_at(address).is_some() {
            return None;
        }
        self.names_for(address).into_iter().next().filter(|name| {
            // A host's name is treated alike whether or not a neighbour has it too.
            let is_host = |judge: &Judge| {
                !judge.names_peer(name)
                    && judge.policy.asks_anything()
                    && (judge.lookup(name).is_ok() || judge.asks_about(name))
            };
            let is_neighbour = |judge: &Judge| {
                judge.names_peer(name) || self.neighbours(host_state).named(name).is_some()
            };
            self.judge(host_state, |judge| Ok(is_neighbour(judge) && !is_host(judge)))
                .unwrap_or(true)
        })
    }

    /// Whether `address` stands for a host on the outside, which was under `ask` when it was looked up.
    pub(crate) fn is_for_asked_host(&self, host_state: &HostState, address: IpAddr) -> bool {
        is_stand_in(address) && self.neighbour_behind(host_state, address).is_none()
    }
}

pub(super) fn is_stand_in(address: IpAddr) -> bool {
    let IpAddr::V4(v4) = address else { return false };
    matches!(v4.octets(), [192, 88, 99, last] if STAND_INS.contains(&last))
}

/// The last byte of the stand-in addresses. Services count up from the start of the same range.
const STAND_INS: RangeInclusive<u8> = 64..=253;
