//! The loaded programs and their maps.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::panic::resume_unwind;
use std::path::PathBuf;
use std::thread;

use aya::Ebpf;
use aya::maps::{HashMap, MapData, ProgramArray, RingBuf, SockMap};
use aya::programs::{Program, ProgramFd, SchedClassifier, SkLookup};

use crate::entry::{self, Target};
use crate::error::{Error, Step};
use crate::event::{self, EventHandler};
use crate::flow_maps::FlowMaps;
use crate::layout;
use crate::object::{loader, map_fd, mount_bpffs, program, take};
use crate::process::ProcessMaps;
use crate::sandbox_table::SandboxTable;
use crate::socket_hook::{OWNERS, SocketHook};

pub(crate) struct Datapath {
    pub(crate) programs: Ebpf,
    pub(crate) sandboxes: SandboxTable,
    pub(crate) states: HashMap<MapData, u32, layout::SandboxCounters>,
    pub(crate) flows: HashMap<MapData, layout::FlowKey, layout::FlowState>,
    pub(crate) flow_maps: FlowMaps,
    pub(crate) listeners: SockMap<MapData>,
    pub(crate) processes: ProcessMaps,
    /// Without it traffic passes all the same, and no process is named.
    pub(crate) socket_hook: Result<SocketHook, Error>,
    /// The maps that a successor keeps, by name.
    pub(crate) shared: Vec<(String, OwnedFd)>,
    /// While a descriptor of it is open, and no longer, entry programs find their way.
    entries: ProgramArray<MapData>,
    entries_fd: OwnedFd,
    /// Opened by [`Self::activate`], since it reads on from where the ring's last reader stopped.
    events: Option<RingBuf<MapData>>,
}

impl Datapath {
    /// Loads the programs with room for `capacity` sandboxes, and runs them.
    pub(crate) fn load(capacity: u32) -> Result<Self, Error> {
        let mut datapath = Self::verify(capacity, Vec::new())?;
        datapath.activate().map(|()| datapath)
    }

    /// Loads the programs, with the `inherited` maps in place of new ones. No packet meets them yet.
    pub(crate) fn verify(capacity: u32, inherited: Vec<(String, OwnedFd)>) -> Result<Self, Error> {
        let object = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/datapath.o"));
        let ring = capacity.saturating_mul(RING_BYTES_EACH).clamp(MIN_RING_BYTES, MAX_RING_BYTES);
        let mut loader = loader()?;
        loader
            .map_max_entries("sandboxes", capacity)
            .map_max_entries("states", capacity)
            .map_max_entries("flows", capacity.saturating_mul(FLOWS_EACH).min(MAX_FLOWS))
            .map_max_entries(
                "processes",
                capacity.saturating_mul(layout::PROCESSES_EACH).min(MAX_PROCESSES),
            )
            .map_max_entries("process_numbers", capacity)
            .map_max_entries("events", ring.next_power_of_two());
        // aya takes an existing map only from a path.
        let mount = (!inherited.is_empty()).then(mount_bpffs).transpose().step("mount a bpffs")?;
        for ((name, map), mount) in inherited.iter().zip(mount.iter().cycle()) {
            let path = PathBuf::from(format!("/proc/self/fd/{}/{name}", mount.as_raw_fd()));
            let map = MapData::from_fd(map.try_clone().step("hold a map")?).step("open a map")?;
            map.pin(&path).step("pin a map")?;
            loader.map_pin_path(name, path);
        }
        let mut programs = loader.load(object).step("create the eBPF maps")?;
        let owners = map_fd(&programs, OWNERS)?;
        let socket_hook = thread::scope(|scope| {
            let attach = || SocketHook::attach(loader, owners);
            let hook = thread::Builder::new().spawn_scoped(scope, attach).step("start a thread")?;
            verify_classifiers(&mut programs)?;
            Ok::<_, Error>(hook.join().unwrap_or_else(|it| resume_unwind(it)))
        })?;

        let share = |name: &str| Ok((name.to_owned(), map_fd(&programs, name)?));
        Ok(Self {
            shared: SHARED.into_iter().map(share).collect::<Result<_, Error>>()?,
            flow_maps: FlowMaps::of(&programs)?,
            entries_fd: map_fd(&programs, "entries")?,
            entries: take(&mut programs, "entries")?,
            sandboxes: SandboxTable::new(take(&mut programs, "sandboxes")?),
            states: take(&mut programs, "states")?,
            flows: take(&mut programs, "flows")?,
            listeners: take(&mut programs, "listeners")?,
            processes: ProcessMaps::take(&mut programs)?,
            socket_hook,
            events: None,
            programs,
        })
    }

    /// Has every entry program jump to our programs, and becomes the reader of their events.
    pub(crate) fn activate(&mut self) -> Result<(), Error> {
        for (target, name) in Target::ALL {
            let program = classifier(&mut self.programs, name)?;
            self.entries.set(target as u32, &program, 0).step("fill the program array")?;
        }
        self.events = Some(take(&mut self.programs, "events")?);
        Ok(())
    }

    /// Loads the program that stays on a sandbox's ingress hook when the daemon has stopped.
    pub(crate) fn load_closing_program(&mut self) -> Result<ProgramFd, Error> {
        let closing: &mut SchedClassifier = program(&mut self.programs, entry::NAME)?;
        closing.load().step("load the program that refuses lookups")?;
        classifier(&mut self.programs, entry::NAME)
    }

    /// Steers every port of `namespace` to the listeners.
    pub(crate) fn steer(&mut self, namespace: BorrowedFd) -> Result<(), Error> {
        let steer: &mut SkLookup = program(&mut self.programs, "steer")?;
        steer.load().step("load the sk_lookup program")?;
        steer.attach(namespace).step("attach the sk_lookup program").map(drop)
    }

    pub(crate) fn entries(&self) -> BorrowedFd<'_> {
        self.entries_fd.as_fd()
    }

    /// Readable when there are events.
    pub(crate) fn ring(&self) -> BorrowedFd<'_> {
        self.flow_maps.ring()
    }

    /// Passes on the events that are waiting, up to a bound, and returns whether there were any.
    pub(crate) fn events(&mut self, handle: EventHandler) -> bool {
        let processes = Some(&self.processes.table);
        self.events.as_mut().is_some_and(|ring| event::drain(ring, processes, MAX_BATCH, handle))
    }
}

/// Side by side, since the kernel's verifier is the longest step of a gateway's start.
fn verify_classifiers(programs: &mut Ebpf) -> Result<(), Error> {
    thread::scope(|scope| {
        let mut loads = Vec::new();
        for (name, program) in programs.programs_mut().filter(|(name, _)| *name != entry::NAME) {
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

/// All maps but the connect filter's, of which each daemon's workers have their own.
const SHARED: [&str; 9] = [
    "sandboxes",
    "states",
    "flows",
    "listeners",
    "entries",
    "events",
    "processes",
    "process_numbers",
    OWNERS,
];
/// `MAX_FLOWS` of `direct.h`.
const FLOWS_EACH: u32 = 4096;
/// Of all sandboxes together; the table's buckets take 16 bytes for each.
const MAX_FLOWS: u32 = 1 << 18;
/// Likewise. It takes a thousand sandboxes to fill.
const MAX_PROCESSES: u32 = 1 << 18;
/// Room for a sandbox's whole burst of events.
const RING_BYTES_EACH: u32 = 4096;
const MIN_RING_BYTES: u32 = 1 << 16;
const MAX_RING_BYTES: u32 = 1 << 21;
/// Keeps a busy ring from holding up the supervisor's other work.
const MAX_BATCH: usize = 1024;
