//! The time from a connection's first packet to the first byte of its reply.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{io, slice, thread};

use anyhow::{Result, anyhow, ensure};
use outgate_lab::{Namespace, PATIENCE};

use crate::contestant::{Field, Lane};
use crate::load::Load;
use crate::origin::Origin;
use crate::rig::Setup;
use crate::table::{Row, Sense, percentile};
use crate::wire::Order;

pub(super) fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let field = Field::new(setup)?;
    let mut rows = Vec::new();
    for (label, is_busy) in [("idle", false), ("beside a download", true)] {
        let turns = field.turns(|lane| turn(lane, is_busy))?;
        for rank in [50, 99] {
            let ranked =
                |turns: &Vec<Vec<_>>| turns.iter().map(|it| percentile(it, rank)).collect();
            let values: Vec<_> = turns.iter().map(ranked).collect();
            let measure = format!("First byte, {label}, p{rank}");
            rows.extend(Row::side_by_side(&measure, "µs", Sense::Time, &field.names(), &values));
        }
    }
    field.finish().map(|()| rows)
}

/// One guest probes, and if `is_busy` the other downloads for as long.
fn turn(lane: &Lane<Origin>, is_busy: bool) -> Result<Vec<f64>> {
    let (guests, address, origin) = (&lane.guests, lane.address, &lane.origin);
    let is_done = AtomicBool::new(!is_busy);
    let download = || {
        let mut made = 0;
        while made < MAX_DOWNLOADS && !is_done.load(Relaxed) {
            DOWNLOAD.run(slice::from_ref(&guests[1]), address, origin)?;
            made += 1;
        }
        anyhow::Ok(made)
    };
    let (times, downloads) = thread::scope(|scope| {
        let downloads = scope.spawn(download);
        let times = probe(&guests[0], address, origin);
        is_done.store(true, Relaxed);
        (times, downloads.join().map_err(|_| anyhow!("the download panicked")))
    });
    let times = times?;
    lane.confirm(PROBES + downloads??).map(|()| times)
}

/// In microseconds.
fn probe(guest: &Namespace, to: SocketAddr, origin: &Origin) -> Result<Vec<f64>> {
    let opening = [&origin.hello[..], &Order::PAGE.encode()].concat();
    let once = |_| {
        thread::sleep(PAUSE);
        let started = Instant::now();
        let mut stream = TcpStream::connect(to)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(&opening)?;
        stream.read_exact(&mut [0])?;
        let time = started.elapsed();
        let rest = io::copy(&mut stream, &mut io::sink())?;
        ensure!(rest + 1 == u64::from(Order::PAGE.down), "the page is cut short");
        Ok(time.as_secs_f64() * 1e6)
    };
    guest.enter(|| (0..PROBES).map(once).collect())?
}

const PROBES: usize = 500;
/// Long enough for the last connection to be closed and logged, and every thread to sleep.
const PAUSE: Duration = Duration::from_millis(1);
const DOWNLOAD: Load =
    Load { order: Order { up: 0, down: 200_000_000, hold: false }, connections: 1, streams: 1 };
const MAX_DOWNLOADS: usize = 1000;
