use std::fs;
use std::io::Write;
use std::path::Path;

use jiff::Timestamp;
use outgate_audit::Reader;
use tempfile::tempdir;

use crate::rig::*;

#[test]
fn hundreds_of_overlapping_streams_merge_by_time_with_few_open_files() {
    let dir = tempdir().unwrap();
    let (streams, lines) = (300, 40);
    for stream in 0..streams {
        let text: String = (0..lines).map(|turn| line(turn * streams + stream)).collect();
        put(dir.path(), stream, &text);
    }
    let mut reader = Reader::open(dir.path(), None).unwrap();
    for second in 0..streams * lines {
        assert_eq!(reader.next_line().unwrap().unwrap().time, at(second));
        if second % 1000 == 0 {
            assert!((1..=64).contains(&open_files(dir.path())));
        }
    }
    assert!(reader.next_line().unwrap().is_none());
    assert_eq!(open_files(dir.path()), 0);
}

#[test]
fn a_stream_keeps_its_order_when_the_clock_steps_back() {
    let dir = tempdir().unwrap();
    let (first, second) = (line(10) + &line(20) + &line(5), line(6) + &line(7));
    put(dir.path(), 10, &first);
    put(dir.path(), 20, &second);
    assert_eq!(drain(&mut Reader::open(dir.path(), None).unwrap()), first + &second);
}

#[test]
fn damage_is_counted_and_skipped_but_a_torn_end_is_not_damage() {
    let dir = tempdir().unwrap();
    let endless = "x".repeat(3 << 20);
    put(dir.path(), 1, &format!("{}\0\0\n{endless}\n{}{{\"time\":\"19", line(1), line(3)));
    put(dir.path(), 2, &line(2));
    let mut reader = Reader::open(dir.path(), None).unwrap();
    assert_eq!(drain(&mut reader), line(1) + &line(2) + &line(3));
    assert_eq!(reader.damaged_lines(), 2);
}

#[test]
fn since_starts_inside_a_file_and_a_pruned_file_is_passed_over() {
    let dir = tempdir().unwrap();
    put(dir.path(), 1, &(line(1) + &line(5) + &line(9)));
    put(dir.path(), 6, &line(6));
    let mut reader = Reader::open(dir.path(), Some(at(5))).unwrap();
    fs::remove_file(&files(dir.path())[1]).unwrap();
    assert_eq!(drain(&mut reader), line(5) + &line(9));
}

#[test]
fn half_a_line_is_held_back_until_it_is_whole() {
    let dir = tempdir().unwrap();
    let mut file = fs::File::create(dir.path().join("live.jsonl")).unwrap();
    file.lock().unwrap();
    let mut reader = Reader::open(dir.path(), None).unwrap();
    let text = line(1);
    for (part, expected) in [(&text[..20], ""), (&text[20..], &text), ("", "")] {
        file.write_all(part.as_bytes()).unwrap();
        reader.refresh().unwrap();
        assert_eq!(drain(&mut reader), expected);
    }
}

#[tokio::test]
async fn following_crosses_rotations_and_finds_new_streams() {
    let dir = tempdir().unwrap();
    let mut reader = Reader::open(dir.path(), None).unwrap();
    for _ in 0..2 {
        let mut recorder = Recorder::start(dir.path(), 4 << 20).await;
        let journal = recorder.journal().await;
        for batch in [0..0, 0..1, 1..3000, 3000..3001] {
            write(&journal, batch.clone()).await;
            reader.refresh().unwrap();
            assert!(ports(&drain(&mut reader)).into_iter().eq(batch));
        }
        recorder.stop().await.unwrap();
    }
    assert!(files(dir.path()).len() >= 4);
}

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

fn line(second: i64) -> String {
    format!("{{\"time\":\"{}\",\"event\":\"unheard-of\",\"more\":[\"{:200}\"]}}\n", at(second), "")
}

fn put(dir: &Path, start: i64, text: &str) {
    let name = format!("{}.000000Z-{start:016x}-000001.jsonl", at(start).strftime("%Y%m%dT%H%M%S"));
    fs::write(dir.join(name), text).unwrap();
}

fn open_files(dir: &Path) -> usize {
    let descriptors = fs::read_dir("/proc/self/fd").unwrap().flatten();
    descriptors.filter(|fd| fs::read_link(fd.path()).is_ok_and(|to| to.starts_with(dir))).count()
}
