use std::path::Path;

use outgate_api::record::{Entry, Event};
use outgate_audit::Reader;
use tempfile::tempdir;

use crate::rig::*;

const MANUAL: &str = include_str!("../../../docs/audit.md");
const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/v1");

#[test]
fn the_manual_names_every_field_and_event_of_the_fixture() {
    for line in stored(Path::new(FIXTURE)).lines() {
        let record: serde_json::Map<_, _> = serde_json::from_str(line).unwrap();
        for word in record.keys().map(String::as_str).chain(record["event"].as_str()) {
            assert!(MANUAL.contains(&format!("| `{word}` |")), "docs/audit.md lacks `{word}`");
        }
    }
}

#[tokio::test]
async fn version_1_is_read_and_is_what_the_recorder_writes() {
    let fixture = drain(&mut Reader::open(Path::new(FIXTURE), None).unwrap());
    assert_chained(&fixture);

    let dir = tempdir().unwrap();
    let mut recorder = Recorder::start(dir.path(), ROOMY).await;
    let journal = recorder.journal().await;
    records(&fixture).iter().for_each(|record| journal.append(&record.entry));
    settle(&journal).await;
    assert_eq!(masked(&stored(dir.path())), masked(&fixture));
}

#[tokio::test]
async fn a_file_is_named_for_its_time_stream_and_number() {
    let dir = tempdir().unwrap();
    let mut recorder = Recorder::start(dir.path(), ROOMY).await;
    recorder.journal().await.commit(&Entry::new(Event::Gap)).await.unwrap();
    let record = records(&stored(dir.path())).remove(0);
    let path = files(dir.path()).remove(0);
    let (time, rest) = path.file_name().unwrap().to_str().unwrap().split_once('-').unwrap();
    assert_eq!(rest, format!("{}-000001.jsonl", record.stream));
    assert_eq!(time.len(), "20261225T100000.123456Z".len());
    assert!(time.parse::<jiff::Timestamp>().unwrap() <= record.time);
}

/// Hides what differs from run to run, which must have its fixed form to be found.
fn masked(text: &str) -> Vec<String> {
    let mask = |(line, record): (&str, outgate_api::record::Record)| {
        line.replace(&format!("{:.6}", record.time), "TIME")
            .replace(&record.stream, "STREAM")
            .replace(&record.prev, "PREV")
    };
    text.lines().zip(records(text)).map(mask).collect()
}
