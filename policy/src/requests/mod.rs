//! The `http` and `git` lists of a rule, and the requests that they are held against.

mod git;
mod glob;
mod http;
mod readings;

use serde::{Deserialize, Serialize};

pub use self::git::is_push;
pub(crate) use self::git::{GitEntry, GitService};
pub(crate) use self::glob::{Escape, Glob};
pub(crate) use self::http::{HttpEntry, PathPattern, method};
pub(crate) use self::readings::Readings;
pub use self::readings::{lenient_path, normal_path};

/// The head of one HTTP request, as far as rules read it.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// The method.
    pub method: &'a str,
    /// The path as it was sent, without the query.
    pub path: &'a str,
    /// What follows the `?`.
    pub query: Option<&'a str>,
    /// The values of its method-override headers.
    pub overrides: &'a [&'a str],
}

/// The requests that one rule speaks of. Both lists are sorted, and one has entries.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Requests {
    pub(crate) http: Vec<HttpEntry>,
    pub(crate) git: Vec<GitEntry>,
}

impl Requests {
    /// Each key with its value in YAML, on one line. A policy's hash takes in this text.
    pub(crate) fn keys(&self) -> impl Iterator<Item = String> + use<> {
        let key = |name: &str, entries: Vec<String>| {
            (!entries.is_empty()).then(|| format!("{name}: [{}]", entries.join(", ")))
        };
        let http = key("http", self.http.iter().map(HttpEntry::spelling).collect());
        http.into_iter().chain(key("git", self.git.iter().map(GitEntry::spelling).collect()))
    }
}
