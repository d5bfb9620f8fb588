//! Short connections to one origin at a steady rate, for longer than TIME_WAIT lasts.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::load::{Load, look_up};
use crate::origin::Origin;
use crate::rig::{Gateway, Setup};
use crate::table::{Row, Spread};
use crate::usage::cpu_seconds;
use crate::wire::Order;

pub(super) fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let lab = setup.lab()?;
    let (origin, guests) = (Origin::start(&lab)?, [setup.guest(&lab, "guest", 0)?]);
    // The client closes first, so it would run out of ports itself. The host keeps every default.
    guests[0].sysctl("ipv4/tcp_max_tw_buckets", "0")?;
    // The records of this one sandbox are more than the default share.
    let gateway = Gateway::start_with(&lab, &["--journal-share", "2GB"])?;
    gateway.attach("guest")?;

    let (mut rates, mut costs, started) = (Vec::new(), Vec::new(), Instant::now());
    let connections = f64::from(BURSTS) * BURST.connections as f64;
    for period in 0..PERIODS {
        look_up(&guests[0], origin.address.ip())?;
        let (begun, cpu) = (Instant::now(), cpu_seconds(&gateway.processes)?);
        for burst in 1..=BURSTS {
            drop(BURST.run(&guests, origin.address, &origin)?);
            let due = started + BURST_INTERVAL * (period * BURSTS + burst);
            thread::sleep(due.saturating_duration_since(Instant::now()));
        }
        rates.push(connections / begun.elapsed().as_secs_f64());
        costs.push((cpu_seconds(&gateway.processes)? - cpu) / connections * 1e6);
    }

    let made = BURST.connections * (PERIODS * BURSTS) as usize;
    origin.confirm(made)?;
    let summary = lab.outgate().args(["log", "--summary", "--json"]).read()?;
    let total = &serde_json::from_str::<Value>(&summary)?["total"];
    // Each period's lookup is allowed too.
    let is_whole = total["allowed"] == made + PERIODS as usize && total["denied"] == 0;
    ensure!(is_whole, "the journal of {made} connections has {total}");
    Ok(vec![
        Row::alone("Connections to one origin for five minutes", Spread::of(rates), "a second"),
        Row::alone("The gateway's CPU time for each", Spread::of(costs), "µs"),
    ])
}

/// Ten of these a second.
const BURST: Load =
    Load { order: Order { hold: true, ..Order::PAGE }, connections: 200, streams: 50 };
const BURST_INTERVAL: Duration = Duration::from_millis(100);
/// A figure is taken after each period of this many bursts.
const BURSTS: u32 = 100;
const PERIODS: u32 = 30;
