//! The names in `peer` rules, which speak of other sandboxes on the same network.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::errors::Flaw;
use crate::name::{self, Hostname};
use crate::pattern::glob_matches;
use crate::ports::Ports;

/// The one-line rule that opens this port of a neighbour.
pub fn peer_rule(name: &Hostname, port: u16) -> String {
    format!("{PREFIX}{name}:{port}")
}

/// A sandbox's name in lower case, in which `*` stands for any run of characters.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct PeerPattern(Arc<str>);

impl PeerPattern {
    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn has_wildcard(&self) -> bool {
        self.0.contains('*')
    }

    pub(crate) fn matches(&self, name: &str) -> bool {
        glob_matches(&self.0, name)
    }

    /// A pattern whose names match both, if any name does. Where both have a `*`, it may not be
    /// all such names.
    pub(crate) fn overlap(&self, other: &Self) -> Option<Self> {
        if let Some((inner, _)) =
            [(self, other), (other, self)].into_iter().find(|(a, b)| b.matches(&a.0))
        {
            return Some(inner.clone());
        }
        let [ours, theirs] = [self, other].map(|pattern| {
            let (start, rest) = pattern.0.split_once('*')?;
            let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
            Some((start, middle, end))
        });
        let (ours, theirs) = (ours?, theirs?);
        let start = std::cmp::max_by_key(ours.0, theirs.0, |text| text.len());
        let end = std::cmp::max_by_key(ours.2, theirs.2, |text| text.len());
        let both = format!("{start}*{}*{}*{end}", ours.1, theirs.1);
        let both = both.replace("**", "*").replace("**", "*");
        (self.matches(&both) && other.matches(&both)).then(|| Self(both.into()))
    }

    /// A few names that it matches.
    pub(crate) fn samples(&self) -> impl Iterator<Item = Hostname> {
        let fill = |text| Hostname::from_wire(self.0.replace('*', text).as_bytes()).ok();
        ["x", "z", "q_q"].into_iter().filter_map(fill)
    }
}

impl FromStr for PeerPattern {
    type Err = Flaw;

    fn from_str(text: &str) -> Result<Self, Flaw> {
        if text.contains("**") {
            return Err(Flaw::new("`**` means different things in different tools")
                .help("in a peer's name, a single `*` matches any run of characters"));
        }
        let labels = text.split('.').map(str::as_bytes);
        name::join(labels, |byte| byte == b'*' || name::is_name_byte(byte)).map(Self).map_err(
            |why| {
                Flaw::new(format!("`{text}` is not the name of a peer: {why}"))
                    .help("write a sandbox's name or alias, such as db or db-*")
            },
        )
    }
}

impl fmt::Display for PeerPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl TryFrom<String> for PeerPattern {
    type Error = Flaw;

    fn try_from(text: String) -> Result<Self, Flaw> {
        text.parse()
    }
}

impl From<PeerPattern> for String {
    fn from(pattern: PeerPattern) -> Self {
        pattern.to_string()
    }
}

/// What follows `peer:` in a one-line rule or a destination. `peer:8080` is a port of the host
/// called `peer`, and gives `None`.
pub(crate) fn strip_prefix(text: &str) -> Option<&str> {
    let rest = text.strip_prefix(PREFIX)?;
    let before_path = rest.split(['/', '?', '#']).next().unwrap_or_default();
    (before_path.parse::<Ports>().is_err() && !rest.contains('@')).then_some(rest)
}

pub(crate) const PREFIX: &str = "peer:";
/// The most `peer` rules in one list. They are matched one by one, and compared pair by pair.
pub(crate) const MAX_RULES: usize = 1000;
