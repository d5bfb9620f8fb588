//! What one ACL says about a sandbox's connection.
//!
//! Port 80 is taken to carry plain requests, and every other port a `CONNECT`.

use std::net::Ipv4Addr;

use super::config::Acl;
use crate::policy::import::place::{Place, Reach};
use crate::policy::import::ports::Ports;

pub(super) enum Test {
    /// It holds on the ports `surely`, and may on the ports `perhaps`, which include those.
    Ports { surely: Ports, perhaps: Ports },
    /// It holds for these destinations, and perhaps for the values that could not be read.
    Places { places: Vec<Place>, unread: Vec<String> },
}

impl Acl {
    /// Whether it asks who the client is.
    pub(super) fn is_about_client(&self) -> bool {
        CLIENT_TYPES.contains(&self.kind.as_str())
    }

    pub(super) fn is_about_place(&self) -> bool {
        matches!(self.kind.as_str(), "dstdomain" | "ssl::server_name" | "dst")
    }

    /// `client` is the ACL that the sandbox is said to match.
    pub(super) fn test(&self, client: Option<&Self>) -> Test {
        let has = |word: &str| self.values.iter().any(|value| value.eq_ignore_ascii_case(word));
        match self.kind.as_str() {
            "always" => Test::known(Some(true)),
            "never" => Test::known(Some(false)),
            "src" | "dst" if has("all") => Test::known(Some(true)),
            "port" => {
                let add = |all: Ports, text: &String| Some(all.or(&Ports::parse(text)?));
                match self.values.iter().try_fold(Ports::default(), add) {
                    Some(ports) => Test::Ports { surely: ports.clone(), perhaps: ports },
                    None => Test::known(None),
                }
            }
            "method" => {
                let plain = Ports::one(80);
                let surely = if has("CONNECT") { plain.others() } else { Ports::default() };
                let others = self.values.iter().any(|v| !v.eq_ignore_ascii_case("CONNECT"));
                Test::Ports {
                    perhaps: if others { surely.or(&plain) } else { surely.clone() },
                    surely,
                }
            }
            "dst" => self.places(range),
            "dstdomain" | "ssl::server_name" => self.places(|text| match text.strip_prefix('.') {
                Some(base) => Place::name(base, Reach::ItselfAndBelow),
                None => Place::name(text, Reach::Itself).or_else(|| Place::range(text)),
            }),
            _ => Test::known(client.and_then(|client| self.holds_for(client))),
        }
    }

    fn places(&self, parse: impl Fn(&str) -> Option<Place>) -> Test {
        let (mut places, mut unread) = (Vec::new(), Vec::new());
        for value in &self.values {
            match parse(value) {
                Some(place) => places.push(place),
                None => unread.push(value.clone()),
            }
        }
        Test::Places { places, unread }
    }

    /// Whether it holds for all of the client's addresses, or for none.
    fn holds_for(&self, client: &Self) -> Option<bool> {
        if std::ptr::eq(self, client) {
            return Some(true);
        }
        let ranges = |acl: &Self| -> Option<Vec<_>> {
            (acl.kind == "src").then(|| acl.values.iter().map(|value| range(value)).collect())?
        };
        let (own, theirs) = (ranges(self)?, ranges(client).filter(|all| !all.is_empty())?);
        if theirs.iter().all(|their| own.iter().any(|range| range.covers(their))) {
            return Some(true);
        }
        theirs.iter().all(|their| !own.iter().any(|range| range.touches(their))).then_some(false)
    }
}

impl Test {
    fn known(holds: Option<bool>) -> Self {
        let ports = |all| if all { Ports::all() } else { Ports::default() };
        Self::Ports { surely: ports(holds == Some(true)), perhaps: ports(holds != Some(false)) }
    }
}

/// A range, whose length may be written as a netmask.
fn range(text: &str) -> Option<Place> {
    let masked = || {
        let (address, mask) = text.split_once('/')?;
        let length = ipnet::ipv4_mask_to_prefix(mask.parse::<Ipv4Addr>().ok()?).ok()?;
        Place::range(&format!("{address}/{length}"))
    };
    Place::range(text).or_else(masked)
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
