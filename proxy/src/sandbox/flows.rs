//! The register of a sandbox's open flows, through which a change reaches them.
//!
//! A flow is registered before it is judged, and is judged while it holds its ticket's lock. A
//! change stores the new terms and then takes each lock in turn, so no flow falls between the two.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use outgate_policy::{Limits, Reason, Ruling};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::lock;
use crate::pace::Pace;
use crate::route::Claim;
use crate::scrutiny::Scrutiny;

#[derive(Default)]
pub(crate) struct Flows {
    register: Mutex<Register>,
    departures: Notify,
}

#[derive(Default)]
struct Register {
    tickets: HashMap<u64, Arc<Ticket>>,
    openings: Pace,
    closed: bool,
}

/// The part of a flow that other threads can see.
#[derive(Default)]
pub(crate) struct Ticket {
    /// What it was last permitted, if anything yet.
    claim: Mutex<Option<Claim>>,
    /// Where both are held, this is locked second.
    scrutiny: Mutex<Scrutiny>,
    cut: OnceLock<Cut>,
    wake: Notify,
}

/// Why we end a flow.
#[derive(Clone)]
pub(crate) enum Cut {
    Revoked(Ruling),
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
    ) -> Result<(Arc<Ticket>, usize), Reason> {
        let mut register = lock(&self.register);
        let open = register.tickets.len();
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
        let ticket = Arc::<Ticket>::default();
        register.tickets.insert(id, Arc::clone(&ticket));
        Ok((ticket, open))
    }

    pub(crate) fn remove(&self, id: u64) {
        lock(&self.register).tickets.remove(&id);
        self.departures.notify_waiters();
    }

    pub(crate) fn count(&self) -> usize {
        lock(&self.register).tickets.len()
    }

    pub(super) fn close(&self) {
        lock(&self.register).closed = true;
    }

    /// Ends the flows that `verdict` picks, and returns once their sockets are closed.
    pub(super) async fn cut(&self, verdict: impl Fn(&Ticket) -> Option<Cut>) {
        let tickets: Vec<_> = lock(&self.register).tickets.clone().into_iter().collect();
        let mut doomed = Vec::new();
        for (id, ticket) in tickets {
            if let Some(cut) = verdict(&ticket) {
                ticket.end(cut);
                doomed.push(id);
            }
        }
        while let Some(id) = doomed.last() {
            let departure = pin!(self.departures.notified());
            if lock(&self.register).tickets.contains_key(id) {
                departure.await;
            } else {
                doomed.pop();
            }
        }
    }
}

impl Ticket {
    pub(crate) fn claim(&self) -> MutexGuard<'_, Option<Claim>> {
        lock(&self.claim)
    }

    pub(crate) fn scrutiny(&self) -> MutexGuard<'_, Scrutiny> {
        lock(&self.scrutiny)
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
