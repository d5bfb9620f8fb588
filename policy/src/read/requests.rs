//! The `http`, `git`, `mcp` and `graphql` keys of a rule.

use super::fields::{GIT, HTTP, MapEntries};
use super::{calls, conditions};
use crate::body::Format;
use crate::errors::{Flaw, Reporter};
use crate::requests::{self, GitEntry, HttpEntry, PathPattern, Requests};
use crate::yaml::Node;

/// `None` if the rule has none of these keys.
pub(super) fn read(fields: &MapEntries, report: &mut Reporter) -> Option<Requests> {
    ["http", "git", "mcp", "graphql"].iter().find_map(|key| fields.pair(key))?;
    let mut calls = Vec::new();
    for format in [Format::Mcp, Format::Graphql] {
        let read = |node: &Node, report: &mut Reporter| calls::read(format, node, report);
        calls.extend(entries(fields, format.key(), report, read));
    }
    Some(Requests {
        http: entries(fields, "http", report, http),
        git: entries(fields, "git", report, git),
        calls,
    })
}

fn entries<T: Ord, I: IntoIterator<Item = T>>(
    fields: &MapEntries,
    key: &str,
    report: &mut Reporter,
    read: impl Fn(&Node, &mut Reporter) -> I,
) -> Vec<T> {
    // An empty list could mean everything or nothing.
    if let Some((name, _)) = fields.pair(key).filter(|_| fields.list(key).next().is_none()) {
        let flaw = Flaw::new(format!("`{key}` lists nothing"));
        report.add(name.span.clone(), flaw.help("give it an entry, or remove the key"));
    }
    sorted(fields.list(key).flat_map(|node| read(node, report)).collect())
}

fn http(node: &Node, report: &mut Reporter) -> Option<HttpEntry> {
    let fields = MapEntries::of(node, &HTTP, report);
    if !fields.flawed && HTTP.keys.iter().all(|key| fields.pair(key).is_none()) {
        let flaw = Flaw::new("an entry of `http` needs `methods` or `path`");
        return report.check(&node.span, Err(flaw.help("`path: /**` is every request")));
    }
    let methods = sorted(fields.values("methods", report, requests::method).unwrap_or_default());
    let path = fields.value("path", report, |text| PathPattern::try_from(text.to_owned()));
    let json = conditions::read(&fields, "json", report);
    Some(HttpEntry { methods, path: path.unwrap_or_else(PathPattern::everything), json })
}

fn git(node: &Node, report: &mut Reporter) -> Option<GitEntry> {
    let fields = MapEntries::of(node, &GIT, report);
    if !fields.flawed && fields.pair("repo").is_none() {
        report.add(node.span.clone(), Flaw::new("an entry of `git` needs `repo`"));
    }
    let push = sorted(fields.values("push", report, GitEntry::reference).unwrap_or_default());
    Some(GitEntry { repo: fields.value("repo", report, GitEntry::repo)?, push })
}

fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort_unstable();
    items.dedup();
    items
}
