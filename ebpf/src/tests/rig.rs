//! The loaded programs with no interface behind them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use aya::programs::ProgramError;

use super::frames::{Family, LINK_MAC, Packet};
use crate::datapath::Datapath;
pub(super) use crate::fuzz::{Fate, GATEWAY_VETH, HOST, LINK, NEIGHBOUR, run};
use crate::{Event, Refusal, SandboxId, Settings, layout};

pub(super) const SANDBOX: SandboxId = SandboxId(0x12_3456);
pub(super) const SECOND_SANDBOX: SandboxId = SandboxId(2);

impl Packet {
    pub(super) fn redirected(&self) -> Fate {
        Fate::Redirected(self.frame())
    }

    pub(super) fn continued(&self) -> Fate {
        Fate::Continued(self.frame())
    }
}

/// The rate limiters, in the order of `struct state`.
#[derive(Clone, Copy)]
pub(super) enum Bucket {
    Events,
    Connections,
    Queries,
    Datagrams,
}

pub(super) struct Rig {
    pub(super) datapath: Datapath,
    /// Whose interface the frames are on.
    pub(super) id: SandboxId,
}

/// A sandbox on a healthy host. The test run's own socket is root's, so root is not the worker.
pub(super) fn usual() -> Settings {
    Settings { ipv6: true, recording: true, worker_uid: 1000, ..Settings::default() }
}

impl Rig {
    pub(super) fn new(settings: &Settings) -> Self {
        let mut rig = Self { datapath: Datapath::load(4).unwrap(), id: SANDBOX };
        rig.attach(SANDBOX, settings);
        rig
    }

    /// Adds a sandbox with no past, and turns to it.
    pub(super) fn attach(&mut self, id: SandboxId, settings: &Settings) {
        self.id = id;
        self.datapath.states.insert(id.0, layout::SandboxCounters::NEW, 0).unwrap();
        self.configure(settings);
    }

    pub(super) fn configure(&mut self, settings: &Settings) {
        let (id, mac) = (self.id.0, LINK_MAC);
        let mut entry = layout::SandboxEntry {
            id,
            ifindex: LINK,
            gateway_veth: GATEWAY_VETH,
            mac,
            ..Default::default()
        };
        settings.encode(&mut entry);
        self.datapath.sandboxes.insert(entry).unwrap();
    }

    pub(super) fn edit(&mut self, change: impl FnOnce(&mut layout::SandboxEntry)) {
        let mut entry = self.datapath.sandboxes.get(self.id).unwrap();
        change(&mut entry);
        self.datapath.sandboxes.insert(entry).unwrap();
    }

    /// The sandbox sends a frame.
    pub(super) fn send(&mut self, frame: &[u8]) -> Fate {
        self.run("from_sandbox", LINK, frame).unwrap()
    }

    /// A frame that entered by `origin` is about to reach the sandbox.
    pub(super) fn receive(&mut self, origin: u32, frame: &[u8]) -> Fate {
        self.run("to_sandbox", origin, frame).unwrap()
    }

    /// The gateway sends a frame.
    pub(super) fn reply(&mut self, frame: &[u8]) -> Fate {
        self.run("from_gateway", GATEWAY_VETH, frame).unwrap()
    }

    pub(super) fn run(
        &mut self,
        program: &str,
        origin: u32,
        frame: &[u8],
    ) -> Result<Fate, ProgramError> {
        run(
            crate::object::program(&mut self.datapath.programs, program).unwrap(),
            self.id,
            origin,
            frame,
        )
    }

    /// Takes the events that are waiting, and makes room for as many again.
    pub(super) fn events(&mut self) -> Vec<Event> {
        self.set_due(Bucket::Events, 0);
        let mut events = Vec::new();
        self.datapath.events(&mut |id, event| events.push((id, event)));
        assert!(events.iter().all(|(id, _)| *id == self.id), "{events:?}");
        events.into_iter().map(|(_, event)| event).collect()
    }

    /// Like [`Self::events`], keeping only the reasons of the refusals.
    pub(super) fn refusals(&mut self) -> Vec<Refusal> {
        let reason = |event| match event {
            Event::Refused(refused) => Some(refused.refusal),
            _ => None,
        };
        self.events().into_iter().filter_map(reason).collect()
    }

    pub(super) fn unreported(&self, refusal: Refusal) -> u64 {
        self.datapath.states.get(&self.id.0, 0).unwrap().unreported[1 + refusal as usize]
    }

    /// Empties a bucket for good, which spares the tests a race with the clock.
    pub(super) fn exhaust(&mut self, bucket: Bucket) {
        self.set_due(bucket, u64::MAX / 2);
    }

    #[allow(unsafe_code)]
    pub(super) fn set_due(&mut self, bucket: Bucket, nanoseconds: u64) {
        let mut state = self.datapath.states.get(&self.id.0, 0).unwrap();
        let word = state.unreported.len() + bucket as usize;
        // SAFETY: `State` is nothing but `u64`s, and the four limiters follow its counters.
        unsafe { (&raw mut state).cast::<u64>().add(word).write(nanoseconds) };
        self.datapath.states.insert(self.id.0, state, 0).unwrap();
    }
}

/// The alias of a sandbox's `nth` source address.
pub(super) fn alias(id: SandboxId, family: Family, nth: u8) -> IpAddr {
    match family.own {
        IpAddr::V4(_) => Ipv4Addr::from(id.alias().to_bits() + u32::from(nth)).into(),
        IpAddr::V6(_) => Ipv6Addr::from(id.alias_v6().to_bits() + 8 + u128::from(nth)).into(),
    }
}
