//! The findings of a comparison. Each is something that one policy allows and the other does not.

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::Timestamp;
use serde::Serialize;

use crate::name::Hostname;
use crate::outcome::Outcome;
use crate::rule::Origin;
use crate::verdict::Protocol;

/// One way in which a policy is more permissive than another.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Change {
    /// Outbound connections.
    Access(Box<Access>),
    /// It is in audit mode, and the other is not.
    Mode,
    /// Its `only` keeps less out.
    Only {
        /// A name or a range that the other's keeps out, or `None` if it has no `only`.
        entry: Option<String>,
    },
    /// Inbound connections.
    Ingress {
        /// `host`, or the range of the entry that lets them in.
        from: String,
        /// As a policy spells them.
        ports: String,
        /// A peer that one policy lets in on the first of these ports, and the other does not.
        example: String,
    },
    /// A limit is higher, or is not set.
    Limit {
        /// Its key under `limits`.
        name: &'static str,
        /// Its value in the stricter policy.
        strict: Option<u64>,
        /// Its value in the more permissive one.
        loose: Option<u64>,
    },
}

/// The connections that one rule makes the difference to.
#[derive(Clone, Debug, Serialize)]
pub struct Access {
    /// The rule's pattern or range. The change may concern only a part of it.
    pub target: String,
    /// Whether the rule is a deny of the stricter policy. Otherwise it is an entry of the other.
    pub deny: bool,
    /// What the stricter policy does: deny or ask.
    pub strict: Outcome,
    /// What the more permissive one does: ask or allow.
    pub loose: Outcome,
    /// Where the rule was written.
    pub origin: Option<Origin>,
    /// How the destination is reached.
    pub route: Route,
    /// The ports concerned. `tcp` includes TLS and HTTP.
    pub ports: BTreeMap<Protocol, String>,
    /// When the policies begin to differ, if they do not yet.
    pub from: Option<Timestamp>,
    /// One such connection. `None` means undecided: there may be one, but none was found.
    pub example: Option<Example>,
    /// For [`Route::Request`], the example's method and path, and any ref that it pushes, call that it
    /// makes, or JSON that it sends.
    pub request: Option<String>,
}

/// How a destination is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Route {
    /// By name.
    Name,
    /// By a name that resolves to a private address.
    Private,
    /// By address.
    Address,
    /// By an allowed name that resolves into a range which one policy denies.
    Resolved,
    /// By an allowed address, while sending a name which one policy denies.
    Claimed,
    /// By name, with requests that the request rules of one policy refuse.
    Request,
    /// By the name of a sandbox on the same network.
    Peer,
}

/// A connection that the judge treats more leniently under one policy than under the other.
#[derive(Clone, Debug, Serialize)]
pub struct Example {
    /// The name that the client uses.
    pub name: Option<Hostname>,
    /// The address that is dialled, where it matters.
    pub address: Option<IpAddr>,
    /// The port.
    pub port: u16,
    /// What the client speaks.
    pub protocol: Protocol,
}
