//! Serves one writer. It may be a compromised worker, so nothing it sends is stored as it came.

#![warn(clippy::indexing_slicing)]

use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use outgate_api::record::{Entry, Event};
use outgate_api::recorder::{MAX_ENTRY_BYTES, Receipt};
use rustix::io::Errno;
use rustix::net::SendFlags;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::watch;

use super::stream::Stream;

/// The most that is taken from one writer before the others get their turn.
const BATCH_BYTES: usize = 64 << 10;

/// How long a writer that leaves its receipts unread is left unserved.
const UNREAD_PAUSE: Duration = Duration::from_millis(10);

pub(super) async fn serve(
    socket: OwnedFd,
    stream: Rc<RefCell<Stream>>,
    stopping: watch::Receiver<bool>,
) {
    if let Err(error) = take_entries(socket, &stream, stopping).await {
        tracing::debug!(%error, "lost a writer");
    }
}

async fn take_entries(
    socket: OwnedFd,
    stream: &RefCell<Stream>,
    mut stopping: watch::Receiver<bool>,
) -> io::Result<()> {
    rustix::io::ioctl_fionbio(&socket, true)?;
    // As a pipe's end it is watched for reading alone, which saves a wake-up for each receipt.
    let mut socket = pipe::Receiver::from_owned_fd_unchecked(socket)?;
    let mut writable = stream.borrow().watch_writable();
    let mut chunk = vec![0; BATCH_BYTES];
    let mut lines = Lines::default();
    let mut receipt = Receipt { lines: 0, writable: true };
    let mut receipt_owed = false;
    loop {
        let was_writable = receipt.writable;
        receipt.writable = *writable.borrow_and_update();
        if receipt.writable {
            receipt.lines = lines.count;
        }
        if receipt_owed || receipt.writable != was_writable {
            send(&socket, receipt).await;
        }

        // While the journal fails we read nothing: the backlog stays with the writer, where it is
        // bounded and survives us.
        receipt_owed = false;
        let bytes = tokio::select! {
            biased;
            _ = writable.changed() => continue,
            read = socket.read(&mut chunk), if receipt.writable => read?,
            _ = stopping.wait_for(|&stopping| stopping) => match rustix::io::read(&socket, &mut chunk) {
                Ok(bytes) if receipt.writable => bytes,
                _ => 0,
            },
        };
        let Some(batch) = chunk.get(..bytes).filter(|batch| !batch.is_empty()) else {
            return Ok(());
        };
        record_batch(batch, &mut lines, &mut stream.borrow_mut());
        receipt_owed = true;
        if bytes == BATCH_BYTES {
            tokio::task::yield_now().await;
        }
    }
}

fn record_batch(batch: &[u8], lines: &mut Lines, stream: &mut Stream) {
    stream.begin_batch();
    let mut refused = 0;
    lines.feed(batch, |line| match line.and_then(parse) {
        Some(entry) => stream.add(entry),
        None => refused += 1,
    });
    if refused > 0 {
        let mut gap = Entry::new(Event::Gap);
        gap.count = Some(refused);
        gap.detail = Some("a writer sent lines that are too long or are not entries".into());
        stream.add(gap);
    }
    stream.write();
}

pub(super) fn parse(line: &[u8]) -> Option<Entry> {
    serde_json::from_str(str::from_utf8(line).ok()?).ok()
}

/// Other failures are ignored: what a dead writer sent is still to be recorded.
async fn send(socket: &pipe::Receiver, receipt: Receipt) {
    // A Unix socket takes these few bytes whole or not at all.
    while rustix::net::send(socket, &receipt.to_bytes(), SendFlags::NOSIGNAL) == Err(Errno::AGAIN) {
        tokio::time::sleep(UNREAD_PAUSE).await;
    }
}

/// Cuts a byte stream into lines of bounded length.
#[derive(Default)]
pub(super) struct Lines {
    unfinished: Vec<u8>,
    overlong: bool,
    count: u64,
}

impl Lines {
    /// Hands over each finished line, or `None` for one that is too long.
    pub(super) fn feed(&mut self, mut bytes: &[u8], mut each: impl FnMut(Option<&[u8]>)) {
        while let Some(end) = memchr::memchr(b'\n', bytes) {
            let (line, rest) = bytes.split_at(end + 1);
            if self.unfinished.is_empty() && !self.overlong {
                each(Some(line));
            } else {
                self.keep(line);
                each((!self.overlong).then_some(&self.unfinished));
                self.unfinished.clear();
                self.overlong = false;
            }
            self.count += 1;
            bytes = rest;
        }
        self.keep(bytes);
    }

    fn keep(&mut self, bytes: &[u8]) {
        self.overlong |= self.unfinished.len() + bytes.len() > MAX_ENTRY_BYTES;
        if !self.overlong {
            self.unfinished.extend_from_slice(bytes);
        }
    }
}

// A line that lies within one batch needs no check of its length.
const _: () = assert!(BATCH_BYTES <= MAX_ENTRY_BYTES);
