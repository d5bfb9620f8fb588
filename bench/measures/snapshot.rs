//! The time of `outgate snapshot` on a container, and of a start from it, at two sizes.

use anyhow::{Result, ensure};
use outgate_lab::Lab;

use crate::rig::{Gateway, Setup};
use crate::rounds::{Figure, Turn, Work};
use crate::table::Row;

pub(super) fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let lab = setup.lab()?;
    let _gateway = Gateway::start(&lab)?;

    let mut rows = Vec::new();
    for size in [SMALL, LARGE] {
        // The lifetime ends the sandbox should this program be interrupted.
        lab.outgate().args(["create", "--name", "box", "--ttl", "30m"]).read()?;
        let measured = take(setup, &lab, size);
        lab.outgate().args(["rm", "box"]).read()?;
        rows.extend(measured?);
    }
    rows.extend(start(setup, &lab)?);
    // A shim outlives each command, so its CPU time is not among our children's.
    Ok(rows.into_iter().map(|row| Row { cpu: None, ..row }).collect())
}

/// Fills the sandbox, and times snapshots of it. The last one stays, with the size as its tag.
fn take(setup: &Setup, lab: &Lab, (size, bytes): (&str, u64)) -> Result<Vec<Row>> {
    // Random bytes, since zeros need not be copied.
    let fill = format!("head -c {bytes} /dev/urandom > {FILE} && sync {FILE}");
    lab.outgate().args(["exec", "box", "--", "sh", "-c", &fill]).read()?;
    let snapshot = || Ok(lab.outgate().args(["snapshot", "box", size]).read().map(drop)?);
    snapshot()?;
    let rows =
        work(format!("`snapshot` of {size}"), 1).compare(setup.rounds, &["Outgate"], |_| {
            lab.outgate().args(["snapshots", "rm", size]).read()?;
            Turn::take(&[], snapshot)
        })?;

    let run = lab.outgate().args(["run", &format!("--image=snapshot:{size}")]);
    let kept = run.args(["--", "stat", "-c%s", FILE]).read()?;
    ensure!(kept.trim_end() == bytes.to_string(), "the snapshot has {kept:?} bytes of {bytes}");
    Ok(rows)
}

fn start(setup: &Setup, lab: &Lab) -> Result<Vec<Row>> {
    let contestants = [
        ("no snapshot", None),
        ("a snapshot of 1 MiB", Some(SMALL.0)),
        ("a snapshot of 1 GiB", Some(LARGE.0)),
    ];
    let names = contestants.map(|(name, _)| name);
    work("Running `true` from a snapshot".into(), RUNS).compare(setup.rounds, &names, |index| {
        let image = contestants[index].1.map(|tag| format!("--image=snapshot:{tag}"));
        let run = |_| lab.outgate().arg("run").args(&image).args(["--", "true"]).read().map(drop);
        Turn::take(&[], || Ok((0..RUNS).try_for_each(run)?))
    })
}

fn work(measure: String, amount: usize) -> Work {
    Work { measure, amount: amount as f64, figure: Figure::Time, cpu: ("ms", 1e3) }
}

/// A tag, and the bytes that the snapshot holds.
const SMALL: (&str, u64) = ("1MiB", 1 << 20);
const LARGE: (&str, u64) = ("1GiB", 1 << 30);
const FILE: &str = "/var/tmp/noise";
/// In a turn, one after another.
const RUNS: usize = 10;
