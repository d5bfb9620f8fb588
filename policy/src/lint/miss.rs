//! The allow that came closest to a destination that none admits.

use std::net::IpAddr;

use jiff::Timestamp;
use serde::Serialize;

use crate::name::Hostname;
use crate::pattern::{Pattern, Reach, labels_before};
use crate::policy::Policy;
use crate::rule::{Effect, Origin, Rule, Target};
use crate::verdict::Protocol;

/// A rule that its author may have expected to apply.
#[derive(Clone, Debug, Serialize)]
pub struct Miss<'a> {
    kind: MissKind,
    /// The rule's `id`, or else its normal spelling.
    pub rule: String,
    /// Why it does not apply, as a clause that follows the rule.
    pub message: String,
    /// Where it was written.
    pub origin: Option<&'a Origin>,
}

/// The nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
enum MissKind {
    Expired,
    OtherTransport,
    OtherPort,
    BareName,
    TooDeep,
    Subdomain,
    Spelling,
}

impl Policy {
    /// The allow that came closest to admitting a name. This is a scan.
    pub fn nearest_to_name(
        &self,
        name: &Hostname,
        port: u16,
        spoken: Protocol,
        now: Timestamp,
    ) -> Option<Miss<'_>> {
        self.nearest(|rule| {
            let Target::Host(pattern) = &rule.target else { return None };
            let (kind, message) = match labels_before(pattern, name.as_str()) {
                Some(extra) if rule.reaches(extra) => by_terms(rule, port, spoken, now)?,
                Some(0) => {
                    let message =
                        format!("covers only the names below; .{} includes it", pattern.base);
                    (MissKind::BareName, message)
                }
                Some(extra) if pattern.reach == Reach::Below => {
                    (MissKind::TooDeep, format!("has a `depth`, and this name needs {extra}"))
                }
                Some(_) => {
                    let message = format!("covers no names below it; .{} does", pattern.base);
                    (MissKind::Subdomain, message)
                }
                None => {
                    let typos = typos(pattern, name.as_str())?;
                    return Some((
                        MissKind::Spelling,
                        typos,
                        "is spelt almost the same".to_owned(),
                    ));
                }
            };
            Some((kind, usize::from(!rule.covers(port, spoken)), message))
        })
    }

    /// The allow that holds an address, but not on these terms. This is a scan.
    pub fn nearest_to_address(
        &self,
        ip: IpAddr,
        port: u16,
        spoken: Protocol,
        now: Timestamp,
    ) -> Option<Miss<'_>> {
        self.nearest(|rule| match rule.target {
            Target::Cidr(net) if net.contains(&ip) => {
                by_terms(rule, port, spoken, now).map(|(kind, message)| (kind, 0, message))
            }
            Target::Cidr(_) | Target::Host(_) | Target::Peer(_) => None,
        })
    }

    /// The `peer` rule that names a neighbour, but not on these terms.
    pub fn nearest_to_peer(&self, name: &Hostname, port: u16, now: Timestamp) -> Option<Miss<'_>> {
        self.nearest(|rule| {
            rule.peer().filter(|pattern| pattern.matches(name.as_str()))?;
            by_terms(rule, port, Protocol::Tcp, now).map(|(kind, message)| (kind, 0, message))
        })
    }

    /// `miss` gives each rule's kind of miss, its distance within that kind, and the message.
    fn nearest(
        &self,
        miss: impl Fn(&Rule) -> Option<(MissKind, usize, String)>,
    ) -> Option<Miss<'_>> {
        let misses = self.every_allow().filter_map(|rule| Some((miss(rule)?, rule)));
        let ((kind, _, message), rule) = misses.min_by_key(|&((kind, far, _), _)| (kind, far))?;
        let name =
            rule.id.as_deref().map_or_else(|| rule.short_spelling(Effect::Allow), Into::into);
        Some(Miss { kind, rule: name, message, origin: rule.origin.as_ref() })
    }
}

/// Why a rule for the right destination does not apply.
fn by_terms(
    rule: &Rule,
    port: u16,
    spoken: Protocol,
    now: Timestamp,
) -> Option<(MissKind, String)> {
    if rule.covers(port, spoken) {
        let end = rule.expires.filter(|_| !rule.is_live(now))?;
        Some((MissKind::Expired, format!("expired at {end}")))
    } else if !rule.is_live(now) {
        None
    } else if rule.ports.contains(port) {
        Some((MissKind::OtherTransport, format!("allows {} on this port", rule.protocol_on(port))))
    } else {
        Some((MissKind::OtherPort, format!("allows port {}, not {port}", rule.ports)))
    }
}

/// The number of typos between a pattern and the part of `name` that it would match, if few.
fn typos(pattern: &Pattern, name: &str) -> Option<usize> {
    let base = &*pattern.base;
    let cut = name.rmatch_indices('.').nth(base.matches('.').count());
    let tail = match cut {
        Some((dot, _)) if pattern.reach != Reach::Itself => &name[dot + 1..],
        _ => name,
    };
    let allowed = (base.len() / LETTERS_PER_SLIP).min(MAX_SLIPS);
    let comparable = tail.len().abs_diff(base.len()) <= allowed;
    comparable.then(|| strsim::osa_distance(base, tail)).filter(|&typos| typos <= allowed)
}

/// Short names are all alike: `a.test` is no misspelling of `b.test`.
const LETTERS_PER_SLIP: usize = 7;
/// With more, it is another name.
const MAX_SLIPS: usize = 2;
