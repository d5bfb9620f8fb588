//! A sandbox's view of its network: its neighbours, and the addresses that stand for their names.
//! A name under `ask` gets such an address too, since it is not looked up before it is approved.
//!
//! A stand-in address is pinned to a name like any other, so it keeps its meaning through a new
//! worker, a take-over and a restart. It stands for the name, and so for whichever sandbox has that
//! name at the time of each connection.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;

use outgate_policy::Hostname;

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
        let (neighbours, mut unused, mut outdated) = (self.neighbours(host_state), None, None);
        let (mut own, config) = (None, self.config.load());
        // A client may still use the address, and must not reach another host through it.
        let is_in_use = |name: &Hostname| {
            neighbours.named(name).is_some()
                || config.questions.iter().any(|it| it.host == name.as_str())
        };
        for address in candidates {
            match self.names_for(address).first() {
                Some(pinned) if pinned == name => {
                    own = Some(address);
                    break;
                }
                None => unused = unused.or(Some(address)),
                Some(pinned) if outdated.is_none() && !is_in_use(pinned) => {
                    outdated = Some(address);
                }
                Some(_) => {}
            }
        }
        own.or(unused).or(outdated).inspect(|&address| self.pin(name, address))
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
            self.neighbours(host_state).named(name).is_some()
                || self.judge(host_state, |judge| Ok(judge.names_peer(name))).unwrap_or(true)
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
