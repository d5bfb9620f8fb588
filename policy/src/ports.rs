//! Sets of ports.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::errors::Flaw;

/// A set of ports, as sorted ranges that neither overlap nor touch, so equal sets compare equal.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Ports(SmallVec<[(u16, u16); 4]>);

impl Ports {
    /// 1 to 65535.
    pub fn all() -> Self {
        Self::from_iter([1..=u16::MAX])
    }

    /// Just these. 0 is no port, and is left out.
    pub fn of(ports: &[u16]) -> Self {
        ports.iter().map(|&port| port.max(1)..=port).collect()
    }

    /// 80 and 443.
    pub fn web() -> Self {
        Self::of(&[80, 443])
    }

    pub(crate) fn is_all(&self) -> bool {
        self.0[..] == [(1, u16::MAX)]
    }

    /// Whether it has no port.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn contains(&self, port: u16) -> bool {
        let at = self.0.partition_point(|&(_, last)| last < port);
        self.0.get(at).is_some_and(|&(first, _)| first <= port)
    }

    pub(crate) fn ranges(&self) -> impl Iterator<Item = RangeInclusive<u16>> + '_ {
        self.0.iter().map(|&(first, last)| first..=last)
    }

    /// Its ports that `other` lacks.
    pub fn difference(&self, other: &Self) -> Self {
        self.intersection(&other.complement())
    }

    /// All other ports.
    pub fn complement(&self) -> Self {
        let after = self.0.iter().map(|&(_, last)| last.checked_add(1));
        let before = self.0.iter().map(|&(first, _)| first.saturating_sub(1));
        let gaps = [Some(1)].into_iter().chain(after).zip(before.chain([u16::MAX]));
        gaps.filter_map(|(first, last)| Some(first?..=last)).collect()
    }

    /// The ports that either has.
    pub fn union(&self, other: &Self) -> Self {
        self.ranges().chain(other.ranges()).collect()
    }

    /// The ports that both have.
    pub fn intersection(&self, other: &Self) -> Self {
        let overlaps = |&(first, last): &(u16, u16)| {
            other.0.iter().map(move |&(from, to)| first.max(from)..=last.min(to))
        };
        self.0.iter().flat_map(overlaps).collect()
    }
}

impl FromIterator<RangeInclusive<u16>> for Ports {
    fn from_iter<I: IntoIterator<Item = RangeInclusive<u16>>>(ranges: I) -> Self {
        let ranges = ranges.into_iter().filter(|range| !range.is_empty());
        let mut ranges: SmallVec<[(u16, u16); 4]> =
            ranges.map(RangeInclusive::into_inner).collect();
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1.saturating_add(1);
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
        Self(ranges)
    }
}

impl FromStr for Ports {
    type Err = Flaw;

    /// Reads `22`, `6000-6010`, or several of them between commas.
    fn from_str(text: &str) -> Result<Self, Flaw> {
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            let (first, last) = (port(first)?, port(last)?);
            if first > last {
                let help = format!("write {last}-{first}");
                return Err(Flaw::new("this range of ports runs backwards").help(help));
            }
            Ok(first..=last)
        };
        text.split(',').map(range).collect()
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (at, &(first, last)) in self.0.iter().enumerate() {
            write!(f, "{}{first}", if at == 0 { "" } else { "," })?;
            if first != last {
                write!(f, "-{last}")?;
            }
        }
        Ok(())
    }
}

impl TryFrom<String> for Ports {
    type Error = Flaw;

    fn try_from(text: String) -> Result<Self, Flaw> {
        text.parse()
    }
}

impl From<Ports> for String {
    fn from(ports: Ports) -> Self {
        ports.to_string()
    }
}

fn port(text: &str) -> Result<u16, Flaw> {
    let text = text.trim();
    let help = match (text, text.parse::<u16>()) {
        ("", _) => return Err(Flaw::new("a port is missing").help("ports are 1 to 65535")),
        // YAML 1.1 reads a leading zero as octal, and in `8,080` it betrays a thousands separator.
        (_, Ok(1..)) if text.starts_with(['0', '+']) => "write it with no sign or leading zero",
        (_, Ok(port @ 1..)) => return Ok(port),
        ("*" | "all" | "any", _) => "write 1-65535 for every port",
        _ => "ports are 1 to 65535, written as 443 or 6000-6010",
    };
    Err(Flaw::new(format!("`{text}` is not a port")).help(help))
}
