use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::PathBuf;

use outgate_api::journal::{Journal, Unavailable};
use outgate_api::record::{Entry, Event};
use outgate_api::recorder::FromRecorder;
use outgate_api::spool::MAX_ENTRY_BYTES;
use outgate_audit::Error;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};
use tempfile::tempdir;

use crate::rig::*;

#[tokio::test]
async fn a_commit_is_in_the_file_when_it_resolves() {
    let dir = tempdir().unwrap();
    let mut recorder = Recorder::start(dir.path(), ROOMY).await;
    let journal = recorder.journal().await;
    for port in 1..=20 {
        journal.commit(&numbered(port)).await.unwrap();
        assert_eq!(ports(&stored(dir.path())).last(), Some(&port));
    }
    assert_chained(&stored(dir.path()));
    let mode = fs::metadata(&files(dir.path())[0]).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o640);
    assert!(matches!(
        recorder.status().await,
        FromRecorder::Status { writable: true, error: None, records: 20, bytes: 4096.. }
    ));
    recorder.stop().await.unwrap();
}

#[tokio::test]
async fn writers_share_one_chain_across_rotation() {
    let dir = tempdir().unwrap();
    let mut recorder = Recorder::start(dir.path(), 16 << 20).await;
    let (one, other) = (recorder.journal().await, recorder.journal().await);
    tokio::join!(write(&one, 0..6000), write(&other, 6000..12000));
    recorder.stop().await.unwrap();

    assert!(files(dir.path()).len() > 2);
    let text = stored(dir.path());
    assert_chained(&text);
    let (low, high): (Vec<_>, Vec<_>) = ports(&text).into_iter().partition(|&port| port < 6000);
    assert!(low.into_iter().chain(high).eq(0..12000));
}

#[tokio::test]
async fn the_longest_entry_gets_through() {
    let dir = tempdir().unwrap();
    let mut recorder = Recorder::start(dir.path(), ROOMY).await;
    let journal = recorder.journal().await;
    let entry = Entry { path: Some("\x7f".repeat(MAX_ENTRY_BYTES - 100)), ..numbered(1) };
    journal.append(&entry);
    settle(&journal).await;
    let read = drain(&mut outgate_audit::Reader::open(dir.path(), None).unwrap());
    assert!(records(&read)[0].entry.path == entry.path);
}

#[tokio::test]
async fn a_writer_can_neither_forge_a_record_nor_reach_a_terminal() {
    let dir = tempdir().unwrap();
    let (spool, host) = (spool(), "a\x1b[2J\x7f\u{9b}\u{202e}\u{1f600}\"}\n{");
    let forged = serde_json::json!({"event": "dns", "host": host, "seq": 9, "node": "other"});
    let texts = [&forged.to_string(), "not JSON", r#"{"event":"new"}"#, r#"{"event":"close"}"#];
    let (journal, _) = Journal::open(&spool, pair().0).unwrap();
    // Entries whose JSON is then overwritten in the file.
    let marked = |n| Entry { path: Some(format!("{n}").repeat(200)), ..Entry::new(Event::Dns) };
    (0..texts.len()).for_each(|n| journal.append(&marked(n)));
    let mut start = vec![0; 1 << 16];
    spool.read_exact_at(&mut start, 0).unwrap();
    for (n, text) in texts.into_iter().enumerate() {
        let json = serde_json::to_vec(&marked(n)).unwrap();
        let at = start.windows(json.len()).position(|bytes| bytes == json).unwrap();
        let padding = " ".repeat(json.len() - text.len());
        spool.write_all_at([text, &padding].concat().as_bytes(), at as u64).unwrap();
    }
    let mut recorder = Recorder::start(dir.path(), ROOMY).await;
    recorder.drain(&spool).await;
    assert_eq!(recorder.answer().await, FromRecorder::Drained(0));

    let text = stored(dir.path());
    assert!(text.bytes().all(|byte| matches!(byte, b'\n' | b' '..=b'~')));
    assert_chained(&text);
    let (gaps, kept): (Vec<_>, Vec<_>) =
        records(&text).into_iter().partition(|record| record.entry.event == Event::Gap);
    assert_eq!(gaps.iter().filter_map(|gap| gap.entry.count).sum::<u64>(), 2);
    assert_eq!((kept[0].node.as_str(), kept[0].entry.host.as_deref()), ("host-3", Some(host)));
    assert_eq!((kept.len(), kept[1].entry.event), (2, Event::Close));
}

#[tokio::test]
async fn what_a_dead_writer_left_is_recorded_before_the_exit() {
    let (dir, spool) = (tempdir().unwrap(), spool());
    let (journal, _) = Journal::open(&spool, pair().0).unwrap();
    (0..1000).for_each(|port| journal.append(&numbered(port)));
    let mut flow = journal.open_flow(&numbered(1000)).unwrap();
    flow.set_bytes([7, 9]);
    flow.leave_open();
    journal.close();

    let mut recorder = Recorder::start(dir.path(), ROOMY).await;
    recorder.drain(&spool).await;
    assert_eq!(recorder.answer().await, FromRecorder::Drained(0));
    recorder.stop().await.unwrap();
    assert!(ports(&stored(dir.path())).into_iter().eq((0..=1000).chain([1000])));
    let close = records(&stored(dir.path())).pop().unwrap().entry;
    assert_eq!((close.event, close.bytes_out, close.bytes_in), (Event::Close, Some(7), Some(9)));
}

#[tokio::test]
async fn a_silent_recorder_leaves_no_file_and_a_missing_folder_is_named() {
    let dir = tempdir().unwrap();
    Recorder::start(dir.path(), ROOMY).await.stop().await.unwrap();
    assert!(files(dir.path()).is_empty());

    let error = Recorder::launch(&dir.path().join("absent"), ROOMY).await.stop().await.unwrap_err();
    assert!(error.to_string().contains("absent"), "{error}");
}

#[tokio::test]
async fn a_full_disk_refuses_commits_and_loses_nothing() {
    let (_disk, dir) = small_disk();
    fs::write(dir.join("ballast"), vec![1; 900 << 10]).unwrap();
    let mut recorder = Recorder::start(&dir, ROOMY).await;
    let (busy, idle) = (recorder.journal().await, recorder.journal().await);
    busy.commit(&numbered(0)).await.unwrap();

    (1..2000).for_each(|port| busy.append(&numbered(port)));
    let FromRecorder::Status { writable: false, error: Some(error), .. } = recorder.answer().await
    else {
        panic!("the supervisor was not told");
    };
    assert!(error.contains("No space"), "{error}");
    until(|| !busy.is_available() && !idle.is_available()).await;
    assert_eq!(idle.commit(&numbered(9999)).await, Err(Unavailable));
    // Each retry writes half a line and cuts it off again.
    until(|| stored(&dir).ends_with('\n')).await;

    fs::remove_file(dir.join("ballast")).unwrap();
    assert!(matches!(recorder.answer().await, FromRecorder::Status { writable: true, .. }));
    until(|| busy.is_available() && idle.is_available()).await;
    settle(&busy).await;
    idle.commit(&numbered(2000)).await.unwrap();
    recorder.stop().await.unwrap();
    assert_chained(&stored(&dir));
    assert!(ports(&stored(&dir)).into_iter().eq(0..=2000));
}

#[tokio::test]
async fn after_a_stop_within_a_batch_the_next_recorder_writes_each_entry_once() {
    let ((_disk, dir), spool) = (small_disk(), spool());
    fs::write(dir.join("ballast"), vec![1; 1000 << 10]).unwrap();
    let mut first = Recorder::start(&dir, ROOMY).await;
    let (journal, _) = Journal::open(&spool, pair().0).unwrap();
    (0..2000).for_each(|port| journal.append(&numbered(port)));
    let _writer = first.drain(&spool).await;
    assert!(matches!(first.answer().await, FromRecorder::Status { writable: false, .. }));
    assert!(matches!(first.stop().await, Err(Error::Unwritten(_))));
    assert_chained(&stored(&dir));

    fs::remove_file(dir.join("ballast")).unwrap();
    let mut next = Recorder::start(&dir, ROOMY).await;
    next.drain(&spool).await;
    assert_eq!(next.answer().await, FromRecorder::Drained(0));
    assert_eq!(files(&dir).len(), 2);
    assert!(ports(&stored(&dir)).into_iter().eq(0..2000));
}

/// A file system of 1 MiB that is mounted nowhere and ends with its descriptor.
fn small_disk() -> (OwnedFd, PathBuf) {
    let setup = mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC).expect("this test needs root");
    mount::fsconfig_set_string(&setup, "size", "1m").unwrap();
    mount::fsconfig_create(&setup).unwrap();
    let disk =
        mount::fsmount(&setup, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty()).unwrap();
    let path = format!("/proc/self/fd/{}", disk.as_raw_fd()).into();
    (disk, path)
}
