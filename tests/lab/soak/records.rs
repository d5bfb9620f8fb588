//! The journal, held against what the origins, the resolver and the SIEM received.

use std::collections::HashMap;
use std::net::IpAddr;

use anyhow::ensure;
use jiff::{SignedDuration, Timestamp};
use outgate_lab::Visit;
use serde::Deserialize;

use super::guest::{LARGEST_WRITE, decoy};
use super::persist;
use super::world::{DENIED, INSPECTED, LOOKUPS, WEB, World};
use crate::support::guests::cli;
use crate::support::*;

#[derive(Debug, Deserialize)]
struct Record {
    time: Timestamp,
    event: String,
    #[serde(default)]
    verdict: String,
    #[serde(default)]
    reason: String,
    #[serde(default)]
    flow: String,
    #[serde(default)]
    sandbox: String,
    #[serde(default)]
    host: String,
    #[serde(default)]
    path: String,
    #[serde(default)]
    ended: String,
    port: Option<u16>,
    original_address: Option<IpAddr>,
    #[serde(default)]
    bytes_out: u64,
    #[serde(default)]
    bytes_in: u64,
    new_bytes_out: Option<u64>,
}

/// What both a server and the journal know of a connection.
#[derive(Debug, PartialEq, Eq, Hash)]
enum Key {
    /// Any at all. One may end before its payload says whose it is.
    Host(String),
    Sandbox {
        sandbox: String,
        host: String,
    },
    /// TLS that is relayed unread, each to an address of its own.
    Aim {
        sandbox: String,
        aimed_at: IpAddr,
    },
    /// Flows that go past the proxy, by their reason.
    Direct(String),
}

/// The connections of one key.
#[derive(Clone, Copy, Debug, Default)]
struct Sum {
    connections: u64,
    /// What the sandbox sent.
    bytes: u64,
    /// The connections that did not end cleanly, so that their last write may not have arrived.
    broken: u64,
}

/// Call it once the traffic has ended.
pub(super) fn check(world: &World) -> Result<()> {
    (0..world.guests.len()).for_each(|index| world.guest(index).close_stream());
    // A direct flow that lost its last packets to a fault would stay open for long.
    cli(world.lab, "detach direct")?;
    let (lines, records) = persist("a close for each connection", || {
        let lines = world.lab.journal().lines();
        let records = lines.iter().map(|line| serde_json::from_str(line));
        let records = records.collect::<Result<Vec<Record>, _>>()?;
        check_flows(&records).map(|()| (lines, records))
    })?;
    check_connections(world, &records)?;
    check_requests(world, &records)?;
    check_lookups(world, &records)?;

    let future = Timestamp::now() + SignedDuration::from_hours(99 * 24);
    ensure!(records.iter().any(|it| it.time > future), "the recorder's clock never jumped");
    let mut owed = lines.iter().peekable();
    wait_until("the SIEM have every record", || {
        while owed.next_if(|line| world.siem.has(line)).is_some() {}
        owed.peek().is_none()
    })?;
    println!(
        "{} records in the journal, all among the SIEM's {}",
        lines.len(),
        world.siem.records()
    );
    let verified = world.lab.outgate().args(["log", "verify"]).read()?;
    println!("log verify: {}", verified.lines().last().unwrap_or_default());
    Ok(())
}

/// Each flow has one `connect` and one `close`, and its interim counts add up to its total.
fn check_flows(records: &[Record]) -> Result<()> {
    let mut flows = HashMap::<_, Vec<_>>::new();
    for record in records.iter().filter(|it| it.is_about_a_connection()) {
        flows.entry(&record.flow).or_default().push(record);
    }
    for records in flows.values() {
        // The files are not in order, since the clock has been set back.
        let of = |event: &str| Vec::from_iter(records.iter().filter(|it| it.event == event));
        let sum: u64 = records.iter().map(|it| it.new_bytes_out.unwrap_or(it.bytes_out)).sum();
        let is_whole = of("connect").len() == 1
            && matches!(of("close")[..], [close] if close.bytes_out == sum);
        ensure!(is_whole, "a flow's records are wrong: {records:?}");
    }
    Ok(())
}

/// Each connection that a server accepted is in the journal, with the bytes that the server read.
fn check_connections(world: &World, records: &[Record]) -> Result<()> {
    let mut recorded = HashMap::<_, Sum>::new();
    for close in records.iter().filter(|it| it.event == "close") {
        // The server of an inbound flow is in the sandbox.
        let to_server = if close.reason == "ingress" { close.bytes_in } else { close.bytes_out };
        for key in close.keys() {
            recorded.entry(key).or_default().add(to_server, close.ended != "closed");
        }
    }
    let (mut connections, mut arrived_bytes, mut recorded_bytes) = (0, 0, 0);
    for (key, arrived) in arrivals(world)? {
        let sum = recorded.get(&key).copied().unwrap_or_default();
        let in_flight = sum.broken * LARGEST_WRITE as u64;
        let bytes_agree = match &key {
            // The origin reads another TLS session than the sandbox writes.
            Key::Host(host) | Key::Sandbox { host, .. } if host == INSPECTED => true,
            // The kernel counts a segment that is sent again, again.
            Key::Direct(_) => arrived.bytes <= sum.bytes,
            _ => (arrived.bytes..=arrived.bytes + in_flight).contains(&sum.bytes),
        };
        ensure!(
            arrived.connections <= sum.connections && bytes_agree,
            "{key:?}: {arrived:?} arrived, and {sum:?} is recorded"
        );
        if matches!(&key, Key::Host(_) | Key::Direct(_)) {
            connections += arrived.connections;
        }
        if matches!(&key, Key::Host(host) if host != INSPECTED) {
            (arrived_bytes, recorded_bytes) =
                (arrived_bytes + arrived.bytes, recorded_bytes + sum.bytes);
        }
    }
    println!("{connections} connections, each with a record");
    println!("{arrived_bytes} relayed bytes arrived, and {recorded_bytes} are recorded");
    Ok(())
}

/// Each request that an origin read in the clear, or through inspection, has exactly one record.
fn check_requests(world: &World, records: &[Record]) -> Result<()> {
    let recorded = count(records.iter().filter(|it| it.event == "request").map(|it| &*it.path));
    let mut checked = 0;
    for (host, origin) in &world.origins {
        let is_read = |visit: &Visit| *host == INSPECTED || visit.server_name.is_none();
        for request in origin.visits().into_iter().filter(is_read).flat_map(|it| it.requests) {
            let times = recorded.get(request.target());
            ensure!(times == Some(&1), "{} has {times:?} records", request.target());
            checked += 1;
        }
    }
    ensure!(checked > 0, "no request arrived");
    println!("{checked} requests, each with one record");
    Ok(())
}

/// Each name that the resolver heard has a record, and exactly one if it was asked for once.
fn check_lookups(world: &World, records: &[Record]) -> Result<()> {
    let is_lookup = |it: &&Record| it.event == "dns" && it.verdict != "deny";
    let recorded = count(records.iter().filter(is_lookup).map(|it| &*it.host));
    let names = world.lab.resolver().names_asked();
    for name in &names {
        let times = recorded.get(&**name).copied().unwrap_or_default();
        // This name is allowed, and each of its lookups is refused for its addresses.
        let is_refused = || records.iter().any(|it| it.event == "dns" && it.host == *name);
        let is_right = if name.ends_with(LOOKUPS) { times == 1 } else { times > 0 || is_refused() };
        ensure!(is_right && name != DENIED, "{name} was looked up, and has {times} records");
    }
    ensure!(names.iter().any(|name| name.ends_with(LOOKUPS)), "no new name was looked up");
    println!("{} names at the resolver, each with a record", names.len());
    Ok(())
}

impl Record {
    fn is_about_a_connection(&self) -> bool {
        matches!(&*self.event, "progress" | "close")
            || self.event == "connect" && self.verdict == "allow"
    }

    fn keys(&self) -> Vec<Key> {
        let (sandbox, host) = (self.sandbox.clone(), self.host.clone());
        let own = match (self.port, self.original_address) {
            _ if sandbox == "direct" => return vec![Key::Direct(self.reason.clone())],
            (Some(443), Some(aimed_at)) if host == WEB => Key::Aim { sandbox, aimed_at },
            _ => Key::Sandbox { sandbox, host: host.clone() },
        };
        vec![own, Key::Host(host)]
    }
}

impl Sum {
    fn add(&mut self, bytes: u64, is_broken: bool) {
        self.connections += 1;
        self.bytes += bytes;
        self.broken += u64::from(is_broken);
    }
}

fn arrivals(world: &World) -> Result<HashMap<Key, Sum>> {
    let mut arrived = HashMap::<_, Sum>::new();
    for (host, origin) in &world.origins {
        for visit in origin.visits() {
            let own = key(host, &visit);
            let is_known = own.is_some() || *host == INSPECTED || visit.received.is_empty();
            ensure!(is_known, "{host} has a stranger: {visit:?}");
            for key in own.into_iter().chain([Key::Host((*host).into())]) {
                arrived.entry(key).or_default().add(visit.length, false);
            }
        }
    }
    for (reason, server) in &world.direct.servers {
        ensure!(!server.visits().is_empty(), "no {reason} flow arrived");
        let sum = arrived.entry(Key::Direct((*reason).into())).or_default();
        server.visits().iter().for_each(|visit| sum.add(visit.length, false));
    }
    Ok(arrived)
}

fn key(host: &str, visit: &Visit) -> Option<Key> {
    let text = match host {
        INSPECTED => visit.requests.first()?.head.clone(),
        _ => String::from_utf8_lossy(&visit.received).into_owned(),
    };
    let mut mark = text[text.find("~box")?..].split('~').skip(1);
    let (sandbox, number) = (mark.next()?.to_owned(), mark.next()?.parse().ok()?);
    Some(if host == WEB && !text.starts_with("GET ") {
        Key::Aim { sandbox, aimed_at: decoy(number) }
    } else {
        Key::Sandbox { sandbox, host: host.into() }
    })
}

fn count<'a>(texts: impl Iterator<Item = &'a str>) -> HashMap<&'a str, u32> {
    let mut counts = HashMap::new();
    texts.for_each(|text| *counts.entry(text).or_default() += 1);
    counts
}
