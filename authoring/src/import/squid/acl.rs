//! What one ACL says about a sandbox's connection.
//!
//! Port 80 is taken to carry plain requests, and every other port a `CONNECT`.

use std::net::Ipv4Addr;

use ipnet::Ipv4Subnets;
use outgate_policy::Ports;

use super::config::{Acl, AclValue};
use super::posix;
use crate::import::place::{HostSet, Subdomains, port_range};

pub(super) enum AclTest {
    /// It holds on the ports `surely`, and may on the ports `perhaps`, which include those.
    Ports { surely: Ports, perhaps: Ports },
    /// It holds for these destinations, and perhaps for the values that could not be read.
    Places { places: Vec<HostSet>, unread: Vec<String> },
}

impl Acl {
    /// Whether it asks who the client is.
    pub(super) fn is_about_client(&self) -> bool {
        CLIENT_TYPES.contains(&self.kind.as_str())
    }

    /// Whether it holds for only some clients.
    pub(super) fn needs_client(&self) -> bool {
        self.is_about_client() && !self.values.iter().any(|value| is_all(&value.text))
    }

    pub(super) fn is_about_place(&self) -> bool {
        matches!(
            self.kind.as_str(),
            "dstdomain" | "dstdom_regex" | "ssl::server_name" | "ssl::server_name_regex" | "dst"
        )
    }

    /// Whether Squid tests a bare address by the name that a reverse lookup gives.
    pub(super) fn looks_up_addresses(&self) -> bool {
        let is_name = |value: &AclValue| !value.no_lookup && HostSet::range(&value.text).is_none();
        matches!(self.kind.as_str(), "dstdomain" | "dstdom_regex")
            && self.values.iter().any(is_name)
    }

    /// Whether it has a range that does not hold for the names that resolve into it.
    pub(super) fn spares_names(&self) -> bool {
        let is_bare = |value: &AclValue| match self.kind.as_str() {
            "dst" => value.no_lookup,
            _ => HostSet::range(&value.text).is_some(),
        };
        self.is_about_place() && self.values.iter().any(is_bare)
    }

    /// Whether it is the idiom for bare addresses, `dst -n all`, which no name matches.
    pub(super) fn is_bare_addresses(&self) -> bool {
        let is_whole = |text: &str| is_all(text) || text == "ipv4" || text == "ipv6";
        self.kind == "dst"
            && self.values.iter().all(|value| value.no_lookup)
            && self.values.iter().any(|value| is_whole(&value.text))
    }

    /// `client` is the ACL that the sandbox is said to match. If Squid `bumps`, it also judges the
    /// requests inside a tunnel.
    pub(super) fn test(&self, client: Option<&Self>, bumps: bool) -> AclTest {
        let texts = || self.values.iter().map(|value| value.text.as_str());
        let has = |word: &str| texts().any(|text| text.eq_ignore_ascii_case(word));
        let has_all = self.values.iter().any(|value| is_all(&value.text) && !value.no_lookup);
        let when = |holds: bool, ports: Ports| if holds { ports } else { Ports::default() };
        let (plain, tunnels) = (Ports::of(&[80]), Ports::of(&[80]).complement());
        match self.kind.as_str() {
            "always" => AclTest::known(Some(true)),
            "never" => AclTest::known(Some(false)),
            "src" | "dst" if has_all => AclTest::known(Some(true)),
            "port" => {
                let add = |all: Ports, text: &str| Some(all.union(&port_range(text)?));
                match texts().try_fold(Ports::default(), add) {
                    Some(ports) => AclTest::Ports { surely: ports.clone(), perhaps: ports },
                    None => AclTest::known(None),
                }
            }
            "method" => {
                let others = texts().any(|text| !text.eq_ignore_ascii_case("CONNECT"));
                let requests = when(others, if bumps { Ports::all() } else { plain });
                let connects = when(has("CONNECT"), tunnels);
                AclTest::Ports {
                    perhaps: connects.union(&requests),
                    surely: when(!bumps, connects),
                }
            }
            // A `CONNECT` has no scheme.
            "proto" => {
                let surely = when(has("HTTP"), plain);
                let unsure = has("NONE") || has("AUTHORITY_FORM") || bumps && has("HTTPS");
                AclTest::Ports { perhaps: surely.union(&when(unsure, tunnels)), surely }
            }
            "dst" => self.places(|value| ranges(&value.text)),
            "dstdomain" | "ssl::server_name" => self.places(|AclValue { text, .. }| {
                let place = match text.strip_prefix('.') {
                    Some(base) => HostSet::name(base, Subdomains::ItselfAndBelow),
                    None => HostSet::host(text, Subdomains::Below).filter(|_| !text.contains('*')),
                };
                Some(vec![place?])
            }),
            "dstdom_regex" | "ssl::server_name_regex" => {
                self.places(|value| Some(vec![posix::names(value)?]))
            }
            "url_regex" | "urlpath_regex" => self.places(|_| None),
            _ => AclTest::known(client.and_then(|client| self.holds_for(client))),
        }
    }

    fn places(&self, parse: impl Fn(&AclValue) -> Option<Vec<HostSet>>) -> AclTest {
        let (mut places, mut unread) = (Vec::new(), Vec::new());
        for value in &self.values {
            match parse(value) {
                Some(found) => places.extend(found),
                None => unread.push(value.text.clone()),
            }
        }
        AclTest::Places { places, unread }
    }

    /// Whether it holds for all of the client's addresses, or for none.
    fn holds_for(&self, client: &Self) -> Option<bool> {
        if std::ptr::eq(self, client) {
            return Some(true);
        }
        let sources = |acl: &Self| {
            let each = acl.values.iter().map(|value| ranges(&value.text));
            Some(each.collect::<Option<Vec<_>>>().filter(|_| acl.kind == "src")?.concat())
        };
        let (own, theirs) = (sources(self)?, sources(client).filter(|all| !all.is_empty())?);
        if theirs.iter().all(|their| own.iter().any(|range| range.covers(their))) {
            return Some(true);
        }
        theirs.iter().all(|their| !own.iter().any(|range| range.touches(their))).then_some(false)
    }
}

impl AclTest {
    fn known(holds: Option<bool>) -> Self {
        let ports = |all| if all { Ports::all() } else { Ports::default() };
        Self::Ports { surely: ports(holds == Some(true)), perhaps: ports(holds != Some(false)) }
    }
}

/// Squid reads its old spellings of all of IPv4 as `all`, which includes IPv6.
fn is_all(text: &str) -> bool {
    ["all", "0/0", "0.0.0.0/0", "0.0.0.0/0.0.0.0"].iter().any(|all| text.eq_ignore_ascii_case(all))
}

/// A range, whose length may be written as a netmask; two addresses with a dash; or a family.
fn ranges(text: &str) -> Option<Vec<HostSet>> {
    let (v4, v6) = (HostSet::range("0.0.0.0/0")?, HostSet::range("::/0")?);
    match text.split_once('-') {
        _ if is_all(text) => Some(vec![v4, v6]),
        _ if text == "ipv4" => Some(vec![v4]),
        _ if text == "ipv6" => Some(vec![v6]),
        Some((first, last)) => {
            let nets = Ipv4Subnets::new(first.parse().ok()?, last.parse().ok()?, 0);
            Some(nets.map(|net| HostSet::Range(net.into())).collect())
        }
        None => HostSet::range(text).or_else(|| masked(text)).map(|range| vec![range]),
    }
}

fn masked(text: &str) -> Option<HostSet> {
    let (address, mask) = text.split_once('/')?;
    let length = ipnet::ipv4_mask_to_prefix(mask.parse::<Ipv4Addr>().ok()?).ok()?;
    HostSet::range(&format!("{address}/{length}"))
}

const CLIENT_TYPES: [&str; 9] = [
    "src",
    "srcdomain",
    "arp",
    "proxy_auth",
    "ident",
    "external",
    "localip",
    "localport",
    "myportname",
];
