//! The register of a sandbox's open flows, through which a change reaches them.
//!
//! A flow is registered before it is judged, and is judged while it holds its ticket's lock. A
//! change stores the new terms and then takes each lock in turn, so no flow falls between the two.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use outgate_policy::{Decision, Limits, Reason};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::lock;
use crate::inspection::Inspection;
use crate::pace::Pace;
use crate::route::Destination;

#[derive(Default)]
pub(crate) struct Flows {
    register: Mutex<Register>,
    departures: Notify,
}

#[derive(Default)]
struct Register {
    handles: HashMap<u64, Arc<FlowHandle>>,
    openings: Pace,
    closed: bool,
}

/// The part of a flow that other threads can see.
#[derive(Default)]
pub(crate) struct FlowHandle {
    /// What it was last permitted, if anything yet.
    claim: Mutex<Option<Destination>>,
    /// Where both are held, this is locked second.
    inspection: Mutex<Inspection>,
    cut: OnceLock<Cut>,
    wake: Notify,
}

/// Why we end a flow.
#[derive(Clone)]
pub(crate) enum Cut {
    Revoked(Decision),
    Aborted,
}

impl Flows {
    /// Registers a flow, and says how many others are open. `scarce` is whether the worker as a
    /// whole is short of descriptors, and keeps the rest for sandboxes that have few.
    pub(crate) fn admit(
        &self,
        id: u64,
        limits: &Limits,
        scarce: bool,
    ) -> Result<(Arc<FlowHandle>, usize), Reason> {
        let mut register = lock(&self.register);
        let open = register.handles.len();
        let limit = limits.connections.unwrap_or(Limits::DEFAULT_CONNECTIONS) as usize;
        if register.closed {
            return Err(Reason::Stopping);
        }
        if open >= limit || (scarce && open >= ASSURED_CONNECTIONS) {
            return Err(Reason::ConnectionLimit);
        }
        if let Some(rate) = limits.connections_per_second
            && !register.openings.admit(rate, rate, Instant::now())
        {
            return Err(Reason::ConnectionRate);
        }
        let handle = Arc::<FlowHandle>::default();
        register.handles.insert(id, Arc::clone(&handle));
        Ok((handle, open))
    }

    pub(crate) fn remove(&self, id: u64) {
        lock(&self.register).handles.remove(&id);
        self.departures.notify_waiters();
    }

    pub(crate) fn count(&self) -> usize {
        lock(&self.register).handles.len()
    }

    pub(super) fn close(&self) {
        lock(&self.register).closed = true;
    }

    /// Ends the flows that `verdict` picks, and returns once their sockets are closed.
    pub(super) async fn cut(&self, verdict: impl Fn(&FlowHandle) -> Option<Cut>) {
        let handles: Vec<_> = lock(&self.register).handles.clone().into_iter().collect();
        let mut doomed = Vec::new();
        for (id, handle) in handles {
            if let Some(cut) = verdict(&handle) {
                handle.end(cut);
                doomed.push(id);
            }
        }
        while let Some(id) = doomed.last() {
            let departure = pin!(self.departures.notified());
            if lock(&self.register).handles.contains_key(id) {
                departure.await;
            } else {
                doomed.pop();
            }
        }
    }
}

impl FlowHandle {
    pub(crate) fn claim(&self) -> MutexGuard<'_, Option<Destination>> {
        lock(&self.claim)
    }

    pub(crate) fn inspection(&self) -> MutexGuard<'_, Inspection> {
        lock(&self.inspection)
    }

    pub(crate) fn end(&self, cut: Cut) {
        if self.cut.set(cut).is_ok() {
            self.wake.notify_one();
        }
    }

    pub(crate) fn cut(&self) -> Option<&Cut> {
        self.cut.get()
    }

    /// Resolves when the flow must end.
    pub(crate) async fn ended(&self) {
        self.wake.notified().await;
    }
}

/// What a sandbox can count on, however many connections the others hold.
const ASSURED_CONNECTIONS: usize = 16;
