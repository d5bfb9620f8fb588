//! A destination that someone asks about, in `policy explain` or in a test.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use crate::judge::{Decision, Judge, Lookup, Question};
use crate::name::{Hostname, InvalidHostname};
use crate::read::scheme_defaults;
use crate::requests::Request;
use crate::verdict::{Protocol, Reason, Verdict};

/// A host, `host:port`, an address or a URL.
#[derive(Clone, Debug)]
pub struct Destination {
    /// The name or the address.
    pub place: Place,
    /// 443, unless it says otherwise.
    pub port: u16,
    /// What the client speaks, if that is known, as from a URL's scheme.
    pub protocol: Option<Protocol>,
    /// The URL's path and query, if it has a path.
    pub path: Option<String>,
    /// The request's method, if it is not `GET`.
    pub method: Option<String>,
    /// The ref that git pushes to the repository at `path`.
    pub push: Option<String>,
}

/// What a client asks for.
#[derive(Clone, Debug)]
pub enum Place {
    /// A name, which it resolves first.
    Name(Hostname),
    /// An address, which it dials with no name.
    Address(IpAddr),
}

/// Why some text is not a destination.
#[derive(Debug, thiserror::Error)]
pub enum InvalidDestination {
    /// The scheme, the port or the URL's form is wrong.
    #[error("{0}")]
    Form(&'static str),
    /// The name is.
    #[error(transparent)]
    Name(#[from] InvalidHostname),
}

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

    /// On port 53, the name of a service or of an address stands for its lookup.
    fn derived_lookup(&self, judge: Judge) -> Option<Decision> {
        let Place::Name(name) = &self.place else { return None };
        let is_derived = name.service_host().is_some() || name.reversed_address().is_some();
        (self.port == Question::PORT && is_derived).then(|| {
            match judge.question(Question { name, wants_address: false, search: &[] }) {
                Ok(Lookup::Upstream(decision)) => decision.decision().clone(),
                Ok(Lookup::Local(reason)) => {
                    Decision { verdict: Verdict::Allow, reason, rule: None }
                }
                Err(refusal) => refusal,
            }
        })
    }

    /// The method and the path that are judged, if it names a request and the host has rules for them.
    pub fn request(&self, judge: Judge) -> Option<(String, String)> {
        matches!(&self.place, Place::Name(name) if judge.inspects(name, self.port)).then_some(())?;
        self.request_line()
    }

    /// The method and the path, if it names a request.
    pub fn request_line(&self) -> Option<(String, String)> {
        self.path.as_ref().or(self.method.as_ref()).or(self.push.as_ref())?;
        let path = self.path.as_ref().and_then(|path| path.split('?').next()).unwrap_or("/");
        Some(match self.push {
            Some(_) => ("POST".into(), format!("{}/git-receive-pack", path.trim_end_matches('/'))),
            None => (self.method.as_deref().unwrap_or("GET").to_ascii_uppercase(), path.into()),
        })
    }
}

impl FromStr for Destination {
    type Err = InvalidDestination;

    fn from_str(text: &str) -> Result<Self, InvalidDestination> {
        use InvalidDestination::Form;
        let (rest, protocol, usual_port) = match text.trim().split_once("://") {
            Some((scheme, rest)) => {
                let (protocol, port) = scheme_defaults(scheme).ok_or(Form("unknown scheme"))?;
                (rest, Some(protocol), port)
            }
            None => (text.trim(), None, Some(443)),
        };
        let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
        let path = match rest[authority.len()..].split('#').next().unwrap_or_default() {
            "" => None,
            query if query.starts_with('?') => Some(format!("/{query}")),
            path => Some(path.to_owned()),
        };
        if authority.contains('\\') {
            return Err(Form("clients disagree about which host a URL with a backslash names"));
        }
        let authority = authority.rsplit('@').next().unwrap_or_default();
        let (host, port) = match authority.rsplit_once(':') {
            Some((host, port)) if address(authority).is_none() => {
                let port = port.parse().ok().filter(|&port| port > 0);
                (host, port.ok_or(Form("ports are 1 to 65535"))?)
            }
            _ => (authority, usual_port.ok_or(Form("this scheme needs a port"))?),
        };
        let place = match address(host) {
            Some(ip) => Place::Address(ip),
            None => Place::Name(host.parse()?),
        };
        Ok(Self { place, port, protocol, path, method: None, push: None })
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.place {
            Place::Name(name) => write!(f, "{name}:{}", self.port),
            Place::Address(ip) => SocketAddr::new(*ip, self.port).fmt(f),
        }
    }
}

fn address(host: &str) -> Option<IpAddr> {
    host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host).parse().ok()
}
