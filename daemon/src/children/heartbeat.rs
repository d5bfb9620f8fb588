//! Telling a child that lives but does not answer from one that is only slow.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

/// The probes, one a second, that have passed since a child last answered. Counting them instead of
/// seconds keeps a pause of our own from being held against it.
#[derive(Clone, Default)]
pub(crate) struct Heartbeat(Arc<AtomicU32>);

impl Heartbeat {
    /// The gateway is not ready.
    pub(crate) fn is_faint(&self) -> bool {
        self.missed() > FAINT_AFTER
    }

    /// The child is to be replaced.
    pub(crate) fn is_lost(&self) -> bool {
        self.missed() > LOST_AFTER
    }

    pub(super) fn owes_answer(&self) -> bool {
        self.missed() > 0
    }

    /// Counts a probe, and says whether to ask: a child that owes an answer is not asked again.
    pub(super) fn probe(&self) -> bool {
        self.0.fetch_add(1, Ordering::Relaxed) == 0
    }

    pub(super) fn answered(&self) {
        self.0.store(0, Ordering::Relaxed);
    }

    fn missed(&self) -> u32 {
        self.0.load(Ordering::Relaxed)
    }
}

/// By then, connections have begun to miss the deadline for their records.
const FAINT_AFTER: u32 = 3;
/// Generous, for a slow disk or a crowded machine: replacing the worker resets every connection.
const LOST_AFTER: u32 = 10;
