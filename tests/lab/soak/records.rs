//! The journal, held against what the origins and the SIEM received.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::ensure;
use jiff::{SignedDuration, Timestamp};
use outgate_lab::Visit;
use serde::Deserialize;

use super::guest::decoy;
use super::world::{DENIED, INSPECTED, WEB, World};
use crate::support::*;

#[derive(Deserialize)]
struct Record {
    time: Timestamp,
    event: String,
    verdict: Option<String>,
    flow: Option<String>,
    sandbox: Option<String>,
    host: Option<String>,
    port: Option<u16>,
    original_address: Option<IpAddr>,
}

/// What both an origin and the journal know of a connection.
#[derive(Debug, PartialEq, Eq, Hash)]
enum Key {
    /// Any at all. An inspected one may end before a request says whose it is.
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
}

/// Call it once the traffic has ended.
pub(super) fn check(world: &World) -> Result<()> {
    // Before the journal is read, since a record precedes its payload.
    let (arrived, served, bare) = arrivals(world)?;
    let lines = world.lab.journal().lines();
    let records = lines.iter().map(|line| serde_json::from_str(line));
    let records = records.collect::<Result<Vec<Record>, _>>()?;

    // A record may be written twice, so flows are counted.
    let mut recorded = HashMap::<_, HashSet<_>>::new();
    for record in records.iter().filter(|record| record.verdict.as_deref() == Some("allow")) {
        for key in record.keys() {
            recorded.entry(key).or_default().insert(&record.flow);
        }
    }
    for (key, &count) in &arrived {
        let flows = recorded.get(key).map_or(0, HashSet::len);
        ensure!(count <= flows, "{count} connections have {flows} records: {key:?}");
    }
    // The handshake overlaps the write of its record, so a crash can leave it without one. Its
    // sandbox then has no answer either.
    let failures = world.counts.failures.load(SeqCst);
    ensure!(bare <= failures, "{bare} bare handshakes for {failures} failures");
    println!("{served} connections with payload, each with a record; {bare} bare handshakes");

    let future = Timestamp::now() + SignedDuration::from_hours(99 * 24);
    ensure!(records.iter().any(|it| it.time > future), "the recorder's clock never jumped");
    ensure!(!world.lab.resolver().names_asked().contains(&DENIED.into()), "{DENIED} was looked up");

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

impl Record {
    fn keys(&self) -> Vec<Key> {
        let [sandbox, host] = [&self.sandbox, &self.host].map(|it| it.clone().unwrap_or_default());
        // Only this kind of record precedes its payload.
        let own = match (&*self.event, self.port, self.original_address) {
            ("connect", Some(443), Some(aimed_at)) if host == WEB => Key::Aim { sandbox, aimed_at },
            ("connect", ..) => Key::Sandbox { sandbox, host: host.clone() },
            _ => return Vec::new(),
        };
        vec![own, Key::Host(host)]
    }
}

/// The connections for each key; and in all, those with payload and those without.
fn arrivals(world: &World) -> Result<(HashMap<Key, usize>, u32, u32)> {
    let (mut arrived, mut served, mut bare) = (HashMap::new(), 0, 0);
    for (host, origin) in &world.origins {
        for visit in origin.visits() {
            if visit.received.is_empty() {
                bare += 1;
                continue;
            }
            served += 1;
            let own = key(host, &visit);
            ensure!(own.is_some() || *host == INSPECTED, "{host} has a stranger: {visit:?}");
            for key in own.into_iter().chain([Key::Host((*host).into())]) {
                *arrived.entry(key).or_default() += 1;
            }
        }
    }
    Ok((arrived, served, bare))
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
