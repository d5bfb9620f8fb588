//! The socket to one recorder.

use std::io;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::task::{Context, Poll};

use rustix::io::Errno;
use rustix::net::SendFlags;
use tokio::io::{AsyncRead, ReadBuf};
use tokio::net::unix::pipe;

use super::backlog::Backlog;
use crate::recorder::Receipt;

#[derive(Debug)]
pub(super) struct RecorderSocket {
    /// As a pipe's end it is watched for reading alone. Watching for room too would wake us each
    /// time the recorder reads.
    socket: pipe::Receiver,
    inbox: ReceiptBuffer,
}

impl RecorderSocket {
    pub(super) fn new(socket: OwnedFd, backlog: &mut Backlog) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        backlog.mark_all_unsent();
        let inbox = ReceiptBuffer {
            bytes: [0; _],
            filled: 0,
            base: backlog.acknowledged(),
            writable: true,
            awaited: false,
        };
        Ok(Self { socket: pipe::Receiver::from_owned_fd_unchecked(socket)?, inbox })
    }

    /// Applies the receipts that have come.
    pub(super) fn receive(
        &mut self,
        context: &mut Context<'_>,
        backlog: &mut Backlog,
    ) -> io::Result<()> {
        loop {
            let mut room = ReadBuf::new(self.inbox.room());
            let Poll::Ready(read) = Pin::new(&mut self.socket).poll_read(context, &mut room) else {
                return Ok(());
            };
            let bytes = read.map(|()| room.filled().len())?;
            self.inbox.take(bytes, backlog)?;
        }
    }

    /// Sends what the socket takes, unless a batch is under way.
    pub(super) fn send(&mut self, backlog: &mut Backlog) -> io::Result<()> {
        if self.is_free() && !backlog.unsent().is_empty() {
            match rustix::net::send(&self.socket, backlog.unsent(), SendFlags::NOSIGNAL) {
                Ok(bytes) => backlog.mark_sent(bytes),
                // A dead recorder's last receipts are still to be read, and then its end.
                Err(Errno::AGAIN | Errno::PIPE) => {}
                Err(error) => return Err(error.into()),
            }
            self.inbox.awaited = true;
        }
        Ok(())
    }

    pub(super) fn is_free(&self) -> bool {
        !self.inbox.awaited
    }

    /// Takes the last receipts, so that what they cover is not recorded twice.
    pub(super) fn close(mut self, backlog: &mut Backlog) {
        while let Ok(bytes) = rustix::io::read(&self.socket, self.inbox.room())
            && self.inbox.take(bytes, backlog).is_ok()
        {}
    }

    pub(super) fn writable(&self) -> bool {
        self.inbox.writable
    }
}

#[derive(Debug)]
struct ReceiptBuffer {
    bytes: [u8; 32 * Receipt::BYTES],
    filled: usize,
    /// The backlog's position of the first line on this socket.
    base: u64,
    writable: bool,
    /// A receipt is owed. The recorder sends one for each read.
    awaited: bool,
}

impl ReceiptBuffer {
    fn room(&mut self) -> &mut [u8] {
        &mut self.bytes[self.filled..]
    }

    /// Applies the `bytes` that were just read into the room.
    fn take(&mut self, bytes: usize, backlog: &mut Backlog) -> io::Result<()> {
        if bytes == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.filled += bytes;
        let (receipts, rest) = self.bytes[..self.filled].as_chunks();
        let partial = self.filled - rest.len()..self.filled;
        if let Some(&last) = receipts.last() {
            let receipt = Receipt::from_bytes(last);
            if !backlog.acknowledge(self.base.saturating_add(receipt.lines)) {
                return Err(io::Error::other("the recorder acknowledged more than it was sent"));
            }
            self.writable = receipt.writable;
            self.awaited = false;
        }
        self.filled = partial.len();
        self.bytes.copy_within(partial, 0);
        Ok(())
    }
}
