//! The requests that are put to the judge, to confirm a gap between two policies.

use std::fmt;

use serde_json::Value;

use crate::body::{Body, Call};
use crate::rule::{Effect, Rule};

/// A rule that may let more requests pass, and some to try.
pub(super) struct Gap<'a> {
    pub(super) rule: &'a Rule,
    /// `Deny` for a rule of the stricter policy that held them back.
    pub(super) effect: Effect,
    pub(super) probes: Vec<Probe>,
}

/// A request to try.
pub(super) struct Probe {
    pub(super) method: String,
    pub(super) path: String,
    pub(super) push: Option<String>,
    pub(super) body: ProbeBody,
}

/// Its calls, and their arguments or else the whole body.
#[derive(Clone, Default)]
pub(super) struct ProbeBody {
    pub(super) calls: Vec<Call>,
    pub(super) json: Option<Value>,
}

impl Probe {
    pub(super) fn new(method: &str, path: String) -> Self {
        Self { method: method.into(), path, push: None, body: ProbeBody::default() }
    }

    pub(super) fn body(&self) -> Body {
        let json = self.body.json.as_ref().map(Value::to_string).unwrap_or_default();
        Body::with_arguments(&self.body.calls, json.as_bytes())
    }
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.method, self.path)?;
        self.push.iter().try_for_each(|name| write!(f, " to {name}"))?;
        self.body.calls.iter().try_for_each(|call| write!(f, " {call}"))?;
        self.body.json.iter().try_for_each(|json| write!(f, " with {json}"))
    }
}

/// These stand for every method. No entry can name the last, so only one for all methods has it.
pub(super) const ANY_METHOD: [&str; 4] = ["DELETE", "POST", "GET", "OTHER"];
