//! What a shim keeps for as long as its sandbox lives, even if the runtime boots again.

use std::cell::Cell;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::Instant;

use super::jobs::Jobs;
use super::ports::Listener;
use crate::process::reach;

#[derive(Default)]
pub(super) struct Session {
    pub(super) expiry: watch::Sender<Option<Expiry>>,
    pub(super) jobs: Jobs,
    /// Those of `--publish`.
    pub(super) listeners: Vec<Listener>,
    steps: Cell<u64>,
}

/// When a sandbox ends, on the clock that counts and on the one that people read.
#[derive(Clone, Copy)]
pub(super) struct Expiry {
    instant: Instant,
    pub(super) time: Timestamp,
}

impl Session {
    pub(super) fn next_step(&self) -> u64 {
        self.steps.update(|steps| steps + 1);
        self.steps.get()
    }

    /// Waits until the time limit has come, however often it moves.
    pub(super) async fn expired(&self) {
        let mut changes = self.expiry.subscribe();
        loop {
            let instant = changes.borrow_and_update().map(|expiry| expiry.instant);
            tokio::select! { biased; _ = changes.changed() => {}, () = reach(instant) => return }
        }
    }
}

impl Expiry {
    /// Returns `None` for a time that no clock reaches.
    pub(super) fn after(ttl: Duration) -> Option<Self> {
        Some(Self {
            instant: Instant::now().checked_add(ttl)?,
            time: Timestamp::now().checked_add(ttl).ok()?,
        })
    }
}
