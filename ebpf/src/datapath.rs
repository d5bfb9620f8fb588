//! The loaded programs and their maps.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::resume_unwind;
use std::thread;

use aya::maps::{HashMap, Map, MapData, ProgramArray, RingBuf, SockMap};
use aya::programs::{Program, ProgramFd, SchedClassifier, SkLookup};
use aya::{Ebpf, EbpfLoader};

use crate::error::{Error, Step, missing};
use crate::event::{self, EventHandler};
use crate::flow_maps::FlowMaps;
use crate::sys::Hook;
use crate::{entry, layout};

pub(crate) struct Datapath {
    pub(crate) programs: Ebpf,
    pub(crate) sandboxes: HashMap<MapData, u32, layout::SandboxEntry>,
    pub(crate) states: HashMap<MapData, u32, layout::SandboxCounters>,
    pub(crate) flows: HashMap<MapData, layout::FlowKey, layout::FlowState>,
    pub(crate) flow_maps: FlowMaps,
    pub(crate) listeners: SockMap<MapData>,
    pub(crate) from_gateway: ProgramFd,
    /// A descriptor of the program array. While it is open, and no longer, entry programs find their way.
    entries: OwnedFd,
    events: RingBuf<MapData>,
}

impl Datapath {
    /// Loads the programs with room for `capacity` sandboxes.
    pub(crate) fn load(capacity: u32) -> Result<Self, Error> {
        let object = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/datapath.o"));
        let ring = capacity.saturating_mul(RING_BYTES_EACH).clamp(MIN_RING_BYTES, MAX_RING_BYTES);
        let mut programs = EbpfLoader::new()
            .btf(None)
            .map_max_entries("sandboxes", capacity)
            .map_max_entries("states", capacity)
            .map_max_entries("flows", capacity.saturating_mul(FLOWS_EACH).min(MAX_FLOWS))
            .map_max_entries("events", ring.next_power_of_two())
            .load(object)
            .step("create the eBPF maps")?;

        verify_classifiers(&mut programs)?;
        let Some(Map::ProgramArray(array)) = programs.take_map("entries") else {
            return Err(missing("entries"));
        };
        let entries = array.fd().as_fd().try_clone_to_owned().step("hold the program array")?;
        let mut array = ProgramArray::try_from(Map::ProgramArray(array)).step("open a map")?;
        for (hook, name) in [(Hook::Ingress, "from_sandbox"), (Hook::Egress, "to_sandbox")] {
            let program = classifier(&mut programs, name)?;
            array.set(entry::entry(hook).into(), &program, 0).step("fill the program array")?;
        }
        Ok(Self {
            flow_maps: FlowMaps::of(&programs)?,
            from_gateway: classifier(&mut programs, "from_gateway")?,
            sandboxes: take(&mut programs, "sandboxes")?,
            states: take(&mut programs, "states")?,
            flows: take(&mut programs, "flows")?,
            listeners: take(&mut programs, "listeners")?,
            events: take(&mut programs, "events")?,
            entries,
            programs,
        })
    }

    /// Steers every port of `namespace` to the listeners.
    pub(crate) fn steer(&mut self, namespace: BorrowedFd) -> Result<(), Error> {
        let steer: &mut SkLookup = program(&mut self.programs, "steer")?;
        steer.load().step("load the sk_lookup program")?;
        steer.attach(namespace).step("attach the sk_lookup program").map(drop)
    }

    pub(crate) fn entries(&self) -> BorrowedFd<'_> {
        self.entries.as_fd()
    }

    /// Readable when there are events.
    pub(crate) fn ring(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    /// Passes on the events that are waiting, up to a bound, and returns whether there were any.
    pub(crate) fn events(&mut self, handle: EventHandler) -> bool {
        event::drain(&mut self.events, MAX_BATCH, handle)
    }
}

/// Side by side, since the kernel's verifier is the longest step of a gateway's start.
fn verify_classifiers(programs: &mut Ebpf) -> Result<(), Error> {
    thread::scope(|scope| {
        let mut loads = Vec::new();
        for (name, program) in programs.programs_mut() {
            let Program::SchedClassifier(classifier) = program else { continue };
            let load = move || classifier.load().step(&format!("load the eBPF program {name}"));
            loads.push(thread::Builder::new().spawn_scoped(scope, load).step("start a thread")?);
        }
        loads.into_iter().try_for_each(|load| load.join().unwrap_or_else(|it| resume_unwind(it)))
    })
}

fn classifier(programs: &mut Ebpf, name: &str) -> Result<ProgramFd, Error> {
    let step = format!("hold the eBPF program {name}");
    let classifier: &mut SchedClassifier = program(programs, name)?;
    classifier.fd().step(&step)?.try_clone().step(&step)
}

pub(crate) fn program<'a, T>(programs: &'a mut Ebpf, name: &str) -> Result<&'a mut T, Error>
where
    &'a mut T: TryFrom<&'a mut Program, Error = aya::programs::ProgramError>,
{
    programs.program_mut(name).ok_or_else(|| missing(name))?.try_into().step("open a program")
}

pub(crate) fn take<T>(programs: &mut Ebpf, name: &str) -> Result<T, Error>
where
    T: TryFrom<Map, Error = aya::maps::MapError>,
{
    programs.take_map(name).ok_or_else(|| missing(name))?.try_into().step("open a map")
}

/// `MAX_FLOWS` of `direct.h`.
const FLOWS_EACH: u32 = 4096;
/// Of all sandboxes together; the table's buckets take 16 bytes for each.
const MAX_FLOWS: u32 = 1 << 18;
/// Room for a sandbox's whole burst of events.
const RING_BYTES_EACH: u32 = 4096;
const MIN_RING_BYTES: u32 = 1 << 16;
const MAX_RING_BYTES: u32 = 1 << 21;
/// Keeps a busy ring from holding up the supervisor's other work.
const MAX_BATCH: usize = 1024;
