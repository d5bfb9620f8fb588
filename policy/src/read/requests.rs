//! The `http` and `git` keys of a rule.

use super::fields::{GIT, HTTP, MapEntries};
use crate::errors::{Flaw, Reporter};
use crate::requests::{self, GitEntry, HttpEntry, PathPattern, Requests};
use crate::yaml::Node;

/// `None` if the rule has neither key.
pub(super) fn read(fields: &MapEntries, report: &mut Reporter) -> Option<Requests> {
    fields.pair("http").or(fields.pair("git"))?;
    Some(Requests {
        http: entries(fields, "http", report, http),
        git: entries(fields, "git", report, git),
    })
}

fn entries<T: Ord>(
    fields: &MapEntries,
    key: &str,
    report: &mut Reporter,
    read: fn(&Node, &mut Reporter) -> Option<T>,
) -> Vec<T> {
    // An empty list could mean everything or nothing.
    if let Some((name, _)) = fields.pair(key).filter(|_| fields.list(key).next().is_none()) {
        let flaw = Flaw::new(format!("`{key}` lists nothing"));
        report.add(name.span.clone(), flaw.help("give it an entry, or remove the key"));
    }
    sorted(fields.list(key).filter_map(|node| read(node, report)).collect())
}

fn http(node: &Node, report: &mut Reporter) -> Option<HttpEntry> {
    let fields = MapEntries::of(node, &HTTP, report);
    if !fields.flawed && fields.pair("methods").or(fields.pair("path")).is_none() {
        let flaw = Flaw::new("an entry of `http` needs `methods` or `path`");
        return report.check(&node.span, Err(flaw.help("`path: /**` is every request")));
    }
    let methods = sorted(fields.values("methods", report, requests::method).unwrap_or_default());
    let path = fields.value("path", report, |text| PathPattern::try_from(text.to_owned()));
    Some(HttpEntry { methods, path: path.unwrap_or_else(PathPattern::everything) })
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
