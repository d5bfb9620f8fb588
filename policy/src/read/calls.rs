//! The entries of `mcp` and `graphql`.

use super::conditions;
use super::fields::{CALL, GRAPHQL, MCP, MapEntries};
use crate::body::{CallKind, Format, has_own_key};
use crate::errors::{Flaw, Reporter};
use crate::requests::{self, CallEntry, CallPattern, Conditions, PathPattern, Wildcard};
use crate::yaml::{Node, Value};

/// One entry for each of its paths.
pub(super) fn read(format: Format, node: &Node, report: &mut Reporter) -> Vec<CallEntry> {
    let (key, shape) = (format.key(), if format == Format::Mcp { &MCP } else { &GRAPHQL });
    let fields = MapEntries::of(node, shape, report);
    let kinds = || CallKind::ALL.into_iter().filter(|kind| kind.format() == format);
    let paths = fields.values("path", report, |text| PathPattern::try_from(text.to_owned()));
    if !fields.flawed && paths.is_none() {
        let flaw = Flaw::new(format!("an entry of `{key}` needs `path`"));
        report.add(node.span.clone(), flaw.help(format!("such as `path: /{key}`")));
    } else if !fields.flawed
        && format == Format::Graphql
        && kinds().all(|kind| fields.pair(kind.key()).is_none())
    {
        let flaw = Flaw::new("an entry of `graphql` needs `query` or `mutation`");
        report.add(node.span.clone(), flaw.help("`query: \"*\"` allows every query"));
    }
    let mut calls = Vec::new();
    for kind in kinds() {
        calls.extend(fields.list(kind.key()).filter_map(|node| pattern(kind, node, report)));
    }
    let entry = |path| CallEntry::new(format, path, calls.clone());
    paths.into_iter().flatten().map(entry).collect()
}

fn pattern(kind: CallKind, node: &Node, report: &mut Reporter) -> Option<CallPattern> {
    let takes_arguments = matches!(kind, CallKind::Tool | CallKind::Prompt);
    if !takes_arguments || !matches!(node.value, Value::Map(_)) {
        let flaw = || Flaw::new(format!("expected a name or a glob under `{}`", kind.key()));
        let name = node.as_text().ok_or_else(flaw).and_then(|text| name(kind, text));
        let name = report.check(&node.span, name)?;
        return Some(CallPattern { kind, name, arguments: Conditions::default() });
    }
    let fields = MapEntries::of(node, &CALL, report);
    if !fields.flawed && fields.pair("name").is_none() {
        let flaw = Flaw::new("`arguments` needs a `name` beside it");
        report.add(node.span.clone(), flaw.help("if this continues an item, remove its dash"));
    }
    let arguments = conditions::read(&fields, "arguments", report);
    Some(CallPattern {
        kind,
        name: fields.value("name", report, |text| name(kind, text))?,
        arguments,
    })
}

fn name(kind: CallKind, text: &str) -> Result<Wildcard, Flaw> {
    let is_field = |c: char| c.is_ascii_alphanumeric() || "_*".contains(c);
    let flaw = match kind {
        _ if text.is_empty() => Flaw::new("this name is empty"),
        _ if text.starts_with('!') => {
            Flaw::new("a name cannot be taken out of a list").help("list only what is allowed")
        }
        CallKind::Query | CallKind::Mutation | CallKind::Subscription
            if ["true", "false"].contains(&text) =>
        {
            Flaw::new("expected the names of fields")
                .help("write \"*\" for all, or leave the key out for none")
        }
        CallKind::Method if let Some(kind) = has_own_key(text) => {
            Flaw::new(format!("`{text}` is judged by what it names"))
                .help(format!("list those under `{}`", kind.key()))
        }
        CallKind::Method if text == text.to_uppercase() && requests::method(text).is_ok() => {
            Flaw::new("here, `methods` are those of JSON-RPC").help("leave out those of HTTP")
        }
        CallKind::Persisted if text.contains('*') => {
            Flaw::new("a stored document can do anything, so `persisted` takes no `*`")
        }
        CallKind::Query | CallKind::Mutation | CallKind::Subscription
            if !text.chars().all(is_field) =>
        {
            Flaw::new(format!("`{text}` is not the name of a field"))
                .help("rules judge top-level fields, each an item of the list")
        }
        CallKind::Tool | CallKind::Prompt if text.contains(',') => {
            Flaw::new("there are two names in one item").help(format!("write [{text}]"))
        }
        _ => return Ok(Wildcard::new(text)),
    };
    Err(flaw)
}
