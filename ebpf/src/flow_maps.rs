//! Keeps the maps that know of direct flows past the supervisor's death, for its successor to read.
//!
//! They are bound to the entry program of each sandbox that may have such flows, which its device
//! owns. So they last until that interface is taken over or deleted, with nothing pinned on the host.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use aya::Ebpf;
use aya::maps::{HashMap, Map, MapData, RingBuf};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Step, missing};
use crate::event::{self, EventHandler, FlowEnd};
use crate::sandbox_id::SandboxId;
use crate::{layout, sys};

/// The table of direct flows, and the ring of events.
pub(crate) struct FlowMaps {
    descriptors: [OwnedFd; 2],
    pub(crate) ids: FlowMapIds,
}

/// The kernel's ids of those maps. They mean nothing after a reboot.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FlowMapIds {
    flows: u32,
    events: u32,
}

/// What the kernel still knows of a dead gateway's flows.
pub struct OrphanedFlows {
    flows: HashMap<MapData, layout::FlowKey, layout::FlowState>,
    events: RingBuf<MapData>,
}

impl FlowMaps {
    pub(crate) fn of(programs: &Ebpf) -> Result<Self, Error> {
        let hold = |name| {
            let Some(Map::HashMap(map) | Map::RingBuf(map)) = programs.map(name) else {
                return Err(missing(name));
            };
            let descriptor = map.fd().as_fd().try_clone_to_owned().step("hold a map")?;
            Ok((descriptor, map.info().step("identify a map")?.id()))
        };
        let ((table, flows), (ring, events)) = (hold(FLOWS)?, hold(EVENTS)?);
        Ok(Self { descriptors: [table, ring], ids: FlowMapIds { flows, events } })
    }

    pub(crate) fn ring(&self) -> BorrowedFd<'_> {
        self.descriptors[1].as_fd()
    }

    /// Keeps them alive for as long as the program with this id is. Doing so again changes nothing.
    pub(crate) fn bind_to(&self, program: u32) -> Result<(), Error> {
        let program = sys::open_program(program).step("open the entry program")?;
        let bind = |map: &OwnedFd| sys::bind_map(program.as_fd(), map.as_fd());
        self.descriptors.iter().try_for_each(bind).step("keep the flows' maps")
    }
}

impl OrphanedFlows {
    /// Returns `None` if the maps have gone with the interfaces that kept them.
    pub fn open(ids: FlowMapIds) -> Option<Self> {
        let open = |id, name| {
            let map = MapData::from_id(id).ok()?;
            (map.info().ok()?.name_as_str() == Some(name)).then_some(map)
        };
        Some(Self {
            flows: Map::HashMap(open(ids.flows, FLOWS)?).try_into().ok()?,
            events: Map::RingBuf(open(ids.events, EVENTS)?).try_into().ok()?,
        })
    }

    /// Passes on the events that the gateway had not taken, and then the last state of each flow.
    pub fn read(mut self, handle: EventHandler) {
        event::drain(&mut self.events, None, usize::MAX, handle);
        for (key, flow) in self.flows.iter().filter_map(Result::ok) {
            let has_ended = matches!(event::end_of(&flow), FlowEnd::Finished | FlowEnd::Reset);
            let describe = if has_ended { event::closed } else { event::counted };
            handle(SandboxId(key.id), describe(&key, &flow));
        }
    }
}

const FLOWS: &str = "flows";
const EVENTS: &str = "events";
