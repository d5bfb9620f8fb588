//! The time that the API takes to withdraw a grant under which thousands of connections are open.

use std::io::{ErrorKind, Read};

use anyhow::{Result, ensure};
use serde_json::json;

use crate::load::{Load, look_up};
use crate::origin::Origin;
use crate::rig::{Gateway, Setup, confirm_journal};
use crate::rounds::{Figure, Turn, Work};
use crate::table::Row;
use crate::wire::Order;

pub(super) fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let lab = setup.lab()?;
    let (origin, guests) = (Origin::start(&lab)?, [setup.guest(&lab, "guest", 0)?]);
    let gateway = Gateway::start(&lab)?;
    let connections = LOAD.connections;
    gateway.attach_with("guest", &format!("limits: {{connections: {connections}}}"))?;

    let work = Work {
        measure: format!("Revoking {connections} open connections"),
        amount: 1.0,
        figure: Figure::Time,
        cpu: ("ms", 1e3),
    };
    let rows = work.compare(setup.rounds, &["Outgate"], |_| {
        gateway.call("POST", GRANTS, Some(json!({ "rule": Origin::NAME, "seconds": 3600 })))?;
        look_up(&guests[0], origin.address.ip())?;
        let held = LOAD.run(&guests, origin.address, &origin)?;
        ensure!(origin.open() == connections, "only {} connections stayed open", origin.open());

        let revoke = format!("{GRANTS}?rule={}", Origin::NAME);
        let turn = Turn::take(&gateway.processes, || gateway.call("DELETE", &revoke, None))?;
        for mut stream in &held {
            let end = stream.read(&mut [0]).map_err(|error| error.kind());
            ensure!(end == Err(ErrorKind::ConnectionReset), "a revoked connection read {end:?}");
        }
        // Our ends are still open, so only the gateway can have ended the origin's.
        origin.confirm(connections)?;
        Ok(turn)
    })?;
    confirm_journal(&lab, (setup.rounds + 1) * connections)?;
    Ok(rows)
}

const GRANTS: &str = "/v1/sandboxes/guest/grants";
/// Both ends are in this process, and the worker has two as well: 10,000 descriptors each.
const LOAD: Load =
    Load { order: Order { hold: true, ..Order::PAGE }, connections: 5000, streams: 64 };
