//! Judges a destination as a client would reach it, for `policy explain` and `policy test`.

use std::net::{IpAddr, SocketAddr};

use super::{Judge, Lookup, Question};
use crate::decision::Decision;
use crate::destination::{Destination, Place};
use crate::requests::Request;
use crate::verdict::{Protocol, Reason, Verdict};

impl Destination {
    /// Judges its protocol; if it has none, the one that fares best over TCP. A name is judged
    /// without its address, unless `resolves_to` gives one.
    pub fn put_to(&self, judge: Judge, resolves_to: Option<IpAddr>) -> (Protocol, Decision) {
        let port = self.port;
        if let Some(decision) = self.derived_lookup(judge) {
            return (self.protocol.unwrap_or(Protocol::Tcp), decision);
        }
        let attempt = |spoken| {
            let outcome = match (&self.place, resolves_to) {
                (Place::Name(name), None) => {
                    judge.name(name, port, spoken).map(|c| c.decision().clone())
                }
                (Place::Name(name), Some(ip)) => (judge.name(name, port, spoken))
                    .and_then(|decision| judge.permit(&decision, ip))
                    .map(|permit| permit.decision().clone()),
                (Place::Peer(_), _) if spoken == Protocol::Udp => Err(Reason::Udp.into()),
                (Place::Peer(name), _) => judge.peer_decision(name, port),
                (Place::Address(ip), _) => {
                    (judge.address(SocketAddr::new(*ip, port), spoken, None))
                        .map(|permit| permit.decision().clone())
                }
            };
            let outcome = outcome.and_then(|decision| match (&self.place, self.request(judge)) {
                (Place::Name(name), Some((method, path))) => {
                    let query = self.path.as_ref().and_then(|path| Some(path.split_once('?')?.1));
                    let request = Request { method: &method, path: &path, query, overrides: &[] };
                    let request_decision = judge.request(name, port, spoken, &request)?;
                    Ok(self.push.as_ref().map_or(request_decision.decision.clone(), |it| {
                        request_decision.for_ref(it)
                    }))
                }
                _ => Ok(decision),
            });
            (spoken, outcome.unwrap_or_else(|denial| denial))
        };
        if let Some(spoken) = self.protocol {
            return attempt(spoken);
        }
        let rank = |(_, decision): &(Protocol, Decision)| {
            let is_unheard = matches!(decision.reason, Reason::WrongProtocol | Reason::Restricted);
            (decision.verdict == Verdict::Deny, is_unheard)
        };
        let others = [Protocol::Tcp, Protocol::Tls, Protocol::Http].map(attempt);
        let usual = attempt(Protocol::usual_on(port));
        others.into_iter().fold(usual, |best, next| std::cmp::min_by_key(best, next, rank))
    }

    /// The same destination as a peer, if it has a name that the policy takes for a neighbour's.
    /// A name that is supposed to have an address stays a host.
    #[must_use]
    pub fn or_peer(&self, judge: Judge, resolves_to: Option<IpAddr>) -> Self {
        match &self.place {
            Place::Name(name) if resolves_to.is_none() && judge.names_peer(name) => {
                Self { place: Place::Peer(name.clone()), ..self.clone() }
            }
            Place::Name(_) | Place::Address(_) | Place::Peer(_) => self.clone(),
        }
    }

    /// On port 53, the name of a service or of an address stands for its lookup.
    fn derived_lookup(&self, judge: Judge) -> Option<Decision> {
        let Place::Name(name) = &self.place else { return None };
        let is_derived = name.service_host().is_some() || name.reversed_address().is_some();
        (self.port == Question::PORT && is_derived).then(|| {
            match judge.question(Question { name, wants_address: false, search: &[] }) {
                Ok(Lookup::Upstream(decision)) => decision.decision().clone(),
                Ok(Lookup::Local(reason)) => Decision { verdict: Verdict::Allow, ..reason.into() },
                Err(refusal) => refusal,
            }
        })
    }

    /// The method and the path that are judged, if it names a request and the host has rules for them.
    pub fn request(&self, judge: Judge) -> Option<(String, String)> {
        matches!(&self.place, Place::Name(name) if judge.inspects(name, self.port)).then_some(())?;
        self.request_line()
    }
}
