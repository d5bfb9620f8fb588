//! The time from `outgate resume` to the answer of an `outgate exec`, on each runtime.

use anyhow::{Result, ensure};
use outgate_lab::Lab;
use serde_json::json;

use super::runtimes::RUNTIMES;
use crate::bare::LINE;
use crate::rig::{Gateway, Setup};
use crate::rounds::{Figure, Turn, Work};
use crate::table::Row;

pub(super) fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let lab = setup.lab()?;
    let _gateway = Gateway::start(&lab)?;

    let mut rows = Vec::new();
    for (name, flags, _) in RUNTIMES {
        let work = Work {
            measure: format!("`resume` and an `exec`, {name}"),
            amount: WAKINGS as f64,
            figure: Figure::Time,
            cpu: ("ms", 1e3),
        };
        // The lifetime ends the sandbox should this program be interrupted.
        lab.outgate().args(["create", "--name", "box", "--ttl", "10m"]).args(flags).read()?;
        let measured = work.compare(setup.rounds, &["Outgate"], |_| {
            let turns = (0..WAKINGS).map(|_| wake(&lab)).collect::<Result<Vec<_>>>()?;
            Ok(turns[0].timed_at(turns.iter().map(|turn| turn.wall).sum()))
        });
        lab.outgate().args(["rm", "box"]).read()?;
        // The sandbox outlives each turn, so its CPU time is not among our children's.
        rows.extend(measured?.into_iter().map(|row| Row { cpu: None, ..row }));
    }

    let steps = (setup.rounds + 1) * WAKINGS * RUNTIMES.len();
    for command in ["pause", "resume", "echo"] {
        let ends = lab.journal().count(&json!({ "command": command, "exit_status": 0 }));
        ensure!(ends == steps as u64, "the journal has `{command}` {ends} times of {steps}");
    }
    Ok(rows)
}

/// Pauses the sandbox before the clock starts.
fn wake(lab: &Lab) -> Result<Turn> {
    lab.outgate().args(["pause", "box"]).read()?;
    Turn::take(&[], || {
        lab.outgate().args(["resume", "box"]).read()?;
        let answer = lab.outgate().args(["exec", "box", "--", "echo", LINE]).read()?;
        ensure!(answer.trim_end() == LINE, "it printed {answer:?}");
        Ok(())
    })
}

/// In a turn, one after another.
const WAKINGS: usize = 10;
