//! Whether a rule is one that a person may be asked for: `ask` covers all of it, and nothing
//! overrides it. It holds for a rule from [`Judge::ask`], and a sandbox may write others.

use std::sync::Arc;

use super::{Attempt, Judge, RuleView};
use crate::decision::Decision;
use crate::destination::Place;
use crate::name::Hostname;
use crate::pattern::Reach;
use crate::requests::{GitEntry, Glob, HttpEntry, Request, is_push};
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
    /// The one name or address that it opens.
    pub place: Place,
    /// The highest of its ports that is asked about, so that 443 speaks for the web.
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

impl Judge<'_> {
    /// Checks a one-line rule that a person is to be asked for.
    pub fn asked_rule(&self, text: &str) -> Result<AskedRule, NotAsked> {
        let (spelling, rule) = read(text)?;
        let place = match &rule.target {
            Target::Host(pattern) if pattern.reach == Reach::Itself => {
                pattern.exact().map(Place::Name)
            }
            Target::Cidr(net) if net.prefix_len() == net.max_prefix_len() => {
                Some(Place::Address(net.addr()))
            }
            Target::Peer(pattern) => {
                Hostname::from_wire(pattern.as_str().as_bytes()).ok().map(Place::Peer)
            }
            Target::Host(_) | Target::Cidr(_) => None,
        };
        let place =
            place.ok_or(NotAsked::TooBroad("ask for one name or address, with no wildcard"))?;
        let ports = Vec::from_iter(rule.ports.ranges().flatten().take(MAX_PORTS + 1));
        if ports.len() > MAX_PORTS {
            return Err(NotAsked::TooBroad("ask for at most 16 ports"));
        }
        let mut asked = None;
        for port in ports {
            let speaks = |&spoken: &Protocol| match rule.requests {
                Some(_) => rule.can_read(port, spoken),
                None => spoken == rule.protocol_on(port),
            };
            for protocol in Protocol::ALL.iter().rev().copied().filter(speaks) {
                let entry = self.entry_for(&rule, &place, (port, protocol))?;
                asked = entry.map(|entry| (entry, port, protocol)).or(asked);
            }
        }
        let (entry, port, protocol) = asked.ok_or(NotAsked::Allowed)?;
        Ok(AskedRule { rule: spelling, entry, place, port, protocol })
    }

    /// The entry of `ask` that covers one port of `rule`, or `None` if all of that is allowed.
    fn entry_for(
        &self,
        rule: &Rule,
        place: &Place,
        (port, spoken): (u16, Protocol),
    ) -> Result<Option<Arc<str>>, NotAsked> {
        let (name, address) = match place {
            Place::Name(name) => (Some(name), None),
            Place::Address(address) => (None, Some(*address)),
            Place::Peer(name) => {
                let Err(denial) = self.peer_decision(name, port) else { return Ok(None) };
                return Ok(self
                    .ask_peer(name, Some(port))
                    .ok_or(NotAsked::Refused(denial))?
                    .decision
                    .rule);
            }
        };
        let connection = Attempt {
            name,
            addresses: address.as_slice(),
            connection: Some((port, spoken)),
            ..Attempt::default()
        };
        let mut entries = self.entries_about(&connection);
        entries.retain(|entry| entry.covers(port, spoken));

        // `None` if it is allowed, and otherwise the question.
        let outcome = |attempt: &Attempt| match attempt.put_to(self) {
            Ok(()) => Ok(None),
            Err(denial) => self.ask(attempt).map(Some).ok_or(NotAsked::Refused(denial)),
        };
        // A rule for any TCP also takes TLS and HTTP, which may be all that the ceiling or a deny leaves.
        let is_any_tcp =
            |rule: &Rule| rule.requests.is_none() && rule.protocol_on(port) == Protocol::Tcp;
        let also = [Protocol::Tls, Protocol::Http].into_iter();
        let also = also.filter(|_| is_any_tcp(rule) && entries.iter().all(|it| is_any_tcp(it)));
        let whole = also.fold(outcome(&connection), |so_far, spoken| {
            so_far.or_else(|why| {
                outcome(&Attempt { connection: Some((port, spoken)), ..connection }).or(Err(why))
            })
        })?;
        if rule.requests.is_none() && whole.as_ref().is_some_and(|ask| ask.rule.is_none()) {
            let cure = "its requests are asked about one by one; list one with `http` or `git`";
            return Err(NotAsked::TooBroad(cure));
        }
        // An entry's own lists are what is asked for a request that no rule can spell. The ceiling or
        // a deny may take a part out of them, as they would out of an allow.
        let has_same_lists =
            |other: &&Rule| rule.requests.is_some() && other.requests == rule.requests;
        if let Some(entry) = entries.iter().copied().find(has_same_lists) {
            let own = name.map(|name| RuleView::of_name(self.policy, name, self.now));
            let listing = Vec::from_iter(own.iter().flat_map(|own| own.restrictions(port)));
            let is_allowed =
                whole.is_none() && (listing.is_empty() || listing.iter().any(has_same_lists));
            check_patterns(rule, &entries).map_err(NotAsked::TooBroad)?;
            return Ok(entry.label.clone().filter(|_| !is_allowed));
        }
        let mut asked = whole.filter(|_| rule.requests.is_none());
        for Sample { method, path, query, refs, is_needed } in samples(rule) {
            let request = Request { method: &method, path: &path, query, overrides: &[] };
            let found = outcome(&Attempt { request: Some(&request), refs: &refs, ..connection });
            asked = if is_needed { found? } else { found.unwrap_or_default() }.or(asked);
        }
        // Samples stand for no more than themselves.
        check_patterns(rule, &entries).map_err(NotAsked::TooBroad)?;
        Ok(asked.and_then(|ask| ask.decision.rule))
    }
}

fn read(text: &str) -> Result<(String, Rule), NotAsked> {
    let invalid = |errors: crate::Errors| {
        let first = errors.problems().first().map(|problem| problem.message.clone());
        NotAsked::Invalid(first.unwrap_or_default())
    };
    let spelling = one_line_rule(text).map_err(invalid)?;
    let mut rules = Source::allow(&spelling).read().map_err(invalid)?.allow;
    let is_plain = |rule: &Rule| {
        let is_preset = rule.origin.as_ref().is_some_and(|origin| origin.preset.is_some());
        !is_preset && rule.expires.is_none() && rule.id.is_none()
    };
    let rule = rules.pop().filter(is_plain);
    Ok((
        spelling,
        rule.ok_or(NotAsked::TooBroad("ask for one rule, with no preset, `id` or `expires`"))?,
    ))
}

/// Fails unless each range and each pattern of `rule` is one that the `entries` have.
fn check_patterns(rule: &Rule, entries: &[&Rule]) -> Result<(), &'static str> {
    let opened = || entries.iter().flat_map(|entry| &entry.private);
    if !rule.private.iter().all(|net| opened().any(|wider| wider.contains(net))) {
        return Err("no entry of `ask` opens that private range");
    }
    if rule.requests.is_some() && entries.iter().all(|entry| entry.requests.is_none()) {
        return Err("no entry of `ask` lists requests there; leave `http` and `git` out");
    }
    let is_listed = |http: &HttpEntry| {
        let is_one = |path: &Glob| {
            // An `http` rule for a push would open every ref.
            is_literal(path) && !is_push("POST", path.sample().as_bytes())
        };
        (!http.methods.is_empty() && http.path.globs().iter().all(is_one))
            || entries.iter().any(|entry| entry.http().contains(http))
    };
    let is_offered = |git: &GitEntry| {
        let covers = |own: &&GitEntry| match is_literal(&git.repo) {
            true => own.repo.matches(git.repo.sample().as_bytes()),
            false => own.repo == git.repo,
        };
        let own = || entries.iter().flat_map(|entry| entry.git()).filter(covers);
        (is_literal(&git.repo) || own().next().is_some())
            && git.push.iter().all(|it| is_literal(it) || own().any(|own| own.push.contains(it)))
    };
    if rule.http().iter().all(is_listed) && rule.git().iter().all(is_offered) {
        return Ok(());
    }
    Err("name each method, path, repository and ref in full, or as the entry of `ask` has it")
}

fn is_literal(glob: &Glob) -> bool {
    !glob.to_string().contains('*')
}

/// One request that a rule lists.
struct Sample {
    method: String,
    path: String,
    query: Option<&'static str>,
    refs: Vec<String>,
    /// The rule is refused if this request is.
    is_needed: bool,
}

/// A request for each thing that `rule` lists.
fn samples(rule: &Rule) -> Vec<Sample> {
    let sample = |method: &str, path, query| Sample {
        method: method.into(),
        path,
        query,
        refs: Vec::new(),
        is_needed: true,
    };
    let mut samples = Vec::new();
    for entry in rule.http() {
        let path = String::from_iter(entry.path.globs().iter().take(1).map(Glob::sample));
        let any = entry.methods.is_empty().then_some(["GET", "POST"]).into_iter().flatten();
        let methods = entry.methods.iter().map(String::as_str).chain(any);
        samples.extend(methods.map(|method| sample(method, path.clone(), None)));
    }
    for entry in rule.git() {
        let path = |end: &str| format!("/{}.git/{end}", entry.repo.sample());
        let query = if entry.push.is_empty() {
            "service=git-upload-pack"
        } else {
            "service=git-receive-pack"
        };
        samples.push(sample("GET", path("info/refs"), Some(query)));
        samples.extend(entry.push.iter().map(|pattern| Sample {
            refs: vec![pattern.sample()],
            is_needed: is_literal(pattern),
            ..sample("POST", path("git-receive-pack"), None)
        }));
    }
    samples
}

fn denial_clause(denial: &Decision) -> String {
    match (denial.reason, &denial.rule) {
        (Reason::Rule, Some(rule)) => format!("the rule {rule} denies it"),
        (reason, _) => reason.message().into(),
    }
}

/// Each port is tried.
const MAX_PORTS: usize = 16;
