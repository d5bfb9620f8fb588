//! A destination that someone asks about, in `policy explain` or in a test.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use crate::body::Call;
use crate::name::{Hostname, InvalidHostname};
use crate::peer;
use crate::verdict::{Protocol, scheme_defaults};

/// A host, `host:port`, an address, a URL, or `peer:name:port`.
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
    /// What the request sends.
    pub content: Option<Content>,
}

/// What a request is supposed to send.
#[derive(Clone, Debug)]
pub enum Content {
    /// This body.
    Body(Vec<u8>),
    /// One call, with these arguments in JSON, or with none if they are empty.
    Call(Call, Vec<u8>),
}

/// What a client asks for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    /// A name, which it resolves first.
    Name(Hostname),
    /// An address, which it dials with no name.
    Address(IpAddr),
    /// A sandbox on the same network.
    Peer(Hostname),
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
    /// The method and the path, if it names a request.
    pub fn request_line(&self) -> Option<(String, String)> {
        let usual = self.content.as_ref().map(|_| "POST");
        self.path
            .as_ref()
            .or(self.method.as_ref())
            .or(self.push.as_ref())
            .map(String::as_str)
            .or(usual)?;
        let path = self.path.as_ref().and_then(|path| path.split('?').next()).unwrap_or("/");
        Some(match self.push {
            Some(_) => ("POST".into(), format!("{}/git-receive-pack", path.trim_end_matches('/'))),
            None => (
                self.method.as_deref().or(usual).unwrap_or("GET").to_ascii_uppercase(),
                path.into(),
            ),
        })
    }
}

impl FromStr for Destination {
    type Err = InvalidDestination;

    fn from_str(text: &str) -> Result<Self, InvalidDestination> {
        use InvalidDestination::Form;
        if let Some(rest) = peer::strip_prefix(text.trim()) {
            let (name, port) =
                rest.split_once(':').ok_or(Form("write a peer as peer:NAME:PORT"))?;
            let port = port.parse().ok().filter(|&port| port > 0);
            let (place, port) = (Place::Peer(name.parse()?), port.ok_or(Form(BAD_PORT))?);
            return Ok(Self {
                place,
                port,
                protocol: None,
                path: None,
                method: None,
                push: None,
                content: None,
            });
        }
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
                (host, port.ok_or(Form(BAD_PORT))?)
            }
            _ => (authority, usual_port.ok_or(Form("this scheme needs a port"))?),
        };
        let place = match address(host) {
            Some(ip) => Place::Address(ip),
            None => Place::Name(host.parse()?),
        };
        Ok(Self { place, port, protocol, path, method: None, push: None, content: None })
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.place {
            Place::Name(name) => write!(f, "{name}:{}", self.port),
            Place::Address(ip) => SocketAddr::new(*ip, self.port).fmt(f),
            Place::Peer(name) => f.write_str(&peer::peer_rule(name, self.port)),
        }
    }
}

fn address(host: &str) -> Option<IpAddr> {
    host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host).parse().ok()
}

const BAD_PORT: &str = "ports are 1 to 65535";
