//! Conditions on the values in a JSON document: a rule's `json`, or the `arguments` of a tool.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Wildcard;
use crate::body::{JsonRef, Kind, passes_for, sets_key};
use crate::errors::Flaw;
use crate::write::yaml_string;

/// All must hold. They are sorted.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Conditions(pub(crate) Vec<Condition>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Condition {
    pub(crate) pointer: Pointer,
    pub(crate) demand: Demand,
    /// Sorted.
    pub(crate) values: Vec<ValuePattern>,
}

/// A JSON pointer, as its unescaped tokens. The token `*` stands for every item, and `**` for any depth.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Pointer(pub(crate) Vec<String>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Demand {
    /// A value must be there, and match.
    Is,
    /// Any value there must match.
    Only,
    /// No value there may match.
    Not,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ValuePattern {
    Bool(bool),
    /// As it was written.
    Number(String),
    Text(Wildcard),
}

/// Where the values come from.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ValueSource {
    Body,
    /// MCP servers parse an argument that is a string of JSON, since models send those.
    Arguments,
}

impl Conditions {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The pointer of the first condition that `root` does not meet.
    pub(crate) fn unmet(&self, root: Option<JsonRef>, source: ValueSource) -> Option<&Pointer> {
        let holds = |condition: &Condition| match root {
            Some(root) => root.remember(condition, || {
                Walk { condition, source, steps: MAX_STEPS }.holds(root, &condition.pointer.0)
            }),
            None => condition.demand != Demand::Is,
        };
        self.0.iter().find(|it| !holds(it)).map(|it| &it.pointer)
    }

    /// The first pointer that a parameter of the URL could set.
    pub(crate) fn set_by(&self, query: &str) -> Option<&Pointer> {
        let mut pointers = self.0.iter().map(|it| &it.pointer);
        pointers.find(|pointer| pointer.0.first().is_some_and(|key| sets_key(query, key)))
    }

    /// Whether whatever meets `narrow` meets these too. Where that is hard to tell, the answer is no.
    pub(crate) fn include(&self, narrow: &Self) -> bool {
        self.0.iter().all(|wide| narrow.0.iter().any(|it| wide.includes(it)))
    }
}

impl Condition {
    fn includes(&self, narrow: &Self) -> bool {
        let within = |some: &Self, all: &Self| {
            some.values.iter().all(|value| all.values.iter().any(|it| it.includes(value)))
        };
        self.pointer == narrow.pointer
            && match (self.demand, narrow.demand) {
                (Demand::Is | Demand::Only, Demand::Is) | (Demand::Only, Demand::Only) => {
                    within(narrow, self)
                }
                (Demand::Not, Demand::Not) => within(self, narrow),
                (Demand::Not, Demand::Is | Demand::Only) => narrow.values.iter().all(|value| {
                    let ValuePattern::Text(text) = value else { return false };
                    let is_caught = |it: &ValuePattern| it.catches(Kind::Text(&text.sample()));
                    text.is_literal() && !self.values.iter().any(is_caught)
                }),
                (Demand::Is, Demand::Only | Demand::Not) | (Demand::Only, Demand::Not) => false,
            }
    }
}

/// Follows one condition's pointer to every place that a server might take it to mean.
struct Walk<'a> {
    condition: &'a Condition,
    source: ValueSource,
    /// Once these are spent, the condition fails.
    steps: usize,
}

impl Walk<'_> {
    fn holds(&mut self, value: JsonRef, tokens: &[String]) -> bool {
        let may_be_absent = self.condition.demand != Demand::Is;
        if !self.step() {
            return false;
        }
        let Some((token, rest)) = tokens.split_first() else { return self.accepts(value) };
        match value.kind() {
            Kind::Unknown(meets) => meets,
            _ if token == "**" => {
                (matches!(value.kind(), Kind::Array) || self.holds(value, rest))
                    && value.items().all(|item| self.holds(item, tokens))
            }
            Kind::Array if let Ok(index) = token.parse::<usize>() => {
                value.items().nth(index).map_or(may_be_absent, |item| self.holds(item, rest))
            }
            // A list in the place of an object is a batch of them.
            Kind::Array => self.hold_for_items(value, if token == "*" { rest } else { tokens }),
            // Some servers take an object in the place of a list for its only item.
            Kind::Object if token == "*" => {
                self.hold_for_items(value, rest)
                    && (!may_be_absent || rest.is_empty() || self.holds(value, rest))
            }
            Kind::Object => {
                let mut is_present = false;
                let all_hold = value.members().all(|(key, member)| {
                    is_present |= key == token;
                    self.step() && (!passes_for(key, token) || self.holds(member, rest))
                });
                all_hold && (is_present || may_be_absent)
            }
            Kind::Text(text) if self.is_nested(text, &['{', '[']) => false,
            _ if token == "*" && rest.is_empty() => may_be_absent && self.accepts(value),
            Kind::Null | Kind::Bool(_) | Kind::Number(_) | Kind::Text(_) => may_be_absent,
        }
    }

    fn hold_for_items(&mut self, container: JsonRef, tokens: &[String]) -> bool {
        (self.condition.demand != Demand::Is || container.items().next().is_some())
            && container.items().all(|item| self.holds(item, tokens))
    }

    /// Judges a value at the end of the pointer.
    fn accepts(&mut self, value: JsonRef) -> bool {
        let patterns = || self.condition.values.iter();
        match (self.condition.demand, value.kind()) {
            (_, Kind::Unknown(meets)) => meets,
            (demand, Kind::Null) => demand != Demand::Is,
            (Demand::Is | Demand::Only, kind) if patterns().any(|it| it.lists(kind)) => true,
            (Demand::Only | Demand::Not, Kind::Array) => self.hold_for_items(value, &[]),
            (Demand::Is | Demand::Only, _) => false,
            (Demand::Not, Kind::Text(text))
                if text
                    .trim_start()
                    .strip_prefix('[')
                    .is_some_and(|it| self.is_nested(it, &['"'])) =>
            {
                false
            }
            (Demand::Not, kind) => !patterns().any(|it| it.catches(kind)),
        }
    }

    fn is_nested(&self, text: &str, starts: &[char]) -> bool {
        self.source == ValueSource::Arguments && text.trim_start().starts_with(starts)
    }

    fn step(&mut self) -> bool {
        self.steps = self.steps.saturating_sub(1);
        self.steps > 0
    }
}

impl ValuePattern {
    /// `is_plain` says that it was written without quotes.
    pub(crate) fn new(text: &str, is_plain: bool) -> Self {
        match text {
            "true" | "True" | "TRUE" if is_plain => Self::Bool(true),
            "false" | "False" | "FALSE" if is_plain => Self::Bool(false),
            _ if is_plain && text.parse::<serde_json::Number>().is_ok() => {
                Self::Number(text.into())
            }
            _ => Self::Text(Wildcard::new(text)),
        }
    }

    /// Whether it matches exactly. The string `"false"` is true to many servers.
    fn lists(&self, value: Kind) -> bool {
        match (self, value) {
            (Self::Bool(own), Kind::Bool(value)) => *own == value,
            (Self::Number(own), Kind::Text(value)) => own == value,
            (Self::Number(own), Kind::Number(value)) => match (own.parse(), value.as_i128()) {
                (Ok::<i128, _>(own), Some(value)) => own == value,
                _ => own.parse().ok() == value.as_f64(),
            },
            (Self::Text(own), Kind::Text(value)) => own.lists(value),
            (Self::Text(own), _) => own.is_any(),
            (Self::Bool(_) | Self::Number(_), _) => false,
        }
    }

    /// Whether it matches for a server that converts between types.
    fn catches(&self, value: Kind) -> bool {
        match (self, value) {
            (Self::Bool(own), value) => !matches!(value, Kind::Bool(other) if other != *own),
            (Self::Number(own), Kind::Number(value)) => own.parse().ok() == value.as_f64(),
            (Self::Number(own), Kind::Text(value)) => own.parse::<f64>() == value.trim().parse(),
            (Self::Number(_), _) => false,
            (Self::Text(own), Kind::Text(value)) => own.catches(value),
            (Self::Text(own), Kind::Number(value)) => own.catches(&value.to_string()),
            (Self::Text(own), Kind::Bool(value)) => own.catches(&value.to_string()),
            (Self::Text(own), _) => own.is_any(),
        }
    }

    fn includes(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Text(own), Self::Text(other)) => own.includes(other),
            (Self::Text(own), _) => own.is_any(),
            _ => self == other,
        }
    }

    /// One value that it matches.
    pub(crate) fn sample(&self) -> serde_json::Value {
        match self {
            Self::Bool(value) => (*value).into(),
            Self::Number(text) => text.parse().unwrap_or_default(),
            Self::Text(pattern) => pattern.sample().into(),
        }
    }
}

impl TryFrom<String> for Pointer {
    type Error = Flaw;

    fn try_from(text: String) -> Result<Self, Flaw> {
        let Some(tokens) = text.strip_prefix('/') else {
            let guess = text.trim_start_matches(['$', '.']).replace("[*]", "/*").replace('.', "/");
            return Err(Flaw::new(format!("`{text}` is not a JSON pointer"))
                .help(format!("start it with a slash, as in /{guess}")));
        };
        let unescape = |token: &str| {
            // In a `not`, a pointer that leads nowhere would refuse nothing.
            if token.is_empty()
                || (!["*", "**"].contains(&token) && token.contains(['*', '[', ']']))
            {
                return Err(Flaw::new(format!(
                    "`{text}` has an empty step, a `[` or part of a `*`"
                ))
                .help("each step is one key, or * for every item, as in /tools/*/type"));
            }
            if !token.split('~').skip(1).all(|rest| rest.starts_with(['0', '1'])) {
                return Err(Flaw::new("in a JSON pointer, `~` is written ~0, and `/` is ~1"));
            }
            Ok(token.replace("~1", "/").replace("~0", "~"))
        };
        let tokens: Vec<_> = tokens.split('/').map(unescape).collect::<Result<_, _>>()?;
        let mut deep = tokens.iter().skip_while(|token| *token != "**").skip(1).peekable();
        let is_key = |token: &&String| !token.contains('*') && token.parse::<usize>().is_err();
        if text.contains("**") && (!deep.peek().is_some_and(is_key) || deep.any(|it| it == "**")) {
            return Err(Flaw::new("a pointer can have one `**`, and a key must follow it"));
        }
        Ok(Self(tokens))
    }
}

impl From<Pointer> for String {
    fn from(pointer: Pointer) -> Self {
        pointer.to_string()
    }
}

impl fmt::Display for Pointer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|it| write!(f, "/{}", it.replace('~', "~0").replace('/', "~1")))
    }
}

/// In YAML, on one line.
impl fmt::Display for Conditions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = |value: &ValuePattern| match value {
            ValuePattern::Bool(value) => value.to_string(),
            ValuePattern::Number(text) => text.clone(),
            ValuePattern::Text(pattern) => yaml_string(&pattern.to_string()),
        };
        let condition = |Condition { pointer, demand, values }: &Condition| {
            let (key, values) = (yaml_string(&pointer.to_string()), values.iter().map(value));
            let values = Vec::from_iter(values).join(", ");
            match demand {
                Demand::Is => format!("{key}: [{values}]"),
                Demand::Only => format!("{key}: {{only: [{values}]}}"),
                Demand::Not => format!("{key}: {{not: [{values}]}}"),
            }
        };
        write!(f, "{{{}}}", Vec::from_iter(self.0.iter().map(condition)).join(", "))
    }
}

/// The values and keys that one condition may look at. It is several for each of the largest body's.
const MAX_STEPS: usize = 8 << 20;
