//! One thing that an MCP or GraphQL request does, as rules and records name it.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Format;
use crate::name::escape_whole;

/// Such as `tool:search` or `mutation:addComment`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Call {
    /// What is called.
    pub kind: CallKind,
    /// Its name, its URI or its id.
    pub name: String,
}

/// What can be called. Those that change things come first, so that a record has room for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CallKind {
    /// An MCP tool.
    Tool,
    /// An MCP resource, by its URI.
    Resource,
    /// An MCP prompt.
    Prompt,
    /// Any other method of MCP.
    Method,
    /// A top-level field of a GraphQL mutation.
    Mutation,
    /// A GraphQL document that is sent as a hash or an id.
    Persisted,
    /// A top-level field of a GraphQL subscription.
    Subscription,
    /// A top-level field of a GraphQL query.
    Query,
}

impl Call {
    pub(crate) fn new(kind: CallKind, name: impl Into<String>) -> Self {
        Self { kind, name: name.into() }
    }

    /// Whether its name means nothing to YAML, to a shell or as a glob, and a record has all of it.
    pub fn is_spelled_in_rules(&self) -> bool {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "/-._~%+=:".contains(c);
        (1..MAX_RECORDED_NAME).contains(&self.name.len()) && self.name.chars().all(is_plain)
    }

    /// Each of `calls` once, in printable ASCII and of a bounded size, and whether some part is left out.
    pub fn for_record<'a>(calls: impl IntoIterator<Item = &'a Self>) -> (Vec<Self>, bool) {
        let mut calls = Vec::from_iter(calls);
        calls.sort_by_key(|call| call.kind);
        let (mut kept, mut room, mut is_cut) = (Vec::new(), MAX_RECORDED_BYTES, false);
        for call in calls {
            let name = if call.kind == CallKind::Resource {
                without_values(&call.name)
            } else {
                &call.name
            };
            let name = name.get(..name.floor_char_boundary(MAX_RECORDED_NAME)).unwrap_or_default();
            is_cut |= name.len() < call.name.len();
            let call = Self::new(call.kind, escape_whole(name.as_bytes()));
            if kept.contains(&call) {
                continue;
            }
            let Some(left) = room.checked_sub(call.name.len() + CALL_OVERHEAD) else {
                return (kept, true);
            };
            room = left;
            kept.push(call);
        }
        (kept, is_cut)
    }
}

/// A URI up to its query, its login or its data, which are as little recorded as those of HTTP.
fn without_values(uri: &str) -> &str {
    // A password may hold any of the characters at which a URI's parts end.
    let has_login = |rest: &str| {
        rest.split_once('@')
            .is_some_and(|(before, _)| before.contains(':') || !before.contains('/'))
    };
    let uri = uri.split_once("://").filter(|(_, rest)| has_login(rest)).map_or(uri, |it| it.0);
    uri.split(['?', '#', ',']).next().unwrap_or_default()
}

impl CallKind {
    /// Those of `mcp` entries, and then those of `graphql` entries, in the order of the manual.
    pub(crate) const ALL: [Self; 8] = [
        Self::Tool,
        Self::Resource,
        Self::Prompt,
        Self::Method,
        Self::Query,
        Self::Mutation,
        Self::Subscription,
        Self::Persisted,
    ];

    /// The key of an entry that lists such calls.
    pub fn key(self) -> &'static str {
        match self {
            Self::Tool => "tools",
            Self::Resource => "resources",
            Self::Prompt => "prompts",
            Self::Method => "methods",
            Self::Query => "query",
            Self::Mutation => "mutation",
            Self::Subscription => "subscription",
            Self::Persisted => "persisted",
        }
    }

    /// The protocol that has such calls.
    pub fn format(self) -> Format {
        match self {
            Self::Tool | Self::Resource | Self::Prompt | Self::Method => Format::Mcp,
            Self::Query | Self::Mutation | Self::Subscription | Self::Persisted => Format::Graphql,
        }
    }

    fn word(self) -> &'static str {
        self.key().trim_end_matches('s')
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.kind.word(), self.name)
    }
}

impl FromStr for Call {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let call = text.split_once(':').and_then(|(word, name)| {
            Some(Self::new(CallKind::ALL.into_iter().find(|kind| kind.word() == word)?, name))
        });
        call.ok_or(
            "a call is KIND:NAME, where KIND is tool, resource, prompt, method, query, mutation, \
             subscription or persisted",
        )
    }
}

impl TryFrom<String> for Call {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Call> for String {
    fn from(call: Call) -> Self {
        call.to_string()
    }
}

/// MCP's own limit on the name of a tool is 128.
const MAX_RECORDED_NAME: usize = 256;
/// About fifty calls, with which an ordinary record still fits in a syslog message.
const MAX_RECORDED_BYTES: usize = 1600;
/// The kind and the punctuation of one call in JSON.
const CALL_OVERHEAD: usize = 16;
