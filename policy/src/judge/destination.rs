//! Judges a destination as a client would reach it, for `policy explain` and `policy test`.

use std::net::{IpAddr, SocketAddr};

use super::{Ask, Attempt, Judge, Lookup, Question};
use crate::body::{Body, Format, Message};
use crate::decision::Decision;
use crate::destination::{Content, Destination, Place};
use crate::name::Hostname;
use crate::outcome::Outcome;
use crate::requests::Request;
use crate::rule::Rule;
use crate::verdict::{Protocol, Reason, Verdict};

impl Destination {
    /// Judges its protocol; if it has none, the one that fares best over TCP. A name is judged
    /// without its address, unless `resolves_to` gives one. What a person is asked about is denied for
    /// [`Reason::Ask`].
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
                    let (query, body) = (self.query(), Some(&self.body(&method)));
                    let request =
                        Request { method: &method, path: &path, query, overrides: &[], body };
                    let request_decision = judge.request(name, port, spoken, &request)?;
                    Ok(self.push.as_ref().map_or(request_decision.decision.clone(), |it| {
                        request_decision.for_ref(it)
                    }))
                }
                _ => Ok(decision),
            });
            let decision = outcome.unwrap_or_else(|denial| denial);
            let ask =
                (decision.verdict == Verdict::Deny).then(|| self.ask(judge, spoken, resolves_to));
            (spoken, ask.flatten().map_or(decision, |ask| ask.decision))
        };
        if let Some(spoken) = self.protocol {
            return attempt(spoken);
        }
        let rank = |(_, decision): &(Protocol, Decision)| {
            let is_unheard = matches!(decision.reason, Reason::WrongProtocol | Reason::Restricted);
            (
                decision.verdict == Verdict::Deny,
                Outcome::from(decision) == Outcome::Deny,
                is_unheard,
            )
        };
        let others = [Protocol::Tcp, Protocol::Tls, Protocol::Http].map(attempt);
        let usual = attempt(Protocol::usual_on(port));
        others.into_iter().fold(usual, |best, next| std::cmp::min_by_key(best, next, rank))
    }

    /// What a person is asked when a client speaks this protocol to it, if anything.
    pub fn ask(&self, judge: Judge, spoken: Protocol, resolves_to: Option<IpAddr>) -> Option<Ask> {
        match &self.place {
            Place::Peer(_) if spoken == Protocol::Udp => None,
            Place::Peer(name) => judge.ask_peer(name, Some(self.port)),
            Place::Name(_) | Place::Address(_) => {
                self.with_attempt(spoken, resolves_to, |attempt| judge.ask(attempt))
            }
        }
    }

    /// Shows it to `visit` as an attempt by name or by address. The request counts even where no
    /// rule reads it yet, since a new rule may have to.
    pub fn with_attempt<T>(
        &self,
        spoken: Protocol,
        resolves_to: Option<IpAddr>,
        visit: impl FnOnce(&Attempt) -> T,
    ) -> T {
        let (name, address) = match &self.place {
            Place::Name(name) | Place::Peer(name) => (Some(name), resolves_to),
            Place::Address(ip) => (None, Some(*ip)),
        };
        let line = self.request_line();
        let (query, body) = (self.query(), line.as_ref().map(|(method, _)| self.body(method)));
        let request = line.as_ref().map(|(method, path)| Request {
            method,
            path,
            query,
            overrides: &[],
            body: body.as_ref(),
        });
        visit(&Attempt {
            name,
            addresses: address.as_slice(),
            connection: Some((self.port, spoken)),
            request: request.as_ref(),
            refs: self.push.as_slice(),
        })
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

    fn query(&self) -> Option<&str> {
        Some(self.path.as_ref()?.split_once('?')?.1)
    }

    /// What it sends, as JSON.
    fn body(&self, method: &str) -> Body {
        let bytes = match &self.content {
            Some(Content::Call(call, arguments)) => {
                return Body::with_arguments(std::slice::from_ref(call), arguments);
            }
            Some(Content::Body(bytes)) => bytes.as_slice(),
            None => &[],
        };
        let headers = &[("content-type".into(), "application/json".into())];
        Body::read(
            &Message { method, query: self.query(), headers, bytes, is_compressed: false },
            &Format::ALL,
        )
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
        self.request_line().filter(|_| self.is_inspected(judge))
    }

    /// Whether each request to it is judged, or asked about.
    pub fn is_inspected(&self, judge: Judge) -> bool {
        matches!(&self.place, Place::Name(name) if judge.reads_requests(name, self.port))
    }
}

impl Judge<'_> {
    /// Whether a rule or an entry of `ask` lists requests to this name and port.
    pub fn reads_requests(&self, name: &Hostname, port: u16) -> bool {
        let lists = |entry: &&Rule| entry.requests.is_some() && entry.ports.contains(port);
        self.inspects(name, port) || self.policy.ask.for_name(name, self.now).iter().any(lists)
    }

    /// Whether an entry of `ask` names this place, and this port if one is given, whatever the other
    /// rules say.
    pub fn has_ask_entry(&self, place: &Place, port: Option<u16>) -> bool {
        let covers = |entry: &Rule| port.is_none_or(|port| entry.ports.contains(port));
        match place {
            Place::Name(name) => self.policy.ask.for_name(name, self.now).into_iter().any(covers),
            Place::Address(ip) => {
                self.policy.ask.for_address(*ip, self.now).into_iter().any(covers)
            }
            Place::Peer(name) => self.policy.peer_ask.matching(name.as_str(), self.now).any(covers),
        }
    }
}
