//! The table of `outgate ps`.

use std::time::Duration;

use anstyle::Style;
use futures_util::stream::{self, StreamExt};
use jiff::Timestamp;
use outgate_api::control::{Gateway, Sandbox, StandingQuarantine};
use outgate_common::text::{self, escaped};
use outgate_daemon::Config;
use outgate_policy::Mode;
use outgate_runner::{Registry, Shim, Status};
use serde::Serialize;
use tokio::time::timeout;

use super::quarantine::all_standing;
use crate::log::terminal_width;

/// A sandbox as its gateway and, if it has one, its shim know it.
#[derive(Serialize)]
pub(super) struct Listed {
    #[serde(flatten)]
    sandbox: Sandbox,
    #[serde(flatten)]
    status: Option<Status>,
}

pub(super) async fn with_status(registry: &Registry, sandboxes: Vec<Sandbox>) -> Vec<Listed> {
    let ask = async |sandbox: Sandbox| {
        let status = timeout(SHIM_PATIENCE, Shim { registry, name: &sandbox.name }.status()).await;
        Listed { status: status.ok().and_then(Result::ok), sandbox }
    };
    stream::iter(sandboxes).map(ask).buffered(SHIMS_AT_ONCE).collect().await
}

pub(super) fn table(sandboxes: &[Listed], notes: &[String], now: Timestamp) -> String {
    let mut rows = vec![HEADING.map(String::from)];
    rows.extend(sandboxes.iter().map(|sandbox| row(sandbox, now)));
    let mut lines = lay_out(&rows, terminal_width().unwrap_or(usize::MAX));
    lines[0] = format!("{BOLD}{}{BOLD:#}", lines[0]);
    if sandboxes.iter().any(|it| it.sandbox.policy_error.is_some()) {
        lines.push("\nstale: a changed file was refused and the old policy stays; `outgate reload` says why".into());
    }
    let waiting: usize = sandboxes.iter().map(|it| it.sandbox.questions).sum();
    if waiting > 0 {
        let questions = text::counted(waiting as u64, "question");
        lines.push(format!("\n{questions} for a person; `outgate approvals` lists what is asked"));
    }
    lines.extend(notes.iter().map(|note| format!("\n{BOLD}{}{BOLD:#}", escaped(note))));
    lines.join("\n")
}

/// What concerns the whole host: its standing quarantines, and the files that `daemon` has refused.
pub(super) fn notes(
    daemon: Option<Gateway>,
    config: &Config,
    sandboxes: &[Sandbox],
) -> Vec<String> {
    let quarantines = all_standing(daemon.as_ref(), config);
    let describe = |it: &StandingQuarantine| {
        let (arguments, since) = (it.arguments(), it.since);
        match &it.sandbox {
            None => Some(format!(
                "`quarantine {arguments}` stands since {since:.0}, for new sandboxes too"
            )),
            Some(_) if sandboxes.iter().any(|sandbox| it.covers(&sandbox.labels)) => None,
            Some(name) => Some(format!(
                "{name} is stopped, and stays quarantined until `outgate release {name}`"
            )),
        }
    };
    let mut notes = Vec::from_iter(quarantines.iter().filter_map(describe));
    let Some(Gateway { ceiling_error, policy_errors, .. }) = daemon else { return notes };
    let why = "`outgate reload` says why";
    notes.extend(ceiling_error.map(|_| {
        format!("the ceiling's file is invalid, and the last good one is in force; {why}")
    }));
    notes.extend(
        policy_errors
            .keys()
            .map(|name| format!("no sandbox can start with the policy {name}; {why}")),
    );
    notes.dedup();
    notes
}

/// The lists are cut first. Then whole columns go, and the name is cut last, as commands need it.
fn lay_out(rows: &[[String; 9]], room: usize) -> Vec<String> {
    let whole: [usize; 9] =
        std::array::from_fn(|n| rows.iter().map(|row| row[n].len()).max().unwrap_or(0));
    let total = |widths: &[usize; 9]| {
        let shown = widths.iter().filter(|&&width| width > 0);
        shown.map(|width| width + GAP.len()).sum::<usize>() - GAP.len()
    };
    let mut widths = whole;
    LISTS.into_iter().for_each(|list| widths[list] = whole[list].min(MIN_LIST_WIDTH));
    for column in LEAST_NEEDED {
        if total(&widths) > room {
            widths[column] = 0;
        }
    }
    widths[0] = widths[0].saturating_sub(total(&widths).saturating_sub(room)).max(1);
    while total(&widths) < room {
        let cut = LISTS.into_iter().filter(|&list| (1..whole[list]).contains(&widths[list]));
        let Some(narrowest) = cut.min_by_key(|&list| widths[list]) else { break };
        widths[narrowest] += 1;
    }
    let cell = |(ascii, width): (&String, usize)| match ascii.len() <= width {
        true => ascii.clone() + &" ".repeat(width - ascii.len()),
        false => format!("{}…", &ascii[..width - 1]),
    };
    let line = |row: &[String; 9]| {
        let cells = row.iter().zip(widths).filter(|&(_, width)| width > 0).map(cell);
        Vec::from_iter(cells).join(GAP).trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

fn row(Listed { sandbox, status }: &Listed, now: Timestamp) -> [String; 9] {
    let state = match sandbox.mode {
        _ if sandbox.quarantined => "quarantined",
        Mode::Enforce => "enforce",
        Mode::Audit => "audit",
    };
    let paused = if status.as_ref().is_some_and(|it| it.paused) { ",paused" } else { "" };
    let stale = if sandbox.policy_error.is_some() { ",stale" } else { "" };
    let until = |time: Timestamp| span(time.duration_since(now));
    let grants =
        sandbox.grants.iter().map(|it| format!("grant {} ({} left)", it.rule, until(it.expires)));
    let policy: Vec<_> = sandbox.layers.iter().cloned().chain(grants).collect();
    let labels: Vec<_> =
        sandbox.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let usage = sandbox.usage.unwrap_or_default();
    let cells = [
        sandbox.name.clone(),
        sandbox.interface.clone(),
        format!("{state}{paused}{stale}"),
        span(now.duration_since(sandbox.attached)),
        usage.connections.to_string(),
        text::size(usage.bytes_out),
        text::size(usage.bytes_in),
        policy.join(", "),
        labels.join(","),
    ];
    cells.map(|cell| if cell.is_empty() { "-".into() } else { escaped(&cell) })
}

fn span(span: jiff::SignedDuration) -> String {
    text::duration(span.as_millis().try_into().unwrap_or_default())
}

/// A shim answers at once, unless its sandbox is still starting.
const SHIM_PATIENCE: Duration = Duration::from_millis(500);
/// Each takes two descriptors.
const SHIMS_AT_ONCE: usize = 128;
const HEADING: [&str; 9] =
    ["NAME", "INTERFACE", "STATE", "AGE", "OPEN", "SENT", "RECEIVED", "POLICY", "LABELS"];
/// The policy and the labels, which can be of any length.
const LISTS: [usize; 2] = [7, 8];
const MIN_LIST_WIDTH: usize = 12;
/// The columns in the order in which a narrow terminal loses them.
const LEAST_NEEDED: [usize; 8] = [1, 3, 6, 4, 8, 7, 5, 2];
const GAP: &str = "  ";
const BOLD: Style = Style::new().bold();

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_fits_any_terminal_and_is_whole_in_a_pipe() {
        let (policy, labels) = ("--allow a.test, ".repeat(30), "team=data,".repeat(300));
        let cells = [
            "run-5e1c09aa",
            "veth17",
            "enforce",
            "2 min 5 s",
            "1",
            "812 B",
            "1.5 MB",
            &policy,
            &labels,
        ];
        let rows = [HEADING, cells].map(|row| row.map(String::from));
        for room in 1..200 {
            let lines = lay_out(&rows, room);
            assert!(lines.iter().all(|line| line.chars().count() <= room), "{room}: {lines:?}");
            assert_eq!(lines[1].starts_with("run-5e1c09aa"), room >= 12, "{room}: {lines:?}");
        }
        let expected = [
            "NAME          STATE    OPEN  SENT   RECEIVED  POLICY            LABELS",
            "run-5e1c09aa  enforce  1     812 B  1.5 MB    --allow a.test,…  team=data,team=…",
        ];
        assert_eq!(lay_out(&rows, 80), expected);
        assert_eq!(
            lay_out(&rows, usize::MAX).join("\n") + "\n",
            text::columns(HEADING, [rows[1].clone()])
        );
    }
}
