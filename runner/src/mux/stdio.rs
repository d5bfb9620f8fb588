//! The two ends of a stdio stream, which behave like those of a pipe.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::time::Duration;

use outgate_guest::protocol::{CHUNK, Header, Kind, STDIN, WINDOW, number};

use super::{Channel, StreamState};

impl Channel {
    pub(crate) fn sink(&self, stdio: u8) -> Sink {
        Sink(End { channel: self.clone(), stdio })
    }

    pub(crate) fn source(&self, stdio: u8) -> Source {
        if stdio == STDIN {
            self.queue(Kind::Credit, stdio, &number(WINDOW));
        }
        Source { end: End { channel: self.clone(), stdio }, rest: VecDeque::new(), taken: 0 }
    }
}

/// Our end of a stdio stream. Dropping it tells the other.
struct End {
    channel: Channel,
    stdio: u8,
}

impl End {
    fn write(&self, kind: Kind, body: &[u8]) -> io::Result<()> {
        let header =
            Header { channel: self.channel.id, kind, stdio: self.stdio, length: body.len() };
        self.channel.connection.shared.write(&header.encode(), body)
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.channel.queue(Kind::End, self.stdio, &[]);
    }
}

/// The writing end of a stdio stream. It blocks for credit, and fails as a pipe does.
pub(crate) struct Sink(End);

impl Sink {
    /// Waits until a write would not, and tells whether the reader is still there.
    pub(crate) fn is_wanted(&self) -> bool {
        self.reserve(0).is_some()
    }

    /// Waits until the reader gives credit or leaves, and tells whether it gave any. An init does so
    /// for the stdin of a command that has started.
    pub(crate) fn is_offered(&self) -> bool {
        let offered = |it: &mut StreamState| (it.ended || it.credit > 0).then_some(it.credit > 0);
        self.0.channel.inbox.wait(self.0.stdio, Duration::MAX, offered).unwrap_or_default()
    }

    fn reserve(&self, wanted: usize) -> Option<usize> {
        let reserve = |stdio: &mut StreamState| {
            let length = wanted.min(stdio.credit).min(CHUNK);
            let answer =
                (stdio.ended || stdio.credit > 0).then_some((!stdio.ended).then_some(length));
            stdio.credit -= length;
            answer
        };
        self.0.channel.inbox.wait(self.0.stdio, Duration::MAX, reserve).flatten()
    }
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let part = self.reserve(bytes.len()).and_then(|length| bytes.get(..length));
        let part = part.ok_or(io::ErrorKind::BrokenPipe)?;
        self.0.write(Kind::Data, part).map(|()| part.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The reading end of a stdio stream. It blocks.
pub(crate) struct Source {
    end: End,
    /// What `read` has left of a chunk.
    rest: VecDeque<u8>,
    /// What has been taken since the last credit.
    taken: usize,
}

impl Source {
    /// The next bytes, which are empty at the end, or nothing if none came within `patience`.
    pub(crate) fn next(&mut self, patience: Duration) -> Option<Vec<u8>> {
        if self.taken >= CHUNK {
            // What has arrived can be read even if the stream has closed.
            let _ = self.end.write(Kind::Credit, &number(std::mem::take(&mut self.taken)));
        }
        let chunk = self.end.channel.inbox.wait(self.end.stdio, patience, |stdio| {
            let chunk = stdio.chunks.pop_front().or_else(|| stdio.ended.then(Vec::new))?;
            stdio.queued -= chunk.len();
            Some(chunk)
        })?;
        self.taken += chunk.len();
        Some(chunk)
    }
}

impl Read for Source {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.rest.is_empty() {
            self.rest = self.next(Duration::MAX).unwrap_or_default().into();
        }
        self.rest.read(buffer)
    }
}
