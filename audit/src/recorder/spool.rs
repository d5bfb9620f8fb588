//! Copies one spool to the journal. Its writer may be a compromised worker, so nothing in it is
//! stored as it came.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use jiff::Timestamp;
use outgate_api::recorder::OpenSlots;
use outgate_api::spool::{AbandonedSpool, Batch, Spool, SpoolReader};
use rustix::net::SendFlags;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::watch;
use tokio::time::sleep;

use super::stream::{Health, Stream};

pub(super) struct SpoolTask {
    reader: SpoolReader,
    /// As a pipe's end it is watched for reading alone, which saves a wake-up for each reply.
    socket: pipe::Receiver,
    stream: Rc<RefCell<Stream>>,
    health: watch::Receiver<Health>,
    stopping: watch::Receiver<bool>,
    /// When the writer's socket ended.
    ended: Option<Timestamp>,
}

impl SpoolTask {
    pub(super) fn new(
        [file, socket]: [OwnedFd; 2],
        stream: Rc<RefCell<Stream>>,
        stopping: watch::Receiver<bool>,
    ) -> io::Result<Self> {
        let spool = Spool::map(&File::from(file))?;
        let reader = SpoolReader::new(spool, |earlier| stream.borrow().last_seq_of(earlier));
        rustix::io::ioctl_fionbio(&socket, true)?;
        let socket = pipe::Receiver::from_owned_fd_unchecked(socket)?;
        let health = stream.borrow().watch_health();
        Ok(Self { reader, socket, stream, health, stopping, ended: None })
    }

    /// Returns once the writer has gone and all that it left is in the journal; or `None` if the
    /// recorder stops while the journal cannot be written.
    pub(super) async fn run(mut self, open_slots: OpenSlots) -> Option<()> {
        self.tell_health();
        let ended = loop {
            // What was appended before the end is read after it.
            let ended = self.ended;
            let was_busy = self.copy().await?;
            match ended {
                Some(ended) if self.reader.is_empty() => break ended,
                Some(_) => {}
                None => self.wait(was_busy).await,
            }
        };
        let died = match open_slots {
            OpenSlots::Close => ended,
            OpenSlots::CloseAt(died) => died,
            OpenSlots::Keep => return Some(()),
        };
        let mut abandoned = AbandonedSpool::adopt(&self.reader, died);
        loop {
            let is_done = abandoned.close_slots();
            if !self.copy().await? && !is_done {
                // The spool's file system is full.
                sleep(RESERVE_PAUSE).await;
            }
            if is_done && self.reader.is_empty() {
                return Some(());
            }
        }
    }

    /// Writes the entries that are waiting, and returns whether there were any.
    async fn copy(&mut self) -> Option<bool> {
        if self.reader.is_empty() {
            return Some(false);
        }
        loop {
            // A batch that could not be written has its place in the stream, and must go first.
            self.until(|stream| stream.is_written()).await?;
            let (batch, last_seq) = self.write_batch();
            self.until(|stream| stream.records() >= last_seq).await?;
            if self.reader.finish(&batch) {
                self.reply();
            }
            // The other spools, and the supervisor, take their turns.
            tokio::task::yield_now().await;
            if !batch.is_full {
                return Some(true);
            }
        }
    }

    /// Also returns the `seq` of the batch's last line.
    fn write_batch(&self) -> (Batch, u64) {
        let mut stream = self.stream.borrow_mut();
        let seq = stream.records();
        let mut batch = self.reader.begin(stream.id(), seq);
        let last_seq = seq + batch.entries.len() as u64;
        stream.add(std::mem::take(&mut batch.entries));
        (batch, last_seq)
    }

    /// Waits, while the journal cannot be written, until `is_met`.
    async fn until(&mut self, is_met: impl Fn(&Stream) -> bool) -> Option<()> {
        while !is_met(&self.stream.borrow()) {
            tokio::select! {
                biased;
                _ = self.health.changed() => {}
                _ = self.stopping.wait_for(|&stopping| stopping) => return None,
            }
            self.tell_health();
        }
        Some(())
    }

    /// After a batch, more entries are left to gather for a moment, and their writer makes no system
    /// call. Waking the recorder costs more than a dozen entries do.
    async fn wait(&mut self, was_busy: bool) {
        if !was_busy && !self.reader.sleep() {
            return;
        }
        let mut wake_ups = [0; 256];
        tokio::select! {
            read = self.socket.read(&mut wake_ups) => if !matches!(read, Ok(1..)) {
                self.ended = Some(Timestamp::now());
            },
            _ = self.health.changed() => self.tell_health(),
            () = sleep(GATHERING), if was_busy => {}
        }
    }

    fn tell_health(&mut self) {
        let Health { is_writable, undelivered_percent } = *self.health.borrow_and_update();
        self.reader.report(is_writable, undelivered_percent);
        self.reply();
    }

    /// Has the writer look at the spool's header again.
    fn reply(&self) {
        // If the socket is full, the writer has replies enough to read.
        let _ = rustix::net::send(&self.socket, &[0], SendFlags::NOSIGNAL);
    }
}

const GATHERING: Duration = Duration::from_millis(2);
const RESERVE_PAUSE: Duration = Duration::from_millis(200);
