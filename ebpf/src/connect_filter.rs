//! The connect filter: the kernel's own refusal of the worker's connections and datagrams to closed ranges.
//!
//! Its programs belong to the worker's cgroup and not to a link, so they stay for as long as a
//! worker does. The gateway's listeners are the supervisor's sockets, and so outside it.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use aya::maps::lpm_trie::{Key, LpmTrie};
use aya::maps::{Map, MapData};
use aya::programs::CgroupSockAddr;
use ipnet::IpNet;
use outgate_common::descriptors::{Descriptors, Index};
use serde::{Deserialize, Serialize};

use crate::cgroup::{CgroupState, PendingCgroup, WorkerCgroup};
use crate::error::{Error, Step};
use crate::gateway::Gateway;
use crate::object::{map_fd, program, take};
use crate::sys::{self, SocketHook};

/// It refuses everything until it is given its [`FilterRules`].
pub struct ConnectFilter {
    cgroup: WorkerCgroup,
    map: LpmTrie<MapData, [u8; 20], u8>,
    map_fd: OwnedFd,
    in_force: FilterRules,
}

/// A connect filter, on its way to another process.
#[derive(Serialize, Deserialize)]
pub struct FilterState {
    cgroup: CgroupState,
    map: Index,
    in_force: Vec<(PrefixKey, bool)>,
}

/// Where the worker may send. The narrowest range decides, and what none covers is closed.
#[derive(Default)]
pub struct FilterRules(HashMap<PrefixKey, bool>);

/// `struct place`: the length of the prefix, and the protocol, port and address that it is of.
type PrefixKey = (u32, [u8; 20]);

impl ConnectFilter {
    /// Puts the gateway's connect filter around the cgroup. A gateway has only one.
    pub fn attach(gateway: &mut Gateway, pending_cgroup: PendingCgroup) -> Result<Self, Error> {
        let programs = &mut gateway.datapath.programs;
        let loaded = PROGRAMS.map(|(name, hook)| {
            let step = format!("load the eBPF program {name}");
            let program: &mut CgroupSockAddr = program(programs, name)?;
            program.load().step(&step)?;
            Ok((program.fd().step(&step)?.try_clone().step(&step)?, hook))
        });
        let (cgroup, map_fd) = (pending_cgroup.finish()?, map_fd(programs, "connect_filter")?);
        let map = take(programs, "connect_filter")?;
        let loaded = loaded.into_iter().collect::<Result<Vec<_>, Error>>()?;
        for (index, (program, hook)) in loaded.iter().enumerate() {
            if let Err(error) = sys::attach_to_cgroup(cgroup.as_fd(), *hook, program.as_fd()) {
                // Part of a connect filter, with no rules, would refuse every address.
                for (program, hook) in &loaded[..index] {
                    let _ = sys::detach_from_cgroup(cgroup.as_fd(), *hook, program.as_fd());
                }
                return Err(error).step("attach a program to the worker's cgroup");
            }
        }
        Ok(Self { cgroup, map, map_fd, in_force: FilterRules::default() })
    }

    /// Gives the filter to the process that takes its worker over.
    pub fn hand_over(self, descriptors: &mut Descriptors) -> io::Result<FilterState> {
        Ok(FilterState {
            cgroup: self.cgroup.hand_over(descriptors)?,
            map: descriptors.push(self.map_fd),
            in_force: self.in_force.0.into_iter().collect(),
        })
    }

    /// The other side of [`Self::hand_over`].
    pub fn take_over(state: FilterState, descriptors: &mut Descriptors) -> io::Result<Self> {
        let map_fd: OwnedFd = descriptors.take(state.map)?;
        let map = MapData::from_fd(map_fd.try_clone()?).and_then(|it| Map::LpmTrie(it).try_into());
        Ok(Self {
            cgroup: WorkerCgroup::take_over(state.cgroup, descriptors)?,
            map: map.map_err(io::Error::other)?,
            map_fd,
            in_force: FilterRules(state.in_force.into_iter().collect()),
        })
    }

    /// Moves a process inside, which must have no socket of its own making yet.
    pub fn admit(&self, pid: u32) -> Result<(), Error> {
        self.cgroup.admit(pid)
    }

    /// Puts `rules` in force, for new connections and for datagrams that name their destination.
    pub fn set(&mut self, rules: &FilterRules) -> Result<(), Error> {
        self.change(rules, |_| true)
    }

    /// Does the part of [`Self::set`] that opens something.
    pub fn widen(&mut self, rules: &FilterRules) -> Result<(), Error> {
        self.change(rules, |opens| opens)
    }

    fn change(&mut self, rules: &FilterRules, is_due: fn(bool) -> bool) -> Result<(), Error> {
        let (step, in_force) = ("update the worker's connect filter", &mut self.in_force.0);
        for (&place, &open) in &rules.0 {
            if is_due(open) && in_force.get(&place) != Some(&open) {
                self.map.insert(&Key::new(place.0, place.1), u8::from(open), 0).step(step)?;
                in_force.insert(place, open);
            }
        }
        let is_stale =
            |(place, open): &(&PrefixKey, &bool)| is_due(!**open) && !rules.0.contains_key(*place);
        for place in in_force.iter().filter(is_stale).map(|(&place, _)| place).collect::<Vec<_>>() {
            self.map.remove(&Key::new(place.0, place.1)).step(step)?;
            in_force.remove(&place);
        }
        Ok(())
    }
}

impl FilterRules {
    /// From ranges, and whether each is open. Those of IPv4 count for their mapped form too.
    pub fn new(ranges: impl IntoIterator<Item = (IpNet, bool)>) -> Self {
        Self(ranges.into_iter().map(|(range, open)| (place(0, 0, range), open)).collect())
    }

    /// Opens one TCP port of a range, even if that is closed.
    pub fn open_tcp(&mut self, range: impl Into<IpNet>, port: u16) {
        self.0.insert(place(TCP, port, range.into()), true);
    }

    /// Opens one UDP port of a range, even if that is closed.
    pub fn open_udp(&mut self, range: impl Into<IpNet>, port: u16) {
        self.0.insert(place(UDP, port, range.into()), true);
    }
}

fn place(protocol: u16, port: u16, range: IpNet) -> PrefixKey {
    let address = match range {
        IpNet::V4(range) => range.network().to_ipv6_mapped(),
        IpNet::V6(range) => range.network(),
    };
    let mut bytes = [0; 20];
    bytes[..2].copy_from_slice(&protocol.to_ne_bytes());
    bytes[2..4].copy_from_slice(&port.to_be_bytes());
    bytes[4..].copy_from_slice(&address.octets());
    (PLACE_BITS - u32::from(range.max_prefix_len() - range.prefix_len()), bytes)
}

const PROGRAMS: [(&str, SocketHook); 4] = [
    ("filter_connect4", SocketHook::Connect4),
    ("filter_connect6", SocketHook::Connect6),
    ("filter_sendmsg4", SocketHook::Sendmsg4),
    ("filter_sendmsg6", SocketHook::Sendmsg6),
];
const PLACE_BITS: u32 = 160;
const TCP: u16 = 6;
const UDP: u16 = 17;
