//! What doing nothing costs: a daemon with a sandbox, and thousands of silent connections.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;

use crate::contestant::{Field, UNFILTERED};
use crate::load::Load;
use crate::rig::{Gateway, Setup};
use crate::table::{Row, Spread};
use crate::usage::{memory_kib, running_seconds};
use crate::wire::Order;

pub(super) fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let mut rows = daemon(setup)?;
    let field = Field::new(setup)?;
    for lane in field.lanes.iter().filter(|lane| lane.name != UNFILTERED) {
        let before = memory_kib(lane.processes())?;
        let held = HOLD.run(&lane.guests, lane.address, &lane.origin)?;
        let each = (memory_kib(lane.processes())? - before) / held.len() as f64;
        drop(held);
        lane.confirm(HOLD.connections)?;
        let row =
            Row::alone("Memory for each of 8,000 idle connections", Spread::of([each]), "KiB");
        rows.push(Row { contestant: lane.name, ..row });
    }
    field.finish().map(|()| rows)
}

fn daemon(setup: &Setup) -> Result<Vec<Row>> {
    let lab = setup.lab()?;
    let (_guest, gateway) = (setup.guest(&lab, "guest", 0)?, Gateway::start(&lab)?);
    gateway.attach("guest")?;
    sleep(WATCH);
    let share = |_| {
        let before = running_seconds(&gateway.processes)?;
        sleep(WATCH);
        Ok((running_seconds(&gateway.processes)? - before) * 1e3 / WATCH.as_secs_f64())
    };
    let shares = (0..setup.rounds).map(share).collect::<Result<Vec<_>>>()?;
    let memory = memory_kib(&gateway.processes)? * 1024.0 / 1e6;
    Ok(vec![
        Row::alone("An idle daemon's memory", Spread::of([memory]), "MB"),
        Row::alone("An idle daemon's CPU time", Spread::of(shares), "ms a second"),
    ])
}

const WATCH: Duration = Duration::from_secs(2);
const HOLD: Load =
    Load { order: Order { hold: true, ..Order::PAGE }, connections: 8000, streams: 64 };
