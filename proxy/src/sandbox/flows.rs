//! The registry of a sandbox's open flows, through which a change of policy reaches them.
//!
//! A flow is registered before it is judged, and is judged under its handle's lock. A change stores
//! the new policy and then takes each lock in turn, so no flow falls between the two.
//!
//! Closing a connection takes the kernel far longer than stopping it takes us. So when a change ends
//! many flows, they all stop first, the change is acknowledged, and then their sockets are closed.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use outgate_common::rate::TokenBucket;
use outgate_policy::{Decision, Limits, Reason};
use tokio::sync::{Notify, SetOnce};
use tokio::time::Instant;

use super::inspection::InspectionState;
use super::inward::InwardRoute;
use crate::lock;
use crate::route::Destination;

#[derive(Default)]
pub(crate) struct FlowRegistry {
    flows: Mutex<OpenFlows>,
    removals: Notify,
    /// Many flows are being stopped, and those that have nothing left to send are not to close yet.
    is_deferring: AtomicBool,
    all_stopped: Notify,
}

#[derive(Default)]
struct OpenFlows {
    handles: HashMap<u64, Arc<FlowHandle>>,
    connection_rate: TokenBucket,
    closed: bool,
}

/// The part of a flow that other threads can see.
#[derive(Default)]
pub(crate) struct FlowHandle {
    /// The destination that the flow was last permitted, if any.
    destination: Mutex<Option<Destination>>,
    /// Whoever holds both locks takes this one second.
    inspection: Mutex<InspectionState>,
    /// The route of a flow that leads into a sandbox, which has no destination. It is locked last.
    inward: Mutex<Option<Box<InwardRoute>>>,
    termination: OnceLock<Termination>,
    wake: Notify,
    /// Set once no further byte of the flow can reach either side.
    stopped: SetOnce<()>,
}

/// The reason why the proxy ends a flow.
#[derive(Clone)]
pub(crate) enum Termination {
    Revoked(Decision),
    Aborted,
}

impl FlowRegistry {
    /// Registers a flow, and returns how many others are open. `scarce` means that the worker is
    /// short of descriptors, and keeps the rest for sandboxes that have few connections.
    pub(crate) fn admit(
        &self,
        id: u64,
        limits: &Limits,
        scarce: bool,
    ) -> Result<(Arc<FlowHandle>, usize), Reason> {
        let mut flows = lock(&self.flows);
        let open = flows.handles.len();
        let limit = limits.connections.unwrap_or(Limits::DEFAULT_CONNECTIONS) as usize;
        if flows.closed {
            return Err(Reason::Stopping);
        }
        if open >= limit || (scarce && open >= ASSURED_CONNECTIONS) {
            return Err(Reason::ConnectionLimit);
        }
        if let Some(rate) = limits.connections_per_second
            && !flows.connection_rate.admit(rate, rate, Instant::now())
        {
            return Err(Reason::ConnectionRate);
        }
        let handle = Arc::<FlowHandle>::default();
        flows.handles.insert(id, Arc::clone(&handle));
        Ok((handle, open))
    }

    pub(crate) fn remove(&self, id: u64) {
        let handle = lock(&self.flows).handles.remove(&id);
        handle.iter().for_each(|handle| handle.note_stopped());
        self.removals.notify_waiters();
    }

    pub(crate) fn count(&self) -> usize {
        lock(&self.flows).handles.len()
    }

    /// Admits no new flow.
    pub(super) fn close(&self) {
        lock(&self.flows).closed = true;
    }

    /// Ends every flow, and returns once their sockets are closed and their records stored.
    pub(super) async fn abort_all(&self) {
        self.terminate(|_| Some(Termination::Aborted)).await;
        loop {
            let removal = pin!(self.removals.notified());
            if self.count() == 0 {
                return;
            }
            removal.await;
        }
    }

    /// Ends the flows that `verdict` picks, and returns once none of them can pass another byte.
    pub(super) async fn terminate(&self, verdict: impl Fn(&FlowHandle) -> Option<Termination>) {
        let handles: Vec<_> = lock(&self.flows).handles.values().cloned().collect();
        let ending = Vec::from_iter(handles.iter().filter_map(|it| Some((it, verdict(it)?))));
        self.is_deferring.store(ending.len() > MAX_PROMPT_CLOSES, Ordering::SeqCst);
        for (handle, termination) in &ending {
            handle.end(termination.clone());
        }
        // The last to be told is likely the last to stop, so this thread is seldom woken.
        for (handle, _) in ending.iter().rev() {
            handle.stopped.wait().await;
        }
        self.is_deferring.store(false, Ordering::SeqCst);
        self.all_stopped.notify_waiters();
    }

    /// Whether a terminated flow should call [`Self::defer_close`], if it can.
    pub(crate) fn is_deferring(&self) -> bool {
        self.is_deferring.load(Ordering::SeqCst)
    }

    /// Reports that a flow has stopped with its sockets open, and waits until it may close them.
    pub(crate) async fn defer_close(&self, handle: &FlowHandle) {
        let all_stopped = pin!(self.all_stopped.notified());
        handle.note_stopped();
        if self.is_deferring() {
            all_stopped.await;
        }
    }
}

impl FlowHandle {
    pub(crate) fn destination(&self) -> MutexGuard<'_, Option<Destination>> {
        lock(&self.destination)
    }

    pub(crate) fn inspection(&self) -> MutexGuard<'_, InspectionState> {
        lock(&self.inspection)
    }

    pub(crate) fn inward(&self) -> MutexGuard<'_, Option<Box<InwardRoute>>> {
        lock(&self.inward)
    }

    pub(crate) fn end(&self, termination: Termination) {
        if self.termination.set(termination).is_ok() {
            self.wake.notify_one();
        }
    }

    pub(crate) fn termination(&self) -> Option<&Termination> {
        self.termination.get()
    }

    /// Resolves when the flow must end.
    pub(crate) async fn ended(&self) {
        self.wake.notified().await;
    }

    fn note_stopped(&self) {
        // A flow whose close was deferred has said so already.
        let _ = self.stopped.set(());
    }
}

/// A change that ends no more flows than this waits for their sockets, which takes a few milliseconds.
const MAX_PROMPT_CLOSES: usize = 256;
/// A sandbox can always open this many connections, however many the others hold.
const ASSURED_CONNECTIONS: usize = 16;
