//! What one flow's sockets take of the host's kernel: their buffers, and the upstream socket's port.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::ops::Deref;
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

use socket2::SockRef;
use tokio::net::TcpStream;
use tokio::time::sleep;

use crate::host::{PortLease, TimeWait};
use crate::sandbox::SandboxState;
use crate::sandbox::sockets::SocketBudget;
use crate::socket::options::{TcpState, tcp_info};
use crate::socket::{self, DEFAULT_BUFFER_BYTES, SocketBuffers};

pub(crate) struct FlowSockets {
    /// The buffers of the socket that faces the sandbox.
    pub(crate) client: SocketBuffers,
    upstream: RefCell<Weak<UpstreamSocket>>,
    /// When the buffers were last checked. A relay within an HTTP session has a second timer.
    checked: Cell<Instant>,
}

/// A connected socket that leads away from the flow's sandbox. Dropping it accounts for what the kernel keeps of it.
pub(crate) struct UpstreamSocket {
    stream: TcpStream,
    pub(crate) buffers: SocketBuffers,
    pub(crate) local: SocketAddr,
    /// It has none if it was accepted, or is not in the host's namespace.
    port: Option<PortLease>,
    /// Our FIN was sent before the peer's came.
    closed_first: Cell<bool>,
}

impl FlowSockets {
    /// `others` is the number of the sandbox's other open flows.
    pub(super) fn new(sandbox: &Arc<SandboxState>, others: usize) -> Self {
        let (budget, base) =
            (sandbox.sockets.buffers.clone(), SocketBudget::base_buffer_size(others));
        let client = SocketBuffers::new(budget, base, MAX_CLIENT_SEND_BYTES);
        Self { client, upstream: RefCell::default(), checked: Instant::now().into() }
    }

    /// Whether the sandbox had so many connections that this one started with small buffers.
    pub(crate) fn is_crowded(&self) -> bool {
        self.client.base() < DEFAULT_BUFFER_BYTES
    }

    /// Returns the flow's upstream socket, while it has one.
    pub(crate) fn upstream(&self) -> Option<Rc<UpstreamSocket>> {
        self.upstream.borrow().upgrade()
    }

    pub(crate) fn set_upstream(&self, socket: UpstreamSocket) -> Rc<UpstreamSocket> {
        let socket = Rc::new(socket);
        self.upstream.replace(Rc::downgrade(&socket));
        socket
    }

    /// Runs `work`, and meanwhile shrinks the buffers that have grown and then fallen idle. A flow
    /// whose buffers have not grown needs no timer.
    pub(crate) fn shrinking_idle_buffers<F: Future>(
        &self,
        client: &TcpStream,
        mut work: Pin<&mut F>,
    ) -> impl Future<Output = F::Output> {
        let mut timer = None;
        poll_fn(move |cx| {
            let output = work.as_mut().poll(cx);
            while output.is_pending() && self.has_grown() {
                let check = timer.get_or_insert_with(|| Box::pin(sleep(IDLE_INTERVAL)));
                if check.as_mut().poll(cx).is_pending() {
                    break;
                }
                timer = None;
                self.check_buffers(client);
            }
            output
        })
    }

    fn check_buffers(&self, client: &TcpStream) {
        if self.checked.get().elapsed() >= IDLE_INTERVAL {
            self.checked.set(Instant::now());
            self.client.check(client);
            self.upstream().iter().for_each(|upstream| upstream.buffers.check(upstream));
        }
    }

    fn has_grown(&self) -> bool {
        self.client.has_grown() || self.upstream().is_some_and(|it| it.buffers.has_grown())
    }
}

impl UpstreamSocket {
    pub(crate) fn new(
        stream: TcpStream,
        buffers: SocketBuffers,
        port: Option<PortLease>,
    ) -> io::Result<Self> {
        Ok(Self { local: stream.local_addr()?, stream, buffers, port, closed_first: false.into() })
    }

    /// Sends a FIN. Afterwards the kernel no longer shows which side closed first.
    pub(crate) fn shut_down(&self) -> io::Result<()> {
        if tcp_info(&self.stream)?.state == TcpState::Established {
            self.closed_first.set(true);
        }
        socket::shut_down(&self.stream)
    }
}

impl Deref for UpstreamSocket {
    type Target = TcpStream;

    fn deref(&self) -> &TcpStream {
        &self.stream
    }
}

impl Drop for UpstreamSocket {
    fn drop(&mut self) {
        let Ok(info) = tcp_info(&self.stream) else { return };
        let socket = SockRef::from(&self.stream);
        if info.state != TcpState::Closed {
            // An origin that has stopped reading would keep these bytes in the kernel for minutes.
            if info.unsent_bytes > MAX_UNSENT_BYTES {
                let _ = socket.set_linger(Some(Duration::ZERO));
            }
            if !socket.linger().is_ok_and(|it| it.is_none()) {
                return;
            }
            self.buffers.charge_for_orphan(&self.stream);
        }
        if info.state != TcpState::Established && !self.closed_first.get() {
            return;
        }
        let Some(port) = &mut self.port else { return };
        port.leave_in(if info.has_timestamps {
            TimeWait::Reusable(self.local.port())
        } else {
            TimeWait::NotReusable
        });
    }
}

/// The link to a sandbox has next to no delay, so a larger send buffer would only hold stalled bytes.
const MAX_CLIENT_SEND_BYTES: usize = 1 << 20;
/// A socket that is closed with more than this is reset. Whoever needs it delivered drains it first.
const MAX_UNSENT_BYTES: u32 = 16 << 10;
/// A buffer is idle if less than its base size passes in this time.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
