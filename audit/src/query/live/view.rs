//! The board at one moment, sorted, and its tables as cells of printable ASCII.

use std::cmp::Reverse;

use jiff::Timestamp;
use outgate_common::text::{columns, counted, grouped, size};
use serde::Serialize;

use super::board::Board;
use super::meter::{Meter, Rates};
use crate::query::denials::DenialKind;
use crate::query::tally::Counts;

/// A [`Board`] at one moment.
#[derive(Serialize)]
pub struct View<'a> {
    time: Timestamp,
    since: Timestamp,
    #[serde(flatten)]
    all: Traffic,
    damaged_lines: u64,
    gaps: u64,
    /// Running ones first, and of those the busiest.
    pub sandboxes: Vec<SandboxRow<'a>>,
    /// The busiest first.
    pub destinations: Vec<DestinationRow<'a>>,
    /// The latest first.
    pub denials: Vec<DenialRow<'a>>,
}

#[derive(Serialize)]
pub(super) struct Traffic {
    total: Counts,
    per_second: Rates,
    #[serde(skip)]
    last: Timestamp,
}

/// One sandbox.
#[derive(Serialize)]
pub struct SandboxRow<'a> {
    name: &'a str,
    id: &'a str,
    state: &'static str,
    /// Known only from a gateway that can be asked.
    connections: Option<u64>,
    #[serde(flatten)]
    traffic: Traffic,
}

/// One name or address.
#[derive(Serialize)]
pub struct DestinationRow<'a> {
    host: &'a str,
    #[serde(flatten)]
    traffic: Traffic,
}

/// One kind of denial.
#[derive(Serialize)]
pub struct DenialRow<'a> {
    denied: u64,
    would_deny: u64,
    #[serde(flatten)]
    kind: &'a DenialKind,
}

impl<'a> View<'a> {
    /// `since` is where the counts start, and `damaged` how many lines could not be read.
    pub fn of(board: &'a Board, since: Timestamp, now: Timestamp, damaged: u64) -> Self {
        let mut sandboxes = Vec::from_iter(board.sandboxes.iter().map(|(id, it)| SandboxRow {
            name: &it.name,
            id,
            state: match (it.ended, it.quarantined) {
                (true, _) => "ended",
                (false, true) => "quarantined",
                (false, false) => "active",
            },
            connections: it.connections,
            traffic: Traffic::of(&it.meter, now),
        }));
        sandboxes.sort_by_key(|it| (it.state == "ended", it.traffic.rank(), it.id));

        let destinations = board.destinations.iter();
        let mut destinations = Vec::from_iter(
            destinations
                .map(|(host, meter)| DestinationRow { host, traffic: Traffic::of(meter, now) }),
        );
        destinations.sort_by_key(|it| (it.traffic.rank(), it.host));

        let kinds = board.denials.denied.rows().into_iter().chain(board.denials.would_deny.rows());
        let mut denials =
            Vec::from_iter(kinds.map(|(_, Counts { denied, would_deny, .. }, kind)| DenialRow {
                denied,
                would_deny,
                kind,
            }));
        denials.sort_by_key(|it| Reverse(it.kind.last));

        let all = Traffic::of(&board.all, now);
        let (damaged_lines, gaps) = (damaged, board.gaps);
        Self { time: now, since, all, damaged_lines, gaps, sandboxes, destinations, denials }
    }

    /// The time and the totals, on one line.
    pub fn headline(&self) -> String {
        let running = self.sandboxes.iter().filter(|it| it.state != "ended").count();
        let damage =
            (self.damaged_lines > 0).then(|| format!(", {} damaged lines", self.damaged_lines));
        let would_deny = Some(self.all.total.would_deny).filter(|&count| count > 0);
        let would_deny = would_deny.map(|count| format!(", {} would be denied", grouped(count)));
        let gaps = (self.gaps > 0).then(|| format!(", {}", counted(self.gaps, "gap")));
        format!(
            "{} UTC, {running} running; in the last {}: {} allowed, {} denied{}",
            self.time.strftime("%H:%M:%S"),
            age(self.since, self.time),
            grouped(self.all.total.allowed),
            grouped(self.all.total.denied),
            String::from_iter([would_deny, gaps, damage].into_iter().flatten()),
        )
    }

    /// Of all traffic together.
    pub fn rates(&self) -> Rates {
        self.all.per_second
    }

    /// The headline and the tables.
    pub fn text(&self) -> String {
        let now = self.time;
        let tables = [
            self.headline() + "\n",
            columns(SANDBOXES, self.sandboxes.iter().map(|it| it.cells(now))),
            columns(DESTINATIONS, self.destinations.iter().take(MAX_LINES).map(|it| it.cells(now))),
            columns(DENIALS, self.denials.iter().take(MAX_LINES).map(|it| it.cells(now))),
        ];
        tables.join("\n")
    }
}

impl Traffic {
    fn of<const SECONDS: usize>(meter: &Meter<SECONDS>, now: Timestamp) -> Self {
        Self { total: meter.total, per_second: meter.rates(now), last: meter.last }
    }

    /// The busiest first, and of the quiet ones the latest.
    fn rank(&self) -> impl Ord + use<> {
        let Rates { allowed, denials, bytes_out, bytes_in, .. } = self.per_second;
        // Floats that are not negative sort as their bits do.
        Reverse(((allowed + denials).to_bits(), bytes_out.saturating_add(bytes_in), self.last))
    }
}

impl SandboxRow<'_> {
    /// Its cells, under the headings of its table.
    pub fn cells(&self, now: Timestamp) -> [String; 10] {
        let Traffic { total, per_second, last } = self.traffic;
        [
            self.name.into(),
            self.state.into(),
            self.connections.map_or("-".into(), grouped),
            rate(per_second.allowed),
            rate(per_second.denied),
            or_dash(per_second.bytes_out, size),
            or_dash(per_second.bytes_in, size),
            or_dash(total.denied, grouped),
            or_dash(total.would_deny, grouped),
            age(last, now),
        ]
    }
}

impl DestinationRow<'_> {
    /// Its cells, under the headings of its table.
    pub fn cells(&self, now: Timestamp) -> [String; 8] {
        let Traffic { total, per_second, last } = self.traffic;
        [
            self.host.into(),
            rate(per_second.allowed + per_second.denials),
            or_dash(total.allowed, grouped),
            or_dash(total.denied, grouped),
            or_dash(total.would_deny, grouped),
            or_dash(total.bytes_out, size),
            or_dash(total.bytes_in, size),
            age(last, now),
        ]
    }
}

impl DenialRow<'_> {
    /// Its cells, under the headings of its table.
    pub fn cells(&self, now: Timestamp) -> [String; 6] {
        let kind = self.kind;
        [
            kind.target.clone(),
            kind.sandboxes.to_string(),
            if self.denied == 0 { format!("{} (audit)", kind.reason) } else { kind.reason.clone() },
            kind.allow_with.clone().unwrap_or("-".into()),
            grouped(self.denied.saturating_add(self.would_deny)),
            age(kind.last, now),
        ]
    }
}

fn rate(per_second: f64) -> String {
    if per_second > 0.0 { format!("{per_second:.1}") } else { "-".into() }
}

fn or_dash(value: u64, show: fn(u64) -> String) -> String {
    if value > 0 { show(value) } else { "-".into() }
}

fn age(time: Timestamp, now: Timestamp) -> String {
    match now.duration_since(time).as_secs().max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

/// Headings, as [`columns`] takes them. `AUDIT` counts what only audit mode let pass.
pub const SANDBOXES: [&str; 10] = [
    "SANDBOX", "STATE", ">OPEN", ">ALLOW/S", ">DENY/S", ">OUT/S", ">IN/S", ">DENIED", ">AUDIT",
    ">LAST",
];
/// The same for destinations.
pub const DESTINATIONS: [&str; 8] =
    ["DESTINATION", ">RATE/S", ">ALLOWED", ">DENIED", ">AUDIT", ">OUT", ">IN", ">LAST"];
/// The same for denials.
pub const DENIALS: [&str; 6] = ["DENIAL", "SANDBOX", "REASON", "ALLOW WITH", ">TIMES", ">LAST"];

/// Of destinations and of denials, in plain text; `--json` has every row.
const MAX_LINES: usize = 20;
