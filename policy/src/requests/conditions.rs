//! Conditions on the values in a JSON document: a rule's `json`, or the `arguments` of a tool.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Pointer, ValuePattern};
use crate::body::{JsonRef, Kind, passes_for, sets_key};
use crate::yaml::yaml_string;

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
            (Demand::Not, kind) => {
                !patterns().any(|it| it.catches(kind)) && self.hold_for_items(value, &[])
            }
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
