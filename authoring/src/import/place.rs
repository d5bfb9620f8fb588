//! Sets of destinations, and how two of them relate. Every doubt is settled towards allowing less.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use outgate_policy::{Hostname, Ports};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum HostSet {
    Anywhere,
    /// A name, whose labels may hold `*`, and what may stand in front of it.
    Names(String, Subdomains),
    Range(IpNet),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Subdomains {
    Itself,
    /// At least one label, and at most so many.
    Within(usize),
    Below,
    ItselfAndBelow,
}

impl HostSet {
    /// Every name, but no address that is dialled without one.
    pub(super) fn every_name() -> Self {
        Self::Names("*".into(), Subdomains::ItselfAndBelow)
    }

    /// A range, or one address.
    pub(super) fn range(text: &str) -> Option<Self> {
        let net = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).ok()?.trunc();
        // A deny of `::ffff:a.b.c.d` would not hold for the IPv4 address that it stands for.
        Some(Self::Range(match net.addr().to_canonical() {
            address if address == net.addr() => net,
            address => IpNet::new(address, net.prefix_len().checked_sub(96)?).ok()?,
        }))
    }

    /// The ranges of private networks.
    pub(super) fn private() -> impl Iterator<Item = Self> {
        ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7"]
            .into_iter()
            .filter_map(Self::range)
    }

    /// Whether an allow of it would open a private network, which a wider range does not.
    pub(super) fn is_private(&self) -> bool {
        Self::private().any(|range| range.covers(self))
    }

    /// A name without wildcards.
    pub(super) fn name(text: &str, reach: Subdomains) -> Option<Self> {
        Some(Self::Names(text.parse::<Hostname>().ok()?.to_string(), reach))
    }

    /// A name in which `*` matches within a label.
    pub(super) fn glob(text: &str, reach: Subdomains) -> Option<Self> {
        Hostname::from_wire(text.replace('*', "x").as_bytes()).ok()?;
        Some(Self::Names(text.trim_end_matches('.').to_ascii_lowercase(), reach))
    }

    /// An address, a name, or `*.` and a name, which reaches as far as `starred`.
    pub(super) fn host(text: &str, starred: Subdomains) -> Option<Self> {
        match text.strip_prefix("*.") {
            Some(base) => Self::name(base, starred),
            None if text.parse::<IpAddr>().is_ok() => Self::range(text),
            None => Self::name(text, Subdomains::Itself),
        }
    }

    /// An address, or a name with all that is below it, whether or not it starts with `*.`.
    pub(super) fn domain(text: &str) -> Option<Self> {
        Self::host(text, Subdomains::Below).map(|place| match place {
            Self::Names(base, _) => Self::Names(base, Subdomains::ItselfAndBelow),
            address => address,
        })
    }

    /// Whether all of `other` is surely in here.
    pub(super) fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Anywhere, _) => true,
            (Self::Range(a), Self::Range(b)) => a.contains(b),
            (Self::Names(a, a_reach), Self::Names(b, b_reach)) => {
                let label = |(a, b): (&str, &str)| a == b || a == "*" || fits(a, b) == Some(true);
                a.rsplit('.').zip(b.rsplit('.')).all(label) && {
                    let (outer, inner) = (a_reach.labels(a), b_reach.labels(b));
                    depth(a) <= depth(b) && outer.0 <= inner.0 && inner.1 <= outer.1
                }
            }
            _ => false,
        }
    }

    /// Whether they may share a destination. Any name may resolve into any range.
    pub(super) fn touches(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Range(a), Self::Range(b)) => a.contains(b) || b.contains(a),
            (Self::Names(a, a_reach), Self::Names(b, b_reach)) => {
                let label = |(a, b): (&str, &str)| fits(a, b).or(fits(b, a)).unwrap_or(true);
                a.rsplit('.').zip(b.rsplit('.')).all(label) && {
                    let (a, b) = (a_reach.labels(a), b_reach.labels(b));
                    a.0 <= b.1 && b.0 <= a.1
                }
            }
            _ => true,
        }
    }

    /// What they share. Where no rule can say that, an allow gets nothing and a deny gets `other`.
    pub(super) fn and(&self, other: &Self, allow: bool) -> Option<Self> {
        if other.covers(self) {
            return Some(self.clone());
        }
        (self.covers(other) || !allow && self.touches(other)).then(|| other.clone())
    }

    /// A range less the ranges among `holes`, in as few pieces as it takes.
    pub(super) fn without(&self, holes: &[Self]) -> Vec<Self> {
        let Self::Range(net) = self else { return vec![self.clone()] };
        let is_hole = |hole: &&Self| matches!(hole, Self::Range(_)) && hole.touches(self);
        let holes: Vec<_> = holes.iter().filter(is_hole).cloned().collect();
        if holes.is_empty() {
            return vec![self.clone()];
        }
        if holes.iter().any(|hole| hole.covers(self)) {
            return Vec::new();
        }
        let halves = net.subnets(net.prefix_len() + 1).into_iter().flatten();
        halves.flat_map(|half| Self::Range(half).without(&holes)).collect()
    }
}

impl Subdomains {
    /// The fewest and the most labels of a name that matches.
    pub(super) fn labels(self, base: &str) -> (usize, usize) {
        let own = depth(base);
        match self {
            Self::Itself => (own, own),
            Self::Within(most) => (own + 1, own + most),
            Self::Below => (own + 1, usize::MAX),
            Self::ItselfAndBelow => (own, usize::MAX),
        }
    }
}

/// As a policy spells it, less `depth`.
impl fmt::Display for HostSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Anywhere => f.write_str("*"),
            Self::Names(base, Subdomains::ItselfAndBelow) if base == "*" => f.write_str("*"),
            Self::Names(base, Subdomains::Itself) => f.write_str(base),
            Self::Names(base, Subdomains::Within(_) | Subdomains::Below) => write!(f, "*.{base}"),
            Self::Names(base, Subdomains::ItselfAndBelow) => write!(f, ".{base}"),
            Self::Range(net) => net.fmt(f),
        }
    }
}

/// Reads `443` or `6000-6010`. Unlike a policy, other tools take leading zeros and the port 0.
pub(super) fn port_range(text: &str) -> Option<Ports> {
    let (low, high) = text.split_once('-').unwrap_or((text, text));
    let (low, high): (u16, u16) = (low.parse().ok()?, high.parse().ok()?);
    (low <= high).then(|| Ports::from_iter([low.max(1)..=high]))
}

pub(super) fn depth(name: &str) -> usize {
    name.split('.').count()
}

/// Whether a plain label matches a glob of at most one `*`; `None` for anything harder.
fn fits(glob: &str, label: &str) -> Option<bool> {
    match glob.split_once('*') {
        _ if label.contains('*') => None,
        None => Some(glob == label),
        Some((_, end)) if end.contains('*') => None,
        Some((start, end)) => Some(label.strip_prefix(start).is_some_and(|r| r.ends_with(end))),
    }
}
