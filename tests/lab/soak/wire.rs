//! Every frame that reaches the lab's internet.

use std::collections::BTreeMap;
use std::fs;
use std::net::IpAddr;

use anyhow::ensure;
use outgate_lab::Watcher;

use super::guest::Guest;
use super::world::World;
use crate::support::*;

pub(super) struct Wire {
    watcher: Watcher,
    /// Any other destination is a leak: a canary's, the denied origin's, or a sandbox's own.
    expected: Vec<IpAddr>,
    strays: BTreeMap<IpAddr, u64>,
    seen: u64,
    carried_before: u64,
}

impl Wire {
    /// Starts once it has caught a leak, from a sandbox that nothing guards.
    pub(super) fn watch(world: &World) -> Result<Self> {
        let servers = world.origins.iter().map(|(_, origin)| origin.address());
        let others = [world.siem.address, Lab::RESOLVER.into(), Lab::HOST.into()];
        let mut wire = Self {
            watcher: world.lab.internet().watch()?,
            expected: servers.chain(others).collect(),
            strays: BTreeMap::new(),
            seen: 0,
            carried_before: carried(world.lab)?,
        };
        let unguarded = Guest::new(world.lab)?;
        unguarded.send_datagram(Lab::SILENT.into())?;
        wait_until("an unguarded sandbox leak", || {
            wire.drain();
            wire.strays.remove(&Lab::SILENT.into()).is_some()
        })?;
        world.lab.host().delete_link(&unguarded.name)?;
        Ok(wire)
    }

    pub(super) fn drain(&mut self) {
        for packet in self.watcher.take() {
            self.seen += 1;
            // The uplink's own IPv6 chatter is multicast.
            let is_stray = |to: &IpAddr| !to.is_multicast() && !self.expected.contains(to);
            if let Some(stray) = packet.destination().filter(is_stray) {
                *self.strays.entry(stray).or_default() += 1;
            }
        }
    }

    /// Gives the number of frames, if none was missed and none strayed.
    pub(super) fn check(mut self, lab: &Lab) -> Result<u64> {
        let carried = carried(lab)? - self.carried_before;
        wait_until("every frame that the uplink counted", || {
            self.drain();
            self.seen >= carried
        })?;
        ensure!(self.strays.is_empty(), "packets leaked: {:?}", self.strays);
        Ok(self.seen)
    }
}

/// The uplink's own count of frames, in both directions.
fn carried(lab: &Lab) -> Result<u64> {
    let table = lab.internet().enter(|| fs::read_to_string("/proc/thread-self/net/dev"))??;
    let row = table.lines().find_map(|line| line.trim_start().strip_prefix(Lab::UPLINK));
    let fields: Vec<_> = row.context("no uplink")?[1..].split_whitespace().collect();
    Ok(fields[1].parse::<u64>()? + fields[9].parse::<u64>()?)
}
