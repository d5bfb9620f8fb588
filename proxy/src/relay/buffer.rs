//! The pipes and memory buffers that carry bytes from one socket to the other.

use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;

use rustix::net::SendFlags;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::net::TcpStream;

const BUFFER_BYTES: usize = 64 << 10;

pub(super) struct RelayBuffer {
    kind: Storage,
    /// How many bytes were put in, and how many of those have been sent.
    filled: usize,
    emptied: usize,
}

enum Storage {
    Pipe { read: OwnedFd, write: OwnedFd },
    Memory(Box<[u8]>),
}

impl RelayBuffer {
    pub(super) fn memory() -> Self {
        let idle = IDLE_MEMORY.with_borrow_mut(Vec::pop);
        let kind = idle.unwrap_or_else(|| Storage::Memory(vec![0; BUFFER_BYTES].into()));
        Self { kind, filled: 0, emptied: 0 }
    }

    pub(super) fn pipe() -> Option<Self> {
        let kind = IDLE_PIPES.with_borrow_mut(Vec::pop).or_else(|| {
            let (read, write) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
            // This fails past the uid's budget, and a small pipe would be slower than copying.
            fcntl_setpipe_size(&write, PIPE_BYTES).ok()?;
            Some(Storage::Pipe { read, write })
        })?;
        Some(Self { kind, filled: 0, emptied: 0 })
    }

    pub(super) fn is_pipe(&self) -> bool {
        matches!(self.kind, Storage::Pipe { .. })
    }

    pub(super) fn len(&self) -> usize {
        self.filled - self.emptied
    }

    /// Returns the bytes in a memory buffer. A pipe's bytes cannot be seen.
    pub(super) fn copied(&self) -> &[u8] {
        match &self.kind {
            Storage::Pipe { .. } => &[],
            Storage::Memory(bytes) => bytes.get(self.emptied..self.filled).unwrap_or_default(),
        }
    }

    /// Returns how many more bytes fit, if it may hold `most` in all.
    pub(super) fn room(&self, most: usize) -> usize {
        let size = if self.is_pipe() { PIPE_BYTES } else { BUFFER_BYTES };
        size.min(most).saturating_sub(self.filled)
    }

    /// Reads into the free space. If there was any, a result of zero is the end of the stream.
    pub(super) fn fill(&mut self, from: &TcpStream, most: usize) -> io::Result<usize> {
        let room = self.room(most);
        let size = match &mut self.kind {
            Storage::Pipe { write, .. } => splice(from, None, write, None, room, FLAGS)?,
            Storage::Memory(bytes) => {
                let room = bytes.get_mut(self.filled..self.filled + room).unwrap_or_default();
                rustix::net::recv(from, room, rustix::net::RecvFlags::empty())?.0
            }
        };
        self.filled += size;
        Ok(size)
    }

    /// Sends what `to` takes, and returns how much that was. With `before_fin`, a buffer's last
    /// segment waits for the shutdown.
    pub(super) fn empty(&mut self, to: &TcpStream, before_fin: bool) -> io::Result<usize> {
        let size = match &self.kind {
            Storage::Pipe { read, .. } => splice(read, None, to, None, self.len(), FLAGS)?,
            Storage::Memory(bytes) => {
                let more = if before_fin { SendFlags::MORE } else { SendFlags::empty() };
                let bytes = bytes.get(self.emptied..self.filled).unwrap_or_default();
                rustix::net::send(to, bytes, SendFlags::NOSIGNAL | more)?
            }
        };
        self.emptied += size;
        Ok(size)
    }

    /// Returns the buffer to the thread's pool, if it is empty and the pool has room.
    pub(super) fn release(self) {
        let pool = if self.is_pipe() { &IDLE_PIPES } else { &IDLE_MEMORY };
        pool.with_borrow_mut(|idle| {
            if self.len() == 0 && idle.len() < MAX_IDLE {
                idle.push(self.kind);
            }
        });
    }
}

thread_local! {
    static IDLE_PIPES: RefCell<Vec<Storage>> = const { RefCell::new(Vec::new()) };
    static IDLE_MEMORY: RefCell<Vec<Storage>> = const { RefCell::new(Vec::new()) };
}

const FLAGS: SpliceFlags = SpliceFlags::MOVE.union(SpliceFlags::NONBLOCK);
/// A uid may have 64 MiB of pipes by default, which is 128 of this size.
const PIPE_BYTES: usize = 512 << 10;
/// A thread keeps this many idle pipes, and as many memory buffers.
const MAX_IDLE: usize = 4;
