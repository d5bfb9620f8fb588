//! The processes behind sandboxes' packets, as `bpf/process.h` numbers them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use aya::Ebpf;
use aya::maps::{HashMap, MapData};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Step};
use crate::layout::{PROCESSES_EACH, ProcessNumbers, RawProcess};
use crate::object::{map_fd, take};
use crate::sandbox_id::SandboxId;
use crate::sys;

/// The process that opened a socket.
#[derive(Clone, Debug, PartialEq)]
pub struct Process {
    /// In its own pid namespace.
    pub pid: u32,
    /// The path of its executable, which the sandbox chose. One that is too long begins with `...`.
    pub exe: Vec<u8>,
    /// The step that it descends from.
    pub step: Option<u64>,
}

/// What is told of the processes behind a sandbox's packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Attribution {
    /// Nothing, since the sandbox's sockets are its runtime's.
    Nothing,
    /// The process.
    #[default]
    Process,
    /// The process and its step, since the sandbox's init gives each command its [`step_limit`].
    Step,
}

/// The hard `RLIMIT_LOCKS` that marks a process as one of this step's.
///
/// Linux has not enforced that limit since 2.4. Every descendant inherits it, whatever session or
/// parent it moves to, and it needs no state in a daemon that may restart.
pub fn step_limit(step: u64) -> u64 {
    STEP_TAG | (step & STEP_MASK)
}

/// The kernel's table of each sandbox's latest processes. Reading it needs no privilege.
pub struct ProcessTable(OwnedFd);

impl ProcessTable {
    /// Finds the process that a packet's mark names, with one system call.
    ///
    /// `alias` is any IPv4 alias of the sandbox that sent the packet.
    pub fn marked(&self, alias: std::net::Ipv4Addr, mark: u32) -> Option<Process> {
        self.get(SandboxId((alias.to_bits() & !SandboxId::NOBODY.alias().to_bits()) >> 4), mark)
    }

    pub(crate) fn get(&self, id: SandboxId, number: u32) -> Option<Process> {
        if number == 0 {
            return None;
        }
        let raw = sys::look_up_process(self.0.as_fd(), [id.0, number % PROCESSES_EACH]).ok()?;
        ((raw.sandbox, raw.number) == (id.0, number)).then(|| decode(&raw))
    }
}

impl From<OwnedFd> for ProcessTable {
    /// The descriptor must be one of [`crate::Gateway::process_table`].
    fn from(table: OwnedFd) -> Self {
        Self(table)
    }
}

impl AsFd for ProcessTable {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The supervisor's hold on the table.
pub(crate) struct ProcessMaps {
    pub(crate) table: ProcessTable,
    id: u32,
    pub(crate) entries: HashMap<MapData, [u32; 2], RawProcess>,
    numbers: HashMap<MapData, u32, ProcessNumbers>,
}

impl ProcessMaps {
    pub(crate) fn take(programs: &mut Ebpf) -> Result<Self, Error> {
        let table = map_fd(programs, "processes")?;
        let map = MapData::from_fd(table.try_clone().step("hold a map")?).step("open a map")?;
        Ok(Self {
            table: ProcessTable(table),
            id: map.info().step("identify a map")?.id(),
            entries: take(programs, "processes")?,
            numbers: take(programs, "process_numbers")?,
        })
    }

    /// A descriptor through which the table cannot be changed.
    pub(crate) fn open_read_only(&self) -> io::Result<OwnedFd> {
        sys::open_map_read_only(self.id)
    }

    pub(crate) fn forget(&mut self, id: SandboxId) {
        let Ok(ProcessNumbers { last, .. }) = self.numbers.get(&id.0, 0) else { return };
        // A place is empty if the table was full when its turn came.
        for place in 0..=last.min(PROCESSES_EACH - 1) {
            let _ = self.entries.remove(&[id.0, place]);
        }
        let _ = self.numbers.remove(&id.0);
    }
}

fn decode(raw: &RawProcess) -> Process {
    let mut exe = if raw.is_whole == 0 { b"...".to_vec() } else { Vec::new() };
    for name in raw.path.rsplit(|&byte| byte == 0).filter(|name| !name.is_empty()) {
        exe.push(b'/');
        exe.extend(name);
    }
    let step = (raw.step_limit & !STEP_MASK == STEP_TAG).then_some(raw.step_limit & STEP_MASK);
    Process { pid: raw.pid, exe, step }
}

/// Makes the limit far too large to matter, and unlike any that a person would set.
const STEP_TAG: u64 = 0x4f47 << 48;
const STEP_MASK: u64 = (1 << 48) - 1;
