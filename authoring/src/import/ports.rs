//! Sets of ports.

use std::fmt;

/// Inclusive ranges, sorted and apart.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Ports(Vec<(u16, u16)>);

impl Ports {
    pub(super) fn all() -> Self {
        Self::range(1, u16::MAX)
    }

    pub(super) fn web() -> Self {
        Self(vec![(80, 80), (443, 443)])
    }

    pub(super) fn one(port: u16) -> Self {
        Self::range(port, port)
    }

    /// `443` or `6000-6010`.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let (low, high) = text.split_once('-').unwrap_or((text, text));
        let (low, high) = (low.parse().ok()?, high.parse().ok()?);
        (low <= high).then(|| Self::range(low, high))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn and(&self, other: &Self) -> Self {
        let shared = |&(a, b): &(u16, u16)| other.0.iter().map(move |&(c, d)| (a.max(c), b.min(d)));
        Self(self.0.iter().flat_map(shared).filter(|(low, high)| low <= high).collect())
    }

    pub(super) fn or(&self, other: &Self) -> Self {
        self.others().without(other).others()
    }

    pub(super) fn without(&self, other: &Self) -> Self {
        self.and(&other.others())
    }

    pub(super) fn others(&self) -> Self {
        let mut gaps = Vec::new();
        let mut next = Some(1);
        for &(low, high) in &self.0 {
            gaps.extend(next.filter(|&next| next < low).map(|next| (next, low - 1)));
            next = high.checked_add(1);
        }
        gaps.extend(next.map(|next| (next, u16::MAX)));
        Self(gaps)
    }

    fn range(low: u16, high: u16) -> Self {
        Self(Vec::from_iter((high > 0).then_some((low.max(1), high))))
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spell = |&(low, high): &(u16, u16)| match low == high {
            true => low.to_string(),
            false => format!("{low}-{high}"),
        };
        f.write_str(&self.0.iter().map(spell).collect::<Vec<_>>().join(","))
    }
}
