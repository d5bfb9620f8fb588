//! From a URL to the place that is dialled, leaving behind its user, password, path and query.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use outgate_policy::{Place, scheme_defaults};

/// It displays as a rule on one line.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Endpoint {
    pub(super) host: Place,
    scheme: &'static str,
    /// `None` for the scheme's own.
    port: Option<u16>,
}

impl Endpoint {
    /// `None` for what is not on the network, such as a path. An error never quotes the URL.
    pub(super) fn parse(url: &str) -> Result<Option<Self>, &'static str> {
        let Some((scheme, rest)) = url.trim().split_once("://") else { return Ok(None) };
        // Tools put their own words first: `git+`, `sparse+`, `name=`, `name@`.
        let scheme = scheme.rsplit(|c: char| !c.is_ascii_alphanumeric()).next().unwrap_or_default();
        let Some(scheme) = SCHEMES.into_iter().find(|known| known.eq_ignore_ascii_case(scheme))
        else {
            return if scheme == "file" { Ok(None) } else { Err("a URL has an unknown scheme") };
        };
        let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let place = authority.rsplit('@').next().unwrap_or_default();
        if place.contains(['$', '{', '%']) {
            return Err("a URL's host is a variable, which is not expanded");
        }
        let (host, port) = split(place).ok_or(INVALID)?;
        // With a bare `/` in a password, the start of the credentials reads as the host.
        let more_credentials = path.split('/').any(|part| part.find('@').is_some_and(|at| at > 0));
        if more_credentials && !place.contains(['.', '[']) {
            return Err("a URL's host cannot be told from its credentials");
        }
        let port = match port.map(str::parse::<u16>) {
            Some(Ok(1..)) | None => port.and_then(|port| port.parse().ok()),
            // npm writes `git+ssh://git@host:group/repo.git`.
            Some(Err(_)) if scheme == "ssh" && !more_credentials => None,
            Some(_) => return Err(INVALID),
        };
        let usual = scheme_defaults(scheme).and_then(|(_, port)| port);
        Ok(Some(Self { host, scheme, port: port.filter(|&port| Some(port) != usual) }))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Place::Name(name) | Place::Peer(name) => write!(f, "{}://{name}", self.scheme),
            Place::Address(IpAddr::V4(address)) => write!(f, "{}://{address}", self.scheme),
            Place::Address(IpAddr::V6(address)) => {
                write!(f, "{}://[{address}]", self.scheme)
            }
        }?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

fn split(place: &str) -> Option<(Place, Option<&str>)> {
    if let Some(bracketed) = place.strip_prefix('[') {
        let (address, rest) = bracketed.split_once(']')?;
        let address = address.parse::<Ipv6Addr>().ok()?;
        return Some((Place::Address(address.into()), rest.strip_prefix(':')));
    }
    let (host, port) = place.split_once(':').unwrap_or((place, ""));
    let host = match host.parse() {
        Ok(address) => Place::Address(address),
        Err(_) if host.len() > MAX_HOST => return None,
        Err(_) => Place::Name(host.parse().ok()?),
    };
    Some((host, Some(port).filter(|port| !port.is_empty())))
}

const SCHEMES: [&str; 4] = ["https", "http", "ssh", "git"];
const INVALID: &str = "a URL has no valid host and port";
/// Holds any Unicode name, and keeps megabytes away from IDNA.
const MAX_HOST: usize = 1024;
