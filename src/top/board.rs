//! What `top` knows, in bounded memory.

use std::collections::HashMap;

use jiff::Timestamp;
use outgate_api::control::{self, Usage};
use outgate_audit::Line;

use super::meter::Meter;
use crate::log::{Counts, Denials, Seen, shown};

#[derive(Default)]
pub(super) struct Board {
    pub(super) all: Meter<HISTORY_SECONDS>,
    /// By id.
    pub(super) sandboxes: HashMap<String, Sandbox>,
    pub(super) destinations: HashMap<String, Meter>,
    pub(super) denials: Denials,
}

#[derive(Default)]
pub(super) struct Sandbox {
    pub(super) name: String,
    pub(super) quarantined: bool,
    pub(super) ended: bool,
    pub(super) meter: Meter,
    /// What its gateway said last. While there is one, rates of bytes come from its changes.
    pub(super) usage: Option<Usage>,
}

impl Board {
    pub(super) fn add(&mut self, line: Line<'_>, seen: &Seen<'_>) {
        let mut counts = Counts::of(seen);
        self.denials.add(line, seen);
        if !counts.is_empty() && !seen.destination().is_empty() {
            let meter = place(&mut self.destinations, seen.destination(), |meter| meter.last);
            meter.add(line.time, counts);
        }
        if !seen.sandbox_id.is_empty() {
            let sandbox = self.sandbox(&seen.sandbox_id, &seen.sandbox);
            if sandbox.usage.is_some() {
                (counts.bytes_out, counts.bytes_in) = (0, 0);
            }
            sandbox.meter.add(line.time, counts);
            match &*seen.action {
                "quarantine" => sandbox.quarantined = true,
                "release" => sandbox.quarantined = false,
                "detach" => sandbox.ended = true,
                _ => {}
            }
        }
        self.all.add(line.time, counts);
    }

    /// Takes what the gateways say now. Sandboxes that they leave out go by the journal alone.
    pub(super) fn update(&mut self, listed: &[control::Sandbox], now: Timestamp) {
        let asked =
            self.sandboxes.iter_mut().filter_map(|(id, it)| Some((id.clone(), it.usage.take()?)));
        let before: HashMap<_, _> = asked.collect();
        for listed in listed {
            let sandbox = self.sandbox(&listed.id, &listed.name);
            (sandbox.quarantined, sandbox.usage) = (listed.quarantined, listed.usage);
            let moved = listed.usage.zip(before.get(&listed.id)).map(|(usage, before)| Counts {
                bytes_out: usage.bytes_out.saturating_sub(before.bytes_out),
                bytes_in: usage.bytes_in.saturating_sub(before.bytes_in),
                ..Counts::default()
            });
            sandbox.meter.last = sandbox.meter.last.max(listed.attached);
            if let Some(moved) = moved.filter(|moved| !moved.is_empty()) {
                sandbox.meter.add(now, moved);
                self.all.add(now, moved);
            }
        }
    }

    fn sandbox(&mut self, id: &str, name: &str) -> &mut Sandbox {
        let sandbox = place(&mut self.sandboxes, id, |sandbox| sandbox.meter.last);
        if sandbox.name.is_empty() {
            sandbox.name = shown(name);
        }
        sandbox
    }
}

/// The row for `key`. A full table first forgets the half that has been quiet for longest.
fn place<'a, T: Default>(
    rows: &'a mut HashMap<String, T>,
    key: &str,
    last: fn(&T) -> Timestamp,
) -> &'a mut T {
    let key = shown(key);
    if rows.len() >= MAX_ROWS && !rows.contains_key(&key) {
        let mut all = Vec::from_iter(rows.drain());
        all.select_nth_unstable_by_key(MAX_ROWS / 2, |(_, row)| last(row));
        rows.extend(all.drain(MAX_ROWS / 2..));
    }
    rows.entry(key).or_default()
}

/// Half of it holds a large host's sandboxes.
const MAX_ROWS: usize = 8192;

/// A column of a wide terminal's graph for each.
const HISTORY_SECONDS: usize = 240;
