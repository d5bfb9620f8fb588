//! Rules that do nothing: expired, repeated, or shadowed by another.

use std::net::IpAddr;

use jiff::Timestamp;

use super::cover::{holds_ports, refuses, sample, subsumes};
use super::{Lint, LintHit};
use crate::errors::Flaw;
use crate::index::RuleSet;
use crate::name::Hostname;
use crate::policy::Policy;
use crate::ports::Ports;
use crate::rule::{Effect, Rule, Target};
use crate::verdict::Protocol;

/// The rules that may shadow others, indexed so that each rule meets only a few.
pub(super) struct Overlaps<'a> {
    pub(super) allow: RuleSet,
    pub(super) ask: RuleSet,
    pub(super) deny: RuleSet,
    pub(super) filters: RuleSet,
    /// Whether an allow has request rules.
    pub(super) restricts_requests: bool,
    policy: &'a Policy,
    /// Whether the policy sets `wildcard_names`.
    counts_names: bool,
    file: &'a str,
    pub(super) now: Timestamp,
}

impl<'a> Overlaps<'a> {
    pub(super) fn new(policy: &'a Policy, file: &'a str, now: Timestamp) -> Self {
        let rivals = |set: &RuleSet, effect| {
            let groups = set.all().chunk_by(|a, b| a.target == b.target);
            let few = groups.flat_map(|rules| rules.iter().take(MAX_RIVALS));
            RuleSet::new(few.cloned().collect(), effect)
        };
        Self {
            allow: rivals(&policy.allow, Effect::Allow),
            ask: rivals(&policy.ask, Effect::Allow),
            deny: rivals(&policy.deny, Effect::Deny),
            filters: rivals(&policy.filters, Effect::Deny),
            restricts_requests: policy.allow.all().iter().any(|rule| rule.requests.is_some()),
            policy,
            counts_names: policy.limits().wildcard_names.is_some(),
            file,
            now,
        }
    }

    /// Why `rule` does nothing. `previous` sorts just before it, as a repeat would.
    pub(super) fn check(
        &self,
        rule: &Rule,
        previous: Option<&Rule>,
        effect: Effect,
    ) -> Option<LintHit> {
        let own = rule.short_spelling(effect);
        if let Some(expired) = self.expired(rule, effect) {
            return Some(expired);
        }
        if effect == Effect::Allow
            && let Some(deny) = self.refusal(rule)
        {
            let deny = self.cite(deny, Effect::Deny);
            let flaw = Flaw::new(format!("`{own}` never applies: it is denied by {deny}"));
            return Some((
                Lint::Shadowed,
                flaw.help("a deny always wins; narrow it, or remove this"),
            ));
        }
        let mut wider = self.rivals(rule, effect).into_iter().chain(previous);
        wider.find_map(|other| self.redundancy(rule, other, effect))
    }

    /// The same for an entry of `ask`.
    pub(super) fn check_ask(&self, entry: &Rule) -> Option<LintHit> {
        let others = match entry.peer() {
            Some(pattern) => self.policy.peer_ask.matching(pattern.as_str(), self.now).collect(),
            None => self.near(&self.ask, entry),
        };
        let redundancy = |other| self.redundancy(entry, other, Effect::Allow);
        (self.expired(entry, Effect::Allow))
            .or_else(|| self.never_asks(entry))
            .or_else(|| others.into_iter().find_map(redundancy))
    }

    fn expired(&self, rule: &Rule, effect: Effect) -> Option<LintHit> {
        let end = rule.expires.filter(|_| !rule.is_live(self.now))?;
        let flaw = Flaw::new(format!("`{}` expired at {end}", rule.short_spelling(effect)));
        Some((Lint::Expired, flaw.help("remove it, or give it a later `expires`")))
    }

    /// Of a preset, the file's author answers only for when it ends.
    pub(super) fn expired_preset(&self, rule: &Rule) -> Option<LintHit> {
        let end = rule.expires.filter(|_| !rule.is_live(self.now))?;
        let preset = rule.origin.as_ref().filter(|at| *at.file == *self.file)?.preset.as_ref()?;
        let flaw = Flaw::new(format!("access through the preset `{preset}` expired at {end}"));
        Some((Lint::Expired, flaw.help("remove it, or give it a later `expires`")))
    }

    /// Whether one deny takes back all that `rule` allows.
    pub(super) fn denied(&self, rule: &Rule) -> bool {
        self.refusal(rule).is_some()
    }

    pub(super) fn denies_name(&self, name: &Hostname, ports: &Ports) -> bool {
        self.deny.for_name(name, self.now).iter().any(|deny| holds_ports(&deny.ports, ports))
    }

    pub(super) fn denies_address(&self, ip: IpAddr, ports: &Ports) -> bool {
        self.deny.for_address(ip, self.now).iter().any(|deny| holds_ports(&deny.ports, ports))
    }

    fn refusal(&self, rule: &Rule) -> Option<&Rule> {
        self.rivals(rule, Effect::Deny).into_iter().find(|deny| refuses(deny, rule))
    }

    /// The rules of one list that may cover `rule`.
    pub(super) fn rivals(&self, rule: &Rule, list: Effect) -> Vec<&Rule> {
        let (hosts, peers) = match list {
            Effect::Allow => (&self.allow, &self.policy.peer_allow),
            Effect::Deny => (&self.deny, &self.policy.peer_deny),
        };
        match rule.peer() {
            Some(pattern) => peers.matching(pattern.as_str(), self.now).collect(),
            None => self.near(hosts, rule),
        }
    }

    /// A `host` deny that spells out the name of a neighbour, which a `peer` rule still opens.
    pub(super) fn misses_peer(&self, deny: &Rule) -> Option<LintHit> {
        let Target::Host(pattern) = &deny.target else { return None };
        let name = pattern.exact()?;
        let closed = self.policy.peer_deny.ports(name.as_str(), self.now);
        let opens = |rule: &&Rule| {
            // Most names that `peer: "*"` matches are those of hosts.
            let is_meant =
                rule.peer().is_some_and(|it| !it.has_wildcard() || !pattern.base.contains('.'));
            is_meant && !rule.ports.intersection(&deny.ports).difference(&closed).is_empty()
        };
        let allow = self.policy.peer_allow.matching(name.as_str(), self.now).find(opens)?;
        let allow = self.cite(allow, Effect::Allow);
        let message = format!("this denies the host `{name}`, but {allow} opens the neighbour");
        Some(Lint::Bypass.risk(message, &format!("deny `peer:{name}` too")))
    }

    fn redundancy(&self, rule: &Rule, other: &Rule, effect: Effect) -> Option<LintHit> {
        let itself = (&other.origin, other.span) == (&rule.origin, rule.span);
        if itself || !subsumes(other, rule, effect) {
            return None;
        }
        let (lint, verb) = if subsumes(rule, other, effect) {
            // Of two equals, the first stays.
            let first = !other.is_from(self.file) || other.span < rule.span;
            first.then_some((Lint::Duplicate, "repeats"))?
        } else {
            // A name that is written out is not counted, and opaque traffic can be tied to it.
            let opaque = [Protocol::Tcp, Protocol::Udp].map(|spoken| rule.ports_with(spoken));
            let matters = self.counts_names || opaque.iter().any(|ports| !ports.is_empty());
            let exempts = matters && effect == Effect::Allow && spells_out(rule, other);
            (!exempts).then_some((Lint::Shadowed, "is already covered by"))?
        };
        let message =
            format!("`{}` {verb} {}", rule.short_spelling(effect), self.cite(other, effect));
        let help = match lint {
            Lint::Duplicate => "remove one of the two",
            _ => "rules add up, so this narrows nothing; remove it, or narrow the other",
        };
        Some((lint, Flaw::new(message).help(help)))
    }

    /// The rules of `set` that match one destination of `rule`.
    pub(super) fn near<'s>(&self, set: &'s RuleSet, rule: &Rule) -> Vec<&'s Rule> {
        match &rule.target {
            Target::Cidr(net) => set.for_address(net.network(), self.now).to_vec(),
            Target::Peer(_) => Vec::new(),
            Target::Host(pattern) => {
                sample(pattern).map_or_else(Vec::new, |name| set.for_name(&name, self.now).to_vec())
            }
        }
    }

    pub(super) fn cite(&self, rule: &Rule, effect: Effect) -> String {
        let spelling = rule.short_spelling(effect);
        match &rule.origin {
            Some(at) if rule.is_from(self.file) => format!("`{spelling}` on line {}", at.line),
            Some(at) => format!("`{spelling}` at {at}"),
            None => format!("`{spelling}`"),
        }
    }
}

/// Whether `rule` writes out a name that `other` reaches only by wildcard.
fn spells_out(rule: &Rule, other: &Rule) -> bool {
    let written = |rule: &Rule| match &rule.target {
        Target::Host(host) => host.exact(),
        Target::Cidr(_) | Target::Peer(_) => None,
    };
    written(rule).is_some_and(|name| Some(name) != written(other))
}

/// The rules of one target that others are compared with. A generated file may give one host
/// thousands, and comparing them all would take quadratic time.
const MAX_RIVALS: usize = 16;
