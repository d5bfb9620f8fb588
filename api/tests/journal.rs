//! The writer's handle, against a recorder that the test plays line by line.

#![expect(clippy::unwrap_used, reason = "a helper's failure is the test's failure")]

use std::time::Duration;

use outgate_api::journal::{COMMIT_DEADLINE, Journal, Unavailable};
use outgate_api::record::{Entry, Event, Reason};
use outgate_api::recorder::{MAX_ENTRY_BYTES, Receipt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep, timeout};

#[tokio::test]
async fn a_commit_queues_at_the_call_and_resolves_at_its_receipt() {
    let journal = Journal::new();
    let mut recorder = Recorder::of(&journal);
    journal.append(&numbered(1));
    let (second, third) = (journal.commit(&numbered(2)), journal.commit(&numbered(3)));
    let (third, flush) = (tokio::spawn(third), tokio::spawn(journal.flush()));
    assert_eq!(recorder.read().await, [1, 2, 3].map(numbered), "one write carries the batch");

    recorder.answer(2, true).await;
    assert_eq!(second.await, Ok(()));
    assert!(!third.is_finished() && !flush.is_finished());
    recorder.answer(3, true).await;
    assert_eq!((third.await.unwrap(), flush.await.unwrap()), (Ok(()), Ok(())));
    assert_eq!(journal.flush().await, Ok(()));
}

#[tokio::test]
async fn a_new_recorder_gets_exactly_what_the_last_did_not_acknowledge() {
    // The second one lies, which must count for nothing.
    for (claimed, resent) in [(1, 2..=3), (4, 1..=3)] {
        let journal = Journal::new();
        let mut crashing = Recorder::of(&journal);
        journal.append(&numbered(1));
        let commit = journal.commit(&numbered(2));
        crashing.read().await;
        crashing.answer(claimed, true).await;
        drop(crashing);
        journal.append(&numbered(3));

        let mut next = Recorder::of(&journal);
        let expected: Vec<_> = resent.map(numbered).collect();
        assert_eq!(next.read().await, expected);
        next.answer(expected.len() as u64, true).await;
        assert_eq!(commit.await, Ok(()));
    }
}

#[tokio::test(start_paused = true)]
async fn each_commit_fails_at_its_own_deadline_without_a_recorder() {
    let journal = Journal::new();
    let start = Instant::now();
    let first = journal.commit(&numbered(1));
    sleep(Duration::from_secs(1)).await;
    let second = journal.commit(&numbered(2));
    assert_eq!((first.await, start.elapsed()), (Err(Unavailable), COMMIT_DEADLINE));
    assert_eq!(second.await, Err(Unavailable));
    assert_eq!(start.elapsed(), COMMIT_DEADLINE + Duration::from_secs(1));
}

#[tokio::test]
async fn while_the_recorder_cannot_write_commits_fail_and_appends_wait() {
    let journal = Journal::new();
    let mut recorder = Recorder::of(&journal);
    let pending = journal.commit(&numbered(1));
    recorder.read().await;
    recorder.answer(0, false).await;
    assert_eq!(pending.await, Err(Unavailable));
    assert!(!journal.is_available());
    assert_eq!(journal.commit(&numbered(2)).await, Err(Unavailable));
    journal.append(&numbered(3));
    assert_eq!(recorder.read().await, [numbered(3)]);

    let mut next = Recorder::of(&journal);
    assert!(journal.is_available());
    assert_eq!(next.read().await, [1, 3].map(numbered));
}

#[tokio::test]
async fn what_overflows_the_backlog_is_counted_in_a_gap() {
    let journal = Journal::new();
    let of_size = |bytes| Entry { path: Some("a".repeat(bytes)), ..numbered(1) };
    assert_eq!(journal.commit(&of_size(MAX_ENTRY_BYTES)).await, Err(Unavailable));
    (0..200).for_each(|_| journal.append(&of_size(200_000)));
    assert!(!journal.is_available());
    assert_eq!(journal.commit(&numbered(2)).await, Err(Unavailable));

    let mut recorder = Recorder::of(&journal);
    let mut entries: Vec<Entry> = Vec::new();
    while entries.last().is_none_or(|last| last.event != Event::Gap) {
        entries.extend(recorder.read().await);
        recorder.answer(entries.len() as u64, true).await;
    }
    let gap = entries.pop().unwrap();
    assert_eq!(gap.reason, Some(Reason::JournalUnavailable));
    assert_eq!((entries.len(), gap.count), (168, Some(32)));
    assert!(journal.is_available());
}

#[tokio::test]
async fn the_last_handle_closes_the_socket_after_its_entries() {
    let journal = Journal::new();
    let mut recorder = Recorder::of(&journal);
    journal.clone().append(&numbered(1));
    drop(journal);
    assert_eq!(recorder.read().await, [numbered(1)]);
    recorder.answer(1, true).await;
    assert_eq!(timeout(PATIENCE, recorder.socket.read(&mut [0])).await.unwrap().unwrap(), 0);
}

#[test]
fn a_commit_fails_when_the_journals_runtime_ends() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let first = runtime();
    let journal = first.block_on(async { Journal::new() });
    let commit = journal.commit(&numbered(1));
    drop(first);
    assert_eq!(runtime().block_on(commit), Err(Unavailable));
    assert!(!journal.is_available());
}

const PATIENCE: Duration = Duration::from_secs(60);

struct Recorder {
    socket: UnixStream,
    unfinished: Vec<u8>,
}

impl Recorder {
    fn of(journal: &Journal) -> Self {
        let (socket, theirs) = UnixStream::pair().unwrap();
        journal.connect(theirs.into_std().unwrap().into());
        Self { socket, unfinished: Vec::new() }
    }

    /// The entries that one read completes.
    async fn read(&mut self) -> Vec<Entry> {
        self.unfinished.reserve(1 << 20);
        let read = timeout(PATIENCE, self.socket.read_buf(&mut self.unfinished)).await;
        assert_ne!(read.unwrap().unwrap(), 0);
        let end = self.unfinished.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        let lines = String::from_utf8(self.unfinished.drain(..end).collect()).unwrap();
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    async fn answer(&mut self, lines: u64, writable: bool) {
        self.socket.write_all(&Receipt { lines, writable }.to_bytes()).await.unwrap();
    }
}

fn numbered(port: u16) -> Entry {
    Entry { port: Some(port), ..Entry::new(Event::Connect) }
}
