//! One entry of `mcp` or `graphql`: a path, and the calls that may be made there.

use serde::{Deserialize, Serialize};

use super::conditions::ValueSource;
use super::{Conditions, HttpEntry, PathPattern, Pointer, Wildcard};
use crate::body::{Call, CallKind, Format, JsonRef};
use crate::yaml::yaml_string;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct CallEntry {
    pub(crate) format: Format,
    /// Its path, with the methods of its protocol.
    pub(crate) head: HttpEntry,
    /// Sorted.
    pub(crate) calls: Vec<CallPattern>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct CallPattern {
    pub(crate) kind: CallKind,
    pub(crate) name: Wildcard,
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub(crate) arguments: Conditions,
}

impl CallEntry {
    pub(crate) fn new(format: Format, path: PathPattern, mut calls: Vec<CallPattern>) -> Self {
        let methods: &[&str] = match format {
            Format::Mcp => &["DELETE", "GET", "OPTIONS", "POST"],
            Format::Graphql | Format::Json => &["GET", "OPTIONS", "POST"],
        };
        let methods = methods.iter().map(|&method| method.into()).collect();
        calls.sort_unstable();
        calls.dedup();
        Self { format, head: HttpEntry { path, methods, json: Conditions::default() }, calls }
    }

    /// How much of `path` leads to its endpoint, if a server may hand the request to that. Frameworks mount
    /// one by its prefix, so that `/graphql/x` reaches it.
    pub(crate) fn reach(&self, path: &[u8]) -> Option<usize> {
        let own = &self.head.path;
        let parent = || own.globs().iter().filter_map(|glob| glob.parent_of(path)).max();
        own.reaches(path).then_some(path.len()).or_else(parent)
    }

    pub(crate) fn spelling(&self) -> String {
        let pattern = |CallPattern { name, arguments, .. }: &CallPattern| {
            let name = yaml_string(&name.to_string());
            if arguments.is_empty() {
                name
            } else {
                format!("{{name: {name}, arguments: {arguments}}}")
            }
        };
        let list = |kind: CallKind| {
            let own = Vec::from_iter(self.calls.iter().filter(|it| it.kind == kind).map(pattern));
            (!own.is_empty()).then(|| format!(", {}: [{}]", kind.key(), own.join(", ")))
        };
        let lists = String::from_iter(CallKind::ALL.into_iter().filter_map(list));
        format!("{{path: \"{}\"{lists}}}", self.head.path)
    }
}

impl CallPattern {
    /// The pattern for this call alone, if a rule can spell it.
    pub(crate) fn exactly(call: &Call) -> Option<Self> {
        let (kind, name, arguments) = (call.kind, Wildcard::new(&call.name), Conditions::default());
        call.is_spelled_in_rules().then_some(Self { kind, name, arguments })
    }

    /// Clients add `__typename` to what they are asked to send, and it runs nothing.
    pub(crate) fn names(&self, call: &Call) -> bool {
        let is_field = call.kind.format() == Format::Graphql && call.kind != CallKind::Persisted;
        self.kind == call.kind
            && (self.name.lists(&call.name) || is_field && call.name == "__typename")
    }

    pub(crate) fn unmet(&self, arguments: Option<JsonRef>) -> Option<&Pointer> {
        self.arguments.unmet(arguments, ValueSource::Arguments)
    }

    /// Whether it allows all that `other` does. Where that is hard to tell, the answer is no.
    pub(crate) fn includes(&self, other: &Self) -> bool {
        self.kind == other.kind
            && self.name.includes(&other.name)
            && self.arguments.include(&other.arguments)
    }

    pub(crate) fn sample(&self) -> Call {
        Call::new(self.kind, self.name.sample())
    }
}
