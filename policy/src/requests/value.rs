//! One value or glob of a condition, and the JSON values that it matches.

use serde::{Deserialize, Serialize};

use super::Wildcard;
use crate::body::Kind;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ValuePattern {
    Bool(bool),
    /// As it was written.
    Number(String),
    Text(Wildcard),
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
    pub(super) fn lists(&self, value: Kind) -> bool {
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
    pub(super) fn catches(&self, value: Kind) -> bool {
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

    pub(super) fn includes(&self, other: &Self) -> bool {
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
