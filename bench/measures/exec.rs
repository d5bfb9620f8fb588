//! The time of `outgate exec -- true` in a created sandbox, from start to exit, on each runtime.

use anyhow::{Result, ensure};
use serde_json::json;

use super::runtimes::RUNTIMES;
use crate::rig::{Gateway, Setup};
use crate::rounds::{Figure, Turn, Work};
use crate::table::Row;

pub(super) fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let lab = setup.lab()?;
    let gateway = Gateway::start(&lab)?;

    let mut rows = Vec::new();
    for (name, flags, _) in RUNTIMES {
        let work = Work {
            measure: format!("`exec` of `true`, {name}"),
            amount: STEPS as f64,
            figure: Figure::Time,
            cpu: ("ms", 1e3),
        };
        // The lifetime ends the sandbox should this program be interrupted.
        lab.outgate().args(["create", "--name", "box", "--ttl", "10m"]).args(flags).read()?;
        let step = |_| lab.outgate().args(["exec", "box", "--", "true"]).read().map(drop);
        let measured = work.compare(setup.rounds, &["Outgate"], |_| {
            Turn::take(&gateway.processes, || Ok((0..STEPS).try_for_each(step)?))
        });
        lab.outgate().args(["rm", "box"]).read()?;
        // The sandbox outlives each turn, so its CPU time is not among our children's.
        rows.extend(measured?.into_iter().map(|row| Row { cpu: None, ..row }));
    }

    let ends = lab.journal().count(&json!({ "event": "command", "exit_status": 0 }));
    let steps = (setup.rounds + 1) * STEPS * RUNTIMES.len();
    ensure!(ends == steps as u64, "the journal has {ends} commands of {steps}");
    Ok(rows)
}

/// In a turn, one after another.
const STEPS: usize = 20;
