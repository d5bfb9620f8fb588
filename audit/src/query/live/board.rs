//! What `top` knows, in bounded memory.

use std::collections::HashMap;

use jiff::Timestamp;
use outgate_api::control::{self, Usage};

use super::meter::Meter;
use crate::query::denials::DenialTally;
use crate::query::filter::Filter;
use crate::query::tally::{Counts, shown};
use crate::reader::Line;

/// Totals and recent rates, by sandbox, destination and kind of denial.
#[derive(Default)]
pub struct Board {
    pub(super) all: Meter<HISTORY_SECONDS>,
    /// By id.
    pub(super) sandboxes: HashMap<String, SandboxActivity>,
    pub(super) destinations: HashMap<String, Meter>,
    pub(super) denials: DenialTally,
}

#[derive(Default)]
pub(super) struct SandboxActivity {
    pub(super) name: String,
    pub(super) quarantined: bool,
    pub(super) ended: bool,
    pub(super) meter: Meter,
    /// What its gateway said last. While there is one, rates of bytes come from its changes.
    pub(super) usage: Option<Usage>,
}

impl Board {
    /// Counts a record, if it matches.
    pub fn add(&mut self, line: Line<'_>, filter: &Filter) {
        let Some(fields) = &filter.select(line) else { return };
        let mut counts = Counts::of(fields);
        self.denials.add(line, fields);
        if !counts.is_empty() && !fields.destination().is_empty() {
            let meter = place(&mut self.destinations, fields.destination(), |meter| meter.last);
            meter.add(line.time, counts);
        }
        if !fields.sandbox_id.is_empty() {
            let sandbox = self.sandbox(&fields.sandbox_id, &fields.sandbox);
            if sandbox.usage.is_some() {
                (counts.bytes_out, counts.bytes_in) = (0, 0);
            }
            sandbox.meter.add(line.time, counts);
            match &*fields.action {
                "quarantine" => sandbox.quarantined = true,
                "release" => sandbox.quarantined = false,
                "detach" => sandbox.ended = true,
                _ => {}
            }
        }
        self.all.add(line.time, counts);
    }

    /// Takes what the gateways say now. Sandboxes that they leave out go by the journal alone.
    pub fn update(&mut self, listed: &[control::Sandbox], now: Timestamp) {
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

    /// What was allowed, what was denied and the bytes sent, for each whole second before `now`, the latest first.
    pub fn history(&self, now: Timestamp) -> impl Iterator<Item = [u64; 3]> {
        self.all.history(now).map(|counts| [counts.allowed, counts.denials(), counts.bytes_out])
    }

    fn sandbox(&mut self, id: &str, name: &str) -> &mut SandboxActivity {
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
