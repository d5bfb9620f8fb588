//! Which rule a connection goes by: one for a name, or one for the address that it aimed at.

use std::net::{IpAddr, SocketAddr};

use futures_util::future::join_all;
use outgate_api::record::{Entry, Event};
use outgate_policy::{Decision, Hostname, Judge, NameDecision, Permit, Protocol, Reason, Verdict};

use crate::dns;
use crate::flow::Flow;

#[derive(Clone)]
pub(crate) enum Route {
    /// To any address that our resolver gives for the name.
    Name { name: Hostname, decision: NameDecision },
    /// To where the operator offers the name.
    Service { name: Hostname, decision: NameDecision, target: SocketAddr },
    /// To the address that the sandbox aimed at, whatever name it claims.
    Address { spoken: Protocol, claimed: Option<Hostname>, decision: Decision },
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
            Route::Address { spoken, claimed, .. } => {
                judge.address(self.address, *spoken, claimed.as_ref())
            }
        }
    }
}

impl Route {
    /// For a client that spoke TLS or HTTP, and may have sent a name.
    pub(crate) fn declared(
        flow: &Flow,
        name: Option<&Hostname>,
        spoken: Protocol,
    ) -> Result<Self, Decision> {
        let Some(name) = name else {
            return Self::by_address(flow, spoken, None);
        };
        let by_name = Self::by_name(flow, name, spoken);
        if is_allowed(&by_name) && is_pinned(flow, name) {
            return by_name?.counted(flow);
        }
        let by_address = Self::by_address(flow, spoken, Some(name));
        if is_allowed(&by_address) { by_address } else { by_name?.counted(flow) }
    }

    /// For a client that has sent no name, by the names that its address was looked up for.
    /// `pinned` is those names; a denial comes with the one that it is about.
    pub(crate) fn inferred(
        flow: &Flow,
        pinned: &[Hostname],
        spoken: Protocol,
    ) -> Result<Self, (Decision, Option<Hostname>)> {
        let mut by_names = pinned.iter().map(|name| Self::by_name(flow, name, spoken));
        let latest = by_names.next();
        if let Some(Ok(route)) = latest.clone().into_iter().chain(by_names).find(is_allowed) {
            return Ok(route);
        }
        let by_address = Self::by_address(flow, spoken, None);
        match latest {
            Some(by_name) if !is_allowed(&by_address) => {
                by_name.map_err(|decision| (decision, pinned.first().cloned()))
            }
            Some(_) | None => by_address.map_err(|decision| (decision, None)),
        }
    }

    /// Like [`Self::inferred`], but an address that we never gave out (a resumed snapshot has them)
    /// is first compared with fresh lookups of the exact names allowed on its port.
    pub(crate) async fn recovered(
        flow: &Flow,
        spoken: Protocol,
    ) -> Result<Self, (Decision, Option<Hostname>)> {
        let pinned = names_of_destination(flow);
        let route = Self::inferred(flow, &pinned, spoken);
        if route.as_ref().is_ok_and(Self::is_allowed) {
            return route;
        }
        let address = flow.destination;
        let names = flow.judge(|judge| {
            let names = judge.exact_names(address.port(), spoken).take(MAX_FRESH_LOOKUPS);
            Ok(names.filter(|name| judge.answer(name, address.ip()).is_ok()).cloned().collect())
        });
        let names: Vec<Hostname> = names.unwrap_or_default();
        let owns = async |name| is_owner(flow, name, address.ip()).await.then_some(name);
        match Box::pin(join_all(names.iter().map(owns))).await.into_iter().flatten().next() {
            Some(name) => Self::inferred(flow, std::slice::from_ref(name), spoken),
            None => route,
        }
    }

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
            Self::Address { claimed, .. } => claimed.as_ref(),
        }
    }

    fn by_name(flow: &Flow, name: &Hostname, spoken: Protocol) -> Result<Self, Decision> {
        let port = flow.destination.port();
        let decision = flow.judge(|judge| judge.name(name, port, spoken))?;
        let name = name.clone();
        if flow.shared().service_address(&name).is_none() {
            return Ok(Self::Name { name, decision });
        }
        let target = flow.shared().service_target(&name, port).ok_or(Reason::NoRule)?;
        Ok(Self::Service { name, decision, target })
    }

    pub(crate) fn by_address(
        flow: &Flow,
        spoken: Protocol,
        claimed: Option<&Hostname>,
    ) -> Result<Self, Decision> {
        let permit = flow.judge(|judge| judge.address(flow.destination, spoken, claimed))?;
        Ok(Self::Address { spoken, claimed: claimed.cloned(), decision: permit.decision().clone() })
    }

    fn counted(self, flow: &Flow) -> Result<Self, Decision> {
        // The name may carry data and is about to be looked up, whatever becomes of the connection.
        if let Self::Name { name, decision } = &self
            && flow.sandbox.count_name(flow.shared(), name, decision)?
        {
            flow.shard.record(&Entry {
                protocol: Some("dns".into()),
                host: Some(name.to_string()),
                detail: Some("looked up for a client that had not asked".into()),
                ..flow.sandbox.entry(Event::Dns, decision.decision())
            });
        }
        Ok(self)
    }
}

/// The names that the sandbox was given the flow's destination for, the latest first.
pub(crate) fn names_of_destination(flow: &Flow) -> Vec<Hostname> {
    let address = flow.destination.ip();
    flow.shared()
        .service_at(address)
        .map_or_else(|| flow.sandbox.names_for(address), |name| vec![name])
}

pub(crate) fn is_pinned(flow: &Flow, name: &Hostname) -> bool {
    names_of_destination(flow).contains(name)
}

/// Whether our resolver gives `address` for an allowed name now. If so, it is pinned.
pub(crate) async fn is_owner(flow: &Flow, name: &Hostname, address: IpAddr) -> bool {
    let answer = dns::addresses(&flow.shard, &flow.sandbox, name, address.is_ipv6()).await;
    let owns = answer.is_ok_and(|addresses| addresses.contains(&address));
    if owns {
        flow.sandbox.pin(name, address);
    }
    owns
}

fn is_allowed(route: &Result<Route, Decision>) -> bool {
    route.as_ref().is_ok_and(Route::is_allowed)
}

/// One connection to an unknown address may cost this many lookups, nearly all from the cache.
const MAX_FRESH_LOOKUPS: usize = 32;
