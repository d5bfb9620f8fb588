//! A job's latest output, and how it ended.
//!
//! While a client is attached, the job waits for the fastest one, and so no output is lost. Otherwise
//! it never waits, and the oldest output is dropped.

use std::collections::VecDeque;
use std::{io, thread};

use base64::prelude::{BASE64_STANDARD, Engine};
use outgate_api::channel::Sender;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::requests::Reply;
use crate::error::Error;
use crate::exit::Exit;
use crate::mux::Source;

#[derive(Clone, Default)]
pub(super) struct JobLog(watch::Sender<Log>);

/// A client that takes up the output where the last one left off.
pub(super) struct Attached(JobLog);

#[derive(Default)]
struct Log {
    /// Each with the number of its stream.
    chunks: VecDeque<(u8, Vec<u8>)>,
    /// How many chunks came before those.
    dropped: usize,
    /// What `chunks` is charged.
    bytes: usize,
    /// How many chunks some attached client has been sent.
    delivered: usize,
    attached: usize,
    streams: usize,
    closed_streams: usize,
    exit: Option<Exit>,
}

impl JobLog {
    /// Keeps what `source` brings, on a thread.
    pub(super) fn keep(&self, stream: u8, mut source: Source) -> io::Result<()> {
        let (log, runtime) = (self.0.clone(), Handle::current());
        thread::Builder::new().name("job".into()).spawn(move || {
            let mut changes = log.subscribe();
            while let Some(bytes) =
                source.next(std::time::Duration::MAX).filter(|it| !it.is_empty())
            {
                drop(runtime.block_on(changes.wait_for(Log::has_room)));
                log.send_modify(|log| log.push(stream, bytes));
            }
            log.send_modify(|log| log.closed_streams += 1);
        })?;
        self.0.send_modify(|log| log.streams += 1);
        Ok(())
    }

    /// Adds a line of our own.
    pub(super) fn say(&self, stream: u8, line: String) {
        self.0.send_modify(|log| log.push(stream, line.into_bytes()));
    }

    pub(super) fn end(&self, exit: Exit) {
        self.0.send_modify(|log| log.exit = Some(exit));
    }

    pub(super) fn exit(&self) -> Option<Exit> {
        self.0.borrow().exit
    }

    pub(super) async fn ended(&self) {
        let _ = self.0.subscribe().wait_for(|log| log.exit.is_some()).await;
    }

    pub(super) fn attach(&self) -> Attached {
        self.0.send_modify(|log| log.attached += 1);
        Attached(self.clone())
    }

    /// Sends the output that is kept and all that follows, and returns how the job ended.
    pub(super) async fn follow(&self, to: &mut Sender<Reply>) -> Result<Exit, Error> {
        self.send_from(0, to, |_, stream, bytes| Reply::Output(stream, bytes.into())).await
    }

    /// `wrap` is given the number of chunks that will then have been sent.
    async fn send_from(
        &self,
        mut next: usize,
        to: &mut Sender<Reply>,
        wrap: impl Fn(usize, u8, &[u8]) -> Reply,
    ) -> Result<Exit, Error> {
        let mut changes = self.0.subscribe();
        loop {
            let is_ready =
                |log: &Log| next < log.dropped + log.chunks.len() || log.outcome().is_some();
            let _ = changes.wait_for(is_ready).await;
            let found = {
                let log = changes.borrow();
                match next.checked_sub(log.dropped).map(|index| log.chunks.get(index)) {
                    None => Err(log.dropped),
                    Some(Some(chunk)) => Ok(chunk.clone()),
                    Some(None) => {
                        return log
                            .outcome()
                            .ok_or(Error::Reported("the job was forgotten".into()));
                    }
                }
            };
            let reply;
            (next, reply) = match found {
                Ok((stream, bytes)) => (next + 1, wrap(next + 1, stream, &bytes)),
                Err(oldest) => (oldest, Reply::Skipped),
            };
            to.send(&reply, &[]).await.map_err(|error| Error::Reported(error.to_string()))?;
        }
    }
}

impl Attached {
    /// Like [`JobLog::follow`], from the first output that no attached client has had.
    pub(super) async fn follow(self, to: &mut Sender<Reply>) -> Result<Exit, Error> {
        let JobLog(log) = &self.0;
        let deliver = |count: usize, stream, bytes: &[u8]| {
            log.send_modify(|log| log.delivered = log.delivered.max(count));
            Reply::Data(stream, BASE64_STANDARD.encode(bytes))
        };
        let first = log.borrow().delivered;
        self.0.send_from(first, to, deliver).await
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        self.0.0.send_modify(|log| log.attached -= 1);
    }
}

impl Log {
    fn push(&mut self, stream: u8, bytes: Vec<u8>) {
        self.bytes += charge(&bytes);
        self.chunks.push_back((stream, bytes));
        while self.bytes > MAX_LOG_BYTES
            && let Some((_, oldest)) = self.chunks.pop_front()
        {
            self.bytes -= charge(&oldest);
            self.dropped += 1;
        }
    }

    fn has_room(&self) -> bool {
        let waiting = self.chunks.iter().skip(self.delivered.saturating_sub(self.dropped));
        self.attached == 0
            || waiting.map(|(_, bytes)| charge(bytes)).sum::<usize>() < MAX_WAITING_BYTES
    }

    /// How the job ended, once all of its output is here.
    fn outcome(&self) -> Option<Exit> {
        self.exit.filter(|_| self.closed_streams >= self.streams)
    }
}

fn charge(chunk: &[u8]) -> usize {
    chunk.len() + CHUNK_OVERHEAD
}

/// Of each job's latest output.
const MAX_LOG_BYTES: usize = 1 << 20;
/// With a chunk from each stream, and our own lines, it stays below that.
const MAX_WAITING_BYTES: usize = 256 << 10;
/// What a chunk takes beside its bytes.
const CHUNK_OVERHEAD: usize = 64;
