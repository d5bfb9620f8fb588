//! Tells a child that is stuck from one that is only slow.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

/// Counts the ticks since a child last answered. Counting ticks, and not seconds, keeps a pause of
/// the supervisor's own from being blamed on the child. Clones share the count.
#[derive(Clone, Default)]
pub(crate) struct Heartbeat(Arc<AtomicU32>);

impl Heartbeat {
    /// Ticks once a second.
    pub(crate) fn timer() -> Interval {
        let period = Duration::from_secs(1);
        let mut timer = interval_at(Instant::now() + period, period);
        timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
        timer
    }

    /// Counts a tick without an answer. Fails once the child should be replaced.
    pub(crate) fn miss(&self) -> std::io::Result<()> {
        let is_lost = self.0.fetch_add(1, Ordering::Relaxed) >= LOST_AFTER;
        if is_lost { Err(std::io::Error::other("it does not answer")) } else { Ok(()) }
    }

    pub(crate) fn reset(&self) {
        self.0.store(0, Ordering::Relaxed);
    }

    /// About how long the child has not answered.
    pub(crate) fn silence(&self) -> Duration {
        Duration::from_secs(self.0.load(Ordering::Relaxed).into())
    }

    pub(crate) fn is_pending(&self) -> bool {
        self.0.load(Ordering::Relaxed) > 0
    }

    /// Whether the child has been silent for so long that the gateway is not ready.
    pub(crate) fn is_late(&self) -> bool {
        self.0.load(Ordering::Relaxed) > LATE_AFTER
    }
}

/// By then, a recorder's silence has begun to refuse new connections.
const LATE_AFTER: u32 = 3;
/// Generous, for a slow disk or a crowded machine: replacing the worker resets every connection.
const LOST_AFTER: u32 = 10;
