//! New connections from 1,000 sandboxes with 100,000 rules, beside one sandbox with 10.

use std::fs;

use anyhow::Result;
use outgate_lab::{Lab, Namespace};
use serde_json::json;

use super::fleet::{guest, link};
use crate::load::{Load, look_up};
use crate::origin::Origin;
use crate::rig::{Gateway, Setup, confirm_journal};
use crate::rounds::{Figure, Turn, Work};
use crate::table::Row;
use crate::wire::Order;

pub(super) fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let hosts = [Host::new(setup, 1, 10)?, Host::new(setup, 1000, 100_000)?];
    let work = Work {
        measure: "New connections, at scale".into(),
        amount: LOAD.connections as f64,
        figure: Figure::Rate("a second"),
        cpu: ("µs each", 1e6),
    };
    let names = ["1 sandbox, 10 rules", "1,000 sandboxes, 100,000 rules"];
    let rows = work.compare(setup.rounds, &names, |index| {
        let Host { gateway, guests, origin, .. } = &hosts[index];
        let turn = Turn::take(&gateway.processes, || LOAD.roam(guests, origin))?;
        origin.confirm(LOAD.connections).map(|()| turn)
    })?;
    let made = LOAD.connections * (setup.rounds + 1);
    hosts.iter().try_for_each(|host| confirm_journal(&host.lab, made))?;
    Ok(rows)
}

struct Host {
    gateway: Gateway,
    guests: Vec<Namespace>,
    origin: Origin,
    lab: Lab,
}

impl Host {
    fn new(setup: &Setup, sandboxes: u16, rules: usize) -> Result<Self> {
        let lab = setup.lab()?;
        let (origin, gateway) = (Origin::start(&lab)?, Gateway::start(&lab)?);
        let others = (1..rules).map(|number| format!("  - host{number}.example.test\n"));
        let policy = format!("allow:\n  - {}\n{}", Origin::NAME, others.collect::<String>());
        fs::write(lab.path("policies/all.yaml"), policy)?;
        let attach = |number| {
            let (guest, link) = (guest(&lab, number)?, link(number));
            setup.tune(&guest)?;
            let body = json!({ "interface": link, "policy": [{ "name": "all" }] });
            gateway.call("PUT", &format!("/v1/sandboxes/{link}"), Some(body))?;
            look_up(&guest, origin.address.ip()).map(|()| guest)
        };
        let guests = (0..sandboxes).map(attach).collect::<Result<_>>()?;
        Ok(Self { gateway, guests, origin, lab })
    }
}

const LOAD: Load = Load { order: Order::PAGE, connections: 10_000, streams: 64 };
