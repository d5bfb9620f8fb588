//! What `outgate policy explain` learns from running gateways: whether its target is a sandbox.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use outgate_api::control::Sandbox;
use outgate_common::runtime::block_on;
use outgate_daemon::Options;
use outgate_policy::{Destination, Guard, Hostname, Judge, Place, Policy, Protocol, Reason};
use outgate_runner::Registry;

use crate::control::sandboxes;

/// The sandboxes that run now. There are none if no gateway can be asked.
pub(super) struct Neighbours(Vec<Sandbox>);

impl Neighbours {
    pub(super) fn ask(options: &Options) -> Self {
        let registry = Registry::new(&options.gateway.runtime_dir);
        let ask = async {
            let answer = tokio::time::timeout(PATIENCE, sandboxes(&registry));
            io::Result::Ok(answer.await?.unwrap_or_default())
        };
        Self(block_on(ask).unwrap_or_default())
    }

    /// Closes their addresses, as a gateway does.
    pub(super) fn add_to(&self, guard: &mut Guard) {
        self.0.iter().flat_map(|it| &it.addresses).for_each(|&ip| guard.add_sandbox_address(ip));
    }

    /// The destination as a gateway would take it, and a note on what the verdict depends on.
    pub(super) fn place(
        &self,
        judge: Judge,
        asked: &Destination,
        resolves_to: Option<IpAddr>,
    ) -> (Destination, Option<String>) {
        let asked = asked.or_peer(judge, resolves_to);
        let peer = |name| Destination { place: Place::Peer(name), ..asked.clone() };
        // As at a gateway, a deny of any of a sandbox's names decides.
        let denied = |sandbox: &Sandbox| {
            names(sandbox).find(|name| judge.check_peer_denies(name, asked.port).is_err())
        };
        let (destination, note) = match &asked.place {
            Place::Peer(name) => {
                let now = self.named(name).map(|it| format!("; {}", whereabouts(it)));
                let now = now.unwrap_or_default();
                (
                    self.named(name).and_then(denied).map(peer),
                    format!("this holds only for a sandbox called {name} on the same network{now}"),
                )
            }
            Place::Name(name) if resolves_to.is_none() && !name.as_str().contains('.') => {
                match self.named(name) {
                    Some(sandbox) => (
                        Some(peer(denied(sandbox).unwrap_or(name.clone()))),
                        format!("{}; {ONLY_PEER}", whereabouts(sandbox)),
                    ),
                    None => {
                        (None, format!("this is the verdict on a host called {name}; {ONLY_PEER}"))
                    }
                }
            }
            Place::Address(ip) => match self.at(*ip) {
                Some(sandbox) => {
                    let is_open = |name: &Hostname| judge.peer_decision(name, asked.port).is_ok();
                    let name = denied(sandbox).or(names(sandbox).find(is_open));
                    let note = format!("{}, at {ip}; {ONLY_PEER}", whereabouts(sandbox));
                    (name.or(names(sandbox).next()).map(peer), note)
                }
                None => return (asked, None),
            },
            Place::Name(_) => return (asked, None),
        };
        (destination.unwrap_or(asked), Some(note))
    }

    fn named(&self, name: &Hostname) -> Option<&Sandbox> {
        let own = self.0.iter().find(|it| it.name.eq_ignore_ascii_case(name.as_str()));
        own.or_else(|| self.0.iter().find(|it| names(it).any(|alias| alias == *name)))
    }

    /// The one sandbox that has this address, if it is on a network.
    fn at(&self, ip: IpAddr) -> Option<&Sandbox> {
        let mut owners = self.0.iter().filter(|it| it.addresses.contains(&ip));
        owners.next().filter(|it| it.network.is_some() && owners.next().is_none())
    }
}

/// The note for an address that a rule opens, if a sandbox could come to have it.
pub(super) fn caveat(judge: Judge, ip: IpAddr) -> Option<String> {
    let unopened = Judge { policy: &Policy::default(), ceiling: None, ..judge };
    let refusal = unopened.address(SocketAddr::new(ip, 1), Protocol::Tcp, None).err()?;
    (refusal.reason == Reason::PrivateAddress)
        .then(|| format!("it is refused if a sandbox has this address; {ONLY_PEER}"))
}

fn names(sandbox: &Sandbox) -> impl Iterator<Item = Hostname> {
    [&sandbox.name].into_iter().chain(&sandbox.aliases).filter_map(|name| name.parse().ok())
}

fn whereabouts(sandbox: &Sandbox) -> String {
    match &sandbox.network {
        Some(network) => format!("the sandbox {} is on the network {network}", sandbox.name),
        None => format!("the sandbox {} is on no network, so no other can reach it", sandbox.name),
    }
}

const ONLY_PEER: &str = "only a `peer` rule opens a neighbour";
/// A gateway that hangs must not keep a question about a file from being answered.
const PATIENCE: Duration = Duration::from_secs(2);
