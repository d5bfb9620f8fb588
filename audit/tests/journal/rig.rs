//! Plays the supervisor.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use outgate_api::channel::{self, Receiver, Sender};
use outgate_api::journal::Journal;
use outgate_api::record::{Entry, Event, Record};
use outgate_api::recorder::{FromRecorder, OpenSlots, ToRecorder};
use outgate_api::spool::Spool;
use outgate_audit::{Error, Reader};
use sha2::{Digest, Sha256};
use tokio::net::UnixStream;
use tokio::task::JoinHandle;

pub(crate) const ROOMY: u64 = 1 << 30;

pub(crate) struct Recorder {
    orders: Sender<ToRecorder>,
    answers: Receiver<FromRecorder>,
    thread: JoinHandle<Result<(), Error>>,
    journals: Vec<Journal>,
}

impl Recorder {
    pub(crate) async fn start(dir: &Path, max_bytes: u64) -> Self {
        let mut recorder = Self::launch(dir, max_bytes).await;
        assert_eq!(recorder.answer().await, FromRecorder::Ready);
        recorder
    }

    pub(crate) async fn launch(dir: &Path, max_bytes: u64) -> Self {
        let (ours, theirs) = pair();
        let (mut orders, answers) = channel::open(ours, 1 << 16).unwrap();
        orders.send(&ToRecorder::Start { node: "host-3".into(), max_bytes }, &[]).await.unwrap();
        let dir = dir.to_owned();
        let thread = tokio::task::spawn_blocking(move || outgate_audit::record(&dir, theirs));
        Self { orders, answers, thread, journals: Vec::new() }
    }

    pub(crate) async fn answer(&mut self) -> FromRecorder {
        soon(self.answers.recv()).await.unwrap().unwrap().0
    }

    pub(crate) async fn status(&mut self) -> FromRecorder {
        self.orders.send(&ToRecorder::Status, &[]).await.unwrap();
        self.answer().await
    }

    /// Has it drain a spool, and returns the writer's end of the socket.
    pub(crate) async fn drain(&mut self, spool: &File) -> OwnedFd {
        let (writer, socket) = pair();
        let order = ToRecorder::Spool { id: 0, open_slots: OpenSlots::Close };
        self.orders.send(&order, &[spool.as_fd(), socket.as_fd()]).await.unwrap();
        writer
    }

    pub(crate) async fn journal(&mut self) -> Journal {
        let spool = spool();
        let journal = Journal::open(&spool, self.drain(&spool).await).unwrap().0;
        self.journals.push(journal.clone());
        journal
    }

    pub(crate) async fn follow(&mut self, id: Option<&str>, denied_only: bool) -> UnixStream {
        let topics = outgate_api::recorder::Topics { denials: denied_only, approvals: false };
        let order = ToRecorder::Follower { sandbox_id: id.map(Into::into), topics };
        let (socket, theirs) = pair();
        self.orders.send(&order, &[theirs.as_fd()]).await.unwrap();
        assert_eq!(self.answer().await, FromRecorder::Following);
        asynchronous(socket)
    }

    pub(crate) async fn stop(self) -> Result<(), Error> {
        self.journals.iter().for_each(Journal::close);
        drop(self.orders);
        soon(self.thread).await.unwrap()
    }
}

pub(crate) fn spool() -> File {
    let file = tempfile::tempfile().unwrap();
    Spool::format(&file).unwrap();
    file
}

pub(crate) fn pair() -> (OwnedFd, OwnedFd) {
    let (one, other) = std::os::unix::net::UnixStream::pair().unwrap();
    (one.into(), other.into())
}

pub(crate) fn asynchronous(socket: OwnedFd) -> UnixStream {
    rustix::io::ioctl_fionbio(&socket, true).unwrap();
    UnixStream::from_std(socket.into()).unwrap()
}

pub(crate) async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), future).await.unwrap()
}

pub(crate) async fn until(condition: impl Fn() -> bool) {
    soon(async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    })
    .await;
}

/// Waits for the recorder however slow the machine is; one `flush` gives up after its deadline.
pub(crate) async fn settle(journal: &Journal) {
    soon(async {
        while journal.flush().await.is_err() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    })
    .await;
}

/// An entry that can be told from the others by its port.
pub(crate) fn numbered(port: u16) -> Entry {
    Entry { port: Some(port), host: Some("api.example.com".into()), ..Entry::new(Event::Connect) }
}

pub(crate) async fn write(journal: &Journal, ports: impl IntoIterator<Item = u16>) {
    ports.into_iter().for_each(|port| journal.append(&numbered(port)));
    settle(journal).await;
}

pub(crate) fn files(dir: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "jsonl"));
    paths.sort();
    paths
}

/// The files' content in the order of their names.
pub(crate) fn stored(dir: &Path) -> String {
    files(dir).iter().map(|path| fs::read_to_string(path).unwrap()).collect()
}

pub(crate) fn drain(reader: &mut Reader) -> String {
    let mut text = String::new();
    while let Some(line) = reader.next_line().unwrap() {
        text.extend([line.text, "\n"]);
    }
    text
}

pub(crate) fn records(text: &str) -> Vec<Record> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub(crate) fn ports(text: &str) -> Vec<u16> {
    records(text).iter().filter_map(|record| record.entry.port).collect()
}

/// Asserts that `text` is one whole stream.
pub(crate) fn assert_chained(text: &str) {
    assert!(text.ends_with('\n'));
    let mut prev = "0".repeat(64);
    for ((line, record), seq) in text.lines().zip(records(text)).zip(1..) {
        assert_eq!((record.seq, &record.prev), (seq, &prev));
        prev = hex::encode(Sha256::digest(line));
    }
}
