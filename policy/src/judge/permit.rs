//! Permissions that only the judge can make.

use std::net::SocketAddr;

use crate::decision::Decision;
use crate::name::Hostname;
use crate::verdict::Protocol;

/// Permission to resolve a name. Its addresses have yet to be judged.
#[derive(Clone, Debug)]
pub struct NameDecision {
    pub(super) name: Hostname,
    /// `None` for a mere lookup, which can never become a permit.
    pub(super) connection: Option<(u16, Protocol)>,
    pub(super) decision: Decision,
    pub(super) by_wildcard: bool,
}

impl NameDecision {
    /// An allow, or a would-deny in audit mode.
    pub fn decision(&self) -> &Decision {
        &self.decision
    }

    /// Whether no rule of the sandbox's policy spells the name out, so that it counts against
    /// `wildcard_names`.
    pub fn by_wildcard(&self) -> bool {
        self.by_wildcard
    }
}

/// Permission to dial one address, once. Only a [`Judge`](crate::Judge) can make one.
#[must_use]
#[derive(Debug)]
pub struct Permit {
    pub(super) address: SocketAddr,
    pub(super) decision: Decision,
}

impl Permit {
    /// The address that was judged.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// An allow, or a would-deny in audit mode.
    pub fn decision(&self) -> &Decision {
        &self.decision
    }
}
