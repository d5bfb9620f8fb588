//! A sandbox's share of the journal: a token bucket of bytes.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

use crate::spool::Spool;

pub(super) struct Share {
    /// How many bytes it may write at once, and again each day.
    size: u64,
    /// All that it has written.
    written: AtomicU64,
    /// The part of that which time has paid for, and when that was worked out.
    paid: Mutex<(u64, Instant)>,
    /// The spool's position after its latest entry.
    position: AtomicU64,
}

impl Share {
    pub(super) fn new(size: u64) -> Self {
        let paid = Mutex::new((0, Instant::now()));
        Self { size, written: AtomicU64::new(0), paid, position: AtomicU64::new(0) }
    }

    /// Charges an entry of this length, which ends at `position`.
    pub(super) fn charge(&self, bytes: usize, position: u64) {
        self.written.fetch_add(bytes as u64 + LINE_OVERHEAD_BYTES, Relaxed);
        self.position.store(position, Relaxed);
    }

    pub(super) fn is_in_backlog(&self, spool: &Spool) -> bool {
        self.position.load(Relaxed) > spool.tail()
    }

    pub(super) fn is_spent(&self, spool: &Spool) -> bool {
        let (used, size) = self.usage(spool);
        used >= size
    }

    /// The second half is kept for the sandbox's own work, and not for records that can be folded.
    pub(super) fn is_half_spent(&self, spool: &Spool) -> bool {
        let (used, size) = self.usage(spool);
        2 * used >= size
    }

    /// How much is used, and of how much. Records that wait for an exporter cannot be pruned, so
    /// shares shrink as those fill the journal, and the busiest sandboxes stop first.
    fn usage(&self, spool: &Spool) -> (u128, u128) {
        let percent = 100u64.saturating_sub(spool.undelivered_percent()).max(MIN_PERCENT);
        let size = u128::from(self.size) * u128::from(percent) / 100;

        let mut paid = self.paid.lock().unwrap_or_else(PoisonError::into_inner);
        let (written, now) = (self.written.load(Relaxed), Instant::now());
        // Shorter steps would lose too much to rounding.
        if now - paid.1 >= Duration::from_secs(1) {
            let earned = size * (now - paid.1).as_millis() / REFILL_TIME.as_millis();
            *paid =
                (paid.0.saturating_add(earned.try_into().unwrap_or(u64::MAX)).min(written), now);
        }
        (u128::from(written - paid.0), size)
    }
}

const REFILL_TIME: Duration = Duration::from_secs(24 * 60 * 60);
/// About what the recorder adds to an entry: its time, its place and the hash of the line before.
const LINE_OVERHEAD_BYTES: u64 = 200;
/// A share shrinks no further, so that a quiet sandbox works until the journal is full.
const MIN_PERCENT: u64 = 5;
