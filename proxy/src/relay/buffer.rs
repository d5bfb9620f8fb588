//! What carries bytes from one socket to the other.

use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;

use rustix::net::SendFlags;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::net::TcpStream;

pub(super) const BUFFER_BYTES: usize = 64 << 10;

pub(super) struct Buffer {
    kind: Kind,
    /// How much it was filled with, and how much of that has left.
    filled: usize,
    emptied: usize,
}

enum Kind {
    Pipe { read: OwnedFd, write: OwnedFd },
    Buffer(Box<[u8]>),
}

impl Buffer {
    pub(super) fn is_pipe(&self) -> bool {
        matches!(self.kind, Kind::Pipe { .. })
    }

    pub(super) fn len(&self) -> usize {
        self.filled - self.emptied
    }

    /// What it holds, unless it is a pipe.
    pub(super) fn copied(&self) -> &[u8] {
        match &self.kind {
            Kind::Pipe { .. } => &[],
            Kind::Buffer(bytes) => bytes.get(self.emptied..self.filled).unwrap_or_default(),
        }
    }

    /// How much more it takes, up to `most` in all.
    pub(super) fn room(&self, most: usize) -> usize {
        let size = if self.is_pipe() { PIPE_BYTES } else { BUFFER_BYTES };
        size.min(most).saturating_sub(self.filled)
    }

    /// Reads into its room. If it has any, zero is the end of the stream.
    pub(super) fn fill(&mut self, from: &TcpStream, most: usize) -> io::Result<usize> {
        let room = self.room(most);
        let size = match &mut self.kind {
            Kind::Pipe { write, .. } => splice(from, None, write, None, room, FLAGS)?,
            Kind::Buffer(bytes) => {
                let room = bytes.get_mut(self.filled..self.filled + room).unwrap_or_default();
                rustix::net::recv(from, room, rustix::net::RecvFlags::empty())?.0
            }
        };
        self.filled += size;
        Ok(size)
    }

    /// Sends what `to` takes. With `before_fin`, a buffer's last segment waits for the shutdown.
    pub(super) fn empty(&mut self, to: &TcpStream, before_fin: bool) -> io::Result<()> {
        self.emptied += match &self.kind {
            Kind::Pipe { read, .. } => splice(read, None, to, None, self.len(), FLAGS)?,
            Kind::Buffer(bytes) => {
                let more = if before_fin { SendFlags::MORE } else { SendFlags::empty() };
                let bytes = bytes.get(self.emptied..self.filled).unwrap_or_default();
                rustix::net::send(to, bytes, SendFlags::NOSIGNAL | more)?
            }
        };
        Ok(())
    }
}

/// One thread's empty buffers.
#[derive(Default)]
pub(crate) struct BufferPool {
    pipes: RefCell<Vec<Kind>>,
    buffers: RefCell<Vec<Kind>>,
}

impl BufferPool {
    pub(super) fn buffer(&self) -> Buffer {
        let idle = self.buffers.borrow_mut().pop();
        let kind = idle.unwrap_or_else(|| Kind::Buffer(vec![0; BUFFER_BYTES].into()));
        Buffer { kind, filled: 0, emptied: 0 }
    }

    pub(super) fn pipe(&self) -> Option<Buffer> {
        let kind = self.pipes.borrow_mut().pop().or_else(|| {
            let (read, write) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
            // Past the uid's budget this fails, and the pipe would be slower than copying.
            fcntl_setpipe_size(&write, PIPE_BYTES).ok()?;
            Some(Kind::Pipe { read, write })
        })?;
        Some(Buffer { kind, filled: 0, emptied: 0 })
    }

    pub(super) fn give_back(&self, buffer: Buffer) {
        let mut idle = if buffer.is_pipe() { &self.pipes } else { &self.buffers }.borrow_mut();
        if buffer.len() == 0 && idle.len() < MAX_IDLE {
            idle.push(buffer.kind);
        }
    }
}

const FLAGS: SpliceFlags = SpliceFlags::MOVE.union(SpliceFlags::NONBLOCK);
/// A uid may have 64 MiB of pipes by default: 128 of these.
const PIPE_BYTES: usize = 512 << 10;
/// Of each kind.
const MAX_IDLE: usize = 4;
