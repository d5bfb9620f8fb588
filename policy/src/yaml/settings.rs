//! Settings files, which serde reads.

use std::ops::Range;

use serde::de::DeserializeOwned;
use serde_saphyr::Error;

use super::{Node, Value, decode, read, recover, syntax};
use crate::errors::{Errors, Flaw, Reporter};

/// Reads a map of optional settings, with the decoding, limits and style of errors that policies
/// have. Each key that is wrong is reported.
pub fn from_yaml<T: DeserializeOwned + Default>(name: &str, bytes: &[u8]) -> Result<T, Errors> {
    read(name, &decode(name, bytes)?, |root, report| match &root.value {
        Value::Null => T::default(),
        Value::Map(pairs) => deserialize(pairs, report).unwrap_or_default(),
        Value::Text(_) | Value::List(_) => {
            report.add(root.span.clone(), Flaw::new("expected keys with values"));
            T::default()
        }
    })
}

/// Serde stops at its first error, so the key that has it is blanked and the rest read again.
/// `None` once something has been reported.
fn deserialize<T: DeserializeOwned>(pairs: &[(Node, Node)], report: &mut Reporter) -> Option<T> {
    let mut text = report.text.to_owned();
    let mut parts = parts(pairs, &text);
    for _ in 0..recover::attempts(&text) {
        let error = match serde_saphyr::from_str(&text) {
            Ok(settings) => return Some(settings),
            Err(error) => error,
        };
        let at = error.location().map_or(0, |at| offset(&text, at.line(), at.column()));
        let part = parts.iter().position(|part| part.contains(&at)).map(|at| parts.remove(at));
        // What the tree has already reported is not said again in other words.
        if part.as_ref().map_or(report.is_clean(), |part| !report.has_flaw_in(part)) {
            report.add(syntax::word_at(&text, at), explain(&error));
        }
        let part = part.filter(|part| !parts.is_empty() && !text[part.clone()].contains(" &"))?;
        recover::blank(&mut text, part);
    }
    None
}

/// The text of each key with its value.
fn parts(pairs: &[(Node, Node)], text: &str) -> Vec<Range<usize>> {
    let mut starts: Vec<_> = pairs.iter().map(|(key, _)| key.span.start).collect();
    starts.sort_unstable();
    let last = starts.last().copied().unwrap_or_default();
    let is_braced = text.trim_start().starts_with('{');
    let end = if is_braced { text[last..].rfind('}') } else { text[last..].find("\n---") };
    let ends = starts.iter().skip(1).copied().chain([end.map_or(text.len(), |end| last + end)]);
    starts.iter().zip(ends).map(|(&start, end)| start..end).collect()
}

fn explain(error: &Error) -> Flaw {
    match error.without_snippet() {
        Error::SerdeUnknownField { field, expected, .. } => Flaw::unknown("key", field, expected),
        Error::SerdeUnknownVariant { variant, expected, .. } => {
            Flaw::unknown("value", variant, expected)
        }
        other => {
            let message = other.to_string();
            Flaw::new(message.rsplit_once(" at line ").map_or(&*message, |(what, _)| what))
        }
    }
}

/// The byte at a line and a column, both counted from 1.
fn offset(text: &str, line: u64, column: u64) -> usize {
    let before = |count: u64| usize::try_from(count.saturating_sub(1)).unwrap_or(usize::MAX);
    let start: usize = text.split_inclusive('\n').take(before(line)).map(str::len).sum();
    start + text[start..].chars().take(before(column)).map(char::len_utf8).sum::<usize>()
}
