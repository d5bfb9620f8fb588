//! A writer's handle on the journal.
//!
//! Entries go into the writer's [spool](crate::spool), from which the recorder copies them. An entry
//! is safe from any crash once it is there, so traffic does not wait for the recorder. A socket
//! beside the spool carries only wake-ups, and its end tells the recorder that the writer has gone.

mod open_flow;
mod pending;
mod share;
mod state;
mod timer;

use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use jiff::Timestamp;
use rustix::net::SendFlags;
use tokio::sync::Notify;
use tokio::time::timeout;

pub use self::open_flow::OpenFlow;
pub use self::pending::{GapOnCrash, PendingRecord};
use self::share::Share;
use self::state::State;
use crate::record::{Entry, Event, Reason};
use crate::spool::{Slot, Spool, SpoolWriter, encode};

/// How long the recorder may be absent or stuck before new work is refused. A restart takes under a
/// second.
pub const RECORDER_DEADLINE: Duration = Duration::from_secs(3);

/// Writes entries to one spool, in order. Clones share the spool.
#[derive(Clone)]
pub struct Journal {
    shared: Arc<Shared>,
    /// The sandbox that pays for this handle's entries.
    share: Option<Arc<Share>>,
}

/// The entry is not known to be in the journal, so what it describes must not happen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the audit journal cannot be written")]
pub struct Unavailable;

struct Shared {
    spool: Arc<Spool>,
    socket: UnixStream,
    state: Mutex<State>,
    /// The recorder has written what was awaited, or can no longer write.
    heard: Notify,
    /// The timer has work again.
    has_work: Arc<Notify>,
}

impl Journal {
    /// Becomes the writer of the spool in `file`. Its task runs on the current tokio runtime.
    ///
    /// It also returns the connections that an earlier writer of that spool left open.
    pub fn open(file: &File, socket: OwnedFd) -> io::Result<(Self, Vec<(Entry, OpenFlow)>)> {
        let (spool, socket) = (Arc::new(Spool::map(file)?), UnixStream::from(socket));
        socket.set_nonblocking(true)?;
        let replies = tokio::net::UnixStream::from_std(socket.try_clone()?)?;
        let (writer, open) = SpoolWriter::adopt(Arc::clone(&spool));
        let state = Mutex::new(State::new(writer, Arc::clone(&spool)));
        let has_work = Arc::<Notify>::default();
        let shared = Shared { spool, socket, state, heard: Notify::new(), has_work };
        let journal = Self { shared: Arc::new(shared), share: None };
        timer::spawn(&journal.shared, replies);

        let adopt = |slot: Slot| {
            let entry = slot.entry(&journal.shared.spool)?;
            (entry.event == Event::Connect).then(|| (entry, OpenFlow::adopt(&journal, slot)))
        };
        let flows = open.into_iter().filter_map(adopt).collect();
        Ok((journal, flows))
    }

    /// A handle whose entries are charged to a new share of `bytes` at once, and as many each day.
    pub fn with_share(&self, bytes: u64) -> Self {
        Self { shared: Arc::clone(&self.shared), share: Some(Arc::new(Share::new(bytes))) }
    }

    /// Fails if nothing new may begin, since it could not be recorded or is past the share.
    pub fn check(&self) -> Result<(), Reason> {
        if !self.is_available() {
            return Err(Reason::JournalUnavailable);
        }
        if self.is_share_spent() { Err(Reason::JournalShare) } else { Ok(()) }
    }

    /// False while the recorder cannot write, or has fallen too far behind.
    pub fn is_available(&self) -> bool {
        self.shared.lock().is_available()
    }

    /// Whether this handle's sandbox has written all that it may for now.
    pub fn is_share_spent(&self) -> bool {
        self.share.as_ref().is_some_and(|share| share.is_spent(&self.shared.spool))
    }

    /// Whether denials should be folded, so that they do not spend the rest of the share.
    pub fn is_share_half_spent(&self) -> bool {
        self.share.as_ref().is_some_and(|share| share.is_half_spent(&self.shared.spool))
    }

    /// Records something that has happened. If the spool is full, it is counted in a later `gap`.
    pub fn append(&self, entry: &Entry) {
        if self.try_append(entry).is_err() {
            self.write(|state| state.count_lost(entry));
        }
    }

    /// Records something that must not happen if this fails.
    pub fn try_append(&self, entry: &Entry) -> Result<(), Unavailable> {
        let json = encode(entry);
        self.write(|state| state.append(&json, Timestamp::now(), self.share.as_deref()))
    }

    /// Appends an entry now, and resolves once the recorder has written it. While the journal is not
    /// available it appends nothing. An entry whose commit fails later may yet be written.
    pub fn commit(
        &self,
        entry: &Entry,
    ) -> impl Future<Output = Result<(), Unavailable>> + Send + 'static + use<> {
        let appended = if self.is_available() { self.try_append(entry) } else { Err(Unavailable) };
        let flushed = appended.map(|()| self.flush());
        async move { flushed?.await }
    }

    /// Resolves once the recorder has written everything appended before this call.
    pub fn flush(&self) -> impl Future<Output = Result<(), Unavailable>> + Send + 'static + use<> {
        let (shared, position) = (Arc::clone(&self.shared), self.shared.lock().head());
        if shared.spool.tail() < position {
            shared.spool.await_position(position);
            shared.wake_recorder();
        }
        let written = async move {
            loop {
                let heard = pin!(shared.heard.notified());
                if shared.spool.tail() >= position {
                    return Ok(());
                }
                if !shared.spool.is_writable() {
                    return Err(Unavailable);
                }
                heard.await;
            }
        };
        async move { timeout(RECORDER_DEADLINE, written).await.unwrap_or(Err(Unavailable)) }
    }

    /// Slows a sandbox that writes faster than the recorder, long before it could fill the spool for
    /// all. One that has nothing in the backlog does not wait.
    pub async fn keep_pace(&self) {
        let must_wait = || {
            self.share.as_ref().is_some_and(|share| share.is_in_backlog(&self.shared.spool))
                && self.shared.lock().is_behind()
        };
        // The wait is boxed, so that callers do not carry its size.
        while must_wait() && Box::pin(self.flush()).await.is_ok() {}
    }

    /// Tells the recorder that no entry will follow, from any handle.
    pub fn close(&self) {
        self.write(State::close);
        self.shared.shut_down();
    }

    fn write<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        self.shared.write(work)
    }
}

impl Shared {
    /// Runs `work`, and wakes whoever it has given something to do.
    fn write<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let head = state.head();
        let outcome = work(&mut state);
        let (has_appended, needs_timer) = (state.head() != head, state.must_start_timer());
        drop(state);
        if needs_timer {
            self.has_work.notify_one();
        }
        if has_appended && self.spool.take_sleeping() {
            self.wake_recorder();
        }
        outcome
    }

    fn wake_recorder(&self) {
        // If the socket is full, the recorder has wake-ups enough to read.
        let _ = rustix::net::send(&self.socket, &[0], SendFlags::NOSIGNAL);
    }

    fn shut_down(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.shut_down();
    }
}
