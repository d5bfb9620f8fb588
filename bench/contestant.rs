//! The ways from a guest to the origin that are measured side by side.

use std::any::Any;
use std::cell::Cell;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use outgate_lab::{Lab, Namespace, Process};

use crate::load::{Load, look_up};
use crate::origin::Origin;
use crate::peers;
use crate::rig::{Gateway, Setup, confirm_journal};
use crate::rounds::{Turn, Work, interleave};
use crate::server::{Server, count_lines};
use crate::table::Row;

/// Every contestant, in the table's order.
pub(crate) const ALL: &[(&str, Start)] = &[
    (UNFILTERED, unfiltered),
    (OUTGATE, outgate),
    ("HAProxy", peers::haproxy),
    ("nginx", peers::nginx),
    ("Envoy", peers::envoy),
    ("Squid", peers::squid),
];
pub(crate) const UNFILTERED: &str = "unfiltered";
pub(crate) const OUTGATE: &str = "Outgate";

/// Puts a contestant in the way of these links of the lab's host.
type Start = fn(&Lab, &[String]) -> Result<Contestant>;

/// What stands between guests and the origin. Dropping it stops it.
pub(crate) struct Contestant {
    /// All that do its work.
    processes: Vec<Process>,
    log: Log,
    /// What guests dial, unless it is the origin's address.
    front: Option<IpAddr>,
    _running: Box<dyn Any>,
}

/// Where a contestant notes its connections.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Log {
    Nowhere,
    Journal,
    /// A file of the lab, and what is in the line for a connection.
    Lines(&'static str, &'static str),
}

impl Contestant {
    pub(crate) fn peer(server: Server, log: Log) -> Self {
        Self { processes: server.processes.clone(), log, front: None, _running: Box::new(server) }
    }

    pub(crate) fn at(self, front: IpAddr) -> Self {
        Self { front: Some(front), ..self }
    }
}

/// The chosen contestants, each with an origin of the kind `O`.
pub(crate) struct Field<O> {
    pub(crate) lanes: Vec<Lane<O>>,
    rounds: usize,
}

/// A contestant in a lab of its own, so that nothing it sets up can slow another.
pub(crate) struct Lane<O> {
    pub(crate) name: &'static str,
    contestant: Contestant,
    pub(crate) guests: Vec<Namespace>,
    pub(crate) origin: O,
    /// What the guests dial.
    pub(crate) address: SocketAddr,
    /// How many connections its log should have.
    made: Cell<usize>,
    pub(crate) lab: Lab,
}

impl<O> Field<O> {
    /// `serve` starts an origin on port 443, and gives its address.
    pub(crate) fn with(setup: &Setup, serve: impl Fn(&Lab) -> Result<(O, IpAddr)>) -> Result<Self> {
        let lane = |&(name, start): &(&'static str, Start)| {
            let lab = setup.lab()?;
            let (origin, address) = serve(&lab)?;
            let links: Vec<_> = (0..GUESTS).map(|number| format!("guest{number}")).collect();
            let guests = links.iter().zip(0..).map(|(link, net)| setup.guest(&lab, link, net));
            let guests: Vec<_> = guests.collect::<Result<_>>()?;
            let contestant = start(&lab, &links).context(name)?;
            if contestant.log == Log::Journal {
                guests.iter().try_for_each(|guest| look_up(guest, address))?;
            }
            let address = SocketAddr::new(contestant.front.unwrap_or(address), 443);
            Ok(Lane { name, contestant, guests, origin, address, made: Cell::new(0), lab })
        };
        let chosen = ALL.iter().filter(|(name, _)| setup.has_entered(name));
        Ok(Self { lanes: chosen.map(lane).collect::<Result<_>>()?, rounds: setup.rounds })
    }

    pub(crate) fn names(&self) -> Vec<&'static str> {
        self.lanes.iter().map(|lane| lane.name).collect()
    }

    /// What each lane's turns gave, in interleaved rounds.
    pub(crate) fn turns<T>(&self, turn: impl Fn(&Lane<O>) -> Result<T>) -> Result<Vec<Vec<T>>> {
        interleave(self.rounds, self.lanes.len(), |index| {
            turn(&self.lanes[index]).context(self.lanes[index].name)
        })
    }

    /// Stops the contestants, and requires that none skipped its log.
    pub(crate) fn finish(self) -> Result<()> {
        for Lane { name, contestant, made, lab, .. } in self.lanes {
            let (log, made) = (contestant.log, made.get());
            drop(contestant);
            match log {
                Log::Nowhere => {}
                Log::Journal => confirm_journal(&lab, made)?,
                Log::Lines(file, mark) => {
                    // Peers may drop a line when their threads meet, or as they stop.
                    let lines = count_lines(&lab, file, mark);
                    ensure!(lines >= made * 9 / 10, "{name} logged {lines} connections of {made}");
                }
            }
        }
        Ok(())
    }
}

impl Field<Origin> {
    pub(crate) fn new(setup: &Setup) -> Result<Self> {
        Self::with(setup, |lab| {
            let origin = Origin::start(lab)?;
            let address = origin.address.ip();
            Ok((origin, address))
        })
    }

    /// Runs `load` through every contestant, and checks that it was all done.
    pub(crate) fn race(&self, load: Load, work: &Work) -> Result<Vec<Row>> {
        let turns = self.turns(|lane| {
            let run = || load.run(&lane.guests, lane.address, &lane.origin).map(drop);
            let turn = Turn::take(lane.processes(), run)?;
            lane.confirm(load.connections)?;
            Ok(turn)
        })?;
        Ok(work.rows(&self.names(), &turns))
    }
}

impl<O> Lane<O> {
    pub(crate) fn processes(&self) -> &[Process] {
        &self.contestant.processes
    }

    /// Notes connections that the contestant must have logged.
    pub(crate) fn count(&self, connections: usize) {
        self.made.update(|made| made + connections);
    }
}

impl Lane<Origin> {
    /// Waits for the connections to end, and requires that the origin served each.
    pub(crate) fn confirm(&self, connections: usize) -> Result<()> {
        self.count(connections);
        self.origin.confirm(connections)
    }
}

/// The kernel's own routing, with no firewall, NAT or connection tracking.
fn unfiltered(_: &Lab, _: &[String]) -> Result<Contestant> {
    Ok(Contestant { processes: Vec::new(), log: Log::Nowhere, front: None, _running: Box::new(()) })
}

fn outgate(lab: &Lab, links: &[String]) -> Result<Contestant> {
    let gateway = Gateway::start(lab)?;
    links.iter().try_for_each(|link| gateway.attach(link))?;
    let processes = gateway.processes.clone();
    Ok(Contestant { processes, log: Log::Journal, front: None, _running: Box::new(gateway) })
}

/// One sandbox may open only 20,000 connections a second, and that cap is not what is measured.
const GUESTS: u8 = 2;
