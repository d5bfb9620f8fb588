//! Bulk throughput, each way, on one stream and on many.

use anyhow::Result;

use crate::contestant::Field;
use crate::load::Load;
use crate::rig::Setup;
use crate::rounds::{Figure, Work};
use crate::table::Row;
use crate::wire::Order;

pub(super) fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let (field, mut rows) = (Field::new(setup)?, Vec::new());
    for (streams, label) in [(1, "1 stream"), (64, "64 streams")] {
        let each = BYTES / u32::try_from(streams)?;
        for (way, up, down) in [("Download", 0, each), ("Upload", each, 1)] {
            let load =
                Load { order: Order { up, down, hold: false }, connections: streams, streams };
            let work = Work {
                measure: format!("{way}, {label}"),
                amount: f64::from(BYTES) / 1e9,
                figure: Figure::Rate("GB/s"),
                cpu: ("ms/GB", 1e3),
            };
            rows.extend(field.race(load, &work)?);
        }
    }
    field.finish().map(|()| rows)
}

/// For each turn: enough that slow start and the CPU clock's tick are lost in it.
const BYTES: u32 = 1_600_000_000;
