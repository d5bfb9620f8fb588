//! Going on after an error that stops a parser: the part that holds it is blanked, and the text is
//! read again. What is read so serves only to find more errors.

use std::ops::Range;

/// Replaces a part with spaces, and moves no byte or line.
pub(super) fn blank(text: &mut String, part: Range<usize>) {
    let spaces = text[part.clone()].bytes().map(|byte| if byte == b'\n' { '\n' } else { ' ' });
    text.replace_range(part, &String::from_iter(spaces));
}

/// The lines round `at` that can go without upsetting the others: an entry of a top-level list, or
/// else a top-level key. `None` where their loss would show as errors that are not there.
pub(super) fn part_at(text: &str, at: usize) -> Option<Range<usize>> {
    let (mut start, mut end, mut entry_indent) = (0, 0, None);
    for line in text.split_inclusive('\n') {
        let content = line.trim_start();
        let indent = line.len() - content.len();
        let is_entry = content.strip_prefix('-').is_some_and(|rest| rest.starts_with([' ', '\n']));
        let starts_part = if is_entry {
            indent <= *entry_indent.get_or_insert(indent)
        } else {
            let is_key = indent == 0 && !content.starts_with(['#', ']', '}']);
            entry_indent = entry_indent.filter(|_| !is_key);
            is_key
        };
        if starts_part {
            if end > at {
                break;
            }
            start = end;
        }
        end += line.len();
    }
    let part = &text[start..end];
    let has_anchor = part.contains(" &");
    (!has_anchor && !part.trim().is_empty()).then_some(start..end)
}

/// How often a text of this size may be read, so that a bad file is still refused quickly.
pub(super) fn attempts(text: &str) -> usize {
    (MAX_REREAD_BYTES / text.len().max(1)).clamp(1, MAX_ATTEMPTS)
}

/// More errors than anyone makes by hand in one file.
const MAX_ATTEMPTS: usize = 50;
/// About what a policy of 300,000 rules costs to read once.
const MAX_REREAD_BYTES: usize = 8 << 20;
