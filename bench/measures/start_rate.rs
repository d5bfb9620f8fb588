//! How many containers `outgate run -- true` starts and ends in a second, with a daemon.

use std::thread;

use anyhow::{Result, ensure};
use serde_json::json;

use crate::rig::{Gateway, Setup};
use crate::rounds::{Figure, Turn, Work};
use crate::table::Row;

pub(super) fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let lab = setup.lab()?;
    let _gateway = Gateway::start(&lab)?;
    let run = |_| lab.outgate().args(["run", "--", "true"]).read().map(drop);

    let mut rows = Vec::new();
    for callers in CALLERS {
        let work = Work {
            measure: format!("Starts, {callers} at a time"),
            amount: RUNS as f64,
            figure: Figure::Rate("a second"),
            cpu: ("ms", 1e3),
        };
        let run_all = || {
            thread::scope(|scope| {
                let call = |_| scope.spawn(|| (0..RUNS / callers).try_for_each(run));
                let threads = Vec::from_iter((0..callers).map(call));
                threads.into_iter().try_for_each(|it| Ok(it.join().expect("a caller panicked")?))
            })
        };
        rows.extend(work.compare(setup.rounds, &["Outgate"], |_| Turn::take(&[], run_all))?);
    }

    let ends = lab.journal().count(&json!({ "event": "command", "exit_status": 0 }));
    let runs = (setup.rounds + 1) * RUNS * CALLERS.len();
    ensure!(ends == runs as u64, "the journal has {ends} commands of {runs}");
    // A shim outlives `run`, so its CPU time is not among our children's.
    Ok(rows.into_iter().map(|row| Row { cpu: None, ..row }).collect())
}

const CALLERS: [usize; 2] = [1, 8];
/// In a turn, shared evenly among the callers.
const RUNS: usize = 40;
