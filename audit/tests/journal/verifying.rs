use std::fs;
use std::path::Path;

use outgate_api::record::{Entry, Event};
use outgate_audit::BreakKind::{self, *};
use outgate_audit::{StreamReport, verify};
use tempfile::tempdir;

use crate::rig::*;

#[test]
fn the_head_is_what_the_next_record_would_name() {
    let lines = fixture();
    let report = checked(&[(1, lines[..5].concat()), (2, lines[5..12].concat())]);
    assert!(report.intact && report.findings.is_empty() && !report.live);
    let head = report.head.unwrap();
    let stored = records(&lines.concat());
    assert_eq!(
        (head.seq, head.prev, head.hash),
        (12, stored[11].prev.clone(), stored[12].prev.clone())
    );
}

#[test]
fn an_edit_is_named_wherever_it_is() {
    for line in 1..=12 {
        let found = after(|lines| lines[line - 1] = lines[line - 1].replace("host-3", "host-4"));
        assert_eq!(found, [(Edited, line as u64, Some((line as u64, line as u64)))]);
    }
    let renumbered = after(|lines| lines[4] = lines[4].replace(r#""seq":5"#, r#""seq":500"#));
    assert_eq!(renumbered, [(Edited, 5, Some((500, 500)))]);
    assert_eq!(after(|lines| lines[4] = "nonsense\n".into()), [(Damaged, 5, None)]);
    assert_eq!(after(|lines| lines[4] = "x".repeat(3 << 20) + "\n"), [(Damaged, 5, None)]);
}

#[test]
fn removed_records_are_named() {
    assert_eq!(after(|lines| drop(lines.drain(6..9))), [(Removed, 7, Some((7, 9)))]);
    assert_eq!(after(|lines| drop(lines.remove(0))), [(Removed, 1, Some((1, 1)))]);
}

#[test]
fn an_inserted_record_is_told_from_the_one_that_belongs() {
    for index in [6, 7] {
        let found = after(|lines| lines.insert(index, lines[6].replace("deny", "allow")));
        assert_eq!(found, [(Inserted, index as u64 + 1, Some((7, 7)))]);
    }
    assert_eq!(after(|lines| lines.push(lines[2].clone())), [(Inserted, 14, Some((3, 3)))]);
    let foreign = after(|lines| lines.insert(3, lines[3].replace("9f3a", "0000")));
    assert_eq!(foreign, [(Inserted, 4, None)]);
}

#[test]
fn moved_records_are_not_taken_for_removed_ones() {
    assert_eq!(after(|lines| lines.swap(3, 4)), [(Reordered, 5, Some((4, 4)))]);
    assert_eq!(after(|lines| lines[2..10].rotate_right(1)), [(Reordered, 4, Some((3, 9)))]);
    assert_eq!(after(|lines| lines[2..10].rotate_left(1)), [(Reordered, 10, Some((3, 3)))]);
}

#[test]
fn a_missing_file_is_pruning_only_at_the_beginning() {
    let lines = fixture();
    let [first, second, third] = [0..4, 4..8, 8..13].map(|range| lines[range].concat());
    let holed = checked(&[(1, first.clone()), (3, third.clone())]);
    assert_eq!((holed.intact, found(&holed)), (false, vec![(MissingFile, 1, Some((5, 8)))]));
    assert_eq!(holed.findings[0].file, name(3));

    let pruned = checked(&[(2, second.clone()), (3, third)]);
    assert_eq!((pruned.intact, found(&pruned)), (true, vec![(Pruned, 1, Some((1, 4)))]));
    // A recorder deletes a file that it could write nothing to.
    assert_eq!(found(&checked(&[(1, first), (3, second)])), []);
}

#[test]
fn a_torn_line_is_harmless_unless_a_record_went_with_it() {
    let lines = fixture();
    let torn = |tail: &str| lines[..4].concat() + tail;
    for tail in ["{", &lines[4][..90], "{\"v\0\0\0", "\0\0"] {
        let report = checked(&[(1, torn(tail))]);
        assert_eq!((report.intact, found(&report)), (true, vec![(Torn, 5, None)]));
    }
    assert!(checked(&[(1, torn(&lines[4][..90])), (2, lines[4..].concat())]).intact);
    assert!(!checked(&[(1, torn(&lines[4][..90])), (2, lines[5..].concat())]).intact);
    assert!(!checked(&[(1, torn("appended"))]).intact);
}

#[test]
fn a_file_that_no_recorder_made_is_reported() {
    let dir = tempdir().unwrap();
    let second_first = name(1).replace("T10", "T11");
    for name in [&name(1), &second_first, "extra.jsonl", "notes.txt"] {
        fs::write(dir.path().join(name), fixture().concat()).unwrap();
    }
    let reports = reports(dir.path());
    assert!(reports[0].intact);
    let others: Vec<_> = reports[1..].iter().map(|r| (r.intact, &*r.findings[0].file)).collect();
    assert_eq!(others, [(false, &*second_first), (false, "extra.jsonl")]);
}

#[test]
fn findings_are_bounded() {
    let report = checked(&[(1, "?\n".repeat(1000))]);
    assert_eq!((report.intact, report.findings.len(), report.unlisted), (false, 100, 900));
}

#[tokio::test]
async fn a_running_recorders_stream_is_intact() {
    let dir = tempdir().unwrap();
    let mut recorder = Recorder::start(dir.path(), ROOMY).await;
    let journal = recorder.journal().await;
    for _ in 0..3 {
        journal.commit(&Entry::new(Event::Gap)).await.unwrap();
    }
    let report = reports(dir.path()).remove(0);
    assert_eq!((report.intact, report.live, report.records), (true, true, 3));
}

type Found = Vec<(BreakKind, u64, Option<(u64, u64)>)>;

fn after(tamper: impl FnOnce(&mut Vec<String>)) -> Found {
    let mut lines = fixture();
    tamper(&mut lines);
    let report = checked(&[(1, lines.concat())]);
    assert!(!report.intact);
    found(&report)
}

fn found(report: &StreamReport) -> Found {
    report.findings.iter().map(|finding| (finding.kind, finding.line, finding.seqs)).collect()
}

fn checked(files: &[(u64, String)]) -> StreamReport {
    let dir = tempdir().unwrap();
    for (number, text) in files {
        fs::write(dir.path().join(name(*number)), text).unwrap();
    }
    let [report] = reports(dir.path()).try_into().unwrap();
    report
}

fn reports(dir: &Path) -> Vec<StreamReport> {
    verify(dir).unwrap().map(Result::unwrap).collect()
}

fn name(number: u64) -> String {
    format!("20251225T100000.000000Z-9f3a6c1d5e7b2048-{number:06}.jsonl")
}

fn fixture() -> Vec<String> {
    let dir = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/v1"));
    stored(dir).split_inclusive('\n').map(String::from).collect()
}
