//! What a shim keeps for as long as its sandbox lives, even if the runtime boots again.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use jiff::Timestamp;
use outgate_api::secret::Secret;
use tokio::sync::watch;
use tokio::time::Instant;

use super::jobs::Jobs;
use super::notices::Records;
use super::ports::Listener;
use crate::process::reach;

#[derive(Default)]
pub(super) struct Session {
    pub(super) expiry: watch::Sender<Option<Expiry>>,
    pub(super) jobs: Jobs,
    /// Those of `--publish`.
    pub(super) listeners: Vec<Listener>,
    /// The values that were given, for a daemon that restarts.
    pub(super) secrets: RefCell<Vec<Secret>>,
    /// See [`SandboxSpec::note`](crate::SandboxSpec::note).
    pub(super) note: RefCell<String>,
    pub(super) records: Records,
    steps: Cell<u64>,
}

/// When a sandbox ends, on the clock that counts and on the one that people read.
#[derive(Clone, Copy)]
pub(super) struct Expiry {
    pub(super) instant: Instant,
    pub(super) time: Timestamp,
    /// If it is present, the sandbox is then paused, and ends this much later.
    pub(super) pauses_for: Option<Duration>,
}

impl Session {
    pub(super) fn next_step(&self) -> u64 {
        self.steps.update(|steps| steps + 1);
        self.steps.get()
    }

    /// Waits until the time limit has come, however often it moves.
    pub(super) async fn expired(&self) -> Expiry {
        let mut changes = self.expiry.subscribe();
        loop {
            let expiry = *changes.borrow_and_update();
            let reached = async { (reach(expiry.map(|it| it.instant)).await, expiry).1 };
            tokio::select! { biased; _ = changes.changed() => {}, Some(expiry) = reached => return expiry }
        }
    }
}

impl Expiry {
    /// Returns `None` for a time that no clock reaches.
    pub(super) fn after(ttl: Duration) -> Option<Self> {
        Some(Self {
            instant: Instant::now().checked_add(ttl)?,
            time: Timestamp::now().checked_add(ttl).ok()?,
            pauses_for: None,
        })
    }
}
