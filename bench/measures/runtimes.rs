//! The time to a sandbox's first line of output on each runtime, beside that runtime alone.

use std::io::{BufRead, BufReader};

use anyhow::{Context, Result, ensure};
use outgate_lab::{Command, Lab, Process};
use serde_json::json;

use crate::bare::{self, LINE};
use crate::rig::{Gateway, Setup};
use crate::rounds::{Figure, Turn, Work};
use crate::table::Row;

pub(super) fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let lab = setup.lab()?;
    let gateway = Gateway::start(&lab)?;
    bare::write_bundle(&lab, &["echo", LINE])?;
    bare::write_guest(&lab)?;

    let mut rows = Vec::new();
    for (name, flags, bare) in RUNTIMES {
        let work = Work {
            measure: format!("First line, {name}"),
            amount: 1.0,
            figure: Figure::Time,
            cpu: ("ms", 1e3),
        };
        let ours = || lab.outgate().arg("run").args(flags).args(["--", "echo", LINE]);
        rows.extend(work.compare(setup.rounds, &["bare", "Outgate, with a daemon"], |index| {
            match index {
                0 => first_line(&[], bare(&lab)),
                _ => first_line(&gateway.processes, ours()),
            }
        })?);
    }
    // A runtime's CPU time is counted only when it exits, which is after the clock has stopped.
    rows.iter_mut().for_each(|row| row.cpu = None);

    let ends = lab.journal().count(&json!({ "event": "command", "exit_status": 0 }));
    // The extra one showed the bare guest how to boot.
    let runs = (setup.rounds + 1) * RUNTIMES.len() + 1;
    ensure!(ends == runs as u64, "the journal has {ends} commands of {runs}");
    Ok(rows)
}

/// Times a command up to its first line, and then lets it end.
fn first_line(gateway: &[Process], command: Command) -> Result<Turn> {
    let (mut child, mut line) = (None, String::new());
    let turn = Turn::take(gateway, || {
        let stdout = child.insert(command.spawn()?).stdout.as_mut().context("no stdout")?;
        BufReader::new(stdout).read_line(&mut line)?;
        Ok(())
    })?;
    let output = child.context("nothing was started")?.wait_with_output()?;
    ensure!(line.trim_end() == LINE && output.status.success(), "it printed {line:?}: {output:?}");
    Ok(turn)
}

/// A name, the flags that choose it, and the same runtime without Outgate.
type Runtime = (&'static str, &'static [&'static str], fn(&Lab) -> Command);

pub(super) const RUNTIMES: [Runtime; 3] = [
    ("runc", &["--runtime", "container"], bare::runc),
    ("runsc", &["--runtime", "gvisor", "--gvisor-network", "host"], bare::runsc),
    ("QEMU", &["--runtime", "qemu"], bare::qemu),
];
