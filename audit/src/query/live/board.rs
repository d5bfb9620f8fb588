//! What `top` knows, in bounded memory.

use std::collections::HashMap;
use std::mem;

use jiff::Timestamp;
use outgate_api::control::{self, Usage};

use super::meter::Meter;
use crate::query::counter::Counter;
use crate::query::denials::DenialTally;
use crate::query::fields::Fields;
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
    /// Gaps that are not counts of denials.
    pub(super) gaps: u64,
    counter: Counter,
}

#[derive(Default)]
pub(super) struct SandboxActivity {
    pub(super) name: String,
    pub(super) quarantined: bool,
    pub(super) ended: bool,
    pub(super) meter: Meter,
    /// Its open connections, if its gateway answered when it was last asked.
    pub(super) connections: Option<u64>,
    /// The gateway's latest answer. Once there is one, rates of proxied bytes come from its changes
    /// alone, since later records repeat those bytes.
    usage: Option<Usage>,
}

impl Board {
    /// Counts a record, if it matches.
    pub fn add(&mut self, line: Line<'_>, filter: &Filter) {
        let Some(fields) = &filter.select(line) else { return };
        self.gaps += u64::from(fields.is_loss());
        let mut counter = mem::take(&mut self.counter);
        counter.count(line, fields, |line, fields, counts| self.count(line, fields, counts));
        self.counter = counter;
    }

    fn count(&mut self, line: Line<'_>, fields: &Fields<'_>, mut counts: Counts) {
        let time = fields.happened(line.time);
        self.denials.add(line, fields, counts);
        if !counts.is_empty() && !fields.destination().is_empty() {
            let meter = place(&mut self.destinations, fields.destination(), |meter| meter.last);
            meter.add(time, counts);
        }
        if !fields.sandbox_id.is_empty() {
            let sandbox = self.sandbox(&fields.sandbox_id, &fields.sandbox);
            if sandbox.usage.is_some() && !fields.is_direct() {
                (counts.bytes_out, counts.bytes_in) = (0, 0);
            }
            sandbox.meter.add(time, counts);
            match &*fields.action {
                "quarantine" => sandbox.quarantined = true,
                "release" => sandbox.quarantined = false,
                "detach" => sandbox.ended = true,
                _ => {}
            }
        }
        self.all.add(time, counts);
    }

    /// Takes what the gateways say now. Sandboxes that they leave out go by the journal alone.
    pub fn update(&mut self, listed: &[control::Sandbox], now: Timestamp) {
        self.sandboxes.values_mut().for_each(|sandbox| sandbox.connections = None);
        for listed in listed {
            let sandbox = self.sandbox(&listed.id, &listed.name);
            sandbox.quarantined = listed.quarantined;
            sandbox.connections = listed.usage.map(|usage| usage.connections);
            let before = sandbox.usage;
            sandbox.usage = listed.usage.or(before);
            let moved = listed.usage.zip(before).map(|(usage, before)| Counts {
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

    /// What was allowed, what was denied, what would have been, and the bytes sent, for each whole
    /// second before `now`, the latest first.
    pub fn history(&self, now: Timestamp) -> impl Iterator<Item = [u64; 4]> {
        self.all.history(now).map(|it| [it.allowed, it.denied, it.would_deny, it.bytes_out])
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
