//! Compares the `json`, `mcp` and `graphql` entries that two policies have for one name and port.
//!
//! A body is gained where an entry lets more by than those that guarded its path, and where a path
//! is no longer guarded at all.

use serde_json::{Map, Value};

use super::probe::{ANY_METHOD, Gap, Probe, ProbeBody};
use super::{Exhausted, StepBudget};
use crate::body::{Call, CallKind, Format};
use crate::requests::{CallPattern, Conditions, Demand, Listing};
use crate::rule::{Effect, Rule};

/// `had` are the stricter policy's rules, and `has` the looser one's.
pub(super) fn gaps<'a>(
    had: &[&'a Rule],
    has: &[&'a Rule],
    budget: &mut StepBudget,
) -> Result<Vec<Gap<'a>>, Exhausted> {
    let listings = |rules: &[&'a Rule]| {
        Vec::from_iter(rules.iter().flat_map(|&rule| rule.listings().map(move |it| (rule, it))))
    };
    let (strict, loose) = (listings(had), listings(has));
    let mut gaps = Vec::new();
    for &(old_rule, old) in strict.iter().filter(|(_, it)| it.format.is_some()) {
        budget.spend(loose.len() * STEPS_PER_PAIR)?;
        let is_kept = loose.iter().any(|(_, it)| it.format == old.format && it.includes_head(old));
        for &(rule, new) in loose.iter().filter(|(_, it)| it.may_overlap(old)) {
            let (rule, effect) = if new.format == old.format {
                budget.spend(strict.len() * STEPS_PER_PAIR * (1 + new.calls.len()))?;
                let rivals = strict.iter().map(|&(_, it)| it).filter(|it| it.format == old.format);
                let rivals = rivals.filter(|it| it.includes_head(old) || it.includes_head(new));
                if new.is_within(&Vec::from_iter(rivals)) {
                    continue;
                }
                (rule, Effect::Allow)
            } else if !is_kept || new.unguarded(had, has).any(|it| Some(it) == old.format) {
                (old_rule, Effect::Deny)
            } else {
                continue;
            };
            let probes = probes(new, old);
            budget.spend(probes.len())?;
            gaps.push(Gap { rule, effect, probes });
        }
    }
    Ok(gaps)
}

/// A body that `listing` lets by.
pub(super) fn sample(listing: Listing) -> ProbeBody {
    match listing.calls.first() {
        Some(pattern) => of_call(pattern, satisfying(&pattern.arguments)),
        None => ProbeBody { calls: Vec::new(), json: satisfying(&listing.head.json) },
    }
}

/// Requests that `new` may let by, and `old` may refuse.
fn probes(new: Listing, old: Listing) -> Vec<Probe> {
    let mut bodies = Vec::new();
    for pattern in new.calls {
        let is_rival = |it: &&CallPattern| it.names(&pattern.sample());
        let rivals = old.calls.iter().filter(is_rival).map(|it| &it.arguments);
        let arguments = variants(&pattern.arguments, rivals);
        bodies.extend(arguments.into_iter().map(|json| of_call(pattern, json)));
    }
    if new.calls.is_empty() {
        let other = match old.format {
            Some(Format::Mcp) => Some(Call::new(CallKind::Tool, OTHER)),
            Some(Format::Graphql) => Some(Call::new(CallKind::Mutation, OTHER)),
            Some(Format::Json) | None => None,
        };
        let body = |json| ProbeBody { calls: Vec::from_iter(other.clone()), json };
        bodies.extend(variants(&new.head.json, [&old.head.json]).into_iter().map(body));
    }
    let listed = new.head.methods.iter().chain(&old.head.methods).map(String::as_str);
    let mut methods = ["POST"].into_iter().chain(listed).chain(ANY_METHOD);
    let method = methods.find(|it| new.head.has_method(it) && old.may_guard(it)).unwrap_or("POST");
    let on_path = |path: String| {
        let probe = move |body: &ProbeBody| Probe {
            body: body.clone(),
            ..Probe::new(method, path.clone())
        };
        bodies.iter().map(probe)
    };
    [old.head.path.sample(), new.head.path.sample()].into_iter().flat_map(on_path).collect()
}

fn of_call(pattern: &CallPattern, json: Option<Value>) -> ProbeBody {
    ProbeBody { calls: vec![pattern.sample()], json }
}

/// The least that meets `conditions`, and that with a value at each place that the `others` judge.
fn variants<'a>(
    conditions: &Conditions,
    others: impl IntoIterator<Item = &'a Conditions>,
) -> Vec<Option<Value>> {
    let least = satisfying(conditions);
    let mut variants = vec![least.clone()];
    for other in others.into_iter().flat_map(|it| &it.0) {
        let alike = conditions.0.iter().filter(|it| it.pointer == other.pointer).chain([other]);
        for value in alike.flat_map(|it| &it.values).map(|it| it.sample()).chain([OTHER.into()]) {
            let mut variant = least.clone();
            put(variant.get_or_insert_default(), &other.pointer.0, value);
            variants.push(variant);
        }
    }
    variants
}

fn satisfying(conditions: &Conditions) -> Option<Value> {
    let mut document = None;
    for condition in conditions.0.iter().filter(|it| it.demand == Demand::Is) {
        let value = condition.values.first().map(|it| it.sample()).unwrap_or_default();
        put(document.get_or_insert_default(), &condition.pointer.0, value);
    }
    document
}

fn put(place: &mut Value, tokens: &[String], value: Value) {
    let Some((token, rest)) = tokens.split_first() else { return *place = value };
    if token == "**" {
        return put(place, rest, value);
    }
    match (token == "*", &mut *place) {
        (true, Value::Array(items)) => items.iter_mut().for_each(|it| put(it, rest, value.clone())),
        (false, Value::Object(members)) => {
            put(members.entry(token).or_insert(Value::Null), rest, value)
        }
        (is_list, _) => {
            *place = if is_list { vec![Value::Null].into() } else { Map::new().into() };
            put(place, tokens, value);
        }
    }
}

/// A name or a value that a rule is unlikely to list.
const OTHER: &str = "other";
/// Comparing two paths is a search of its own.
const STEPS_PER_PAIR: usize = 20;
