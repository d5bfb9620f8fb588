//! Many channels over one stream, for either end of it.
//!
//! The other end is hostile. One thread reads whatever it sends into queues that have bounds, and
//! hangs up on a frame that breaks them. Only [`Sink`] and [`Source`] ever wait for it.

#![warn(clippy::indexing_slicing)]

#[cfg(feature = "fuzz")]
pub mod fuzz;
mod stdio;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::io::{self, IoSlice, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::thread;
use std::time::Duration;

use outgate_common::sync::lock;
use outgate_guest::protocol::{Header, Kind, OVERDRAFT, WINDOW, frame, take_number};
use tokio::sync::{mpsc, watch};

pub(crate) use self::stdio::{Sink, Source};

/// One end of a stream. It closes when this, its clones and its channels are all dropped.
#[derive(Clone)]
pub(crate) struct Connection {
    shared: Arc<Shared>,
    /// Small frames, which a thread writes so that their senders never wait.
    queue: mpsc::UnboundedSender<Vec<u8>>,
}

struct Shared {
    stream: UnixStream,
    /// Held while a frame is written.
    turn: Mutex<()>,
    /// The number of the next channel, and the open ones.
    channels: Mutex<(u32, HashMap<u32, Weak<Inbox>>)>,
    closed: watch::Sender<bool>,
}

/// The frames of a channel that belong to no stdio stream. It ends when the stream does.
pub(crate) type Messages = mpsc::Receiver<(Kind, Vec<u8>)>;

impl Connection {
    /// Gives channel 0, which is open before the first frame is read. No body may exceed `largest`.
    pub(crate) fn open(stream: UnixStream, largest: usize) -> io::Result<(Channel, Messages)> {
        stream.set_nonblocking(false)?;
        let (turn, channels, closed) = Default::default();
        let shared = Arc::new(Shared { stream, turn, channels, closed });
        let (queue, mut queued) = mpsc::unbounded_channel::<Vec<u8>>();
        let (reader, writer) = (shared.clone(), shared.clone());
        let first = Self { shared, queue }.channel();
        thread::Builder::new().name("mux-out".into()).spawn(move || {
            while queued.blocking_recv().is_some_and(|it| writer.write(&it, &[]).is_ok()) {}
            let _ = writer.stream.shutdown(Shutdown::Write);
        })?;
        thread::Builder::new().name("mux-in".into()).spawn(move || {
            while reader.receive(largest).is_some() {}
            reader.close();
        })?;
        Ok(first)
    }

    pub(crate) fn channel(&self) -> (Channel, Messages) {
        let (sender, messages) = mpsc::channel(MAX_MESSAGES);
        let streams =
            [0, WINDOW, WINDOW].map(|credit| StreamState { credit, ..StreamState::default() });
        let state = Mutex::new(State { streams, messages: Some(sender) });
        let inbox = Arc::new(Inbox { state, changed: Default::default() });
        let (next, open) = &mut *lock(&self.shared.channels);
        let id = std::mem::replace(next, next.wrapping_add(1));
        open.retain(|_, inbox| inbox.strong_count() > 0);
        open.insert(id, Arc::downgrade(&inbox));
        if *self.shared.closed.borrow() {
            inbox.close();
        }
        (Channel { id, connection: self.clone(), inbox }, messages)
    }

    /// Closes the stream now, and wakes all who wait on it.
    pub(crate) fn hang_up(&self) {
        self.shared.close();
    }

    pub(crate) fn is_closed(&self) -> bool {
        *self.shared.closed.borrow()
    }

    pub(crate) async fn closed(&self) {
        let _ = self.shared.closed.subscribe().wait_for(|closed| *closed).await;
    }
}

impl Shared {
    fn write(&self, head: &[u8], body: &[u8]) -> io::Result<()> {
        let _turn = lock(&self.turn);
        let mut parts = &mut [IoSlice::new(head), IoSlice::new(body)][..];
        while !parts.is_empty() {
            match (&self.stream).write_vectored(parts) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                written => IoSlice::advance_slices(&mut parts, written?),
            }
        }
        Ok(())
    }

    /// Files one frame. Gives nothing if the stream has ended or the frame is out of bounds.
    fn receive(&self, largest: usize) -> Option<()> {
        let mut header = [0; Header::SIZE];
        (&self.stream).read_exact(&mut header).ok()?;
        let header = Header::decode(header).filter(|header| header.length <= largest)?;
        let mut body = vec![0; header.length];
        (&self.stream).read_exact(&mut body).ok()?;
        let inbox = lock(&self.channels).1.get(&header.channel).and_then(Weak::upgrade);
        inbox.map_or(Some(()), |inbox| inbox.file(header, body))
    }

    fn close(&self) {
        let _ = self.stream.shutdown(Shutdown::Both);
        self.closed.send_replace(true);
        lock(&self.channels).1.values().filter_map(Weak::upgrade).for_each(|it| it.close());
    }
}

/// What has arrived for one channel.
struct Inbox {
    state: Mutex<State>,
    changed: [Condvar; 3],
}

struct State {
    streams: [StreamState; 3],
    messages: Option<mpsc::Sender<(Kind, Vec<u8>)>>,
}

#[derive(Default)]
struct StreamState {
    chunks: VecDeque<Vec<u8>>,
    /// The bytes in `chunks`.
    queued: usize,
    credit: usize,
    /// Whether the other end has closed.
    ended: bool,
}

impl Inbox {
    fn file(&self, header: Header, body: Vec<u8>) -> Option<()> {
        let mut state = lock(&self.state);
        let stdio = state.streams.get_mut(usize::from(header.stdio))?;
        match header.kind {
            Kind::Data if stdio.queued + body.len() > WINDOW + OVERDRAFT => return None,
            Kind::Data if body.is_empty() => {}
            Kind::Data => {
                stdio.queued += body.len();
                match stdio.chunks.back_mut() {
                    Some(last) if last.len() + body.len() <= SMALL => last.extend(body),
                    _ => stdio.chunks.push_back(body),
                }
            }
            Kind::Credit => stdio.credit = stdio.credit.saturating_add(take_number(&mut &*body)?),
            Kind::End => stdio.ended = true,
            kind @ (Kind::Ready
            | Kind::Confine
            | Kind::Launch
            | Kind::LaunchStep
            | Kind::Order
            | Kind::Report
            | Kind::Started
            | Kind::Capabilities) => {
                // Only a flood of signals fills the queue, and the kernel merges those too.
                let _ = state.messages.as_ref()?.try_send((kind, body));
            }
        }
        drop(state);
        self.changed.get(usize::from(header.stdio)).map(Condvar::notify_all)
    }

    fn close(&self) {
        let mut state = lock(&self.state);
        state.messages = None;
        state.streams.iter_mut().for_each(|stdio| stdio.ended = true);
        self.changed.iter().for_each(Condvar::notify_all);
    }

    /// Waits until `take` finds something in a stdio stream, for at most `patience`.
    fn wait<T>(
        &self,
        stdio: u8,
        patience: Duration,
        mut take: impl FnMut(&mut StreamState) -> Option<T>,
    ) -> Option<T> {
        let (stdio, mut taken) = (usize::from(stdio), None);
        let is_missing = |state: &mut State| {
            taken = state.streams.get_mut(stdio).and_then(&mut take);
            taken.is_none()
        };
        drop(self.changed.get(stdio)?.wait_timeout_while(lock(&self.state), patience, is_missing));
        taken
    }
}

/// One command's share of a [`Connection`].
#[derive(Clone)]
pub(crate) struct Channel {
    id: u32,
    pub(crate) connection: Connection,
    inbox: Arc<Inbox>,
}

impl Channel {
    /// Queues a message. If the stream has closed, [`Messages`] tells.
    pub(crate) fn send(&self, kind: Kind, body: &[u8]) {
        self.queue(kind, 0, body);
    }

    fn queue(&self, kind: Kind, stdio: u8, body: &[u8]) {
        let _ = self.connection.queue.send(frame(self.id, kind, stdio, body));
    }
}

/// A channel has one launch, one report, and signals.
const MAX_MESSAGES: usize = 32;
/// Chunks up to this size are merged, so that a queue of single bytes costs no more than its bytes.
const SMALL: usize = 4096;
