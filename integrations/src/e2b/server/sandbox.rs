//! One sandbox, and what is asked of its shim.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::stream::{BoxStream, Peekable};
use jiff::Timestamp;
use outgate_api::client::NO_DAEMON;
use outgate_common::sync::lock;
use outgate_runner::requests::{MAX_REQUEST_BYTES, Reply, Request, Usage};
use outgate_runner::{Call, Status};
use subtle::ConstantTimeEq;
use tokio::sync::Semaphore;

use super::broker::BrokerClient;
use super::note::Note;
use super::usage::History;
use crate::e2b::messages::Task;
use crate::e2b::problem::{Kind, Problem};

pub(super) struct Sandbox {
    pub(super) id: String,
    broker: BrokerClient,
    note: Mutex<Arc<Note>>,
    /// Held while it is paused, resumed or otherwise changed.
    pub(super) changing: tokio::sync::Mutex<()>,
    /// Held while the interpreter's default context is started.
    pub(super) interpreter: Arc<tokio::sync::Mutex<()>>,
    pub(super) history: Mutex<History>,
    /// The changes that wait for a client which polls, by the id of its watcher.
    pub(super) watchers: Mutex<HashMap<String, Watcher>>,
    /// Anyone may open a public port, and must leave the shim calls for commands.
    pub(super) previews: Arc<Semaphore>,
    /// Every request asks for the status first, so a burst of them waits here and not in the shim.
    turns: Semaphore,
}

type Watcher = Peekable<BoxStream<'static, Result<serde_json::Value, Problem>>>;

impl Sandbox {
    pub(super) fn new(id: String, note: Note, broker: BrokerClient) -> Self {
        Self {
            id,
            broker,
            note: Arc::new(note).into(),
            changing: Default::default(),
            interpreter: Default::default(),
            history: Mutex::default(),
            watchers: Mutex::default(),
            previews: Semaphore::new(MAX_PREVIEWS).into(),
            turns: Semaphore::new(8),
        }
    }

    pub(super) fn note(&self) -> Arc<Note> {
        Arc::clone(&lock(&self.note))
    }

    pub(super) async fn set_note(&self, note: Note) -> Result<(), Problem> {
        self.ask(&Request::SetNote(note.write())).await?;
        *lock(&self.note) = note.into();
        Ok(())
    }

    pub(super) async fn call(&self, request: &Request) -> Result<Call, Problem> {
        if serde_json::to_vec(request).map_or(0, |bytes| bytes.len()) > MAX_REQUEST_BYTES {
            return Err(
                Kind::TooLarge.because("the request is larger than the 2 MiB that a sandbox takes")
            );
        }
        self.broker.call(&self.note().key, &self.id, request, &[]).await
    }

    /// A TCP connection to one of its ports, through the gateway.
    pub(super) async fn dial(&self, port: u16) -> Result<OwnedFd, Problem> {
        let pair = self.broker.ask(&Task::SocketPair).await?.1;
        let [theirs, ours] = <[_; 2]>::try_from(pair).map_err(|_| unexpected())?;
        let (key, dial) = (&self.note().key, &Request::Dial(port));
        let mut call = self.broker.call(key, &self.id, dial, &[theirs.as_fd()]).await?;
        hear(&mut call).await.map(|_| ours).map_err(|it| Kind::Unreachable.because(it.1))
    }

    pub(super) async fn ask(&self, request: &Request) -> Result<Reply, Problem> {
        Ok(hear(&mut self.call(request).await?).await?.0)
    }

    pub(super) async fn status(&self) -> Result<Status, Problem> {
        let _turn = self.turns.acquire().await;
        match self.ask(&Request::Status).await? {
            Reply::Status(status) => Ok(status),
            _ => Err(unexpected()),
        }
    }

    /// Has it end, or pause if it was made so, this many seconds from now.
    pub(super) async fn set_timeout(&self, seconds: u64) -> Result<(), Problem> {
        let note = self.note();
        let then = note.auto_pause.then(|| note.paused_lifetime());
        self.ask(&Request::Expire(Duration::from_secs(seconds), then)).await.map(drop)
    }

    /// Has it end when it has been paused for as long as it is kept.
    pub(super) async fn retain(&self) -> Result<(), Problem> {
        self.ask(&Request::Expire(self.note().paused_lifetime(), None)).await.map(drop)
    }

    /// Has it run for at least this many seconds from now, and tells whether it was paused.
    pub(super) async fn resume(&self, seconds: u64) -> Result<bool, Problem> {
        let _turn = self.changing.lock().await;
        let Status { paused, paused_by_command, expires, .. } = self.status().await?;
        if paused_by_command {
            let why = "the operator has paused the sandbox, and only `outgate resume` ends that";
            return Err(Kind::Conflict.because(why));
        } else if paused {
            self.ask(&Request::Resume).await?;
        }
        let left = expires.map(|it| it.duration_since(Timestamp::now()).unsigned_abs());
        if paused || left.is_some_and(|left| left.as_secs() < seconds) {
            self.set_timeout(seconds).await?;
        }
        Ok(paused)
    }

    /// Fails unless it runs, or is one that resumes when it is used.
    pub(super) async fn wake(&self) -> Result<(), Problem> {
        match (self.status().await?.paused, self.note()) {
            (false, _) => Ok(()),
            (true, note) if note.auto_resume => {
                self.resume(note.timeout.max(USUAL_TIMEOUT)).await.map(drop)
            }
            (true, _) => Err(Problem::gone()),
        }
    }

    pub(super) async fn usage(&self) -> Result<Usage, Problem> {
        match self.ask(&Request::Usage).await? {
            Reply::Usage(usage) => Ok(usage),
            _ => Err(unexpected()),
        }
    }

    pub(super) async fn sample(&self) -> Result<(), Problem> {
        let usage = self.usage().await?;
        lock(&self.history).add(usage, Timestamp::now(), self.note().started);
        Ok(())
    }
}

/// The next reply, with its socket.
pub(super) async fn hear(call: &mut Call) -> Result<(Reply, Option<OwnedFd>), Problem> {
    match call.next().await.ok_or_else(Problem::gone)? {
        (Reply::Refused(why), _) if why.contains(NO_DAEMON) => Err(Kind::Busy.because(why)),
        (Reply::Refused(why), _) => Err(Kind::Invalid.because(why)),
        (Reply::NoProcess, _) => Err(Kind::NotFound.because("there is no such process")),
        reply => Ok(reply),
    }
}

pub(super) fn unexpected() -> Problem {
    Kind::Failed.because("the sandbox gave an answer to another question")
}

/// Takes the same time wherever the two differ.
pub(super) fn is_same(given: &[u8], secret: &str) -> bool {
    given.ct_eq(secret.as_bytes()).into()
}

/// In seconds.
pub(super) const USUAL_TIMEOUT: u64 = 300;
/// Requests and WebSockets at once, to all ports of one sandbox.
pub(super) const MAX_PREVIEWS: usize = 96;
