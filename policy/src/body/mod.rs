//! The body of a request, read as `json`, `mcp` and `graphql` rules see it.

#![warn(clippy::indexing_slicing)]

mod call;
mod document;
mod graphql;
mod json;
mod mcp;
mod message;

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::call::{Call, CallKind};
use self::document::Documents;
pub(crate) use self::json::{Json, JsonRef, Kind, passes_for};
pub(crate) use self::mcp::has_own_key;
pub use self::mcp::{McpEnvelope, needs_no_rule};
pub use self::message::Message;
pub(crate) use self::message::sets_key;

/// A way of reading a body, and the key of the rules that judge it so.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// The `json` of an `http` entry.
    Json,
    /// An `mcp` entry.
    Mcp,
    /// A `graphql` entry.
    Graphql,
}

/// What rules can know of a body.
#[derive(Debug)]
pub struct Body {
    json: Result<Json, Unreadable>,
    /// Each of these is absent unless the body was read in that format.
    mcp: Option<Result<Vec<CallSite>, Unreadable>>,
    graphql: Option<Result<Vec<CallSite>, Unreadable>>,
    envelope: Option<McpEnvelope>,
}

/// A call, and the index of its arguments in the body's JSON.
type CallSite = (Call, Option<usize>);

/// Why a body cannot be judged. It is a clause that quotes nothing of the body.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unreadable(Cow<'static, str>);

impl Body {
    /// Up to this size, reading and judging any body takes a few milliseconds at most.
    pub const QUICK_BYTES: usize = 32 << 10;

    /// Reads `message` in these formats. What cannot be read is refused when it is judged.
    pub fn read(message: &Message, formats: &[Format]) -> Self {
        let checked = message.check_type();
        let json = checked.clone().and_then(|()| Json::read(message.bytes));
        let (mcp, graphql) = (formats.contains(&Format::Mcp), formats.contains(&Format::Graphql));
        let read = || json.as_ref().map_err(Unreadable::clone);
        Self {
            envelope: mcp.then(|| match &json {
                Ok(json) => json.root().map(McpEnvelope::of).unwrap_or_default(),
                Err(_) => McpEnvelope::of_unreadable(message.bytes),
            }),
            mcp: mcp.then(|| mcp::calls(message, read()?).and_then(within_limit)),
            graphql: graphql.then(|| {
                checked.and_then(|()| graphql::calls(message, read())).and_then(within_limit)
            }),
            json,
        }
    }

    /// Reads a body that no rule judges, if it is MCP or GraphQL, so that its record can name its calls.
    pub fn recognize(message: &Message) -> Option<Self> {
        let mut body = Self::read(message, &[Format::Mcp, Format::Graphql]);
        let is_of_mcp = |(call, _): &CallSite| call.kind != CallKind::Method || needs_no_rule(call);
        // Any API may take an `id`, but only a persisted query has this key.
        let has_hash = || {
            let texts = [str::from_utf8(message.bytes).ok(), message.query];
            texts.into_iter().flatten().any(|text| text.contains("sha256Hash"))
        };
        let is_of_graphql = |(call, _): &CallSite| call.kind != CallKind::Persisted || has_hash();
        body.mcp.take_if(|it| !it.as_ref().is_ok_and(|calls| calls.iter().all(is_of_mcp)));
        body.graphql.take_if(|it| !it.as_ref().is_ok_and(|calls| calls.iter().any(is_of_graphql)));
        let has_calls = body.calls().next().is_some();
        has_calls.then_some(body)
    }

    /// A body that every rule refuses.
    pub fn unreadable(why: Unreadable) -> Self {
        Self {
            mcp: Some(Err(why.clone())),
            graphql: Some(Err(why.clone())),
            json: Err(why),
            envelope: None,
        }
    }

    /// A body that makes these calls, and whose values are supposed to meet every condition, or none.
    pub fn supposed(calls: &[Call], meets_conditions: bool) -> Self {
        Self::of_calls(calls, Json::unknown(meets_conditions))
    }

    /// A body that makes these calls. `json` is the arguments of each, and the body itself.
    pub fn with_arguments(calls: &[Call], json: &[u8]) -> Self {
        Json::read(json).map_or_else(Self::unreadable, |json| Self::of_calls(calls, json))
    }

    /// Every call that it was found to make.
    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.mcp.iter().chain(&self.graphql).flatten().flatten().map(|(call, _)| call)
    }

    /// What a response in the server's place must answer, if it was read as MCP.
    pub fn mcp_envelope(&self) -> Option<McpEnvelope> {
        self.envelope.clone()
    }

    /// The memory that it holds.
    pub fn size(&self) -> usize {
        let names = self.calls().map(|call| call.name.len() + size_of::<CallSite>());
        self.json.as_ref().map_or(0, Json::size) + names.sum::<usize>()
    }

    /// About the most memory that reading so many bytes in these formats takes.
    pub fn most_size(bytes: usize, formats: &[Format]) -> usize {
        let documents = formats.contains(&Format::Graphql).then(|| Documents::most_size(bytes));
        Json::most_size(bytes) + documents.unwrap_or(0)
    }

    /// Frees the long strings of a body that has been sent. They meet any later condition.
    pub fn forget_long_strings(&mut self) {
        self.json.iter_mut().for_each(Json::forget_long_strings);
    }

    /// The whole document, unless the body is empty.
    pub(crate) fn json(&self) -> Result<Option<JsonRef<'_>>, Unreadable> {
        self.json.as_ref().map(Json::root).map_err(Unreadable::clone)
    }

    /// Its calls in one format, each with its arguments.
    pub(crate) fn calls_in(
        &self,
        format: Format,
    ) -> Result<impl Iterator<Item = (&Call, Option<JsonRef<'_>>)>, Unreadable> {
        let calls = if format == Format::Mcp { &self.mcp } else { &self.graphql };
        let calls =
            calls.as_ref().ok_or(Unreadable::UNREAD)?.as_ref().map_err(Unreadable::clone)?;
        let arguments = |index: Option<usize>| self.json.as_ref().ok()?.at(index?);
        Ok(calls.iter().map(move |(call, index)| (call, arguments(*index))))
    }

    fn of_calls(calls: &[Call], json: Json) -> Self {
        let of = |format| {
            let own = calls.iter().filter(|call| call.kind.format() == format);
            let own = Vec::from_iter(own.map(|call| (call.clone(), Some(0))));
            // MCP has requests without a call, such as the one for its stream.
            match own.is_empty() && (format == Format::Graphql || !calls.is_empty()) {
                true => Err("it makes no call of that protocol".into()),
                false => Ok(own),
            }
        };
        Self {
            mcp: Some(of(Format::Mcp)),
            graphql: Some(of(Format::Graphql)),
            json: Ok(json),
            envelope: None,
        }
    }
}

fn within_limit(calls: Vec<CallSite>) -> Result<Vec<CallSite>, Unreadable> {
    let bytes: usize = calls.iter().map(|(call, _)| call.name.len()).sum();
    if bytes > MAX_NAME_BYTES {
        Err("the names of its calls are too long".into())
    } else {
        Ok(calls)
    }
}

impl Unreadable {
    pub(crate) const UNREAD: Self = Self(Cow::Borrowed("it has not been read"));
}

impl From<&'static str> for Unreadable {
    fn from(why: &'static str) -> Self {
        Self(why.into())
    }
}

impl From<String> for Unreadable {
    fn from(why: String) -> Self {
        Self(why.into())
    }
}

impl fmt::Display for Unreadable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Format {
    pub(crate) const ALL: [Self; 3] = [Self::Json, Self::Mcp, Self::Graphql];

    /// Its key in a policy.
    pub fn key(self) -> &'static str {
        match self {
            Self::Json => "json",
            Self::Mcp => "mcp",
            Self::Graphql => "graphql",
        }
    }
}

/// Of all the calls in one request, since each name is matched with each pattern.
const MAX_NAME_BYTES: usize = 32 << 10;
