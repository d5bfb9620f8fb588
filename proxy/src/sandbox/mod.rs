//! All that the worker holds for one sandbox. Each part is bounded, and has a lock of its own that
//! no other sandbox touches.

mod advice;
mod budget;
mod denials;
mod flows;
mod pins;
mod state_file;

use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use arc_swap::ArcSwap;
use jiff::Timestamp;
use outgate_api::record::{Entry, Event, Identity};
use outgate_api::worker::Usage;
use outgate_policy::{Decision, Hostname, Judge, Limits, NameDecision, Policy, Reason, Verdict};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use self::budget::Budget;
pub(crate) use self::budget::Way;
use self::denials::Denials;
use self::flows::Flows;
pub(crate) use self::flows::{Cut, FlowHandle};
use self::pins::Pins;
use self::state_file::StateFile;
use crate::identity::Leaves;
use crate::pace::Pace;
use crate::shared::SharedState;

pub(crate) struct Sandbox {
    pub(crate) config: ArcSwap<SandboxConfig>,
    pub(crate) flows: Flows,
    pub(crate) budget: Budget,
    pub(crate) denials: Denials,
    pub(crate) leaves: Leaves,
    pub(crate) issued: Arc<crate::secrets::Issued>,
    /// Connections that have not yet named their destination.
    pub(crate) unnamed: Quota,
    /// Pushes whose list of refs is being read.
    pub(crate) pushes: Quota,
    /// Queries that await the upstream resolver.
    pub(crate) lookups: Quota,
    /// Tells them to give up.
    pub(crate) recall: Notify,
    /// Pipes that hold its data.
    pub(crate) pipes: Quota,
    tcp_queries: Mutex<Pace>,
    pins: Mutex<Pins>,
    state_file: Arc<StateFile>,
}

/// What the supervisor has decided for a sandbox.
pub(crate) struct SandboxConfig {
    pub(crate) identity: Identity,
    pub(crate) policy: Arc<Policy>,
    pub(crate) quarantined: bool,
    pub(crate) one_command: bool,
    pub(crate) secrets: Vec<outgate_api::secret::SecretConfig>,
}

impl Sandbox {
    /// Picks up from whatever an earlier worker wrote to the state file.
    pub(crate) fn new(config: SandboxConfig, state_file: File) -> io::Result<Self> {
        let (state_file, saved) = StateFile::open(state_file)?;
        let state_file = Arc::new(state_file);
        let mut pins = Pins::default();
        for (serial, name, address) in saved.pins {
            pins.restore(serial, &name, address);
        }
        Ok(Self {
            config: ArcSwap::from_pointee(config),
            flows: Flows::default(),
            budget: Budget::new(Arc::clone(&state_file), saved.spent, saved.names),
            denials: Denials::default(),
            leaves: Leaves::default(),
            issued: Arc::default(),
            unnamed: Quota::new(MAX_UNNAMED),
            pushes: Quota::new(MAX_PUSHES),
            lookups: Quota::new(MAX_LOOKUPS),
            recall: Notify::new(),
            pipes: Quota::new(MAX_PIPES),
            tcp_queries: Mutex::default(),
            pins: Mutex::new(pins),
            state_file,
        })
    }

    /// Asks the judge, under the terms of this moment.
    pub(crate) fn judge<T>(
        &self,
        shared: &SharedState,
        ask: impl FnOnce(&Judge) -> Result<T, Decision>,
    ) -> Result<T, Decision> {
        let (config, host, ceiling) =
            (self.config.load(), shared.host.load(), shared.ceiling.load());
        if config.quarantined {
            return Err(Reason::Quarantine.into());
        }
        let (policy, guard) = (&config.policy, &host.guard);
        ask(&Judge { policy, ceiling: ceiling.as_deref(), guard, now: Timestamp::now() })
    }

    pub(crate) fn limits(&self, shared: &SharedState) -> Limits {
        let ceiling = shared.ceiling.load().as_deref().map(Policy::limits);
        self.config.load().policy.limits().min(ceiling.unwrap_or_default())
    }

    /// Counts a name that only a wildcard allows, before anything about it goes upstream. Says
    /// whether it is such a name, and new.
    pub(crate) fn count_name(
        &self,
        shared: &SharedState,
        name: &Hostname,
        decision: &NameDecision,
    ) -> Result<bool, Decision> {
        let counts = decision.by_wildcard() && decision.decision().verdict == Verdict::Allow;
        Ok(counts && self.budget.count_name(name, &self.limits(shared))?)
    }

    pub(crate) fn admit_tcp_query(&self) -> bool {
        lock(&self.tcp_queries).admit(
            TCP_QUERIES_PER_SECOND,
            TCP_QUERIES_PER_SECOND,
            Instant::now(),
        )
    }

    /// An entry for a decision on this sandbox.
    pub(crate) fn entry(&self, event: Event, decision: &Decision) -> Entry {
        let config = self.config.load();
        Entry {
            verdict: Some(decision.verdict),
            reason: Some(decision.reason),
            rule: decision.rule.clone(),
            policy: Some(Arc::clone(config.policy.hash())),
            ..config.identity.entry(event)
        }
    }

    /// Remembers that the sandbox was given `address` for `name`.
    pub(crate) fn pin(&self, name: &Hostname, address: IpAddr) {
        if let Some(serial) = lock(&self.pins).insert(name, address) {
            self.state_file.write_pin(serial, name, address);
        }
    }

    /// The names that the sandbox was given `address` for, the latest first.
    pub(crate) fn names_for(&self, address: IpAddr) -> Vec<Hostname> {
        lock(&self.pins).names_for(address)
    }

    /// Returns once every flow that the present terms do not allow has been reset.
    pub(crate) async fn judge_again(&self, shared: &SharedState) {
        let verdict = |handle: &FlowHandle| {
            let (claim, inspection) = (handle.claim(), handle.inspection());
            let check = |judge: &Judge| {
                if let Some(claim) = claim.as_ref() {
                    drop(claim.permit(judge)?);
                    inspection.check_destination(self, judge, claim)?;
                }
                inspection.check_requests(judge)
            };
            self.judge(shared, check).err().map(Cut::Revoked)
        };
        if self.config.load().quarantined {
            self.recall_lookups().await;
        }
        self.flows.cut(verdict).await;
    }

    /// Returns once every flow has been reset. No new one is admitted.
    pub(crate) async fn close(&self) {
        self.flows.close();
        self.recall_lookups().await;
        self.flows.cut(|_| Some(Cut::Aborted)).await;
        self.budget.save();
    }

    pub(crate) fn usage(&self) -> Usage {
        let [bytes_out, bytes_in] = self.budget.spent();
        Usage { connections: self.flows.count() as u64, bytes_out, bytes_in }
    }

    /// A query that has gone upstream must get its record before its asker is cut off.
    async fn recall_lookups(&self) {
        for _ in (0..RECALLS).take_while(|_| self.lookups.used.load(Ordering::Relaxed) > 0) {
            self.recall.notify_waiters();
            sleep(Duration::from_millis(1)).await;
        }
    }
}

/// A count of things that a sandbox holds, with a limit.
pub(crate) struct Quota {
    used: AtomicUsize,
    limit: usize,
}

/// One unit of a [`Quota`], given back when dropped.
pub(crate) struct Share<'a>(&'a Quota);

impl Quota {
    fn new(limit: usize) -> Self {
        Self { used: AtomicUsize::new(0), limit }
    }

    pub(crate) fn take(&self) -> Option<Share<'_>> {
        let within = self.used.fetch_add(1, Ordering::Relaxed) < self.limit;
        Some(Share(self)).filter(|_| within)
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        self.0.used.fetch_sub(1, Ordering::Relaxed);
    }
}

/// No critical section here can leave its data half-changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Each may hold a hello's worth of memory for the length of the deadline.
const MAX_UNNAMED: usize = 1024;
/// Each may hold an inflated list, which flow control no longer bounds.
const MAX_PUSHES: usize = 32;
/// As many as the datapath lets through over UDP.
const TCP_QUERIES_PER_SECOND: u32 = 2000;
/// Each holds a socket until the resolver answers.
const MAX_LOOKUPS: usize = 128;
/// A millisecond apart. One is enough unless a thread is busy.
const RECALLS: usize = 100;
/// Pipe memory is limited by uid. Past this, a sandbox's streams are copied instead.
const MAX_PIPES: usize = 16;
