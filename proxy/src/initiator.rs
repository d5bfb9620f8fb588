//! The process in a sandbox that began a connection or sent a datagram.
//!
//! The datapath marks the packet with a number, which the kernel's table of processes explains.

use std::cell::RefCell;
use std::net::IpAddr;
use std::sync::Arc;

use outgate_api::record::{Entry, Process};
use outgate_api::worker::Alias;
use outgate_ebpf::ProcessTable;
use outgate_policy::escape;
use serde::{Deserialize, Serialize};

/// By default it is unknown, and adds nothing to a record.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Initiator(Option<Arc<(Process, Option<u64>)>>);

impl Initiator {
    pub(crate) fn describe(&self, entry: &mut Entry) {
        if let Some((process, step)) = self.0.as_deref() {
            (entry.process, entry.step) = (Some(process.clone()), *step);
        }
    }
}

/// What one thread has lately read from the table, so that a busy process costs no further lookup.
/// A sandbox's number never comes to mean another process.
pub(crate) struct InitiatorCache([RefCell<Option<CacheEntry>>; CACHE_SIZE]);

struct CacheEntry {
    alias: Alias,
    mark: u32,
    initiator: Initiator,
}

impl InitiatorCache {
    pub(crate) fn new() -> Self {
        Self([const { RefCell::new(None) }; CACHE_SIZE])
    }

    /// Finds who sent a packet that came from `source` with this `mark`.
    pub(crate) fn find(
        &self,
        table: &ProcessTable,
        source: IpAddr,
        mark: u32,
    ) -> Option<Initiator> {
        let alias = Alias::of(source);
        let place = (alias.address().to_bits() >> 4).wrapping_mul(7).wrapping_add(mark);
        let mut cached = self.0.get(place as usize % CACHE_SIZE)?.borrow_mut();
        if let Some(hit) = cached.as_ref().filter(|it| (it.alias, it.mark) == (alias, mark)) {
            return Some(hit.initiator.clone());
        }
        let found = table.marked(alias.address(), mark)?;
        let process = Process { pid: found.pid, exe: Some(escape(&found.exe).into()) };
        let initiator = Initiator(Some(Arc::new((process, found.step))));
        Some(cached.insert(CacheEntry { alias, mark, initiator }).initiator.clone())
    }
}

const CACHE_SIZE: usize = 64;
