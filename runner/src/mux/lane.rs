//! The two ends of a lane, which behave like those of a pipe.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::time::Duration;

use super::{Channel, Lane};
use crate::protocol::{CHUNK, Header, Kind, STDIN, WINDOW, number};

impl Channel {
    pub(crate) fn sink(&self, lane: u8) -> Sink {
        Sink(End { channel: self.clone(), lane })
    }

    pub(crate) fn source(&self, lane: u8) -> Source {
        if lane == STDIN {
            self.queue(Kind::Credit, lane, &number(WINDOW));
        }
        Source { end: End { channel: self.clone(), lane }, rest: VecDeque::new(), taken: 0 }
    }
}

/// Our end of a lane. Dropping it tells the other.
struct End {
    channel: Channel,
    lane: u8,
}

impl End {
    fn write(&self, kind: Kind, body: &[u8]) -> io::Result<()> {
        let header = Header { channel: self.channel.id, kind, lane: self.lane, length: body.len() };
        self.channel.link.shared.write(&header.encode(), body)
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.channel.queue(Kind::End, self.lane, &[]);
    }
}

/// The writing end of a lane. It blocks for credit, and fails as a pipe does.
pub(crate) struct Sink(End);

impl Sink {
    /// Waits until a write would not, and tells whether the reader is still there.
    pub(crate) fn is_wanted(&self) -> bool {
        self.reserve(0).is_some()
    }

    fn reserve(&self, wanted: usize) -> Option<usize> {
        let reserve = |lane: &mut Lane| {
            let length = wanted.min(lane.credit).min(CHUNK);
            let answer = (lane.ended || lane.credit > 0).then_some((!lane.ended).then_some(length));
            lane.credit -= length;
            answer
        };
        self.0.channel.inbox.wait(self.0.lane, Duration::MAX, reserve).flatten()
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

/// The reading end of a lane. It blocks.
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
        let chunk = self.end.channel.inbox.wait(self.end.lane, patience, |lane| {
            let chunk = lane.chunks.pop_front().or_else(|| lane.ended.then(Vec::new))?;
            lane.queued -= chunk.len();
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
