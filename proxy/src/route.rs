//! Which rule a connection goes by: one for a name, or one for the address that it aimed at.

use std::net::SocketAddr;

use outgate_policy::{Decision, Hostname, Judge, NameDecision, Permit, Protocol, Verdict};

#[derive(Clone)]
pub(crate) enum Route {
    /// To any address that our resolver gives for the name.
    Name { name: Hostname, decision: NameDecision },
    /// To where the operator offers the name.
    Service { name: Hostname, decision: NameDecision, target: SocketAddr },
    /// To the address that the sandbox aimed at, whatever name it claims.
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
