//! What the judge hands out.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::name::Hostname;
use crate::rule::Rule;
use crate::verdict::{Protocol, Reason, Verdict};

/// A decision, as the journal records it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decision {
    /// What happens.
    pub verdict: Verdict,
    /// Why.
    pub reason: Reason,
    /// The deciding rule's `id`, or else its normal spelling.
    pub rule: Option<Arc<str>>,
}

impl Decision {
    pub(super) fn allow(rule: &Rule) -> Self {
        Self { verdict: Verdict::Allow, reason: Reason::Rule, rule: rule.label.clone() }
    }

    pub(super) fn deny(reason: Reason, rule: Option<&Rule>) -> Self {
        Self { verdict: Verdict::Deny, reason, rule: rule.and_then(|rule| rule.label.clone()) }
    }
}

/// A denial that no rule is behind.
impl From<Reason> for Decision {
    fn from(reason: Reason) -> Self {
        Self::deny(reason, None)
    }
}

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
