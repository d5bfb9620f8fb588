//! What `outgate policy explain` learns from running gateways: whether its target is a sandbox.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use outgate_api::client::Client;
use outgate_api::control::Sandbox;
use outgate_common::runtime::block_on;
use outgate_daemon::Options;
use outgate_policy::{Destination, Guard, Hostname, Judge, Place, Policy, Protocol, Reason};
use outgate_runner::Registry;

use crate::control::everywhere;

/// The sandboxes that run now. There are none if no gateway can be asked.
pub(super) struct Neighbours(Vec<Sandbox>);

impl Neighbours {
    pub(super) fn ask(options: &Options) -> Self {
        let registry = Registry::new(&options.gateway.runtime_dir);
        let ask = async {
            let answer = tokio::time::timeout(PATIENCE, everywhere(&registry, Client::sandboxes));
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
        let (destination, note) = match &asked.place {
            Place::Peer(name) => {
                let now = self.named(name).map(|it| format!("; {}", whereabouts(it)));
                let now = now.unwrap_or_default();
                (
                    None,
                    format!("this holds only for a sandbox called {name} on the same network{now}"),
                )
            }
            Place::Name(name) if resolves_to.is_none() && !name.as_str().contains('.') => {
                match self.named(name) {
                    Some(sandbox) => {
                        (Some(peer(name.clone())), format!("{}; {ONLY_PEER}", whereabouts(sandbox)))
                    }
                    None => {
                        (None, format!("this is the verdict on a host called {name}; {ONLY_PEER}"))
                    }
                }
            }
            Place::Address(ip) => match self.at(*ip, judge, asked.port) {
                Some((sandbox, name)) => {
                    let note = format!("{}, at {ip}; {ONLY_PEER}", whereabouts(sandbox));
                    (Some(peer(name)), note)
                }
                None => return (asked, None),
            },
            Place::Name(_) => return (asked, None),
        };
        (destination.unwrap_or(asked), Some(note))
    }

    fn named(&self, name: &Hostname) -> Option<&Sandbox> {
        let named = self.0.iter().filter(|it| names(it).any(|own| own == *name));
        named.min_by_key(|it| it.network.is_none())
    }

    /// The one member of a network that has this address, and the name that the gateway would judge
    /// it by: one that a rule denies, or else one that a rule allows.
    fn at(&self, ip: IpAddr, judge: Judge, port: u16) -> Option<(&Sandbox, Hostname)> {
        let mut owners = self.0.iter().filter(|it| it.addresses.contains(&ip));
        let owner = owners.next().filter(|it| it.network.is_some() && owners.next().is_none())?;
        let rank = |name: &Hostname| match judge.peer_decision(name, port) {
            Err(denial) if denial.rule.is_some() => 0,
            Ok(_) => 1,
            Err(denial) if denial.reason != Reason::NoRule => 2,
            Err(_) => 3,
        };
        Some((owner, names(owner).min_by_key(rank)?))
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
    [&sandbox.name].into_iter().filter_map(|name| name.parse().ok())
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
