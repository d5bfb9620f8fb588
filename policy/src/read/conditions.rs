//! The `json` of an `http` entry, and the `arguments` of a tool or a prompt.

use super::fields::{CONDITION, MapEntries};
use crate::errors::{Flaw, Reporter};
use crate::requests::{Condition, Conditions, Demand, Pointer, ValuePattern};
use crate::yaml::{Node, Value};

/// They are empty if `key` is absent.
pub(super) fn read(fields: &MapEntries, key: &str, report: &mut Reporter) -> Conditions {
    let Some((name, node)) = fields.pair(key) else { return Conditions::default() };
    let pairs = match &node.value {
        Value::Map(pairs) if !pairs.is_empty() => pairs,
        _ => {
            let flaw = Flaw::new(format!("`{key}` needs JSON pointers, each with its values"));
            report
                .add(name.span.clone(), flaw.help(format!("such as `{key}: {{/model: small-*}}`")));
            return Conditions::default();
        }
    };
    let mut all = Vec::from_iter(pairs.iter().filter_map(|pair| condition(pair, report)));
    all.sort_unstable();
    Conditions(all)
}

fn condition((key, node): &(Node, Node), report: &mut Reporter) -> Option<Condition> {
    let pointer = Pointer::try_from(key.as_text().unwrap_or_default().to_owned());
    let pointer = report.check(&key.span, pointer);
    let (demand, node) = match &node.value {
        Value::Map(_) => {
            let fields = MapEntries::of(node, &CONDITION, report);
            match (fields.pair("not"), fields.pair("only")) {
                (Some((_, values)), None) => (Demand::Not, values),
                (None, Some((_, values))) => (Demand::Only, values),
                _ if fields.flawed => return None,
                _ => {
                    return report.check(&key.span, Err(Flaw::new("give one of `not` and `only`")));
                }
            }
        }
        Value::Null | Value::Text(_) | Value::List(_) => (Demand::Is, node),
    };
    let nodes = match &node.value {
        Value::List(nodes) if !nodes.is_empty() => nodes,
        _ => std::slice::from_ref(node),
    };
    let read = |node: &Node| {
        let flaw = || {
            Flaw::new("expected a value, a glob or a list of them")
                .help("`\"*\"` is any value, and `{not: \"*\"}` demands that there is none")
        };
        let span = if node.span.is_empty() { &key.span } else { &node.span };
        report.check(span, node.as_text().ok_or_else(flaw).and_then(|it| value(it, node.is_plain)))
    };
    let mut values = Vec::from_iter(nodes.iter().filter_map(read));
    values.sort_unstable();
    values.dedup();
    let pointer = pointer?;
    if demand == Demand::Is && pointer.0.iter().any(|token| token == "**") {
        let flaw = Flaw::new("a value cannot be required at any depth").help("use `only` or `not`");
        report.add(key.span.clone(), flaw);
    }
    Some(Condition { pointer, demand, values })
}

fn value(text: &str, is_plain: bool) -> Result<ValuePattern, Flaw> {
    let bound = text.strip_prefix(['<', '>']).map(|it| it.trim_start_matches('=').trim());
    match bound.is_some_and(|it| it.parse::<f64>().is_ok()) {
        true => Err(Flaw::new("a condition cannot compare numbers").help("list the values")),
        false => Ok(ValuePattern::new(text, is_plain)),
    }
}
