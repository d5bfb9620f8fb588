//! Records a second into the journal and out of it, and a query over ten million.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use outgate_api::channel;
use outgate_api::journal::Journal;
use outgate_api::record::Entry;
use outgate_api::recorder::{FromRecorder, OpenSlots, ToRecorder};
use outgate_api::spool::Spool;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::rig::Setup;
use crate::table::{Row, Spread};
use crate::usage;

pub(super) fn record(setup: &Setup) -> Result<Vec<Row>> {
    let rates = rounds(setup, || {
        let state = TempDir::new()?;
        let seconds = on_one_core(|| fill(state.path(), setup.records))?;
        summarise(setup, state.path(), setup.records)?;
        Ok(setup.records as f64 / seconds)
    })?;
    Ok(vec![Row::alone("Recording, on one core", Spread::of(rates), "records/s")])
}

pub(super) fn export(setup: &Setup) -> Result<Vec<Row>> {
    let state = TempDir::new()?;
    fill(state.path(), setup.records)?;
    let row = |format| {
        let seconds = || on_one_core(|| deliver(setup, state.path(), format));
        let rates = rounds(setup, || Ok(setup.records as f64 / seconds()?))?;
        let row = Row::alone("Exporting, on one core", Spread::of(rates), "records/s");
        Ok(Row { contestant: format, ..row })
    };
    ["json", "ocsf", "ecs", "cef"].into_iter().map(row).collect()
}

/// Runs once at each size, since a turn is long.
pub(super) fn query(setup: &Setup) -> Result<Vec<Row>> {
    let state = TempDir::new()?;
    fill(state.path(), setup.records)?;
    let small = summarise(setup, state.path(), setup.records)?;

    // Links spare the disk, and the reader merges them as so many streams.
    let files = fs::read_dir(state.path().join("audit"))?.map(|file| Ok(file?.path()));
    for file in files.collect::<Result<Vec<_>>>()? {
        if file.extension().is_some_and(|extension| extension == "jsonl") {
            (1..COPIES).try_for_each(|n| {
                fs::hard_link(&file, file.with_extension(format!("{n}.jsonl")))
            })?;
        }
    }
    let large = summarise(setup, state.path(), setup.records * COPIES)?;

    let rows = |records, (seconds, peak)| {
        [
            Row::alone(format!("A summary of {records} records"), Spread::of([seconds]), "s"),
            Row::alone(format!("Peak memory for {records} records"), Spread::of([peak]), "MiB"),
        ]
    };
    Ok([rows(setup.records, small), rows(setup.records * COPIES, large)]
        .into_iter()
        .flatten()
        .collect())
}

/// Sends entries to a real recorder as a worker does. Returns the seconds until all are written.
fn fill(state: &Path, records: u64) -> Result<f64> {
    let dir = state.join("audit");
    fs::create_dir(&dir)?;
    let (ours, theirs) = UnixStream::pair()?;
    let recorder = std::thread::spawn(move || outgate_audit::record(&dir, theirs.into()));
    let seconds =
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let (mut orders, mut answers) =
                channel::open::<ToRecorder, FromRecorder>(ours.into(), 1 << 16)?;
            orders
                .send(&ToRecorder::Start { node: "bench".into(), max_bytes: 1 << 40 }, &[])
                .await?;
            answers.recv().await?.context("the recorder did not start")?;
            let (writer, theirs) = UnixStream::pair()?;
            let spool = File::from(memfd_create("spool", MemfdFlags::CLOEXEC)?);
            Spool::format(&spool)?;
            let order = ToRecorder::Spool { id: 0, open_slots: OpenSlots::Close };
            orders.send(&order, &[spool.as_fd(), theirs.as_fd()]).await?;
            let (journal, _) = Journal::open(&spool, writer.into())?;

            let (mut allowed, mut denied) = (entry("allow", "rule")?, entry("deny", "no-rule")?);
            denied.rule = None;
            let started = Instant::now();
            for n in 0..records {
                // Every tenth name is new, as in a flood, so that a summary's tables overflow.
                let (entry, name) =
                    if n % 10 == 0 { (&mut denied, n) } else { (&mut allowed, n % 1000) };
                entry.host = Some(format!("host-{name}.example.com"));
                journal.append(entry);
                if n % IN_FLIGHT == 0 {
                    journal.flush().await?;
                }
            }
            journal.flush().await?;
            anyhow::Ok(started.elapsed().as_secs_f64())
        })?;
    recorder.join().map_err(|_| anyhow!("the recorder panicked"))??;
    Ok(seconds)
}

fn entry(verdict: &str, reason: &str) -> Result<Entry> {
    Ok(serde_json::from_value(json!({
        "event": "connect", "flow": "5c1e0f7a9b3d2e48-1", "direction": "out", "sandbox": "build-17",
        "sandbox_id": "5c1e0f7a9b3d2e48", "labels": {"team": "data"}, "verdict": verdict,
        "reason": reason, "rule": "*.example.com", "policy": format!("sha256:{:064}", 0),
        "protocol": "tls", "address": "203.0.113.10", "port": 443,
    }))?)
}

/// Returns the seconds that an export from the start takes.
fn deliver(setup: &Setup, state: &Path, format: &str) -> Result<f64> {
    let cursors = TempDir::new()?;
    let mut export = log(setup, state);
    export.args(["export", "--to", "-", "--format", format, "--cursor-dir"]).arg(cursors.path());
    let started = Instant::now();
    let mut export = export.spawn()?;
    let lines = io::BufRead::split(
        io::BufReader::with_capacity(1 << 16, export.stdout.take().context("no pipe")?),
        b'\n',
    );
    let lines = lines.map_while(Result::ok).count() as u64;
    ensure!(export.wait()?.success() && lines == setup.records, "{lines} records were exported");
    Ok(started.elapsed().as_secs_f64())
}

/// Returns the seconds that a summary takes, and its peak memory in MiB.
fn summarise(setup: &Setup, state: &Path, records: u64) -> Result<(f64, f64)> {
    let started = Instant::now();
    let mut query =
        log(setup, state).args(["--summary", "--json", "--host", ".example.com"]).spawn()?;
    let (mut stdout, mut text) = (query.stdout.take().context("no pipe")?, vec![0]);
    // The answer is larger than a pipe, so the process is still there when its work is done.
    stdout.read_exact(&mut text)?;
    let (seconds, peak) = (started.elapsed().as_secs_f64(), usage::peak_memory_kib(query.id())?);
    stdout.read_to_end(&mut text)?;
    ensure!(query.wait()?.success(), "the query failed");
    let total = &serde_json::from_slice::<Value>(&text)?["total"];
    let counted: u64 = ["allowed", "denied"].iter().filter_map(|key| total[key].as_u64()).sum();
    ensure!(counted == records, "{counted} of {records} records were counted");
    Ok((seconds, peak / 1024.0))
}

fn log(setup: &Setup, state: &Path) -> Command {
    let mut command = Command::new(&setup.outgate);
    command.arg("--state-dir").arg(state).arg("log").stdout(Stdio::piped());
    command
}

/// Threads and processes that `work` starts share its core.
fn on_one_core<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (all, mut one) = (sched_getaffinity(None)?, CpuSet::new());
    one.set(sched_getcpu());
    sched_setaffinity(None, &one)?;
    let outcome = work();
    sched_setaffinity(None, &all)?;
    outcome
}

/// The first round warms up.
fn rounds(setup: &Setup, mut turn: impl FnMut() -> Result<f64>) -> Result<Vec<f64>> {
    turn()?;
    (0..setup.rounds).map(|_| turn()).collect()
}

/// Of the journal, in the larger query.
const COPIES: u64 = 10;

/// Well within a spool.
const IN_FLIGHT: u64 = 2048;
