//! The connections that lead into a sandbox, and how each is judged.

use std::net::{IpAddr, SocketAddr};

use outgate_api::inbound;
use outgate_api::worker::Alias;
use outgate_policy::{Decision, Hostname, Judge, Reason, Verdict};

use crate::host::Members;

/// All that is needed to judge such a connection, at first and after each change.
pub(crate) enum InwardRoute {
    /// From a client of a published port to the flow's own sandbox.
    Published { client: IpAddr, is_local: bool, port: u16 },
    /// From the flow's sandbox to its neighbour `target`, by one of that sandbox's names.
    Neighbour { name: Hostname, port: u16, target: Alias },
}

impl InwardRoute {
    /// `neighbours` are the sandboxes on the network of the flow's own.
    pub(crate) fn judge(&self, judge: &Judge, neighbours: &Members) -> Result<Decision, Decision> {
        match *self {
            Self::Published { client, is_local, port } => {
                if !inbound::admits(judge.ceiling, client, is_local, port) {
                    return Err(Reason::Ceiling.into());
                }
                Ok(Decision { verdict: Verdict::Allow, ..Reason::Published.into() })
            }
            Self::Neighbour { ref name, port, target } => {
                let permit = judge.peer(name, port, SocketAddr::from((target.address(), port)))?;
                let mut named = neighbours.iter().filter(|it| it.membership.names.contains(name));
                match named.find(|it| it.alias == target) {
                    None => Err(Reason::NoPeer.into()),
                    Some(member) if member.is_quarantined => Err(Reason::Quarantine.into()),
                    Some(member) => {
                        let mut names = member.membership.names.iter();
                        names.try_for_each(|other| judge.check_peer_denies(other, port))?;
                        Ok(permit.decision().clone())
                    }
                }
            }
        }
    }
}
