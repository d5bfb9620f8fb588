//! The state of one worker thread. The kernel spreads connections over the threads, and each stays
//! on the thread that accepted it.

use std::cell::Cell;
use std::net::IpAddr;
use std::sync::Arc;

use outgate_api::record::Entry;
use outgate_policy::Protocol;

use crate::initiator::{Initiator, InitiatorCache};
use crate::metrics::VerdictCounters;
use crate::sandbox::SandboxState;
use crate::shared::SharedState;

pub(crate) struct ThreadState {
    pub(crate) shared: Arc<SharedState>,
    protocol_names: [Arc<str>; 4],
    verdicts: VerdictCounters,
    initiators: InitiatorCache,
    /// This starts at random, so that flows of different threads and runs do not share ids.
    next_flow: Cell<u64>,
}

impl ThreadState {
    pub(crate) fn new(shared: Arc<SharedState>) -> Self {
        Self {
            shared,
            protocol_names: [Protocol::Tls, Protocol::Http, Protocol::Tcp, Protocol::Udp]
                .map(|it| it.as_str().into()),
            verdicts: VerdictCounters::default(),
            initiators: InitiatorCache::new(),
            next_flow: Cell::new(outgate_common::random::number()),
        }
    }

    pub(crate) fn flow_id(&self) -> u64 {
        self.next_flow.replace(self.next_flow.get().wrapping_add(1))
    }

    /// Returns who sent a packet that came from `source` with this `mark`.
    pub(crate) fn initiator(&self, source: IpAddr, mark: u32) -> Initiator {
        let table = self.shared.processes.get();
        table.and_then(|table| self.initiators.find(table, source, mark)).unwrap_or_default()
    }

    /// Returns a protocol's name for a record, without allocating.
    pub(crate) fn protocol_name(&self, protocol: Protocol) -> Arc<str> {
        let [tls, http, tcp, udp] = &self.protocol_names;
        Arc::clone(match protocol {
            Protocol::Tls => tls,
            Protocol::Http => http,
            Protocol::Tcp => tcp,
            Protocol::Udp => udp,
        })
    }

    /// Counts an entry's verdict in the metrics.
    pub(crate) fn count(&self, entry: &Entry) {
        self.verdicts.count(&self.shared.metrics, entry);
    }

    /// Records a denial, singly or in a count.
    pub(crate) fn record_denial(&self, sandbox: &Arc<SandboxState>, entry: Entry) {
        self.count(&entry);
        sandbox.denials.record(sandbox, &self.shared, entry);
    }
}
