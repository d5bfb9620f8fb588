//! New connections a second: a hello, a small page and a close on each.

use anyhow::Result;

use crate::contestant::Field;
use crate::load::Load;
use crate::rig::Setup;
use crate::rounds::{Figure, Work};
use crate::table::Row;
use crate::wire::Order;

pub(super) fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let work = Work {
        measure: "New connections".into(),
        amount: LOAD.connections as f64,
        figure: Figure::Rate("a second"),
        cpu: ("µs each", 1e6),
    };
    let field = Field::new(setup)?;
    let rows = field.race(LOAD, &work)?;
    field.finish().map(|()| rows)
}

/// Enough streams that no core waits for a round trip.
const LOAD: Load = Load { order: Order::PAGE, connections: 10_000, streams: 64 };
