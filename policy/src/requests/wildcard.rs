//! Patterns for names and values in a body, in which `*` matches any run of characters.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::readings::decode;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Wildcard(String);

impl Wildcard {
    pub(crate) fn new(text: &str) -> Self {
        let mut characters = Vec::from_iter(text.chars());
        characters.dedup_by(|a, b| (*a, *b) == ('*', '*'));
        Self(String::from_iter(characters))
    }

    /// Whether, in a list of what is allowed, it matches. `acme/*` must not take in `acme/../other`.
    pub(crate) fn lists(&self, text: &str) -> bool {
        self.is_any()
            || self.0 == text
            || (matches(&self.0, text) && !self.is_literal() && !climbs(text))
    }

    /// Whether, in a list of what is refused, it matches. Servers ignore case, and trim.
    pub(crate) fn catches(&self, text: &str) -> bool {
        if self.is_any() {
            return true;
        }
        let (pattern, text) = (self.0.to_lowercase(), text.trim().to_lowercase());
        matches(&pattern, &text) || text.split_once('\0').is_some_and(|it| matches(&pattern, it.0))
    }

    /// Whether it lists all that `other` does. Where that is hard to tell, the answer is no.
    pub(crate) fn includes(&self, other: &Self) -> bool {
        self.lists(&other.0)
    }

    /// Whether it may match some text that starts so.
    pub(crate) fn may_start_with(&self, start: &str) -> bool {
        let (fixed, _) = self.0.split_once('*').unwrap_or((&self.0, ""));
        fixed.starts_with(start) || (!self.is_literal() && start.starts_with(fixed))
    }

    pub(crate) fn is_any(&self) -> bool {
        self.0 == "*"
    }

    pub(crate) fn is_literal(&self) -> bool {
        !self.0.contains('*')
    }

    /// The pattern with its stars filled in.
    pub(crate) fn sample(&self) -> String {
        self.0.replace('*', "x")
    }
}

impl fmt::Display for Wildcard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

fn matches(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = text.strip_prefix(start).and_then(|text| text.strip_suffix(end));
    let skip = |text, part| str::split_once(text, part).map(|(_, after)| after);
    between.and_then(|text| middle.split('*').try_fold(text, skip)).is_some()
}

/// Whether it has `..` as a segment, for a server that puts it in a path or a URL.
fn climbs(text: &str) -> bool {
    if !text.contains('.') && !text.contains('%') {
        return false;
    }
    let mut decoded = decode(&decode(text.as_bytes()));
    // Parsers of URLs drop these.
    decoded.retain(|byte| !b"\t\r\n".contains(byte));
    decoded.split(|byte| b"/\\;?#".contains(byte)).any(|segment| segment.trim_ascii() == b"..")
}
