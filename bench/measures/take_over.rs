//! How long a take-over lasts, and the longest that it makes a client wait.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::load::{Load, look_up};
use crate::origin::Origin;
use crate::rig::{Gateway, Setup};
use crate::table::{Row, Spread};
use crate::wire::Order;

pub(super) fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let lab = setup.lab()?;
    let (origin, mut gateway) = (Origin::start(&lab)?, Gateway::start(&lab)?);
    let mut guests = Vec::new();
    for subnet in 0..SANDBOXES {
        guests.push(setup.guest(&lab, &format!("guest{subnet}"), subnet)?);
        gateway.attach(&format!("guest{subnet}"))?;
    }
    // The slowest of the lookups and fetches that one client makes meanwhile, and the time of `work`.
    let beside = |work: &mut dyn FnMut() -> Result<()>| {
        let done = AtomicBool::new(false);
        let client = || {
            let (mut slowest, began) = (Duration::ZERO, Instant::now());
            while !done.load(Relaxed) {
                ensure!(began.elapsed() < outgate_lab::PATIENCE, "the take-over does not end");
                let start = Instant::now();
                look_up(&guests[0], origin.address.ip())?;
                ONE.run(&guests[..1], origin.address, &origin)?;
                slowest = slowest.max(start.elapsed());
                thread::sleep(PAUSE);
            }
            Ok(slowest)
        };
        thread::scope(|scope| {
            let (client, start) = (scope.spawn(client), Instant::now());
            let (outcome, time) = (work(), start.elapsed());
            done.store(true, Relaxed);
            let slowest = client.join().ok().context("the client panicked")??;
            outcome.map(|()| [slowest, time].map(|it| it.as_secs_f64() * 1e3))
        })
    };

    let mut samples = Vec::new();
    for _ in 0..4 * setup.rounds {
        let [stall, time] = beside(&mut || gateway.take_over(&lab))?;
        let [usual, _] = beside(&mut || {
            thread::sleep(Duration::from_secs_f64(time / 1e3));
            Ok(())
        })?;
        samples.push([time, stall, usual]);
    }
    let measures = [
        format!("A take-over, with {SANDBOXES} sandboxes"),
        "The slowest lookup and fetch during it".into(),
        "The slowest in as long a time without one".into(),
    ];
    let row = |(index, measure): (usize, String)| {
        Row::alone(measure, Spread::of(samples.iter().map(|it| it[index])), "ms")
    };
    Ok(measures.into_iter().enumerate().map(row).collect())
}

const SANDBOXES: u8 = 100;
const ONE: Load = Load { order: Order::PAGE, connections: 1, streams: 1 };
const PAUSE: Duration = Duration::from_millis(1);
