//! The time of `outgate run -- true`, from start to exit, beside runc alone.

use anyhow::{Result, ensure};
use outgate_lab::{Command, Lab};
use serde_json::json;

use crate::bare;
use crate::rig::{Gateway, Setup};
use crate::rounds::{Figure, Turn, Work};
use crate::table::Row;

pub(super) fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let (served, alone) = (setup.lab()?, setup.lab()?);
    let gateway = Gateway::start(&served)?;
    bare::write_bundle(&alone, &["true"])?;

    let run = |lab: &Lab| lab.outgate().args(["run", "--", "true"]);
    let contestants: [(_, &[_], &dyn Fn() -> Command); 3] = [
        ("bare runc", &[], &|| bare::runc(&alone)),
        ("Outgate, with a daemon", &gateway.processes, &|| run(&served)),
        ("Outgate, without", &[], &|| run(&alone)),
    ];
    let work = Work {
        measure: "Running `true`".into(),
        amount: RUNS as f64,
        figure: Figure::Time,
        cpu: ("ms", 1e3),
    };
    let rows = work.compare(setup.rounds, &contestants.map(|(name, ..)| name), |index| {
        let (_, processes, command) = contestants[index];
        Turn::take(processes, || Ok((0..RUNS).try_for_each(|_| command().read().map(drop))?))
    })?;

    let runs = (setup.rounds + 1) * RUNS;
    for (lab, writers) in [(&served, 1), (&alone, runs)] {
        let ends = lab.journal().find(&json!({ "event": "command", "exit_status": 0 }));
        ensure!(ends.len() == runs, "the journal has {} commands of {runs}", ends.len());
        // Each gateway writes a stream of its own, which shows whose gateway a run used.
        let streams = ends.chunk_by(|a, b| a["stream"] == b["stream"]).count();
        ensure!(streams == writers, "{streams} gateways served the runs, not {writers}");
    }
    // A shim and an on-demand gateway outlive `run`, so their CPU time is not among our children's.
    Ok(rows.into_iter().map(|row| Row { cpu: None, ..row }).collect())
}

/// In a turn, one after another.
const RUNS: usize = 10;
