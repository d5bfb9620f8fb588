//! Decisions on a request's body, by the `json`, `mcp` and `graphql` entries for its path.
//!
//! Entries of one format add up, and each format that has an entry must agree. An `http` entry that
//! says nothing of the body has no part in this, so it cannot void them.

use smallvec::SmallVec;

use super::{Attempt, Judge, RuleView};
use crate::body::{Body, Call, CallKind, Format, Unreadable, needs_no_rule};
use crate::decision::{Decision, Objection};
use crate::name::Hostname;
use crate::requests::{
    CallEntry, CallPattern, Conditions, HttpEntry, Readings, Request, ValueSource,
};
use crate::rule::Rule;
use crate::verdict::{Protocol, Reason};

/// The rules of one policy that list requests to a name and a port.
pub(crate) struct BodyRules<'a>(pub(crate) SmallVec<[&'a Rule; 4]>);

/// The formats in which a body must be read.
pub type Formats = SmallVec<[Format; 3]>;

impl Judge<'_> {
    /// Whether any rule, or entry of `ask`, may judge a body. It is quick.
    pub fn reads_bodies(&self) -> bool {
        self.policy.reads_bodies() || self.ceiling.is_some_and(|it| it.reads_bodies())
    }

    /// The formats in which the request's body must be read before it can be judged.
    pub fn formats(&self, name: &Hostname, port: u16, request: &Request) -> Formats {
        let Some(readings) = Readings::of(request) else { return Formats::new() };
        let mut formats = Formats::new();
        for rules in self.body_rules(name, port) {
            for (method, path) in readings.iter() {
                formats.extend(rules.json_for(method, path).next().map(|_| Format::Json));
                formats.extend(rules.calls_for(path).map(|(_, entry)| entry.format));
                formats.sort_unstable();
                formats.dedup();
            }
        }
        formats
    }

    /// Whether an MCP server's list should show `item`: it can be used, or a person can be asked. The
    /// name of a resource may be a template.
    pub fn shows(
        &self,
        name: &Hostname,
        (port, spoken): (u16, Protocol),
        request: &Request,
        item: &Call,
    ) -> bool {
        let passes = |call: &Call| {
            let body = Body::supposed(std::slice::from_ref(call), true);
            let request = Some(&Request { body: Some(&body), ..*request });
            let connection = Some((port, spoken));
            let attempt = Attempt { name: Some(name), connection, request, ..Attempt::default() };
            attempt.put_to(self).is_ok() || self.ask(&attempt).is_some()
        };
        let start = item.name.split_once('{').filter(|_| item.kind == CallKind::Resource);
        let fits = |it: &&CallPattern| {
            it.kind == item.kind && start.is_some_and(|(start, _)| it.name.may_start_with(start))
        };
        passes(item)
            || self.body_rules(name, port).any(|rules| {
                let patterns =
                    rules.0.iter().flat_map(|rule| rule.calls()).flat_map(|it| &it.calls);
                patterns.filter(fits).any(|pattern| passes(&pattern.sample()))
            })
    }

    /// The conditions on values that bear on requests to this name and port. Two judges that have the
    /// same ones make the same of any values.
    pub fn conditions(&self, name: &Hostname, port: u16) -> Vec<String> {
        let of_rule = |rule: &Rule| {
            let json = rule.http().iter().filter(|it| !it.json.is_empty());
            let json = json.map(|it| format!("{:?} {} {}", it.methods, it.path, it.json));
            let patterns = rule.calls().iter().flat_map(|it| &it.calls);
            let patterns = patterns.filter(|it| !it.arguments.is_empty());
            Vec::from_iter(json.chain(patterns.map(|it| format!("{} {}", it.name, it.arguments))))
        };
        let all = self.body_rules(name, port).flat_map(|rules| rules.0).flat_map(of_rule);
        Vec::from_iter(std::collections::BTreeSet::from_iter(all))
    }

    /// Those of the policy, of its `ask`, and of the ceiling.
    fn body_rules(&self, name: &Hostname, port: u16) -> impl Iterator<Item = BodyRules<'_>> {
        let ask = self.policy.asks_anything().then_some(&self.policy.ask);
        let sets = [Some(&self.policy.allow), ask, self.ceiling.map(|it| &it.allow)];
        sets.into_iter().flatten().map(move |set| {
            let rules = set.for_name(name, self.now).into_iter();
            BodyRules(rules.filter(|rule| rule.ports.contains(port)).collect())
        })
    }
}

impl<'a> RuleView<'a> {
    pub(super) fn body_rules(&self, port: u16) -> BodyRules<'a> {
        BodyRules(self.restrictions(port).collect())
    }
}

impl<'a> BodyRules<'a> {
    /// Judges the body for each reading. It returns the rule that decided, unless none had a say.
    pub(super) fn check(
        &self,
        readings: &Readings,
        body: Option<&Body>,
    ) -> Result<Option<&'a Rule>, Decision> {
        let mut deciding = None;
        for (method, path) in readings.iter() {
            for format in Format::ALL {
                let rule = match format {
                    Format::Json => check_json(self.json_for(method, path), readings.query, body)?,
                    Format::Mcp | Format::Graphql => {
                        let entries = self.calls_for(path).filter(|(_, it)| it.format == format);
                        check_calls(&SmallVec::<[_; 2]>::from_iter(entries), body)?
                    }
                };
                deciding = prefer_grant(deciding, rule);
            }
        }
        Ok(deciding)
    }

    /// The entries whose `json` has a say on this reading.
    pub(crate) fn json_for(
        &self,
        method: &str,
        path: &[u8],
    ) -> impl Iterator<Item = (&'a Rule, &'a HttpEntry)> {
        let entries = self.0.iter().flat_map(|&rule| rule.http().iter().map(move |it| (rule, it)));
        entries.filter(move |(_, it)| !it.json.is_empty() && it.guards(method, path))
    }

    /// The entries of `mcp` and `graphql` that have a say on this path.
    pub(crate) fn calls_for(&self, path: &[u8]) -> impl Iterator<Item = (&'a Rule, &'a CallEntry)> {
        let is_apart = move || {
            let mut heads = self.0.iter().flat_map(|rule| rule.heads());
            heads.any(|it| it.path.is_literal() && it.path.lists(path))
        };
        let entries = self.0.iter().flat_map(|&rule| rule.calls().iter().map(move |it| (rule, it)));
        entries.filter(move |(_, it)| it.guards(path, is_apart))
    }
}

fn check_json<'a>(
    entries: impl Iterator<Item = (&'a Rule, &'a HttpEntry)>,
    query: Option<&str>,
    body: Option<&Body>,
) -> Result<Option<&'a Rule>, Decision> {
    let (mut refusal, mut granted) = (None, None);
    for (rule, HttpEntry { json, .. }) in entries {
        let root = body.map_or(Err(Unreadable::UNREAD), Body::json);
        let root = root.map_err(|why| unreadable(rule, why))?;
        let unmet = |json: &'a Conditions| {
            json.unmet(root, ValueSource::Body).or_else(|| json.set_by(query?))
        };
        match unmet(json) {
            None if rule.grant.is_none() => return Ok(Some(rule)),
            None => granted = Some(rule),
            Some(pointer) => refusal = refusal.or(Some((rule, pointer))),
        }
    }
    match refusal.filter(|_| granted.is_none()) {
        Some((rule, pointer)) => {
            let objection =
                Objection { pointer: Some(pointer.to_string()), ..Objection::default() };
            Err(Decision::deny(Reason::UnlistedValue, Some(rule)).with(objection))
        }
        None => Ok(granted),
    }
}

/// One refused call sinks them all.
fn check_calls<'a>(
    entries: &[(&'a Rule, &'a CallEntry)],
    body: Option<&Body>,
) -> Result<Option<&'a Rule>, Decision> {
    let Some(&(first, &CallEntry { format, .. })) = entries.first() else { return Ok(None) };
    let calls = body.ok_or(Unreadable::UNREAD).and_then(|body| body.calls_in(format));
    let (mut deciding, mut objection) = (None, Objection::default());
    for (call, arguments) in calls.map_err(|why| unreadable(first, why))? {
        let patterns = entries.iter().flat_map(|&(rule, entry)| {
            entry
                .calls
                .iter()
                .filter(|it| it.names(call))
                .map(move |it| (rule, it.unmet(arguments)))
        });
        match patterns.min_by_key(|(rule, unmet)| (unmet.is_some(), rule.grant.is_some())) {
            _ if needs_no_rule(call) => {}
            Some((rule, None)) => deciding = prefer_grant(deciding, Some(rule)),
            refused => {
                let unmet = refused.and_then(|(_, pointer)| pointer);
                objection.pointer = objection.pointer.or_else(|| unmet.map(ToString::to_string));
                objection.calls.push(call.clone());
            }
        }
    }
    let reason = match objection.pointer {
        _ if objection.calls.is_empty() => return Ok(deciding),
        Some(_) => Reason::UnlistedValue,
        None => Reason::UnlistedCall,
    };
    Err(Decision::deny(reason, Some(first)).with(objection))
}

/// A record names the grant without which its request would have been refused.
pub(super) fn prefer_grant<'a>(
    earlier: Option<&'a Rule>,
    later: Option<&'a Rule>,
) -> Option<&'a Rule> {
    [earlier, later].into_iter().flatten().min_by_key(|rule| rule.grant.is_none())
}

fn unreadable(rule: &Rule, why: Unreadable) -> Decision {
    let objection = Objection { unreadable: Some(why), ..Objection::default() };
    Decision::deny(Reason::UnreadableBody, Some(rule)).with(objection)
}
