//! The commands that run without a client, and the latest output of each.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;
use std::{io, thread};

use jiff::Timestamp;
use outgate_api::channel::Sender;
use outgate_guest::protocol::{Launch, Order};
use tokio::sync::watch;

use super::requests::{Job, Reply};
use crate::error::Error;
use crate::exit::Exit;
use crate::mux::Source;

/// By id.
#[derive(Default)]
pub(super) struct Jobs(RefCell<BTreeMap<u64, Entry>>);

struct Entry {
    job: Job,
    log: watch::Sender<Log>,
    order: Box<dyn Fn(Order)>,
    was_killed: Cell<bool>,
}

#[derive(Default)]
struct Log {
    /// Each with the number of its stream.
    chunks: VecDeque<(u8, Vec<u8>)>,
    /// How many chunks came before those.
    dropped: usize,
    /// What `chunks` is charged.
    bytes: usize,
    open_streams: usize,
    exit: Option<Exit>,
}

impl Jobs {
    /// Refuses another job if too many are running.
    pub(super) fn check_room(&self) -> Result<(), String> {
        let running = self.0.borrow().values().filter(|it| it.job.exit_status.is_none()).count();
        let full =
            || format!("{running} jobs are running, which is the most; `outgate kill` ends one");
        if running < MAX_JOBS { Ok(()) } else { Err(full()) }
    }

    /// Lists a command that has started, and keeps what its `outputs` bring.
    pub(super) fn add(
        &self,
        id: u64,
        launch: &Launch,
        outputs: [(u8, Source); 2],
        order: impl Fn(Order) + 'static,
    ) -> io::Result<()> {
        let log = watch::Sender::new(Log { open_streams: outputs.len(), ..Log::default() });
        for (stream, mut source) in outputs {
            let log = log.clone();
            thread::Builder::new().name("job".into()).spawn(move || {
                while let Some(bytes) = source.next(Duration::MAX).filter(|it| !it.is_empty()) {
                    log.send_modify(|log| log.push(stream, bytes));
                }
                log.send_modify(|log| log.open_streams -= 1);
            })?;
        }
        let word = |word: &std::ffi::OsString| {
            word.to_string_lossy().chars().take(MAX_WORD_CHARS).collect()
        };
        let command = launch.command.iter().take(MAX_WORDS).map(word).collect();
        let job = Job { id, command, started: Timestamp::now(), exit_status: None };
        self.0
            .borrow_mut()
            .insert(id, Entry { job, log, order: Box::new(order), was_killed: false.into() });
        Ok(())
    }

    /// Notes a job's end, and forgets the oldest of those that have ended.
    pub(super) fn end(&self, id: u64, exit: Exit) {
        let mut all = self.0.borrow_mut();
        if let Some(entry) = all.get_mut(&id) {
            entry.job.exit_status = Some(exit.status());
            entry.log.send_modify(|log| log.exit = Some(exit));
        }
        let ended = all.values().rev().filter(|it| it.job.exit_status.is_some() && it.job.id != id);
        let forgotten = Vec::from_iter(ended.skip(MAX_JOBS - 1).map(|it| it.job.id));
        all.retain(|id, _| !forgotten.contains(id));
    }

    pub(super) fn list(&self) -> Vec<Job> {
        self.0.borrow().values().map(|entry| entry.job.clone()).collect()
    }

    /// Sends a signal to a job's process group. With none, it kills the job and waits for its end.
    pub(super) async fn kill(&self, id: u64, signal: Option<u8>) -> Result<(), Error> {
        let order =
            signal.map_or(Order::KILL, |it| Order::Signal(it | outgate_guest::protocol::TO_GROUP));
        if let Some(status) = self.with(id, |entry| entry.job.exit_status)? {
            return Err(Error::Invalid(format!(
                "job {id} has already ended, with status {status}"
            )));
        }
        let mut log = self.with(id, |entry| {
            (entry.order)(order);
            entry.was_killed.update(|before| before || order == Order::KILL);
            entry.log.subscribe()
        })?;
        if signal.is_none() {
            let _ = log.wait_for(|log| log.exit.is_some()).await;
        }
        Ok(())
    }

    pub(super) fn was_killed(&self, id: u64) -> bool {
        self.with(id, |entry| entry.was_killed.get()).unwrap_or_default()
    }

    /// Sends the output that is kept and all that follows, and returns how the job ended.
    pub(super) async fn follow(&self, id: u64, to: &mut Sender<Reply>) -> Result<Exit, Error> {
        let (mut log, mut next) = (self.with(id, |entry| entry.log.subscribe())?, 0);
        let lost = || Error::Reported("the job was forgotten".into());
        loop {
            let found = log.wait_for(|log| log.at(next).is_some()).await.map_err(|_| lost())?;
            let (reply, after) = found.at(next).ok_or_else(lost)?;
            drop(found);
            if let Reply::Ended(exit) = reply {
                return Ok(exit);
            }
            to.send(&reply, &[]).await.map_err(|error| Error::Reported(error.to_string()))?;
            next = after;
        }
    }

    fn with<T>(&self, id: u64, read: impl FnOnce(&Entry) -> T) -> Result<T, Error> {
        let missing = || Error::Invalid(format!("there is no job {id}; `outgate jobs` lists them"));
        self.0.borrow().get(&id).map(read).ok_or_else(missing)
    }
}

impl Log {
    fn push(&mut self, stream: u8, bytes: Vec<u8>) {
        self.bytes += bytes.len() + CHUNK_OVERHEAD;
        self.chunks.push_back((stream, bytes));
        while self.bytes > MAX_LOG_BYTES
            && let Some((_, oldest)) = self.chunks.pop_front()
        {
            self.bytes -= oldest.len() + CHUNK_OVERHEAD;
            self.dropped += 1;
        }
    }

    /// What there is for a reader that wants the chunk with this number, and the number after that.
    fn at(&self, number: usize) -> Option<(Reply, usize)> {
        let Some(index) = number.checked_sub(self.dropped) else {
            return Some((Reply::Skipped, self.dropped));
        };
        match self.chunks.get(index) {
            Some((stream, bytes)) => Some((Reply::Output(*stream, bytes.clone()), number + 1)),
            None => {
                self.exit.filter(|_| self.open_streams == 0).map(|it| (Reply::Ended(it), number))
            }
        }
    }
}

/// This many may run at once, and as many are remembered after their end.
const MAX_JOBS: usize = 64;
/// Of each job's latest output.
const MAX_LOG_BYTES: usize = 1 << 20;
/// What a chunk takes beside its bytes.
const CHUNK_OVERHEAD: usize = 64;
/// How much of a command is kept for the list.
const MAX_WORDS: usize = 32;
const MAX_WORD_CHARS: usize = 256;
