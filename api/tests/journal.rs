//! The writer's handle, against a recorder that the test plays. Time is the test's own.

#![expect(clippy::unwrap_used, reason = "a helper's failure is the test's failure")]

use std::fs::File;
use std::mem::forget;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use jiff::Timestamp;
use outgate_api::journal::{Journal, RECORDER_DEADLINE, Unavailable};
use outgate_api::record::{Ending, Entry, Event, Reason, Verdict};
use outgate_api::spool::{AbandonedSpool, Spool, SpoolReader};
use tokio::time::sleep;

#[tokio::test(start_paused = true)]
async fn entries_come_in_order_through_many_laps_of_the_ring() {
    let rig = Rig::new();
    // The first rounds leave the ring empty, and the others leave an entry behind.
    for round in 0..6 {
        let entries = Vec::from_iter((0..100).map(|n| of_size(60_000 + 8 * round + n)));
        entries.iter().for_each(|entry| rig.journal.append(entry));
        assert!(rig.read() == entries);
    }
    rig.journal.append(&of_size(70_000));
    for n in 0..500 {
        rig.journal.append(&of_size(70_001 + n));
        let batch = rig.reader.begin(1, 0);
        rig.reader.finish(&batch);
        assert!(matches!(&batch.entries[..], [Some((_, it))] if *it == of_size(70_000 + n)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_quick_outcome_is_in_the_record_and_a_late_one_follows_it() {
    let rig = Rig::new();
    let answered = Entry { status: Some(200), ..request() };
    rig.journal.begin(&request()).unwrap().finish(&answered);
    assert_eq!(rig.read(), std::slice::from_ref(&answered));

    let pending = rig.journal.begin(&request()).unwrap();
    sleep(Duration::from_secs(2)).await;
    let first = rig.read();
    let request_id = Some(first[0].request_id.clone().unwrap());
    assert_eq!(first, [Entry { request_id: request_id.clone(), ..request() }]);
    pending.finish(&answered);
    let (event, verdict, duration_ms) = (Event::Response, None, Some(2000));
    assert_eq!(rig.read(), [Entry { event, verdict, request_id, duration_ms, ..answered }]);
}

#[tokio::test(start_paused = true)]
async fn an_open_flow_reports_what_is_new_and_its_close_has_the_totals() {
    let rig = Rig::new();
    let mut flow = rig.journal.open_flow(&connect()).unwrap();
    rig.read();
    flow.set_bytes([10, 1]);
    sleep(Duration::from_secs(10)).await;
    assert_eq!(counts(&rig.read()), [(Event::Progress, [10, 1], Some([10, 1]))]);
    sleep(Duration::from_secs(60)).await;
    assert_eq!(rig.read(), [], "an idle flow has nothing to report");

    flow.set_bytes([2_000_000, 1]);
    assert_eq!(counts(&rig.read()), [(Event::Progress, [2_000_000, 1], Some([1_999_990, 0]))]);
    flow.close([2_000_005, 3], Entry::new(Event::Close));
    assert_eq!(counts(&rig.read()), [(Event::Close, [2_000_005, 3], Some([5, 2]))]);
}

#[tokio::test(start_paused = true)]
async fn a_crash_leaves_one_last_record_of_each_thing_that_was_open() {
    let rig = Rig::new();
    rig.journal.open_flow(&connect()).unwrap().close([1, 1], Entry::new(Event::Close));
    drop(rig.journal.gap_on_crash(Entry::new(Event::Gap)));
    let mut flow = rig.journal.open_flow(&connect()).unwrap();
    flow.redirect(&Entry { port: Some(2), ..connect() }).unwrap();
    flow.set_bytes([50, 7]);
    let pending = rig.journal.begin(&request()).unwrap();
    forget((flow, pending, rig.journal.gap_on_crash(Entry::new(Event::Gap))));
    rig.read();

    let mut left = rig.recover();
    left.sort_by_key(|entry| format!("{:?}", entry.event));
    let [close, gap, request] = &left[..] else { panic!("{left:?}") };
    assert_eq!(counts(&left[..1]), [(Event::Close, [50, 7], None)]);
    assert_eq!((close.port, close.ended), (Some(2), Some(Ending::Aborted)));
    assert!(gap.occurred.is_some());
    assert_eq!((request.event, request.verdict), (Event::Request, Some(Verdict::Allow)));
    assert_eq!(rig.recover(), []);
}

#[tokio::test(start_paused = true)]
async fn a_writer_that_dies_just_before_its_commit_has_changed_nothing() {
    let rig = Rig::new();
    let mut flow = rig.journal.open_flow(&connect()).unwrap();
    flow.set_bytes([2_000_000, 0]);
    rig.read();
    rig.without_commit(|| flow.set_bytes([5_000_000, 0]));
    forget(flow);
    assert_eq!(counts(&rig.recover()), [(Event::Close, [5_000_000, 0], Some([3_000_000, 0]))]);

    let rig = Rig::new();
    rig.without_commit(|| forget(rig.journal.open_flow(&connect())));
    assert_eq!(rig.recover(), []);
}

#[tokio::test(start_paused = true)]
async fn a_new_recorder_skips_exactly_what_the_last_one_wrote() {
    for (last_seq, left) in [(0, 0..3), (10, 0..3), (12, 2..3), (13, 3..3), (99, 3..3)] {
        let mut rig = Rig::new();
        (0..3).for_each(|n| rig.journal.append(&of_size(n)));
        rig.reader.begin(7, 10);
        rig.journal.append(&of_size(3));
        for _ in 0..2 {
            let seq_of = |stream| if stream == 7 { last_seq } else { 0 };
            rig.reader = SpoolReader::new(Spool::map(&rig.file).unwrap(), seq_of);
        }
        assert_eq!(rig.read(), Vec::from_iter(left.chain([3]).map(of_size)));
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_new_begins_while_the_recorder_is_stuck_or_cannot_write() {
    let rig = Rig::new();
    sleep(10 * RECORDER_DEADLINE).await;
    let flush = rig.journal.commit(&connect());
    assert_eq!(rig.journal.check(), Ok(()));
    assert_eq!(flush.await, Err(Unavailable));
    assert_eq!(rig.journal.check(), Err(Reason::JournalUnavailable));
    rig.read();
    assert_eq!(rig.journal.check(), Ok(()));

    rig.reader.report(false, 0);
    assert_eq!(rig.journal.check(), Err(Reason::JournalUnavailable));
    assert_eq!(rig.journal.commit(&connect()).await, Err(Unavailable));
    assert_eq!(rig.read(), []);
}

#[tokio::test(start_paused = true)]
async fn a_full_ring_keeps_each_close_and_counts_the_rest_for_its_sandbox() {
    let rig = Rig::new();
    let flow = rig.journal.open_flow(&connect()).unwrap();
    let large = Entry { sandbox: Some("a".into()), ..of_size(200_000) };
    (0..100).for_each(|_| rig.journal.append(&large));
    assert!(!rig.journal.is_available());
    flow.close([4, 2], Entry { event: Event::Close, ..large });

    let kept = rig.read().len() as u64 - 1;
    sleep(Duration::from_secs(1)).await;
    let late = rig.read();
    assert_eq!(counts(&late[..1]), [(Event::Close, [4, 2], None)]);
    assert_eq!((late[1].sandbox.as_deref(), late[1].count), (Some("a"), Some(100 - kept)));
    assert!(rig.journal.is_available());
}

#[tokio::test(start_paused = true)]
async fn a_share_is_spent_alone_refills_and_shrinks_while_exporters_lag() {
    let rig = Rig::new();
    let [noisy, quiet] = [(); 2].map(|()| rig.journal.with_share(100_000));
    let spend = |journal: &Journal| {
        let entries = std::iter::from_fn(|| journal.check().ok().map(|()| of_size(1000)));
        let count = entries.map(|entry| journal.append(&entry)).count();
        rig.read();
        count
    };
    let whole = spend(&noisy);
    assert!((75..85).contains(&whole), "{whole}");
    assert_eq!((noisy.check(), quiet.check()), (Err(Reason::JournalShare), Ok(())));

    sleep(Duration::from_secs(12 * 60 * 60)).await;
    assert!(spend(&noisy).abs_diff(whole / 2) <= 1);
    sleep(Duration::from_secs(1000 * 60 * 60)).await;
    assert_eq!(spend(&noisy), whole, "idle time is not saved up");
    rig.reader.report(true, 75);
    assert!(spend(&quiet).abs_diff(whole / 4) <= 1);
}

#[tokio::test(start_paused = true)]
async fn a_slow_lookup_has_one_record_with_its_final_verdict() {
    let rig = Rig::new();
    let lookup = Entry { event: Event::Dns, ..request() };
    let pending = rig.journal.begin(&lookup).unwrap();
    sleep(Duration::from_secs(10)).await;
    let denied = Entry { verdict: Some(Verdict::Deny), ..lookup };
    pending.finish(&denied);
    assert_eq!(rig.read(), [denied]);
}

#[tokio::test(start_paused = true)]
async fn long_streams_leave_half_of_a_share_for_new_work() {
    let rig = Rig::new();
    let journal = rig.journal.with_share(20_000);
    let (mut flow, mut reports) = (journal.open_flow(&connect()).unwrap(), 0);
    for bytes in 1..200 {
        flow.set_bytes([bytes, 0]);
        sleep(Duration::from_secs(10)).await;
        reports += rig.read().len();
    }
    assert!((10..50).contains(&reports), "{reports}");
    assert_eq!((journal.is_share_half_spent(), journal.check()), (true, Ok(())));
}

#[tokio::test(start_paused = true)]
async fn a_spent_share_hides_no_large_transfer() {
    let rig = Rig::new();
    let mut flow = rig.journal.with_share(1).open_flow(&connect()).unwrap();
    rig.read();
    for (received, reports) in [(1000, 0), (2_000_000, 1)] {
        flow.set_bytes([0, received]);
        sleep(Duration::from_secs(10)).await;
        assert_eq!(rig.read().len(), reports);
    }
}

#[test]
fn version_1_opens_whole_and_a_newer_one_is_refused() {
    let (file, fixture) = (tempfile::tempfile().unwrap(), include_str!("spool-v1.txt"));
    for line in fixture.lines().filter(|line| !line.starts_with('#')) {
        let (offset, value) = line.split_once(' ').unwrap();
        let word = value.parse().map(|word: u64| word.to_ne_bytes().to_vec());
        file.write_all_at(&word.unwrap_or(value.into()), offset.parse().unwrap()).unwrap();
    }
    let reader = SpoolReader::new(Spool::map(&file).unwrap(), |_| 0);
    let entries = recover(&reader);
    assert_eq!(entries[0], connect());
    assert_eq!(counts(&entries[1..]), [(Event::Close, [300, 20], Some([200, 15]))]);

    file.write_all_at(&2u64.to_ne_bytes(), 0).unwrap();
    assert!(Spool::map(&file).err().unwrap().to_string().contains("newer Outgate"));
}

proptest::proptest! {
    #![proptest_config(proptest::prelude::ProptestConfig {
        cases: 128,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    /// A compromised worker can store any word anywhere.
    #[test]
    fn no_content_of_a_spool_stops_its_reader(
        damage in proptest::collection::vec((0..3usize, 1..40u64, 0..6usize, 0..200u64), 1..12),
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let _inside = runtime.enter();
        let rig = Rig::new();
        forget((rig.journal.open_flow(&connect()), rig.journal.begin(&request())));
        for (part, word, scale, offset) in damage {
            let value = [0, 1 << 15, 1 << 21, 1 << 25, 1 << 63, u64::MAX - 100][scale];
            let place = [0, 4096 - 8, 4096 + (16 << 20) - 8][part] + 8 * word;
            rig.file.write_all_at(&value.wrapping_add(offset).to_ne_bytes(), place).unwrap();
        }
        let reader = SpoolReader::new(Spool::map(&rig.file).unwrap(), |_| u64::MAX);
        let mut abandoned = AbandonedSpool::adopt(&reader, Timestamp::now());
        let is_drained = (0..1000).any(|_| {
            reader.finish(&reader.begin(1, 0));
            abandoned.close_slots() && reader.is_empty()
        });
        proptest::prop_assert!(is_drained);
    }
}

struct Rig {
    journal: Journal,
    reader: SpoolReader,
    file: File,
    _socket: UnixStream,
}

impl Rig {
    fn new() -> Self {
        let (file, (writer, _socket)) =
            (tempfile::tempfile().unwrap(), UnixStream::pair().unwrap());
        Spool::format(&file).unwrap();
        let (journal, _) = Journal::open(&file, writer.into()).unwrap();
        Self { journal, reader: SpoolReader::new(Spool::map(&file).unwrap(), |_| 0), file, _socket }
    }

    fn read(&self) -> Vec<Entry> {
        read(&self.reader)
    }

    fn recover(&self) -> Vec<Entry> {
        recover(&self.reader)
    }

    /// Takes back the one store with which `work` commits.
    fn without_commit(&self, work: impl FnOnce()) {
        const HEAD: u64 = 64;
        let mut head = [0; 8];
        self.file.read_exact_at(&mut head, HEAD).unwrap();
        work();
        self.file.write_all_at(&head, HEAD).unwrap();
    }
}

fn read(reader: &SpoolReader) -> Vec<Entry> {
    let mut entries = Vec::new();
    while !reader.is_empty() {
        let batch = reader.begin(1, 0);
        reader.finish(&batch);
        entries.extend(batch.entries.into_iter().map(|entry| entry.unwrap().1));
    }
    entries
}

/// What is recorded once the writer has died.
fn recover(reader: &SpoolReader) -> Vec<Entry> {
    assert!(AbandonedSpool::adopt(reader, Timestamp::now()).close_slots());
    read(reader)
}

/// Each entry's event, totals and new bytes.
fn counts(entries: &[Entry]) -> Vec<(Event, [u64; 2], Option<[u64; 2]>)> {
    let pair = |out: Option<u64>, into: Option<u64>| Some([out?, into?]);
    let counts = |it: &Entry| {
        (
            it.event,
            pair(it.bytes_out, it.bytes_in).unwrap(),
            pair(it.new_bytes_out, it.new_bytes_in),
        )
    };
    entries.iter().map(counts).collect()
}

fn connect() -> Entry {
    Entry { port: Some(443), ..Entry::new(Event::Connect) }
}

fn request() -> Entry {
    Entry { verdict: Some(Verdict::Allow), ..Entry::new(Event::Request) }
}

fn of_size(bytes: usize) -> Entry {
    Entry { path: Some("a".repeat(bytes)), ..connect() }
}
