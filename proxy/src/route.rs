//! The route of a connection, which says whether a rule for a name or for an address covers it.

use std::net::SocketAddr;

use outgate_policy::{Decision, Hostname, Judge, NameDecision, Permit, Protocol, Verdict};

#[derive(Clone)]
pub(crate) enum Route {
    /// The connection may go to any address that the resolver gives for the name.
    Name { name: Hostname, decision: NameDecision },
    /// The connection goes to the host's service that the operator offers under the name.
    Service { name: Hostname, decision: NameDecision, target: SocketAddr },
    /// The connection goes to the address that the sandbox chose, whatever name it sends.
    Address { spoken: Protocol, requested: Option<Hostname>, decision: Decision },
}

/// A route and one address on it: all that is needed to judge a connection.
pub(crate) struct Destination {
    pub(crate) route: Route,
    pub(crate) address: SocketAddr,
}

impl Destination {
    pub(crate) fn permit(&self, judge: &Judge) -> Result<Permit, Decision> {
        match &self.route {
            Route::Name { decision, .. } => judge.permit(decision, self.address.ip()),
            Route::Service { decision, target, .. } => judge.service(decision, *target),
            Route::Address { spoken, requested, .. } => {
                judge.address(self.address, *spoken, requested.as_ref())
            }
        }
    }
}

impl Route {
    pub(crate) fn decision(&self) -> &Decision {
        match self {
            Self::Name { decision, .. } | Self::Service { decision, .. } => decision.decision(),
            Self::Address { decision, .. } => decision,
        }
    }

    /// Whether a rule allows it, as opposed to audit mode letting it pass.
    pub(crate) fn is_allowed(&self) -> bool {
        self.decision().verdict == Verdict::Allow
    }

    pub(crate) fn name(&self) -> Option<&Hostname> {
        match self {
            Self::Name { name, .. } | Self::Service { name, .. } => Some(name),
            Self::Address { requested, .. } => requested.as_ref(),
        }
    }
}
