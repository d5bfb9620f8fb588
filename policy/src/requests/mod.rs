//! The `http`, `git`, `mcp` and `graphql` lists of a rule, and the requests that they are held against.

mod calls;
mod conditions;
mod git;
mod glob;
mod http;
mod listing;
mod pointer;
mod readings;
mod value;
mod wildcard;

use serde::{Deserialize, Serialize};

pub(crate) use self::calls::{CallEntry, CallPattern};
pub(crate) use self::conditions::{Condition, Conditions, Demand, ValueSource};
pub use self::git::is_push;
pub(crate) use self::git::{GitEntry, GitService};
pub(crate) use self::glob::{Escape, Glob};
pub(crate) use self::http::{HttpEntry, PathPattern, method};
pub(crate) use self::listing::Listing;
pub(crate) use self::pointer::Pointer;
pub(crate) use self::readings::Readings;
pub use self::readings::{lenient_path, normal_path};
pub(crate) use self::value::ValuePattern;
pub(crate) use self::wildcard::Wildcard;
use crate::body::{Body, Format};

/// One HTTP request, as far as rules read it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Request<'a> {
    /// The method.
    pub method: &'a str,
    /// The path as it was sent, without the query.
    pub path: &'a str,
    /// What follows the `?`.
    pub query: Option<&'a str>,
    /// The values of its method-override headers.
    pub overrides: &'a [&'a str],
    /// Its body. Without it, a rule that judges bodies refuses the request.
    pub body: Option<&'a Body>,
}

/// The requests that one rule speaks of. The lists are sorted, and some have entries.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Requests {
    pub(crate) http: Vec<HttpEntry>,
    pub(crate) git: Vec<GitEntry>,
    /// The entries of `mcp` and of `graphql`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) calls: Vec<CallEntry>,
}

impl Requests {
    /// Each key with its value in YAML, on one line. A policy's hash takes in this text.
    pub(crate) fn keys(&self) -> impl Iterator<Item = String> + use<> {
        let key = |name: &str, entries: Vec<String>| {
            (!entries.is_empty()).then(|| format!("{name}: [{}]", entries.join(", ")))
        };
        let calls = |format: Format| {
            let own = self.calls.iter().filter(|entry| entry.format == format);
            key(format.key(), own.map(CallEntry::spelling).collect())
        };
        let http = key("http", self.http.iter().map(HttpEntry::spelling).collect());
        let git = key("git", self.git.iter().map(GitEntry::spelling).collect());
        [http, git, calls(Format::Mcp), calls(Format::Graphql)].into_iter().flatten()
    }

    pub(crate) fn judges_bodies(&self) -> bool {
        !self.calls.is_empty() || self.http.iter().any(|entry| !entry.json.is_empty())
    }
}
