//! The journal: what the recorder makes of a writer's bytes, and what readers make of any file.

use std::fs;
use std::path::Path;

use outgate_api::record::{Entry, Record};
use outgate_audit::fuzz::record;
use outgate_audit::{Format, Reader, StreamReport, verify};
use serde::de::IgnoredAny;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::{Target, assert_printable, fixtures, jail};

pub(crate) const READER: Target =
    Target { name: "journal", check: read, seeds: files, max_bytes: 2048, uses_files: true };

pub(crate) const RECORDER: Target =
    Target { name: "recorder", check: write, seeds: files, max_bytes: 1024, uses_files: true };

/// The input is a file of the journal.
fn read(file: &[u8]) -> Option<()> {
    let report = store(file);
    report.findings.iter().for_each(|finding| assert_printable(&finding.to_string()));
    if report.intact {
        let mut prev = "0".repeat(64);
        for (seq, line) in (1..).zip(lines(file)) {
            let link: Link = serde_json::from_slice(line).expect("an intact line is a record");
            assert_eq!((link.seq, link.prev.to_ascii_lowercase()), (seq, prev));
            prev = hex::encode(Sha256::digest(line));
        }
    }

    let mut reader = Reader::open(Path::new(jail::INSIDE), None).expect("the folder is there");
    let (mut unread, mut count, mut rendered) = (lines(file), 0, None);
    while let Some(line) = reader.next_line().expect("the file is there") {
        assert!(unread.any(|stored| stored == line.text.as_bytes()), "{} is made up", line.text);
        rendered = render(line.text).or(rendered);
        count += 1;
    }
    assert_eq!(count + reader.damaged_lines(), lines(file).count() as u64, "a line is lost");
    rendered
}

#[derive(serde::Deserialize)]
struct Link {
    seq: u64,
    prev: String,
}

/// Each line of the input is what a writer stores as an entry.
fn write(input: &[u8]) -> Option<()> {
    let entries = entries(input);
    let mut file = record(&entries, STREAM);
    assert_eq!(lines(&file).count(), entries.len());
    for (line, entry) in lines(&file).zip(&entries) {
        let line = str::from_utf8(line).expect("a line is text");
        assert_printable(line);
        assert_eq!(&serde_json::from_str::<Record>(line).expect("it is a record").entry, entry);
        let stored: Value = serde_json::from_str(line).expect("it is JSON");
        assert_eq!((&stored["stream"], &stored["node"]), (&STREAM.into(), &"node".into()));
        render(line).expect("every format takes what the recorder writes");
    }

    let first = lines(&file).next()?.len();
    let report = store(&file);
    assert!(report.intact && report.findings.is_empty(), "{report:?}");
    // Only a later record vouches for one.
    if entries.len() > 1 {
        file[input.len() % first] ^= 1;
        assert!(!store(&file).intact, "an edit goes unnoticed");
    }
    Some(())
}

fn render(line: &str) -> Option<()> {
    for format in [Format::Json, Format::Ocsf, Format::Ocsf11, Format::Ecs, Format::Cef] {
        let event = format.render(line).ok()?;
        assert_printable(&event.id);
        assert_printable(&event.text);
        if format.is_json() {
            let parsed = serde_json::from_str::<IgnoredAny>(&event.text);
            assert!(parsed.is_ok(), "{format} is not JSON: {}", event.text);
        } else {
            assert_cef(&event.text);
        }
    }
    Some(())
}

/// No text of the record moves the header's end, or makes a key of the extension.
fn assert_cef(text: &str) {
    let bare = text.replace(r"\\", "").replace(r"\|", "").replace(r"\=", "");
    let fields: Vec<_> = bare.splitn(8, '|').collect();
    assert!(fields.len() == 8 && fields[6].parse::<u8>().is_ok(), "{text}");
    let key = |(at, _)| fields[7][..at].rsplit(' ').next().unwrap_or_default();
    let mut keys: Vec<_> = fields[7].match_indices('=').map(key).collect();
    assert!(keys.iter().all(|key| key.starts_with(char::is_alphabetic)), "{text}");
    keys.retain(|key| ["act", "dhost", "dst", "externalId"].contains(key));
    keys.sort_unstable();
    assert!(keys.windows(2).all(|pair| pair[0] != pair[1]), "{text}");
}

/// Makes `file` the journal, and verifies it.
fn store(file: &[u8]) -> StreamReport {
    let folder = Path::new(jail::INSIDE);
    let name = format!("19700101T000000.000000Z-{STREAM}-000001.jsonl");
    fs::write(folder.join(name), file).expect("the jail has room");
    let mut reports = verify(folder).expect("the folder is there");
    reports.next().expect("it has a stream").expect("the file is there")
}

fn entries(input: &[u8]) -> Vec<Entry> {
    let parse = |line| serde_json::from_str(str::from_utf8(line).ok()?).ok();
    lines(input).filter_map(parse).collect()
}

/// The finished lines.
fn lines(file: &[u8]) -> impl Iterator<Item = &[u8]> {
    file.split_inclusive(|&byte| byte == b'\n').filter_map(|line| line.strip_suffix(b"\n"))
}

/// Each record of the fixture, and its first two and three together.
fn files() -> Vec<Vec<u8>> {
    let fixture = fixtures("audit/tests/fixtures/v1").concat();
    let lines: Vec<_> = fixture.split_inclusive(|&byte| byte == b'\n').map(Vec::from).collect();
    let odd = br#"{"event":"dns","host":"\u001b\u202e a=b|\\","labels":{"a b":"\n"}}"#;
    let odd = record(&entries(&[&odd[..], b"\n"].concat().repeat(2)), STREAM);
    [vec![lines[..2].concat(), lines[..3].concat(), odd], lines].concat()
}

/// That of the fixture.
const STREAM: &str = "9f3a6c1d5e7b2048";
