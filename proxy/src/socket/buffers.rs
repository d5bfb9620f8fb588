//! Keeps the kernel's buffers for a sandbox's TCP sockets within a budget.
//!
//! Each buffer has a base size for free. The kernel grows it as the transfer needs, and the growth is
//! charged to the budget. A buffer that is as large as what is left of the budget is locked at its
//! size, so the budget thins out instead of ending. Sizes are charged and not contents, because a
//! window that has been offered cannot be taken back when its reader stalls.
//!
//! Errors are ignored here. These options fail only on a socket whose next read or write fails too.

use std::cell::Cell;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use socket2::SockRef;
use tokio::net::TcpStream;

use super::options;

/// How far one sandbox's buffers have grown beyond their base sizes, in bytes.
#[derive(Clone, Default)]
pub(crate) struct BufferBudget(Arc<AtomicUsize>);

/// The two buffers of one socket. Every read and write of payload must go through this.
pub(crate) struct SocketBuffers {
    budget: BufferBudget,
    base: usize,
    /// A send buffer of this size grows no further.
    send_cap: usize,
    receive: Buffer,
    send: Buffer,
    /// The largest size to which the kernel has grown the receive buffer.
    peak_receive_size: Cell<usize>,
}

#[derive(Default)]
struct Buffer {
    /// The bytes beyond the base size, which are charged to the budget.
    growth: Cell<usize>,
    is_locked: Cell<bool>,
    /// The bytes that have passed since the size was last read or set.
    unmeasured: Cell<usize>,
    /// The bytes that have passed since the last check for idleness.
    recent: Cell<usize>,
}

impl BufferBudget {
    fn left(&self) -> usize {
        BUDGET_BYTES.saturating_sub(self.0.load(Ordering::Relaxed))
    }

    fn change(&self, old: usize, new: usize) {
        if new != old {
            self.0.fetch_add(new.wrapping_sub(old), Ordering::Relaxed);
        }
    }
}

impl SocketBuffers {
    /// `base` is [`DEFAULT_BUFFER_BYTES`] or less.
    pub(crate) fn new(budget: BufferBudget, base: usize, send_cap: usize) -> Self {
        let (receive, send) = Default::default();
        Self { budget, base, send_cap, receive, send, peak_receive_size: base.into() }
    }

    /// Returns the accounting for an upstream socket of the same flow, which only the budget caps.
    pub(crate) fn for_upstream(&self) -> Self {
        Self::new(self.budget.clone(), self.base, usize::MAX)
    }

    pub(crate) fn base(&self) -> usize {
        self.base
    }

    /// Gives a new socket its base sizes.
    pub(crate) fn prepare(&self, socket: &impl AsFd) -> io::Result<()> {
        if self.base >= DEFAULT_BUFFER_BYTES {
            return Ok(());
        }
        // The kernel doubles what it is given.
        SockRef::from(socket).set_recv_buffer_size(self.base / 2)?;
        SockRef::from(socket).set_send_buffer_size(self.base / 2)?;
        // A receive buffer that is locked at `connect` gets a window scale that it cannot outgrow.
        self.send.is_locked.set(true);
        options::lock_buffers(socket, false, true)
    }

    /// Locks the receive buffer until it is busy. The kernel would also grow it for a peer that sends
    /// tiny or disordered segments, which nobody would notice on a socket that is not being read.
    pub(crate) fn connected(&self, stream: &TcpStream) {
        self.set_locked(stream, Queue::Receive, true);
    }

    /// Runs `read`, which returns how many bytes it took from `stream`.
    pub(crate) fn read(
        &self,
        stream: &TcpStream,
        read: impl FnOnce() -> io::Result<usize>,
    ) -> io::Result<usize> {
        self.transfer(stream, Queue::Receive, read)
    }

    /// Runs `write`, which returns how many bytes it gave to `stream`.
    pub(crate) fn write(
        &self,
        stream: &TcpStream,
        write: impl FnOnce() -> io::Result<usize>,
    ) -> io::Result<usize> {
        self.transfer(stream, Queue::Send, write)
    }

    /// Returns the size of the send buffer, if it is less than one packet. The kernel fills a packet
    /// whatever the size, so the writer must wait for room and then write no more than this.
    pub(crate) fn small_send_size(&self) -> Option<usize> {
        Some(self.size(&self.send)).filter(|&size| size < PACKET_BYTES)
    }

    pub(crate) fn has_grown(&self) -> bool {
        self.receive.growth.get() + self.send.growth.get() > 0
    }

    /// Does for a socket that may be stalled or idle what a transfer would. Call it now and then.
    pub(crate) fn check(&self, stream: &TcpStream) {
        if !self.receive.is_locked.get() {
            self.measure_growth(stream, Queue::Receive);
            self.lock_if_too_large(stream, Queue::Receive);
        }
        self.shrink_if_idle(stream);
    }

    /// Returns an empty buffer to its base size, if little has passed since the last call and the
    /// budget is in demand. Otherwise a pool of idle connections would slow the next download.
    fn shrink_if_idle(&self, stream: &TcpStream) {
        let [receive, send] = [&self.receive, &self.send]
            .map(|buffer| buffer.recent.take() < self.base && buffer.growth.get() > 0);
        if !(receive || send) || self.budget.left() >= PLENTY_BYTES {
            return;
        }
        let (Ok(queued), socket) = (options::queued_bytes(stream), SockRef::from(stream)) else {
            return;
        };
        if receive && queued.receive == 0 && socket.set_recv_buffer_size(self.base / 2).is_ok() {
            self.receive.is_locked.set(true);
            self.measure(stream, Queue::Receive);
        }
        if send && queued.send == 0 && socket.set_send_buffer_size(self.base / 2).is_ok() {
            self.send.is_locked.set(true);
            self.measure(stream, Queue::Send);
        }
    }

    /// Keeps charging for the unsent bytes of a socket that is being closed cleanly. The kernel holds
    /// them until the peer reads them, or until it gives the peer up.
    pub(crate) fn charge_for_orphan(&self, stream: &TcpStream) {
        if self.send.growth.get() > 0
            && let Ok(queued) = options::queued_bytes(stream)
            && queued.send > self.base
        {
            let budget = self.budget.clone();
            budget.change(0, queued.send);
            tokio::task::spawn_local(async move {
                tokio::time::sleep(ORPHAN_LIFETIME).await;
                budget.change(queued.send, 0);
            });
        }
    }

    fn transfer(
        &self,
        stream: &TcpStream,
        queue: Queue,
        transfer: impl FnOnce() -> io::Result<usize>,
    ) -> io::Result<usize> {
        let buffer = self.buffer(queue);
        // This comes first, since a read is what makes the kernel grow a receive buffer.
        if !buffer.is_locked.get() {
            self.lock_if_too_large(stream, queue);
        } else if buffer.unmeasured.get() >= self.base / 8 && self.may_grow(queue) {
            self.resume_growth(stream, queue);
        }
        let bytes = transfer()?;
        buffer.unmeasured.update(|sum| sum.saturating_add(bytes));
        buffer.recent.update(|sum| sum.saturating_add(bytes));
        // A short exchange cannot fill more than the base size, and is spared the system call.
        let is_busy = buffer.unmeasured.get() >= self.base / 2 || buffer.growth.get() > 0;
        if is_busy && !buffer.is_locked.get() {
            self.measure_growth(stream, queue);
        }
        Ok(bytes)
    }

    fn may_grow(&self, queue: Queue) -> bool {
        let cap = match queue {
            Queue::Receive => usize::MAX,
            Queue::Send => self.send_cap,
        };
        self.size(self.buffer(queue)) < self.budget.left().min(cap)
    }

    fn lock_if_too_large(&self, stream: &TcpStream, queue: Queue) {
        let buffer = self.buffer(queue);
        if self.may_grow(queue) {
            return;
        }
        let charged = self.size(buffer);
        self.set_locked(stream, queue, true);
        self.measure_growth(stream, queue);
        // On a link with a large MTU, such as loopback, a send buffer starts at megabytes.
        if matches!(queue, Queue::Send) && self.size(buffer) > charged && self.budget.left() == 0 {
            let _ = SockRef::from(stream).set_send_buffer_size(charged / 2);
            self.measure(stream, queue);
        }
    }

    fn resume_growth(&self, stream: &TcpStream, queue: Queue) {
        self.set_locked(stream, queue, false);
        if let Queue::Receive = queue {
            // The kernel grows a receive buffer only when a round trip brings more bytes than any
            // before it. That cannot happen until the buffer is larger than it ever was.
            let size = self.size(&self.receive);
            let needed = self.peak_receive_size.get() / 4 * 5;
            let allowed = size + self.budget.left() / 2;
            if needed > size {
                self.enlarge_receive_buffer(stream, needed.min(allowed));
            }
            if allowed < needed {
                self.set_locked(stream, queue, true);
            }
        }
        self.measure(stream, queue);
    }

    /// `SO_RCVBUF` stops at `rmem_max`, which is often 208 KiB, so this uses the low-water mark. The
    /// kernel adds an overhead to that which depends on the link, hence the steps.
    fn enlarge_receive_buffer(&self, stream: &TcpStream, size: usize) {
        for eighths in 2..=8 {
            let _ = options::set_receive_low_water(stream, size / 8 * eighths);
            if SockRef::from(stream).recv_buffer_size().is_ok_and(|now| now >= size) {
                break;
            }
        }
        let _ = options::set_receive_low_water(stream, 1);
    }

    fn set_locked(&self, stream: &TcpStream, queue: Queue, is_locked: bool) {
        self.buffer(queue).is_locked.set(is_locked);
        let [receive, send] = [&self.receive, &self.send].map(|buffer| buffer.is_locked.get());
        let _ = options::lock_buffers(stream, receive, send);
    }

    /// Measures a buffer that only the kernel can have changed.
    fn measure_growth(&self, stream: &TcpStream, queue: Queue) {
        let (before, left) = (self.size(&self.receive), self.budget.left());
        self.measure(stream, queue);
        if self.size(&self.receive) > before + left {
            // The kernel may grow a receive buffer many times over in one step. The window follows
            // only as data arrives, so the step can still be taken back.
            let _ = SockRef::from(stream).set_recv_buffer_size(self.base / 2);
            self.set_locked(stream, Queue::Receive, false);
            self.enlarge_receive_buffer(stream, before + left / 2);
            self.set_locked(stream, Queue::Receive, true);
            self.measure(stream, Queue::Receive);
        }
        if self.size(&self.receive) > before {
            self.peak_receive_size.update(|peak| peak.max(self.size(&self.receive)));
        }
    }

    /// Charges for the size that the buffer has now.
    fn measure(&self, stream: &TcpStream, queue: Queue) {
        let (socket, buffer) = (SockRef::from(stream), self.buffer(queue));
        let size = match queue {
            Queue::Receive => socket.recv_buffer_size(),
            Queue::Send => socket.send_buffer_size(),
        };
        let growth = size.unwrap_or_default().saturating_sub(self.base);
        self.budget.change(buffer.growth.replace(growth), growth);
        buffer.unmeasured.set(0);
    }

    fn size(&self, buffer: &Buffer) -> usize {
        self.base + buffer.growth.get()
    }

    fn buffer(&self, queue: Queue) -> &Buffer {
        match queue {
            Queue::Receive => &self.receive,
            Queue::Send => &self.send,
        }
    }
}

impl Drop for SocketBuffers {
    fn drop(&mut self) {
        self.budget.change(self.receive.growth.get() + self.send.growth.get(), 0);
    }
}

#[derive(Clone, Copy)]
enum Queue {
    Receive,
    Send,
}

/// The size at which Linux starts a receive buffer.
pub(crate) const DEFAULT_BUFFER_BYTES: usize = 128 << 10;
/// The growth of all of a sandbox's buffers. One buffer can get half, which is the most that Linux
/// gives any by default.
const BUDGET_BYTES: usize = 64 << 20;
/// Idle connections keep their buffers while this much of the budget is left.
const PLENTY_BYTES: usize = BUDGET_BYTES / 4 * 3;
/// The size of a packet that the network card is left to split.
const PACKET_BYTES: usize = 64 << 10;
/// Linux probes the closed window of a closed socket's peer for about this long.
const ORPHAN_LIFETIME: Duration = Duration::from_secs(300);
