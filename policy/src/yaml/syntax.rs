//! The parser's complaints, put in terms of the mistake that was probably made.

use std::ops::Range;

use serde_saphyr::granit_parser::{ErrorKind, ScanError};

use crate::errors::Flaw;

pub(super) fn explain(text: &str, error: &ScanError) -> (Range<usize>, Flaw) {
    let at = text.floor_char_boundary(error.marker().byte_offset().unwrap_or(0));
    let mut start = text[..at].rfind('\n').map_or(0, |newline| newline + 1);
    // Here the parser points at the value before the tab, which it was still reading.
    if matches!(error.kind(), ErrorKind::TabInPlainScalar) {
        let tabbed = |line: &&str| line.trim_start_matches(' ').starts_with('\t');
        let before = text[start..].split_inclusive('\n').take_while(|line| !tabbed(line));
        start += before.map(str::len).sum::<usize>();
    }
    let line = text[start..].lines().next().unwrap_or_default();
    let indent = &line[..line.len() - line.trim_start().len()];
    if indent.contains('\t') {
        let flaw = Flaw::new("a tab is used to indent").help("YAML indents with spaces only");
        return (start..start + indent.len(), flaw);
    }
    let span = word_at(text, at);
    let word = &text[span.clone()];
    let flaw = Flaw::new(format!("invalid YAML: {}", error.info()));
    let flaw = match error.kind() {
        ErrorKind::MissingAnchorOrAliasName if word.starts_with('*') => unquoted_wildcard(word),
        ErrorKind::RecursionLimitExceeded => too_deep(),
        _ if line.trim_start().starts_with("- [") && line.contains("]:") => {
            flaw.help("put quotes round an entry that starts with `[`")
        }
        ErrorKind::MappingValueNotAllowed => {
            flaw.help("check the indentation, and put quotes round text that contains `: `")
        }
        ErrorKind::ExpectedBlockMappingKey
        | ErrorKind::ExpectedBlockSequenceEntry
        | ErrorKind::SimpleKeyExpected => {
            flaw.help("check the indentation, and that no dash or colon is missing")
        }
        _ => flaw,
    };
    (span, flaw)
}

pub(super) fn unquoted_wildcard(word: &str) -> Flaw {
    Flaw::new("YAML reads a leading `*` as an alias").help(format!("write \"{word}\" in quotes"))
}

pub(super) fn too_deep() -> Flaw {
    Flaw::new(format!("the file nests more than {MAX_DEPTH} levels deep"))
}

/// From `at` to the end of the word there.
pub(super) fn word_at(text: &str, at: usize) -> Range<usize> {
    let ends = |c: char| c.is_whitespace() || matches!(c, ',' | ']' | '}');
    at..at + text[at..].split(ends).next().unwrap_or_default().trim_end_matches(':').len()
}

/// A policy needs about six levels; the builder recurses once for each.
pub(super) const MAX_DEPTH: usize = 16;
