//! Cached answers a second under dnsperf, beside dnsmasq.
//!
//! A sandbox may ask only 2,000 times a second. So dnsperf's namespace has many links, each attached
//! as a sandbox, and the kernel spreads its sockets over them.

use std::fs;

use anyhow::{Context, Result, ensure};
use outgate_lab::{Lab, Namespace, wait_until};
use serde_json::json;

use crate::contestant::OUTGATE;
use crate::origin::Origin;
use crate::peers;
use crate::rig::{Gateway, Setup};
use crate::rounds::{Figure, Turn, Work};
use crate::server::count_lines;
use crate::table::Row;

pub(super) fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let labs = [setup.lab()?, setup.lab()?];
    let guests = [client(&labs[0])?, client(&labs[1])?];
    let gateway = Gateway::start(&labs[0])?;
    (0..LINKS).try_for_each(|number| gateway.attach(&link(number)))?;
    let dnsmasq = peers::dnsmasq(&labs[1])?;

    let work = Work {
        measure: "Cached DNS answers".into(),
        amount: QUERIES as f64,
        figure: Figure::Rate("a second"),
        cpu: ("µs each", 1e6),
    };
    let processes = [&gateway.processes, &dnsmasq.processes];
    let rows = work.compare(setup.rounds, &[OUTGATE, "dnsmasq"], |index| {
        let mut rate = 0.0;
        let turn = Turn::take(processes[index], || {
            load(&labs[index], &guests[index]).map(|reported| rate = reported)
        })?;
        // dnsperf's own clock leaves out its start and its last wait.
        Ok(turn.timed_at(work.amount / rate))
    })?;

    let made = QUERIES * (setup.rounds + 1);
    let recorded = json!({ "event": "dns", "verdict": "allow" });
    wait_until("the journal have each query", || {
        labs[0].journal().count(&recorded) == made as u64
    })?;
    let logged = count_lines(&labs[1], "dnsmasq.out", "query[A]");
    ensure!(logged == made, "dnsmasq logged {logged} queries of {made}");
    Ok(rows)
}

fn client(lab: &Lab) -> Result<Namespace> {
    lab.name(Origin::NAME);
    fs::write(lab.path("queries"), format!("{} A\n", Origin::NAME))?;
    let guest = Namespace::new()?;
    guest.sysctl("ipv4/fib_multipath_hash_policy", "1")?;
    guest.add_address("lo", "10.202.0.2/32")?;
    let (mut script, mut hops) = (String::new(), String::new());
    for number in 0..LINKS {
        let link = link(number);
        lab.host().veth(&link, &guest, &link)?;
        lab.host().set_mac(&link, [2, 0, 0, 0, 0, 1])?;
        script += &format!("neighbour add 10.202.0.1 dev {link} lladdr 02:00:00:00:00:01\n");
        hops += &format!(" nexthop via 10.202.0.1 dev {link} onlink");
    }
    fs::write(lab.path("neighbours"), script)?;
    guest.command("ip").arg("-batch").arg(lab.path("neighbours")).read()?;
    guest
        .command("ip")
        .args(format!("route add default src 10.202.0.2{hops}").split(' '))
        .read()?;
    lab.host().command("ip").args(["route", "add", "10.202.0.2", "dev", &link(0)]).read()?;
    Ok(guest)
}

/// Requires an answer to each query, and gives their rate.
fn load(lab: &Lab, guest: &Namespace) -> Result<f64> {
    let dnsperf = guest.command("dnsperf").args(["-s", &Lab::HOST.to_string(), "-c", "100", "-d"]);
    let report = dnsperf.arg(lab.path("queries")).args(["-n", &QUERIES.to_string()]).read()?;
    ensure!(report.contains(&format!("NOERROR {QUERIES} ")), "queries were lost:\n{report}");
    let rate = report.lines().find_map(|line| line.trim().strip_prefix("Queries per second:"));
    Ok(rate.context("dnsperf gave no rate")?.trim().parse()?)
}

fn link(number: usize) -> String {
    format!("guest{number}")
}

const LINKS: usize = 100;
/// Few enough that a link with several of dnsperf's sockets stays within its burst.
const QUERIES: usize = 25_000;
