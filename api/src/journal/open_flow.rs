//! A connection between its `connect` record and its `close` record.

use super::state::LARGE_TRANSFER_BYTES;
use super::{Journal, Unavailable};
use crate::record::Entry;
use crate::spool::{Slot, encode};

/// Keeps a connection's byte counts in the spool. It gets `progress` records while it is active,
/// and exactly one `close`, even if it is dropped or its process is killed.
pub struct OpenFlow {
    journal: Journal,
    /// `None` once it is closed.
    slot: Option<Slot>,
    /// The upload that earns the next early `progress` record.
    next_early_report: u64,
}

impl Journal {
    /// Appends a `connect` record. If this fails, nothing is recorded.
    pub fn open_flow(&self, connect: &Entry) -> Result<OpenFlow, Unavailable> {
        let json = encode(connect);
        let slot = self.write(|state| state.open_flow(&json, None, self.share.as_ref()))?;
        Ok(OpenFlow::adopt(self, slot))
    }
}

impl OpenFlow {
    pub(super) fn adopt(journal: &Journal, slot: Slot) -> Self {
        Self { journal: journal.clone(), slot: Some(slot), next_early_report: LARGE_TRANSFER_BYTES }
    }

    /// Appends the `connect` record of a further address, which is tried for the same connection.
    pub fn redirect(&mut self, connect: &Entry) -> Result<(), Unavailable> {
        let (json, share) = (encode(connect), self.journal.share.as_ref());
        self.slot = Some(self.journal.write(|state| state.open_flow(&json, self.slot, share))?);
        Ok(())
    }

    /// Changes what its later records repeat, before any byte has passed. It appends nothing.
    pub fn describe(&mut self, connect: &Entry) {
        let json = encode(connect);
        self.slot = self.slot.map(|slot| self.journal.write(|it| it.describe_flow(slot, &json)));
    }

    /// Sets the bytes that the sandbox has sent and received in all.
    pub fn set_bytes(&mut self, bytes @ [out, _]: [u64; 2]) {
        let Some(slot) = self.slot else { return };
        slot.set_bytes(&self.journal.shared.spool, bytes);
        if out >= self.next_early_report {
            self.next_early_report = out.saturating_mul(2);
            self.journal.write(|state| state.report_flow(slot));
        }
    }

    /// Appends its `close` record, to which it adds these totals.
    pub fn close(mut self, bytes: [u64; 2], mut close: Entry) {
        let Some(slot) = self.slot.take() else { return };
        let (spool, share) = (&self.journal.shared.spool, self.journal.share.as_deref());
        slot.set_bytes(spool, bytes);
        // Under the lock, so that no `progress` record comes between the counts and the entry.
        self.journal.write(|state| {
            slot.add_counts(spool, &mut close);
            state.close_slot(slot, encode(&close), share);
        });
    }

    /// Goes on with a connection that an earlier writer left open, and charges it to `journal`.
    pub fn resume(&mut self, journal: &Journal) {
        self.journal = journal.clone();
        self.slot
            .inspect(|&slot| journal.write(|state| state.track_flow(slot, journal.share.as_ref())));
    }

    /// Leaves its slot open, for the spool's next writer or else the recorder.
    pub fn leave_open(mut self) {
        self.slot = None;
    }
}

impl Drop for OpenFlow {
    fn drop(&mut self) {
        if let Some(slot) = self.slot {
            let share = self.journal.share.as_deref();
            self.journal.write(|state| state.abandon_slot(slot, "its sandbox went", share));
        }
    }
}
