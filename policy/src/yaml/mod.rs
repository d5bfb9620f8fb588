//! YAML as people save it. No other module knows which parser reads it.

mod quote;
mod recover;
mod settings;
mod syntax;
mod tree;

use std::borrow::Cow;

pub use self::quote::yaml_string;
pub use self::settings::from_yaml;
use self::tree::ParseError;
pub(crate) use self::tree::{Node, Value, parse};
use crate::errors::{Errors, Flaw, Reporter};

/// The largest file that is read; it holds about a million short rules.
pub const MAX_FILE_BYTES: usize = 32 << 20;

/// Parses a file and has `interpret` read its tree. After an error in the syntax, that is the tree
/// of the rest of the file, so that its errors are shown too.
pub(crate) fn read<T>(
    name: &str,
    text: &str,
    interpret: impl FnOnce(&Node, &mut Reporter) -> T,
) -> Result<T, Errors> {
    let (mut rest, mut stops) = (Cow::Borrowed(text), Vec::new());
    loop {
        let mut report = Reporter::new(name, &rest);
        let parsed = tree::try_parse(&mut report);
        if let Err(ParseError::Syntax(span, flaw)) = &parsed
            && stops.len() + 1 < recover::attempts(text)
            && let Some(part) = recover::part_at(&rest, span.start)
        {
            stops.push((span.clone(), flaw.clone()));
            recover::blank(rest.to_mut(), part);
            continue;
        }
        stops.into_iter().for_each(|(span, flaw)| report.add(span, flaw));
        return match parsed {
            Ok(root) => {
                let value = interpret(&root, &mut report);
                report.against(name, text).finish(value)
            }
            Err(ParseError::Syntax(span, flaw) | ParseError::Final(span, flaw)) => {
                Err(report.against(name, text).fail(span, flaw))
            }
        };
    }
}

/// The text of a YAML file. U+FFFD is harmless in a comment and refused in a value.
pub(crate) fn decode(name: &str, bytes: &[u8]) -> Result<String, Errors> {
    if bytes.len() > MAX_FILE_BYTES {
        return Err(Reporter::new(name, "").fail(0..0, too_large()));
    }
    let text = outgate_common::text::decode(bytes).replace("\r\n", "\n").replace('\r', "\n");
    if let Some(at) = text.find('\0') {
        let flaw = Flaw::new(
            "the file has NUL bytes; save it as UTF-8, or as UTF-16 with a byte order mark",
        );
        return Err(Reporter::new(name, &text).fail(at..at + 1, flaw));
    }
    Ok(undo_pasting(text))
}

/// Removes what copying from a web page adds, and moves no line or column: a Markdown fence round
/// the whole text, and no-break spaces where YAML needs plain ones.
fn undo_pasting(mut text: String) -> String {
    if let Some(fenced) =
        text.trim().strip_prefix("```").and_then(|rest| rest.strip_suffix("\n```"))
        && let Some((_language, body)) = fenced.split_once('\n')
    {
        let before = text.len() - text.trim_start().len();
        text = format!("{}\n{body}\n", &text[..before]);
    }
    if !text.contains('\u{a0}') {
        return text;
    }
    let replace = |previous: &mut char, c| {
        let separates = c == '\u{a0}' && matches!(previous, '\n' | ' ' | ':' | '-' | ',');
        *previous = if separates { ' ' } else { c };
        Some(*previous)
    };
    text.chars().scan('\n', replace).collect()
}

/// Whether there is nothing but comments, white space and document markers.
pub(crate) fn is_blank(text: &str) -> bool {
    let mut contents = text.lines().map(|line| line.split('#').next().unwrap_or_default().trim());
    contents.all(|content| matches!(content, "" | "---" | "..."))
}

fn too_large() -> Flaw {
    Flaw::new(format!("the file is larger than {} MiB", MAX_FILE_BYTES >> 20))
}
