//! Whether a rule is one that a person may be asked for: it needs approval, nothing overrides it, and
//! `ask` covers all of it. That holds for a rule from [`Judge::ask`], and a sandbox may write others.

use std::sync::Arc;

use jiff::Timestamp;

use super::coverage::{self, Listed};
use super::{Attempt, Judge, RuleView};
use crate::decision::Decision;
use crate::destination::Place;
use crate::name::Hostname;
use crate::pattern::Reach;
use crate::ports::Ports;
use crate::rule::{Rule, Target};
use crate::source::{Source, one_line_rule};
use crate::verdict::{Protocol, Reason};

/// A rule that `ask` covers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AskedRule {
    /// In its normal spelling.
    pub rule: String,
    /// The entry of `ask`: its `id`, or else its one-line form.
    pub entry: Arc<str>,
    /// When that entry runs out.
    pub expires: Option<Timestamp>,
    /// The one name or address that it opens.
    pub place: Place,
    /// The one port.
    pub port: u16,
    /// What is spoken there.
    pub protocol: Protocol,
}

/// Why nobody is asked for a rule.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NotAsked {
    /// It is no rule.
    #[error("{0}")]
    Invalid(String),
    /// It opens more than a question may.
    #[error("{0}")]
    TooBroad(&'static str),
    /// There is no need.
    #[error("it is allowed already")]
    Allowed,
    /// Some of it is denied, and no entry of `ask` changes that.
    #[error("{}, and no entry of `ask` can change that", denial_clause(.0))]
    Refused(Decision),
}

impl<'a> Judge<'a> {
    /// Checks a one-line rule that a person is to be asked for. A name without a port stands for 443,
    /// or for 80 if only that can be asked for.
    pub fn asked_rule(&self, text: &str) -> Result<AskedRule, NotAsked> {
        let rule = read(text)?;
        let on = |port| self.on_port(&rule, port);
        match Vec::from_iter(rule.ports.ranges().flatten().take(2))[..] {
            [port] => on(port),
            _ if rule.ports == Ports::web() && rule.protocol.is_none() => match on(443) {
                Err(why @ NotAsked::Refused(_)) => on(80).or(Err(why)),
                outcome => outcome,
            },
            _ => Err(NotAsked::TooBroad("ask for one port at a time")),
        }
    }

    fn on_port(&self, rule: &Rule, port: u16) -> Result<AskedRule, NotAsked> {
        let place = place_of(rule)
            .ok_or(NotAsked::TooBroad("ask for one name or address, with no wildcard"))?;
        // Away from the web ports, a rule that lists requests and names no protocol would take two.
        let protocol = match rule.protocol_on(port) {
            Protocol::Tcp if rule.requests.is_some() => Protocol::Tls,
            protocol => protocol,
        };
        let named = rule.requests.as_ref().map(|_| protocol).or(rule.protocol);
        let rule = Rule {
            private: rule.private.clone(),
            requests: rule.requests.clone(),
            ..Rule::new(rule.target.clone(), Ports::of(&[port]), named)
        };
        let attempt = Attempt { connection: Some((port, protocol)), ..Attempt::default() };
        let entry = match &place {
            Place::Name(name) => self.entry_for(&rule, Attempt { name: Some(name), ..attempt }),
            Place::Address(ip) => self.entry_for(&rule, Attempt { addresses: &[*ip], ..attempt }),
            Place::Peer(name) => self.entry_for_peer(name, port),
        }?;
        let (label, expires) = (entry.label.clone().unwrap_or_default(), entry.expires);
        Ok(AskedRule { rule: rule.spelling(), entry: label, expires, place, port, protocol })
    }

    fn entry_for_peer(&self, name: &Hostname, port: u16) -> Result<&'a Rule, NotAsked> {
        let denial = self.peer_decision(name, port).err().ok_or(NotAsked::Allowed)?;
        let ask = self.ask_peer(name, Some(port)).map(|ask| ask.decision);
        let mut entries = self.policy.peer_ask.all().iter();
        entries.find(|it| is_named(it, ask.as_ref())).ok_or(NotAsked::Refused(denial))
    }

    /// The entry of `ask` for `rule`, which is for the place and the port of `connection`.
    fn entry_for(&self, rule: &Rule, connection: Attempt) -> Result<&'a Rule, NotAsked> {
        let (port, spoken) = connection.connection.ok_or(NotAsked::Allowed)?;
        let mut entries = self.entries_about(&connection);
        entries.retain(|entry| entry.covers(port, spoken));
        // The entry that asks about an attempt, or `None` if that is allowed.
        let outcome = |attempt: &Attempt| {
            let Err(denial) = attempt.put_to(self) else { return Ok(None) };
            let ask = self.ask(attempt).map(|ask| ask.decision);
            let entry = entries.iter().copied().find(|it| is_named(it, ask.as_ref()));
            entry.map(Some).ok_or(NotAsked::Refused(denial))
        };
        // A rule for any TCP also takes TLS and HTTP, which may be all that the ceiling or a deny leaves.
        let also = [Protocol::Tls, Protocol::Http].into_iter().filter(|_| spoken == Protocol::Tcp);
        let whole = also.fold(outcome(&connection), |so_far, spoken| {
            let attempt = Attempt { connection: Some((port, spoken)), ..connection };
            so_far.or_else(|why| outcome(&attempt).or(Err(why)))
        })?;

        let own = connection.name.map(|name| RuleView::of_name(self.policy, name, self.now));
        let listing = Vec::from_iter(own.iter().flat_map(|own| own.restrictions(port)));
        let takes_every_request = whole.is_none() && listing.is_empty();
        let mut asked = whole.filter(|_| rule.requests.is_none());
        for item in Listed::all_of(rule) {
            let is_allowed = || takes_every_request || item.entry_with_pattern(&listing).is_some();
            let found = match item.entry_with_pattern(&entries) {
                // The ceiling or a deny may take a part out of it, as they would out of an allow.
                Some(entry) => Some(entry).filter(|_| !is_allowed()),
                None if item.judging_bodies().is_some() && !is_allowed() => {
                    return Err(NotAsked::TooBroad(coverage::NOT_COVERED));
                }
                None => item.try_samples(connection, outcome)?.into_iter().flatten().next(),
            };
            asked = asked.or(found);
        }
        let asked = asked.ok_or(NotAsked::Allowed)?;
        coverage::check(self, rule, connection, &entries).map_err(NotAsked::TooBroad)?;
        Ok(asked)
    }
}

fn read(text: &str) -> Result<Rule, NotAsked> {
    let invalid = |errors: crate::Errors| {
        let first = errors.problems().first().map(|problem| problem.message.clone());
        NotAsked::Invalid(first.unwrap_or_default())
    };
    let mut rules =
        Source::allow(&one_line_rule(text).map_err(invalid)?).read().map_err(invalid)?.allow;
    let is_plain = |rule: &Rule| {
        let is_preset = rule.origin.as_ref().is_some_and(|origin| origin.preset.is_some());
        !is_preset && rule.expires.is_none() && rule.id.is_none()
    };
    let rule = rules.pop().filter(is_plain);
    rule.ok_or(NotAsked::TooBroad("ask for one rule, with no preset, `id` or `expires`"))
}

fn place_of(rule: &Rule) -> Option<Place> {
    match &rule.target {
        Target::Host(pattern) if pattern.reach == Reach::Itself => pattern.exact().map(Place::Name),
        Target::Cidr(net) if net.prefix_len() == net.max_prefix_len() => {
            Some(Place::Address(net.addr()))
        }
        Target::Peer(name) => Hostname::from_wire(name.as_str().as_bytes()).ok().map(Place::Peer),
        Target::Host(_) | Target::Cidr(_) => None,
    }
}

/// Rules may share a label's text, but each has its own copy.
fn is_named(entry: &Rule, decision: Option<&Decision>) -> bool {
    let named = decision.and_then(|it| it.rule.as_ref());
    entry.label.as_ref().zip(named).is_some_and(|(own, named)| Arc::ptr_eq(own, named))
}

fn denial_clause(denial: &Decision) -> String {
    match (denial.reason, &denial.rule) {
        (Reason::Rule, Some(rule)) => format!("the rule {rule} denies it"),
        (reason, _) => reason.message().into(),
    }
}
