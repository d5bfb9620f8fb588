//! Whether the entries of `ask`, by themselves, allow all that a rule for one place and one port does.
//!
//! What is allowed at the moment does not count, since a grant may outlast it.

use super::{Attempt, Judge};
use crate::policy::Policy;
use crate::read::Parsed;
use crate::requests::{GitEntry, Glob, HttpEntry, Request, is_push};
use crate::rule::Rule;

/// One item of a rule's `http` or `git`.
#[derive(Clone, Copy)]
pub(super) enum Listed<'r> {
    Http(&'r HttpEntry),
    Git(&'r GitEntry),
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
            return Err("no entry of `ask` lists requests there; leave `http` and `git` out");
        }
        (false, true) => {
            return Err("its requests are asked about one by one; list one with `http` or `git`");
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
    Err("`ask` does not cover all of it; name each request in full, or as an entry of `ask` has it")
}

impl<'r> Listed<'r> {
    pub(super) fn all_of(rule: &'r Rule) -> impl Iterator<Item = Self> {
        rule.http().iter().map(Self::Http).chain(rule.git().iter().map(Self::Git))
    }

    /// For an item with a wildcard: the rule among these that has its very patterns.
    pub(super) fn entry_with_pattern<'a>(self, rules: &[&'a Rule]) -> Option<&'a Rule> {
        let has_it = |rule: &&Rule| match self {
            Self::Http(item) => rule.http().iter().any(|own| {
                let has_methods =
                    !item.methods.is_empty() && item.methods.iter().all(|it| own.has_method(it));
                own.path == item.path && (has_methods || own.methods.is_empty())
            }),
            Self::Git(item) => rule.git().iter().any(|own| {
                let has = |own: &Glob, it: &Glob| {
                    own == it || (is_literal(it) && own.matches(it.sample().as_bytes()))
                };
                has(&own.repo, &item.repo)
                    && item.push.iter().all(|it| own.push.iter().any(|own| has(own, it)))
            }),
        };
        rules.iter().copied().filter(|_| !self.is_literal()).find(has_it)
    }

    /// Puts to `look` a request on `connection` for each thing that it lists.
    pub(super) fn try_samples<T, E>(
        self,
        connection: Attempt,
        look: impl Fn(&Attempt) -> Result<T, E>,
    ) -> Result<Vec<T>, E> {
        let sample = |method: &str, path: &str, query, refs: &[String]| {
            let request = Request { method, path, query, overrides: &[] };
            look(&Attempt { request: Some(&request), refs, ..connection })
        };
        match self {
            Self::Http(item) => {
                let path = String::from_iter(item.path.globs().iter().take(1).map(Glob::sample));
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
                !item.methods.is_empty() && item.path.globs().iter().all(is_literal)
            }
            Self::Git(item) => is_literal(&item.repo) && item.push.iter().all(is_literal),
        }
    }
}

fn may_push(item: &HttpEntry) -> bool {
    let may_match = |path: &Glob| {
        let text = path.to_string();
        let last = text.rsplit('/').find(|segment| !segment.is_empty()).unwrap_or_default();
        last.contains('*') || is_push("POST", text.as_bytes())
    };
    item.has_method("POST") && item.path.globs().iter().any(may_match)
}

fn is_literal(glob: &Glob) -> bool {
    !glob.to_string().contains('*')
}
