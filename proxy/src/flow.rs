//! One connection of a sandbox, from its admission to its closing record.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use outgate_api::record::{Direction, Ending, Entry, Event};
use outgate_policy::{Decision, Judge, Permit, Protocol, Reason, Verdict};
use tokio::time::Instant;

use crate::route::Destination;
use crate::sandbox::{Cut, FlowHandle, Sandbox, Way};
use crate::shard::Shard;
use crate::shared::SharedState;

pub(crate) struct Flow {
    pub(crate) shard: Rc<Shard>,
    pub(crate) sandbox: Arc<Sandbox>,
    /// Where the sandbox aimed.
    pub(crate) destination: SocketAddr,
    /// The sandbox has so many connections that this one gets small socket buffers.
    pub(crate) crowded: bool,
    id: u64,
    handle: Arc<FlowHandle>,
    subject: RefCell<Subject>,
    upstream: RefCell<Option<UpstreamConnection>>,
    /// Out and in, since the last `close` record.
    bytes: [Cell<u64>; 2],
}

/// What the client has shown of itself, for the records.
#[derive(Clone)]
pub(crate) struct Subject {
    pub(crate) protocol: Protocol,
    pub(crate) host: Option<String>,
    pub(crate) ech: bool,
}

/// An upstream connection that has a `connect` record and is owed a `close`. Only a flow whose
/// requests we read can have more than one, in turn.
struct UpstreamConnection {
    subject: Subject,
    decision: Decision,
    remote: SocketAddr,
    /// The upstream socket's, once it is connected. The far one may be the upstream proxy.
    ends: Option<(SocketAddr, SocketAddr)>,
    started: Instant,
}

impl Flow {
    /// Registers a connection, or records why the sandbox may not have another.
    pub(crate) fn admit(
        shard: &Rc<Shard>,
        sandbox: Arc<Sandbox>,
        destination: SocketAddr,
        protocol: Protocol,
    ) -> Option<Self> {
        let (shared, id) = (&shard.shared, shard.flow_id());
        let subject = Subject { protocol, host: None, ech: false };
        match register(shared, &sandbox, id) {
            Ok((handle, others)) => {
                shared.open_flows.fetch_add(1, Ordering::Relaxed);
                Some(Self {
                    shard: Rc::clone(shard),
                    sandbox,
                    destination,
                    crowded: others >= ROOMY_CONNECTIONS,
                    id,
                    handle,
                    subject: RefCell::new(subject),
                    upstream: RefCell::default(),
                    bytes: Default::default(),
                })
            }
            Err(reason) => {
                let host = sandbox.names_for(destination.ip()).first().map(ToString::to_string);
                let entry = sandbox.entry(Event::Connect, &reason.into());
                shard.record_denial(
                    &sandbox,
                    Subject { host, ..subject }.describe(entry, id, destination),
                );
                None
            }
        }
    }

    /// Runs `work` until it is done or the flow is cut. Its sockets must be its own, so that they
    /// are closed by the time the flow leaves the register.
    ///
    /// It is borrowed, since an `async fn` keeps room for an argument twice.
    pub(crate) async fn run(&self, work: Pin<&mut impl Future<Output = ()>>) {
        tokio::select! {
            biased;
            () = self.handle.ended() => {}
            () = work => {}
        }
    }

    pub(crate) fn shared(&self) -> &SharedState {
        &self.shard.shared
    }

    pub(crate) fn judge<T>(
        &self,
        ask: impl FnOnce(&Judge) -> Result<T, Decision>,
    ) -> Result<T, Decision> {
        self.sandbox.judge(self.shared(), ask)
    }

    /// Judges `claim`, and keeps it so that a change can judge it again.
    pub(crate) fn permit(&self, claim: Destination) -> Result<Permit, Decision> {
        let mut kept = self.handle.claim();
        let permit = self.judge(|judge| claim.permit(judge))?;
        self.check_inspection(&claim, self.protocol())?;
        *kept = Some(claim);
        Ok(permit)
    }

    /// Judges the kept claim again, now that the client has turned out to speak TLS or HTTP.
    pub(crate) fn speaks(&self, spoken: Protocol) -> Result<(), Decision> {
        self.handle.claim().as_ref().map_or(Ok(()), |claim| self.check_inspection(claim, spoken))
    }

    fn check_inspection(&self, claim: &Destination, spoken: Protocol) -> Result<(), Decision> {
        let mut inspection = self.handle.inspection();
        inspection.is_web = matches!(spoken, Protocol::Tls | Protocol::Http);
        self.judge(|judge| inspection.check_destination(&self.sandbox, judge, claim))
    }

    pub(crate) fn handle(&self) -> &Arc<FlowHandle> {
        &self.handle
    }

    pub(crate) fn subject(&self) -> Subject {
        self.subject.borrow().clone()
    }

    pub(crate) fn protocol(&self) -> Protocol {
        self.subject.borrow().protocol
    }

    pub(crate) fn set_subject(&self, subject: Subject) {
        self.subject.replace(subject);
    }

    /// An entry for a decision on the flow as it now stands.
    pub(crate) fn entry(&self, event: Event, decision: &Decision) -> Entry {
        let entry =
            self.subject().describe(self.sandbox.entry(event, decision), self.id, self.destination);
        match self.upstream.borrow().as_ref() {
            Some(upstream) if decision.verdict != Verdict::Deny => upstream.locate(entry),
            Some(_) | None => entry,
        }
    }

    /// Records that the connection is refused.
    pub(crate) fn deny(&self, decision: &Decision) {
        self.shard.record_denial(&self.sandbox, self.entry(Event::Connect, decision));
    }

    /// Begins an upstream connection to `remote`, or turns the one being dialled to it. Returns its `connect` entry.
    pub(crate) fn begin(&self, decision: &Decision, remote: SocketAddr) -> Entry {
        let (ends, started) = self
            .upstream
            .take()
            .map_or_else(|| (None, Instant::now()), |upstream| (upstream.ends, upstream.started));
        let upstream = UpstreamConnection {
            subject: self.subject(),
            decision: decision.clone(),
            remote,
            ends,
            started,
        };
        self.upstream.replace(Some(upstream));
        self.entry(Event::Connect, decision)
    }

    /// Begins the upstream connection that `permit` allows, and resolves once its record is in the journal.
    pub(crate) async fn commit(&self, permit: &Permit) -> Result<(), Reason> {
        let _timer = self.shared().metrics.commit_seconds.start_timer();
        let committed = {
            let entry = self.begin(permit.decision(), permit.address());
            self.shard.count(&entry);
            self.shard.journal.commit(&entry)
        };
        committed.await.map_err(|_| Reason::JournalUnavailable)
    }

    /// Where the present upstream connection goes.
    pub(crate) fn remote(&self) -> SocketAddr {
        self.upstream.borrow().as_ref().map_or(self.destination, |upstream| upstream.remote)
    }

    /// Notes the two ends of the upstream socket, and the origin that it leads to.
    pub(crate) fn connected(&self, ends: (SocketAddr, SocketAddr), remote: SocketAddr) {
        if let Some(upstream) = self.upstream.borrow_mut().as_mut() {
            (upstream.ends, upstream.remote) = (Some(ends), remote);
        }
    }

    pub(crate) fn has_upstream(&self) -> bool {
        self.upstream.borrow().is_some()
    }

    /// Writes the `close` record of the present upstream connection, if there is one.
    pub(crate) fn finish(&self, ending: Ending, detail: Option<String>) {
        let Some(upstream) = self.upstream.take() else { return };
        let (ending, decision) = match self.handle.cut() {
            Some(Cut::Revoked(decision)) => (Ending::Revoked, decision),
            Some(Cut::Aborted) => (Ending::Aborted, &upstream.decision),
            None => (ending, &upstream.decision),
        };
        let [bytes_out, bytes_in] = self.bytes.each_ref().map(Cell::take);
        let entry = Entry {
            bytes_out: Some(bytes_out),
            bytes_in: Some(bytes_in),
            duration_ms: upstream.started.elapsed().as_millis().try_into().ok(),
            ended: Some(ending),
            upstream_local: upstream.ends.map(|(local, _)| local),
            upstream_remote: upstream.ends.map(|(_, peer)| peer),
            detail,
            ..self.sandbox.entry(Event::Close, decision)
        };
        let entry = upstream.subject.clone().describe(entry, self.id, self.destination);
        self.shard.journal.append(&upstream.locate(entry));
        self.sandbox.budget.save_if_stale();
    }

    /// Ends the flow from within, because something in it is not allowed.
    pub(crate) fn revoke(&self, decision: Decision) -> io::Error {
        self.handle.end(Cut::Revoked(decision));
        io::ErrorKind::PermissionDenied.into()
    }

    /// The most to read at once.
    pub(crate) fn allowance(&self, way: Way) -> usize {
        self.sandbox.budget.allowance(way, &self.sandbox.limits(self.shared()))
    }

    /// Pays for bytes before they are sent on. If it gives a time, they must wait for it.
    pub(crate) fn spend(&self, way: Way, bytes: usize) -> io::Result<Option<Instant>> {
        let (shared, bytes) = (self.shared(), bytes as u64);
        let paid = self.sandbox.budget.spend(way, bytes, &self.sandbox.limits(shared));
        let resume = paid.map_err(|reason| self.revoke(reason.into()))?;
        way.of(self.bytes.each_ref()).update(|sum| sum + bytes);
        way.of([&shared.metrics.bytes_out, &shared.metrics.bytes_in]).inc_by(bytes);
        Ok(resume)
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.finish(Ending::Aborted, None);
        self.shared().open_flows.fetch_sub(1, Ordering::Relaxed);
        self.sandbox.flows.remove(self.id);
    }
}

impl Subject {
    fn describe(self, entry: Entry, id: u64, destination: SocketAddr) -> Entry {
        Entry {
            flow: Some(format!("{id:016x}").into()),
            direction: Some(Direction::Out),
            protocol: Some(self.protocol.as_str().into()),
            host: self.host,
            address: Some(destination.ip()),
            port: Some(destination.port()),
            ech: self.ech.then_some(true),
            ..entry
        }
    }
}

impl UpstreamConnection {
    /// Puts the address that was dialled in place of the one that the sandbox aimed at.
    fn locate(&self, entry: Entry) -> Entry {
        let original_address = entry.address.filter(|&aimed| aimed != self.remote.ip());
        Entry { address: Some(self.remote.ip()), original_address, ..entry }
    }
}

fn register(
    shared: &SharedState,
    sandbox: &Sandbox,
    id: u64,
) -> Result<(Arc<FlowHandle>, usize), Reason> {
    let (open, capacity) = (shared.open_flows.load(Ordering::Relaxed), shared.flow_capacity());
    if shared.stopping.load(Ordering::Relaxed) {
        return Err(Reason::Stopping);
    }
    if open >= capacity {
        return Err(Reason::ConnectionLimit);
    }
    sandbox.flows.admit(id, &sandbox.limits(shared), open >= capacity - capacity / 8)
}

/// This many of a sandbox's connections may let the kernel grow their buffers to megabytes.
const ROOMY_CONNECTIONS: usize = 128;
