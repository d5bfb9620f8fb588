//! A writer's handle on the journal.
//!
//! Entries wait in a backlog until the recorder has written them, so a recorder's crash loses none.
//! One batch is under way at a time, and whatever gathers meanwhile is the next. An entry that
//! somebody waits for goes at once; the others first wait a moment for company.

mod backlog;
mod socket;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::os::fd::OwnedFd;
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, Sleep};

use self::backlog::Backlog;
use self::socket::RecorderSocket;
use crate::record::Entry;

/// How long a commit waits for a recorder that is absent or stuck. A restart takes under a second.
pub const COMMIT_DEADLINE: Duration = Duration::from_secs(3);

/// How long an entry that nobody waits for may wait for others, and how many bytes end that wait.
/// Waking the recorder costs more than a dozen entries do.
const GATHERING: Duration = Duration::from_millis(2);
const BATCH_BYTES: usize = 32 << 10;

/// Sends entries to the recorder, in order. Clones share one queue and one socket.
#[derive(Clone, Debug)]
pub struct Journal(Arc<Handle>);

/// The entry is not known to be in the journal, so what it describes must not happen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the audit journal cannot be written")]
pub struct Unavailable;

impl Journal {
    /// A journal without a recorder yet. Its task runs on the current tokio runtime.
    #[expect(clippy::new_without_default, reason = "it spawns a task")]
    pub fn new() -> Self {
        let shared = Shared::default();
        tokio::spawn(FlushTask { shared: shared.clone(), gathering: false }.run());
        Self(Arc::new(Handle(shared)))
    }

    /// Turns to a new recorder, and sends it everything that no earlier one acknowledged.
    pub fn connect(&self, socket: OwnedFd) {
        let mut state = self.state();
        state.next_socket = Some(socket);
        state.refused = false;
        state.wake_flush_task();
    }

    /// Queues an entry without waiting. If the backlog is full it is counted in a later `gap` record.
    pub fn append(&self, entry: &Entry) {
        let mut state = self.state();
        let was_sent = state.backlog.unsent().is_empty();
        state.backlog.push_or_count(entry);
        if was_sent || state.is_due() {
            state.wake_flush_task();
        }
    }

    /// Queues an entry now, and resolves once the recorder has written it.
    ///
    /// While the journal is not [available](Self::is_available) it fails at once and queues nothing.
    /// An entry whose commit fails later stays queued, and may yet be written.
    pub fn commit(
        &self,
        entry: &Entry,
    ) -> impl Future<Output = Result<(), Unavailable>> + Send + 'static + use<> {
        let mut state = self.state();
        let queued = state.is_available() && state.backlog.push(entry);
        outcome(if queued { state.wait_for_backlog().map(Some) } else { Err(Unavailable) })
    }

    /// Resolves once the recorder has written everything queued before this call.
    pub fn flush(&self) -> impl Future<Output = Result<(), Unavailable>> + Send + 'static + use<> {
        let mut state = self.state();
        outcome(if state.backlog.is_empty() {
            Ok(None)
        } else {
            state.wait_for_backlog().map(Some)
        })
    }

    /// Slows a writer that appends at its own pace, long before it could fill the backlog for all.
    pub async fn keep_pace(&self) {
        if self.state().backlog.is_growing() {
            let _ = self.flush().await;
        }
    }

    /// False while the recorder cannot write, or has fallen too far behind.
    pub fn is_available(&self) -> bool {
        self.state().is_available()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.0.lock()
    }
}

async fn outcome(
    wait: Result<Option<oneshot::Receiver<()>>, Unavailable>,
) -> Result<(), Unavailable> {
    match wait? {
        Some(written) => written.await.map_err(|_| Unavailable),
        None => Ok(()),
    }
}

/// Tells the flush task when the last clone of the journal is gone.
#[derive(Debug)]
struct Handle(Shared);

impl Drop for Handle {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.abandoned = true;
        state.wake_flush_task();
    }
}

#[derive(Clone, Debug, Default)]
struct Shared(Arc<Mutex<State>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Debug, Default)]
struct State {
    backlog: Backlog,
    /// In the order of both position and deadline.
    waiters: VecDeque<Waiter>,
    link: Option<RecorderSocket>,
    next_socket: Option<OwnedFd>,
    flush_task: Option<Waker>,
    /// The flush task will wake by the first waiter's deadline.
    is_timed: bool,
    /// The recorder said that it cannot write.
    refused: bool,
    /// No handle is left.
    abandoned: bool,
    /// The flush task's runtime is gone.
    stopped: bool,
}

/// A pending commit or flush. Dropping it makes that fail.
#[derive(Debug)]
struct Waiter {
    position: u64,
    deadline: Instant,
    written: oneshot::Sender<()>,
}

impl State {
    fn is_available(&self) -> bool {
        !self.refused && !self.stopped && !self.backlog.is_long()
    }

    fn wait_for_backlog(&mut self) -> Result<oneshot::Receiver<()>, Unavailable> {
        if self.refused || self.stopped {
            return Err(Unavailable);
        }
        let (written, receiver) = oneshot::channel();
        let deadline = Instant::now() + COMMIT_DEADLINE;
        self.waiters.push_back(Waiter { position: self.backlog.queued(), deadline, written });
        // Not left to the flush task, so that the recorder works while the caller dials.
        let sent = self.link.as_mut().is_some_and(|link| link.send(&mut self.backlog).is_ok());
        if !sent || !self.is_timed {
            self.wake_flush_task();
        }
        Ok(receiver)
    }

    /// Whether what is unsent should go without waiting for more.
    fn is_due(&self) -> bool {
        !self.waiters.is_empty() || self.abandoned || self.backlog.unsent().len() >= BATCH_BYTES
    }

    fn use_link(&mut self, work: impl FnOnce(&mut RecorderSocket, &mut Backlog) -> io::Result<()>) {
        let Some(link) = &mut self.link else { return };
        let outcome = work(link, &mut self.backlog);
        self.refused = !link.writable();
        if let Err(error) = outcome {
            tracing::debug!(%error, "lost the recorder");
            self.link = None;
        }
    }

    fn answer_waiters(&mut self) {
        let acknowledged = self.backlog.acknowledged();
        while let Some(waiter) = self.waiters.pop_front_if(|first| first.position <= acknowledged) {
            // The caller may have stopped waiting.
            let _ = waiter.written.send(());
        }
        if self.refused {
            self.waiters.clear();
        }
    }

    fn wake_flush_task(&mut self) {
        if let Some(flush_task) = self.flush_task.take() {
            flush_task.wake();
        }
    }
}

/// The task that carries the backlog to the recorder.
struct FlushTask {
    shared: Shared,
    /// Its pause for company is running.
    gathering: bool,
}

impl FlushTask {
    async fn run(mut self) {
        let mut timer = pin!(tokio::time::sleep(Duration::ZERO));
        let mut pause = pin!(tokio::time::sleep(Duration::ZERO));
        poll_fn(|context| self.poll(context, timer.as_mut(), pause.as_mut())).await;
    }

    fn poll(
        &mut self,
        context: &mut Context<'_>,
        mut timer: Pin<&mut Sleep>,
        mut pause: Pin<&mut Sleep>,
    ) -> Poll<()> {
        let state = &mut *self.shared.lock();
        if let Some(socket) = state.next_socket.take() {
            if let Some(old) = state.link.take() {
                old.close(&mut state.backlog);
            }
            state.refused = false;
            state.link = RecorderSocket::new(socket, &mut state.backlog)
                .inspect_err(|error| tracing::error!(%error, "cannot use the recorder's socket"))
                .ok();
        }
        state.use_link(|link, backlog| link.receive(context, backlog));
        state.answer_waiters();

        let has_paused = self.gathering && pause.as_mut().poll(context).is_ready();
        self.gathering &= !has_paused;
        if has_paused || state.is_due() {
            state.use_link(RecorderSocket::send);
        }
        // Behind a batch that is under way, its receipt will wake us.
        let is_free = state.link.as_ref().is_some_and(RecorderSocket::is_free);
        if !self.gathering && is_free && !state.backlog.unsent().is_empty() {
            self.gathering = true;
            pause.as_mut().reset(Instant::now() + GATHERING);
            if pause.poll(context).is_ready() {
                context.waker().wake_by_ref();
            }
        }

        // One timer serves every commit. It is left running when its commit succeeds, so a busy
        // journal sets it once in each deadline's span.
        loop {
            if state.is_timed && timer.as_mut().poll(context).is_pending() {
                break;
            }
            let now = Instant::now();
            while state.waiters.pop_front_if(|first| first.deadline <= now).is_some() {}
            state.is_timed = !state.waiters.is_empty();
            let Some(first) = state.waiters.front() else { break };
            timer.as_mut().reset(first.deadline);
        }

        if state.abandoned && (state.backlog.is_empty() || state.link.is_none()) {
            return Poll::Ready(());
        }
        state.flush_task = Some(context.waker().clone());
        Poll::Pending
    }
}

impl Drop for FlushTask {
    fn drop(&mut self) {
        let mut state = self.shared.lock();
        state.stopped = true;
        state.link = None;
        state.waiters.clear();
    }
}
