//! Whether the entries of `ask`, by themselves, allow all that a rule for one place and one port does.
//!
//! What is allowed at the moment does not count, since a grant may outlast it.

use super::{Attempt, Judge, RuleView};
use crate::policy::Policy;
use crate::read::Parsed;
use crate::requests::{CallEntry, GitEntry, Glob, HttpEntry, Listing, Request, is_push};
use crate::rule::Rule;

/// One item of a rule's `http`, `git`, `mcp` or `graphql`.
#[derive(Clone, Copy)]
pub(super) enum Listed<'r> {
    Http(&'r HttpEntry),
    Git(&'r GitEntry),
    Calls(&'r CallEntry),
}

/// `entries` are those for the place and the port of `connection`. An error says what to write instead.
pub(super) fn check(
    judge: &Judge,
    rule: &Rule,
    connection: Attempt,
    entries: &[&Rule],
) -> Result<(), &'static str> {
    let opened = || entries.iter().flat_map(|entry| &entry.private);
    if !rule.private.iter().all(|net| opened().any(|wider| wider.contains(net))) {
        return Err("no entry of `ask` opens that private range");
    }
    match (rule.requests.is_some(), entries.iter().any(|entry| entry.requests.is_some())) {
        (true, false) => {
            return Err("no entry of `ask` lists requests there; name the host alone");
        }
        (false, true) => {
            return Err(
                "its requests are asked about one by one; list one with `http`, `git`, `mcp` or `graphql`",
            );
        }
        (true, true) | (false, false) => {}
    }
    // Without `git` beside it, an item of `http` that lists a push opens every ref.
    let limits_refs = |rule: &Rule| !rule.git().is_empty();
    if entries.iter().any(|it| limits_refs(it))
        && !limits_refs(rule)
        && rule.http().iter().any(may_push)
    {
        return Err("it could carry a push; ask for that with `git`");
    }
    let own = connection.name.zip(connection.connection).map(|(name, (port, _))| {
        Vec::from_iter(RuleView::of_name(judge.policy, name, judge.now).restrictions(port))
    });
    let own = own.unwrap_or_default();
    let (most, approved) = ([&own, entries].concat(), [&own[..], &[rule]].concat());
    let lifts_a_guard = |item: Listing| item.unguarded(&most, &approved).next().is_some();
    if rule.listings().any(|item| lifts_a_guard(item) || escapes_a_guard(item, rule, entries)) {
        return Err("it could carry what `json`, `mcp` or `graphql` judges there; ask with that");
    }

    let allow = entries.iter().copied().cloned().collect();
    let policy = Policy::new(Parsed { allow, ..Parsed::default() });
    let passes =
        |attempt: &Attempt| attempt.put_to(&Judge { policy: &policy, ceiling: None, ..*judge });
    let is_covered = |item: Listed| {
        item.entry_with_pattern(entries).is_some()
            || (item.is_literal() && item.try_samples(connection, passes).is_ok())
    };
    if passes(&connection).is_ok() && Listed::all_of(rule).all(is_covered) {
        return Ok(());
    }
    Err(NOT_COVERED)
}

pub(super) const NOT_COVERED: &str =
    "`ask` does not cover all of it; name each request in full, or as an entry of `ask` has it";

impl<'r> Listed<'r> {
    pub(super) fn all_of(rule: &'r Rule) -> impl Iterator<Item = Self> {
        let (http, git) = (rule.http().iter().map(Self::Http), rule.git().iter().map(Self::Git));
        http.chain(git).chain(rule.calls().iter().map(Self::Calls))
    }

    /// For an item with a wildcard: the rule among these that has its very patterns. For one
    /// that judges bodies: the first of those that, together, let as much by on its path.
    pub(super) fn entry_with_pattern<'a>(self, rules: &[&'a Rule]) -> Option<&'a Rule> {
        if let Some(item) = self.judging_bodies() {
            let is_on_path = |it: &Listing| it.format == item.format && it.includes_head(item);
            let on_path = |rule: &'a Rule| rule.listings().filter(is_on_path);
            let all = Vec::from_iter(rules.iter().copied().flat_map(on_path));
            let mut rules = rules.iter().copied().filter(|_| item.is_within(&all));
            return rules.find(|&rule| on_path(rule).next().is_some());
        }
        let has_it = |rule: &&Rule| match self {
            Self::Calls(_) => false,
            Self::Http(item) => rule.http().iter().filter(|own| own.json.is_empty()).any(|own| {
                let has_methods =
                    !item.methods.is_empty() && item.methods.iter().all(|it| own.has_method(it));
                own.path == item.path && (has_methods || own.methods.is_empty())
            }),
            Self::Git(item) => rule.git().iter().any(|own| {
                let has = |own: &Glob, it: &Glob| {
                    own == it || (it.is_literal() && own.matches(it.sample().as_bytes()))
                };
                has(&own.repo, &item.repo)
                    && item.push.iter().all(|it| own.push.iter().any(|own| has(own, it)))
            }),
        };
        rules.iter().copied().filter(|_| !self.is_literal()).find(has_it)
    }

    /// Puts to `look` a request on `connection` for each thing that it lists. No sample can stand for
    /// all bodies, so an item that judges them has none.
    pub(super) fn try_samples<T, E>(
        self,
        connection: Attempt,
        look: impl Fn(&Attempt) -> Result<T, E>,
    ) -> Result<Vec<T>, E> {
        let sample = |method: &str, path: &str, query, refs: &[String]| {
            let request = Request { method, path, query, ..Request::default() };
            look(&Attempt { request: Some(&request), refs, ..connection })
        };
        match self {
            Self::Calls(_) => Ok(Vec::new()),
            Self::Http(item) if !item.json.is_empty() => Ok(Vec::new()),
            Self::Http(item) => {
                let path = item.path.sample();
                let any = item.methods.is_empty().then_some("GET");
                let methods = item.methods.iter().map(String::as_str).chain(any);
                methods.map(|method| sample(method, &path, None, &[])).collect()
            }
            Self::Git(item) => {
                let path = |end: &str| format!("/{}.git/{end}", item.repo.sample());
                let fetch = sample("GET", &path("info/refs"), Some("service=git-upload-pack"), &[]);
                let push =
                    |it: &Glob| sample("POST", &path("git-receive-pack"), None, &[it.sample()]);
                [fetch].into_iter().chain(item.push.iter().map(push)).collect()
            }
        }
    }

    /// Whether its samples are all that it lists.
    fn is_literal(self) -> bool {
        match self {
            Self::Http(item) => {
                !item.methods.is_empty() && item.path.is_literal() && item.json.is_empty()
            }
            Self::Git(item) => item.repo.is_literal() && item.push.iter().all(Glob::is_literal),
            Self::Calls(_) => false,
        }
    }

    pub(super) fn judging_bodies(self) -> Option<Listing<'r>> {
        match self {
            Self::Http(item) => Some(Listing::of_http(item)).filter(|it| it.format.is_some()),
            Self::Calls(item) => Some(Listing::of_calls(item)),
            Self::Git(_) => None,
        }
    }
}

/// Whether `item`, of `rule`, could list a request on which one of `entries` judges the body in a way
/// that `rule` does not. A literal request is tried instead.
fn escapes_a_guard(item: Listing, rule: &Rule, entries: &[&Rule]) -> bool {
    let is_kept =
        |format| rule.listings().any(|it| it.format == format && it.head.path == item.head.path);
    let mut guards = entries.iter().flat_map(|it| it.listings()).filter(|it| it.format.is_some());
    (item.format.is_some() || !Listed::Http(item.head).is_literal())
        && guards.any(|guard| !is_kept(guard.format) && guard.may_overlap(item))
}

fn may_push(item: &HttpEntry) -> bool {
    let may_match = |path: &Glob| {
        let text = path.to_string();
        let last = text.rsplit('/').find(|segment| !segment.is_empty()).unwrap_or_default();
        last.contains('*') || is_push("POST", text.as_bytes())
    };
    item.has_method("POST") && item.path.globs().iter().any(may_match)
}
