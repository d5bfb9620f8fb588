//! `outgate log export`: the cursor, the retries, and what is said of anything that is left out.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Write;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use outgate_lab::Command;
use serde_json::Value;

use crate::support::*;

#[test]
fn none_of_100_000_is_missing_after_outages_and_kills() -> Result<()> {
    let lab = lab()?;
    for stream in 0..1000 {
        write_stream(&lab, stream, 1, 1..=50)?;
    }
    write_stream(&lab, 1000, 1, 1..=25_000)?;
    write_stream(&lab, 1000, 2, 25_001..=50_000)?;
    let (stored, calls) = (Arc::new(Mutex::new(HashSet::new())), Arc::new(AtomicUsize::new(0)));
    let (store, count) = (Arc::clone(&stored), Arc::clone(&calls));
    let siem = lab.web(lab.name(GOOD), move |request| {
        let call = count.fetch_add(1, Ordering::SeqCst);
        if call % 23 == 1 {
            return Response::new(503, "").with("Retry-After", "0");
        }
        let body = String::from_utf8_lossy(&request.body);
        let items = body.lines().step_by(2).enumerate().map(|(index, action)| {
            if call % 17 == 3 && index % 2 == 0 {
                return r#"{"create":{"status":429}}"#;
            }
            store.lock().expect("no holder panics").insert(action.to_owned());
            r#"{"create":{"status":201}}"#
        });
        let items = items.collect::<Vec<_>>().join(",");
        Response::new(200, format!(r#"{{"errors":true,"items":[{items}]}}"#))
    })?;
    let url = format!("elastic+http://{}/outgate", siem.address());
    let exporter = || export(&lab, &url).args(["--format", "json", "--no-gzip"]);

    for round in 0..12 {
        let enough = calls.load(Ordering::SeqCst) + 1 + round % 4;
        let mut child = exporter().arg("--follow").with(|it| it.stderr(Stdio::null())).spawn()?;
        let waited = wait_until("more requests", || calls.load(Ordering::SeqCst) >= enough);
        child.kill()?;
        child.wait()?;
        waited?;
    }
    let last: Value = serde_json::from_str(&exporter().arg("--json").read()?)?;

    assert_eq!(stored.lock().expect("no holder panics").len(), 100_000);
    assert!(last["delivered"].as_u64().is_some_and(|it| (1..100_000).contains(&it)), "{last}");
    assert_eq!([&last["refused"], &last["missing"], &last["lag_bytes"]], [0, 0, 0]);
    assert_contains(&exporter().arg("--json").read()?, r#""delivered":0"#);
    Ok(())
}

#[test]
fn a_cursor_of_version_1_resumes_even_if_its_end_is_torn() -> Result<()> {
    let lab = lab()?;
    let name = "20251225T100000.000000Z-9f3a6c1d5e7b2048-000001.jsonl";
    let fixtures = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("audit/tests/fixtures");
    let journal = fs::read_to_string(fixtures.join("v1").join(name))?;
    let (cursor, folder) =
        (fs::read_to_string(fixtures.join("cursor-v1/cursor"))?, own_folder(&lab));
    fs::create_dir_all(&folder)?;
    fs::write(lab.path("state/audit").join(name), &journal)?;
    fs::write(folder.join("cursor"), cursor + r#"{"file":"2025"#)?;

    assert!(export(&lab, "-").read()?.lines().eq(journal.lines().skip(10)));
    assert_eq!(export(&lab, "-").read()?, "");

    fs::write(folder.join("cursor"), "{\"v\":2}\n")?;
    assert_contains(&complaint(export(&lab, "-"), 2)?, "version 1, not 2");
    Ok(())
}

#[test]
fn holes_and_lines_that_are_no_record_are_set_aside_and_block_nothing() -> Result<()> {
    let lab = lab()?;
    let first = write_stream(&lab, 1, 1, 1..=3)?;
    assert_eq!(export(&lab, "-").read()?.lines().count(), 3);
    fs::remove_file(first)?;
    let third = write_stream(&lab, 1, 3, 8..=9)?;
    File::options().append(true).open(third)?.write_all(b"nonsense\n{\"v\":1,\"ti")?;
    write_stream(&lab, 2, 1, 1..=2)?;

    let output = export(&lab, "-").output()?;
    assert!(output.status.success());
    assert_eq!(String::from_utf8(output.stdout)?.lines().count(), 4);
    assert_contains(&String::from_utf8(output.stderr)?, "4 delivered, 2 dead letters, 4 missing");
    let notes = fs::read_to_string(own_folder(&lab).join("refused.ndjson"))?;
    let notes: Vec<Value> = notes.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    assert_eq!([&notes[0]["first_seq"], &notes[0]["last_seq"]], [4, 7]);
    assert_eq!([&notes[1]["line"], &notes[2]["line"]], ["nonsense", r#"{"v":1,"ti"#]);
    Ok(())
}

#[test]
fn a_receiver_that_stays_down_is_named_and_nothing_is_passed_over() -> Result<()> {
    let lab = lab()?;
    write_stream(&lab, 1, 1, 1..=3)?;
    let address = lab.name(GOOD);
    let url = format!("http://{address}/in");
    lab.web(address, |_| Response::new(503, "").with("Retry-After", "600"))?;
    assert_contains(&complaint(export(&lab, &url), 1)?, "503");

    let secret = complaint(export(&lab, &format!("http://me:hunter2@{address}/")), 2)?;
    assert!(!secret.contains("hunter2"), "{secret}");
    assert_eq!(export(&lab, "-").read()?.lines().count(), 3);
    Ok(())
}

#[test]
fn a_name_has_one_exporter_at_a_time() -> Result<()> {
    let lab = lab()?;
    write_stream(&lab, 1, 1, 1..=1)?;
    let mut first =
        export(&lab, "-").arg("--follow").with(|it| it.stdout(Stdio::piped())).spawn()?;
    wait_until("it has the cursor", || own_folder(&lab).join("cursor").exists())?;
    let second = complaint(export(&lab, "-"), 2);
    // With nobody left to read, it ends by itself.
    drop(first.stdout.take());
    first.wait()?;
    assert_contains(&second?, "running already");
    Ok(())
}

fn export(lab: &Lab, to: &str) -> Command {
    lab.outgate().args(["log", "export", "--name", "siem", "--to", to])
}

fn own_folder(lab: &Lab) -> PathBuf {
    lab.path("state/audit/.export/siem")
}

fn complaint(command: Command, status: i32) -> Result<String> {
    let output = command.output()?;
    let text = String::from_utf8(output.stderr)?;
    assert_eq!(output.status.code(), Some(status), "{text}");
    Ok(text)
}

/// Writes one file of a stream, as a recorder that is gone might have left it.
pub(crate) fn write_stream(
    lab: &Lab,
    stream: u32,
    number: u32,
    records: RangeInclusive<u64>,
) -> Result<PathBuf> {
    let folder = lab.path("state/audit");
    fs::create_dir_all(&folder)?;
    let path = folder.join(format!("20251225T100000.000000Z-{stream:016x}-{number:06}.jsonl"));
    let head = format!(r#""v":1,"time":"2025-12-25T10:00:00.000000Z","stream":"{stream:016x}""#);
    let line = |seq| format!(r#"{{{head},"node":"n","seq":{seq},"event":"gap","prev":""}}"#);
    fs::write(&path, records.map(line).collect::<Vec<_>>().join("\n") + "\n")?;
    Ok(path)
}
