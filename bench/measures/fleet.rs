//! A thousand sandboxes on one daemon: the time to attach each, a fetch from each, and the memory
//! that an idle one takes.

use std::net::Ipv4Addr;
use std::time::Instant;
use std::{fs, slice};

use anyhow::Result;
use outgate_lab::{Lab, Namespace};

use crate::load::{Load, look_up};
use crate::origin::Origin;
use crate::rig::{Gateway, Setup, confirm_journal};
use crate::table::{Row, Spread, percentile};
use crate::usage::memory_kib;
use crate::wire::Order;

pub(super) fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let lab = setup.lab()?;
    let origin = Origin::start(&lab)?;
    let guests = (0..SANDBOXES).map(|number| guest(&lab, number)).collect::<Result<Vec<_>>>()?;
    guests.iter().try_for_each(|guest| setup.tune(guest))?;
    let gateway = Gateway::start(&lab)?;
    let empty = memory_kib(&gateway.processes)?;

    let attaches = time_each(0..SANDBOXES, |number| gateway.attach(&link(number)))?;
    let fetches = time_each(&guests, |guest| {
        look_up(guest, origin.address.ip())?;
        FETCH.run(slice::from_ref(guest), origin.address, &origin).map(drop)
    })?;
    origin.confirm(guests.len())?;
    confirm_journal(&lab, guests.len())?;
    let each = (memory_kib(&gateway.processes)? - empty) / f64::from(SANDBOXES);

    let mut rows = Vec::new();
    for (what, times) in [("Attaching", &attaches), ("A lookup and a fetch from", &fetches)] {
        for rank in [50, 99] {
            let fifths = times.chunks(times.len() / 5).map(|fifth| percentile(fifth, rank));
            let figure = Spread { value: percentile(times, rank), ..Spread::of(fifths) };
            rows.push(Row::alone(
                format!("{what} each of {SANDBOXES} sandboxes, p{rank}"),
                figure,
                "ms",
            ));
        }
    }
    rows.push(Row::alone("Memory for each idle sandbox", Spread::of([each]), "KiB"));
    Ok(rows)
}

/// In milliseconds.
fn time_each<T>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<()>,
) -> Result<Vec<f64>> {
    let time = |item| {
        let started = Instant::now();
        work(item).map(|()| started.elapsed().as_secs_f64() * 1e3)
    };
    items.into_iter().map(time).collect()
}

/// A guest with an address of its own. The host has none on the link, so only Outgate leads out.
pub(super) fn guest(lab: &Lab, number: u16) -> Result<Namespace> {
    let (guest, [high, low]) = (Namespace::new()?, (number + 2).to_be_bytes());
    // All namespaces share the machine's neighbour table, usually of 1,024 entries. A guest that
    // is silent in IPv6 and has a permanent entry for its router takes none of them.
    for side in [&guest, lab.host()] {
        if fs::exists("/proc/sys/net/ipv6")? {
            side.sysctl("ipv6/conf/default/disable_ipv6", "1")?;
        }
    }
    lab.host().veth(&link(number), &guest, "eth0")?;
    lab.host().set_mac(&link(number), [2, 0, 0, 0, 0, 1])?;
    guest.add_address("eth0", &format!("10.201.{high}.{low}/16"))?;
    guest.add_route("0.0.0.0/0", ROUTER)?;
    let neighbour = format!("neighbour add {ROUTER} dev eth0 lladdr 02:00:00:00:00:01");
    guest.command("ip").args(neighbour.split(' ')).read()?;
    Ok(guest)
}

pub(super) fn link(number: u16) -> String {
    format!("guest{number}")
}

const SANDBOXES: u16 = 1000;
const ROUTER: Ipv4Addr = Ipv4Addr::new(10, 201, 0, 1);
const FETCH: Load = Load { order: Order::PAGE, connections: 1, streams: 1 };
