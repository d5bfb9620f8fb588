//! How a flow begins: it is counted against its sandbox's limits and the worker's, or refused.

use std::cell::{OnceCell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use outgate_api::record::Event;
use outgate_policy::{Protocol, Reason};

use super::sockets::FlowSockets;
use super::{ClientInfo, Flow, OtherEnd, id_text};
use crate::initiator::Initiator;
use crate::sandbox::{FlowHandle, SandboxState};
use crate::shared::SharedState;
use crate::thread::ThreadState;

impl Flow {
    /// Registers a connection, or records why the sandbox may not have another. One that
    /// `is_inherited` from another worker does not count against the rate of new ones.
    pub(crate) fn admit(
        thread: &Rc<ThreadState>,
        sandbox: Arc<SandboxState>,
        initiator: Initiator,
        destination: SocketAddr,
        protocol: Protocol,
        is_inherited: bool,
    ) -> Option<Self> {
        Self::open(thread, sandbox, initiator, destination, protocol, is_inherited, OnceCell::new())
            .ok()
    }

    /// Like [`Self::admit`], for a client that has connected to a published port of the sandbox.
    /// One that `is_unwelcome` is about to be denied, and must not use up the sandbox's rate.
    pub(crate) fn admit_client(
        thread: &Rc<ThreadState>,
        sandbox: Arc<SandboxState>,
        (local, remote): (SocketAddr, SocketAddr),
        port: u16,
        is_unwelcome: bool,
    ) -> Result<Self, Reason> {
        let client = Box::new(OtherEnd::Client { local, remote }).into();
        let (initiator, destination) = (Initiator::default(), (remote.ip(), port).into());
        Self::open(thread, sandbox, initiator, destination, Protocol::Tcp, is_unwelcome, client)
    }

    fn open(
        thread: &Rc<ThreadState>,
        sandbox: Arc<SandboxState>,
        initiator: Initiator,
        destination: SocketAddr,
        protocol: Protocol,
        is_outside_rate: bool,
        other_end: OnceCell<Box<OtherEnd>>,
    ) -> Result<Self, Reason> {
        let (shared, id) = (&thread.shared, thread.flow_id());
        let client_info = ClientInfo { protocol, host: None, ech: false };
        match register(shared, &sandbox, id, is_outside_rate) {
            Ok((handle, others)) => {
                shared.open_flows.fetch_add(1, Ordering::Relaxed);
                Ok(Self {
                    thread: Rc::clone(thread),
                    sockets: FlowSockets::new(&sandbox, others),
                    sandbox,
                    initiator,
                    destination,
                    id,
                    id_text: id_text(id),
                    handle,
                    client_info: RefCell::new(client_info),
                    other_end,
                    upstream: RefCell::default(),
                    bytes: Default::default(),
                })
            }
            Err(reason) => {
                let host = sandbox.names_for(destination.ip()).first().map(ToString::to_string);
                let mut entry = sandbox.entry(Event::Connect, &reason.into());
                ClientInfo { host, ..client_info }.describe(
                    &mut entry,
                    thread,
                    id_text(id),
                    destination,
                );
                initiator.describe(&mut entry);
                other_end.get().iter().for_each(|it| it.describe(&mut entry));
                thread.record_denial(&sandbox, entry);
                Err(reason)
            }
        }
    }
}

fn register(
    shared: &SharedState,
    sandbox: &SandboxState,
    id: u64,
    is_outside_rate: bool,
) -> Result<(Arc<FlowHandle>, usize), Reason> {
    let (open, capacity) = (shared.open_flows.load(Ordering::Relaxed), shared.flow_capacity());
    if shared.stopping.load(Ordering::Relaxed) {
        return Err(Reason::Stopping);
    }
    if open >= capacity {
        return Err(Reason::ConnectionLimit);
    }
    let mut limits = sandbox.limits(shared);
    limits.connections_per_second.take_if(|_| is_outside_rate);
    sandbox.flows.admit(id, &limits, open >= capacity - capacity / 8)
}
