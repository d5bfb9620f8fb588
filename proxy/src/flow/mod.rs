//! One connection of a sandbox, from its admission to its closing record.

mod admission;
mod requests;
pub(crate) mod sockets;

use std::cell::{Cell, OnceCell, RefCell};
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use outgate_api::journal::OpenFlow;
use outgate_api::record::{Direction, Ending, Entry, Event};
use outgate_policy::{Decision, Hostname, Judge, Permit, Protocol, Reason, Verdict};
use tokio::net::TcpStream;
use tokio::time::Instant;

pub(crate) use self::requests::ActiveRequest;
use self::sockets::FlowSockets;
use crate::initiator::Initiator;
use crate::route::Destination;
use crate::sandbox::{DataDirection, FlowHandle, InwardRoute, SandboxState, Termination};
use crate::shared::SharedState;
use crate::socket;
use crate::thread::ThreadState;

pub(crate) struct Flow {
    pub(crate) thread: Rc<ThreadState>,
    pub(crate) sandbox: Arc<SandboxState>,
    pub(crate) initiator: Initiator,
    /// The address and port that the sandbox connected to. For a client of a published port, it is
    /// the client's address and the sandbox's port, as records give them.
    pub(crate) destination: SocketAddr,
    pub(crate) sockets: FlowSockets,
    id: u64,
    /// The id as records spell it.
    id_text: Arc<str>,
    handle: Arc<FlowHandle>,
    client_info: RefCell<ClientInfo>,
    /// Absent for a connection to the outside.
    other_end: OnceCell<Box<OtherEnd>>,
    upstream: RefCell<Option<UpstreamConnection>>,
    /// The bytes sent and received since the last `close` record.
    bytes: [Cell<u64>; 2],
}

/// What the client's first bytes or latest request showed, for the records.
#[derive(Clone)]
pub(crate) struct ClientInfo {
    pub(crate) protocol: Protocol,
    pub(crate) host: Option<String>,
    pub(crate) ech: bool,
}

/// What the records of a connection into a sandbox say of its other end.
enum OtherEnd {
    /// A client at `remote`, which connected to the published address `local`.
    Client { local: SocketAddr, remote: SocketAddr },
    /// The neighbour of this name.
    Neighbour(Arc<str>),
}

/// An upstream connection that has a `connect` record and still needs a `close`. Only a flow whose
/// requests are read can have several, one after another.
struct UpstreamConnection {
    client_info: ClientInfo,
    decision: Decision,
    remote: SocketAddr,
    /// The local and peer address of the connected socket. The peer may be the upstream proxy.
    ends: Option<(SocketAddr, SocketAddr)>,
    started: Instant,
    record: OpenFlow,
}

impl Flow {
    /// Runs `work` until it is done or the flow is terminated. Its sockets must be closed by the time
    /// the flow is dropped, and so leaves the registry.
    ///
    /// The future is borrowed, because an `async fn` reserves room for an argument twice.
    pub(crate) async fn run(&self, work: Pin<&mut impl Future<Output = ()>>) {
        tokio::select! {
            biased;
            () = self.handle.ended() => {}
            () = work => {}
        }
    }

    /// Waits, with its sockets open, while a change stops many other flows. If the kernel still has
    /// bytes to send on either, it returns at once, since only closing stops those.
    pub(crate) async fn await_turn_to_close(&self, client: &TcpStream, origin: &TcpStream) {
        let flows = &self.sandbox.flows;
        if flows.is_deferring() && [client, origin].into_iter().all(socket::has_sent_all) {
            Box::pin(flows.defer_close(&self.handle)).await;
        }
    }

    pub(crate) fn shared(&self) -> &SharedState {
        &self.thread.shared
    }

    pub(crate) fn judge<T>(
        &self,
        ask: impl FnOnce(&Judge) -> Result<T, Decision>,
    ) -> Result<T, Decision> {
        self.sandbox.judge(self.shared(), ask)
    }

    /// Judges `destination`, and stores it so that a change of policy can judge it again.
    pub(crate) fn permit(&self, destination: Destination) -> Result<Permit, Decision> {
        let mut kept = self.handle.destination();
        let permit = self.judge(|judge| destination.permit(judge))?;
        self.shared().check_service(&destination)?;
        self.check_inspection(&destination, self.protocol())?;
        *kept = Some(destination);
        Ok(permit)
    }

    /// Judges a connection into a sandbox, stores its route so that a change can judge it again, and
    /// records it if it is allowed. Nothing may be sent until this returns.
    pub(crate) async fn commit_inward(&self, route: InwardRoute) -> Result<(), Decision> {
        let decision = {
            let mut kept = self.handle.inward();
            let neighbours = self.sandbox.neighbours(self.shared());
            let decision = self.judge(|judge| route.judge(judge, &neighbours))?;
            *kept = Some(route.into());
            decision
        };
        self.check_journal_and_budget()?;
        self.sandbox.journal.keep_pace().await;
        Ok(self.begin(&decision, self.destination)?)
    }

    /// Names, in the flow's later records, the neighbour that it leads to.
    pub(crate) fn set_neighbour(&self, sandbox: &Arc<str>) {
        self.other_end.get_or_init(|| OtherEnd::Neighbour(Arc::clone(sandbox)).into());
    }

    /// Judges the stored destination again, now that the client turns out to speak TLS or HTTP.
    pub(crate) fn check_protocol(&self, spoken: Protocol) -> Result<(), Decision> {
        self.handle
            .destination()
            .as_ref()
            .map_or(Ok(()), |destination| self.check_inspection(destination, spoken))
    }

    fn check_inspection(
        &self,
        destination: &Destination,
        spoken: Protocol,
    ) -> Result<(), Decision> {
        let mut inspection = self.handle.inspection();
        inspection.is_web = matches!(spoken, Protocol::Tls | Protocol::Http);
        self.judge(|judge| inspection.check_destination(&self.sandbox, judge, destination))
    }

    /// Notes that every request on this connection is judged from now on.
    pub(crate) fn begin_reading_requests(&self) {
        self.handle.inspection().is_read = true;
    }

    /// Notes that an origin need prove only a short name, so that a later secret resets the connection.
    pub(crate) fn accept_short_proof(&self) {
        self.handle.inspection().has_short_proof = true;
    }

    /// Whether TLS to `name` must be terminated, because it has request rules or a secret.
    pub(crate) fn inspects(&self, name: &Hostname) -> bool {
        let inspects = self.judge(|judge| Ok(judge.inspects(name, self.destination.port())));
        inspects.unwrap_or(false) || self.sandbox.has_secret_for(name)
    }

    /// Changes the `host` of the flow's later records.
    pub(crate) fn set_host(&self, host: Option<&str>) {
        let current = &mut self.client_info.borrow_mut().host;
        if current.as_deref() != host {
            *current = host.map(str::to_owned);
        }
    }

    pub(crate) fn client_info(&self) -> ClientInfo {
        self.client_info.borrow().clone()
    }

    pub(crate) fn protocol(&self) -> Protocol {
        self.client_info.borrow().protocol
    }

    pub(crate) fn set_client_info(&self, client_info: ClientInfo) {
        self.client_info.replace(client_info);
    }

    /// Builds a record of a decision on this flow.
    pub(crate) fn entry(&self, event: Event, decision: &Decision) -> Entry {
        let mut entry = self.sandbox.entry(event, decision);
        self.describe(&self.client_info.borrow(), &mut entry);
        if let Some(upstream) = &*self.upstream.borrow()
            && decision.verdict != Verdict::Deny
        {
            set_dialled(&mut entry, upstream.remote);
        }
        entry
    }

    fn describe(&self, client: &ClientInfo, entry: &mut Entry) {
        client.describe(entry, &self.thread, Arc::clone(&self.id_text), self.destination);
        self.initiator.describe(entry);
        self.other_end.get().iter().for_each(|it| it.describe(entry));
    }

    /// The id that its records have.
    pub(crate) fn record_id(&self) -> Arc<str> {
        Arc::clone(&self.id_text)
    }

    /// Records that the connection is refused.
    pub(crate) fn deny(&self, decision: &Decision) {
        self.record_denial(self.entry(Event::Connect, decision));
    }

    pub(crate) fn record_denial(&self, entry: Entry) {
        self.thread.record_denial(&self.sandbox, entry);
    }

    /// Adds to a denial the rule that would allow it.
    pub(crate) fn advise(&self, entry: Entry) -> Entry {
        self.sandbox.advise(self.shared(), entry)
    }

    /// Fails if a new upstream connection could not be recorded, or could carry nothing.
    pub(crate) fn check_journal_and_budget(&self) -> Result<(), Reason> {
        self.sandbox.journal.check()?;
        self.sandbox.budget.check(&self.sandbox.limits(self.shared()))
    }

    /// Records an allowed connection that failed before any address was dialled.
    pub(crate) fn begin_undialled(&self, decision: &Decision) {
        // Nothing is dialled, so a record that fails holds nothing back.
        let _ = self.begin(decision, self.destination);
    }

    /// Begins the upstream connection that `permit` allows. Nothing may be sent until this returns.
    pub(crate) async fn commit(&self, permit: &Permit) -> Result<(), Reason> {
        let _timer = self.shared().metrics.commit_seconds.start_timer();
        self.sandbox.journal.keep_pace().await;
        self.begin(permit.decision(), permit.address())
    }

    /// Records an upstream connection to `remote`, or redirects the one being dialled.
    fn begin(&self, decision: &Decision, remote: SocketAddr) -> Result<(), Reason> {
        let (entry, decision) = (self.connect_entry(decision, remote), decision.clone());
        let (mut current, client_info) = (self.upstream.borrow_mut(), self.client_info());
        let unavailable = |_| Reason::JournalUnavailable;
        if let Some(upstream) = current.as_mut() {
            upstream.record.redirect(&entry).map_err(unavailable)?;
            (upstream.client_info, upstream.decision) = (client_info, decision);
            upstream.remote = remote;
        } else {
            let record = self.sandbox.journal.open_flow(&entry).map_err(unavailable)?;
            let (ends, started) = (None, Instant::now());
            *current =
                Some(UpstreamConnection { client_info, decision, remote, ends, started, record });
        }
        // A request's head is read, and so counted, before its origin is dialled.
        self.store_bytes(&mut current);
        self.thread.count(&entry);
        Ok(())
    }

    /// Puts the byte counts in the spool, where they outlive the worker.
    fn store_bytes(&self, upstream: &mut Option<UpstreamConnection>) {
        if let Some(upstream) = upstream {
            upstream.record.set_bytes(self.bytes.each_ref().map(Cell::get));
        }
    }

    fn connect_entry(&self, decision: &Decision, remote: SocketAddr) -> Entry {
        let mut entry = self.sandbox.entry(Event::Connect, decision);
        self.describe(&self.client_info.borrow(), &mut entry);
        set_dialled(&mut entry, remote);
        entry
    }

    /// Returns the address of the current upstream connection.
    pub(crate) fn remote(&self) -> SocketAddr {
        self.upstream.borrow().as_ref().map_or(self.destination, |upstream| upstream.remote)
    }

    /// Notes the two ends of the upstream socket, and the origin that it leads to.
    pub(crate) fn connected(&self, ends: (SocketAddr, SocketAddr), remote: SocketAddr) {
        if let Some(upstream) = self.upstream.borrow_mut().as_mut() {
            upstream.ends = Some(ends);
            if std::mem::replace(&mut upstream.remote, remote) != remote {
                upstream.record.describe(&self.connect_entry(&upstream.decision, remote));
            }
        }
    }

    pub(crate) fn has_upstream(&self) -> bool {
        self.upstream.borrow().is_some()
    }

    /// Writes the `close` record of the present upstream connection, if there is one.
    pub(crate) fn finish(&self, ending: Ending, detail: Option<String>) {
        let Some(upstream) = self.upstream.take() else { return };
        let (ending, decision) = match self.handle.termination() {
            Some(Termination::Revoked(decision)) => (Ending::Revoked, decision),
            Some(Termination::Aborted) => (Ending::Aborted, &upstream.decision),
            None => (ending, &upstream.decision),
        };
        let mut entry = Entry {
            duration_ms: upstream.started.elapsed().as_millis().try_into().ok(),
            ended: Some(ending),
            upstream_local: upstream.ends.map(|(local, _)| local),
            upstream_remote: upstream.ends.map(|(_, peer)| peer),
            detail,
            ..self.sandbox.entry(Event::Close, decision)
        };
        self.describe(&upstream.client_info, &mut entry);
        set_dialled(&mut entry, upstream.remote);
        upstream.record.close(self.bytes.each_ref().map(Cell::take), entry);
        self.sandbox.budget.save_if_stale();
    }

    /// Terminates the flow from its own task, because something in it is not allowed.
    pub(crate) fn revoke(&self, decision: Decision) -> io::Error {
        self.handle.end(Termination::Revoked(decision));
        io::ErrorKind::PermissionDenied.into()
    }

    /// Returns the most bytes that may be read at once.
    pub(crate) fn allowance(&self, direction: DataDirection) -> usize {
        self.sandbox.budget.allowance(direction, &self.sandbox.limits(self.shared()))
    }

    /// Charges bytes to the sandbox before they are sent on. They must wait for any time returned.
    pub(crate) fn spend(
        &self,
        direction: DataDirection,
        bytes: usize,
    ) -> io::Result<Option<Instant>> {
        let (shared, bytes) = (self.shared(), bytes as u64);
        if self.sandbox.budget.is_quarantined() {
            return Err(self.revoke(Reason::Quarantine.into()));
        }
        let spent = self.sandbox.budget.spend(direction, bytes, &self.sandbox.limits(shared));
        let resume = spent.map_err(|reason| self.revoke(reason.into()))?;
        direction.pick(self.bytes.each_ref()).update(|sum| sum + bytes);
        self.store_bytes(&mut self.upstream.borrow_mut());
        direction.pick([&shared.metrics.bytes_out, &shared.metrics.bytes_in]).inc_by(bytes);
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

impl ClientInfo {
    fn describe(&self, entry: &mut Entry, thread: &ThreadState, id: Arc<str>, to: SocketAddr) {
        entry.flow = Some(id);
        entry.direction = Some(Direction::Out);
        entry.protocol = Some(thread.protocol_name(self.protocol));
        entry.host.clone_from(&self.host);
        (entry.address, entry.port) = (Some(to.ip()), Some(to.port()));
        entry.ech = self.ech.then_some(true);
    }
}

impl OtherEnd {
    fn describe(&self, entry: &mut Entry) {
        match self {
            Self::Client { local, remote } => {
                (entry.direction, entry.host) = (Some(Direction::In), None);
                (entry.upstream_local, entry.upstream_remote) = (Some(*local), Some(*remote));
            }
            Self::Neighbour(sandbox) => entry.peer = Some(Arc::clone(sandbox)),
        }
    }
}

/// Puts the address that was dialled in place of the one that the sandbox connected to.
fn set_dialled(entry: &mut Entry, dialled: SocketAddr) {
    entry.original_address = entry.address.replace(dialled.ip()).filter(|&it| it != dialled.ip());
}

fn id_text(id: u64) -> Arc<str> {
    format!("{id:016x}").into()
}
