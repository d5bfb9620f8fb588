//! What a shim keeps for as long as its sandbox lives, even if the runtime boots again.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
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
    /// The time limit that a pause has set aside.
    suspended_expiry: Cell<Option<Expiry>>,
    /// See [`Status::paused_by_command`](crate::Status::paused_by_command).
    pub(super) paused_by_command: Cell<bool>,
    pub(super) jobs: Jobs,
    /// Each job that clients can attach to holds a clone, from before it starts.
    pub(super) processes: Rc<()>,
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
    instant: Instant,
    pub(super) time: Timestamp,
    /// How far off it was when it was set.
    ttl: Duration,
    /// If it is present, the sandbox is then paused, and ends this much later.
    pub(super) pauses_for: Option<Duration>,
}

impl Session {
    pub(super) fn next_step(&self) -> u64 {
        self.steps.update(|steps| steps + 1);
        self.steps.get()
    }

    /// Sets the time limit aside. The sandbox ends after `time`, unless it is restored.
    pub(super) fn suspend_expiry(&self, time: Duration) {
        let before = self.expiry.send_replace(Expiry::after(time));
        self.suspended_expiry.update(|earlier| earlier.or(before));
    }

    /// Starts a time limit that was set aside again.
    pub(super) fn restore_expiry(&self) {
        if let Some(Expiry { ttl, pauses_for, .. }) = self.suspended_expiry.take() {
            let expiry = Expiry::after(ttl.max(LEAST_AFTER_PAUSE));
            self.expiry.send_replace(expiry.map(|it| it.then_pause_for(pauses_for)));
        }
    }

    /// Waits until the time limit has come, however often it moves.
    pub(super) async fn expired(&self) -> Expiry {
        let mut changes = self.expiry.subscribe();
        loop {
            let expiry = *changes.borrow_and_update();
            let reached = reach(expiry.map(|it| it.instant)).map(|()| expiry);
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
            ttl,
            pauses_for: None,
        })
    }

    pub(super) fn then_pause_for(self, pauses_for: Option<Duration>) -> Self {
        Self { pauses_for, ..self }
    }
}

/// Time enough for whoever resumes a sandbox to choose another limit.
const LEAST_AFTER_PAUSE: Duration = Duration::from_secs(60);
