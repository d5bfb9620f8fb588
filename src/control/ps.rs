//! The table of `outgate ps`.

use anstyle::Style;
use jiff::Timestamp;
use outgate_api::control::Sandbox;
use outgate_common::text::{self, escaped};
use outgate_policy::Mode;

pub(super) fn table(sandboxes: &[Sandbox], now: Timestamp) -> String {
    let table = text::columns(HEADING, sandboxes.iter().map(|sandbox| row(sandbox, now)));
    let mut lines: Vec<_> = table.lines().map(String::from).collect();
    lines[0] = format!("{BOLD}{}{BOLD:#}", lines[0]);
    if sandboxes.iter().any(|sandbox| sandbox.policy_error.is_some()) {
        lines.push("\nstale: a changed file was refused and the old policy stays; `outgate reload` says why".into());
    }
    lines.join("\n")
}

fn row(sandbox: &Sandbox, now: Timestamp) -> [String; 9] {
    let state = match sandbox.mode {
        _ if sandbox.quarantined => "quarantined",
        Mode::Enforce => "enforce",
        Mode::Audit => "audit",
    };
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
        format!("{state}{stale}"),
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

const HEADING: [&str; 9] =
    ["NAME", "INTERFACE", "STATE", "AGE", "OPEN", "SENT", "RECEIVED", "POLICY", "LABELS"];
const BOLD: Style = Style::new().bold();
