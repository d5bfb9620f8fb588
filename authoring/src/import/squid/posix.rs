//! Squid's regular expressions, which are POSIX's extended ones.

use std::iter::Peekable;
use std::str::Chars;

use super::config::AclValue;
use crate::import::place::{HostSet, Subdomains};

/// The names that a pattern matches, if it only spells out a name or a domain.
pub(super) fn names(value: &AclValue) -> Option<HostSet> {
    let starts =
        |&(start, reach): &(&str, Subdomains)| Some((value.text.strip_prefix(start)?, reach));
    let (rest, reach) = STARTS.iter().find_map(starts)?;
    let labels: Vec<_> = rest.strip_suffix('$')?.split("\\.").collect();
    // Squid lowers the case of a host, so that a capital alone never matches.
    let is_plain = |c: char| {
        matches!(c, 'a'..='z' | '0'..='9' | '-' | '_')
            || value.ignores_case && c.is_ascii_uppercase()
    };
    let is_literal = labels.iter().all(|label| !label.is_empty() && label.chars().all(is_plain));
    HostSet::name(&labels.join("."), reach).filter(|_| is_literal)
}

/// A pattern for `regex_automata` that matches at least what this one does on any system.
pub(super) fn translate(pattern: &str) -> Option<String> {
    let (mut out, mut chars) = (String::new(), pattern.chars().peekable());
    if !pattern.is_ascii() || pattern.contains("(?") {
        return None;
    }
    while let Some(c) = chars.next() {
        match c {
            '[' => out += &bracket(&mut chars)?,
            '\\' => match chars.next()? {
                // The GNU library reads `\d` as the letter, and others as a digit.
                'd' => out += "[0-9d]",
                class @ ('w' | 'W' | 's' | 'S' | 'b' | 'B') => out.extend(['\\', class]),
                '<' | '>' => out += "\\b",
                '`' | '\'' => return None,
                c if c.is_ascii_punctuation() => out += &literal(c),
                _ => return None,
            },
            // After another repetition it makes that one optional, where Perl's makes it lazy.
            '?' if out.ends_with(['*', '+', '?', '}']) => out += "{0,1}",
            c => out.push(c),
        }
    }
    Some(out)
}

/// The rest of a bracket expression, in which a backslash is an ordinary character.
fn bracket(chars: &mut Peekable<Chars>) -> Option<String> {
    let negated = chars.next_if_eq(&'^').is_some();
    let mut members = String::new();
    loop {
        match chars.next()? {
            ']' if !members.is_empty() => break,
            '[' if chars.next_if_eq(&':').is_some() => {
                let class: String = chars.by_ref().take_while(|&c| c != ']').collect();
                members += &format!("[:{}:]", CLASSES.iter().find(|it| class == format!("{it}:"))?);
            }
            '[' if matches!(chars.peek(), Some('.' | '=')) => return None,
            '-' if !members.is_empty() && chars.peek() != Some(&']') => {
                members += &format!("-{}", literal(chars.next()?));
            }
            c => members += &literal(c),
        }
    }
    Some(format!("[{}{members}]", if negated { "^" } else { "" }))
}

fn literal(c: char) -> String {
    format!("\\x{:02x}", u32::from(c))
}

/// The ways to begin a pattern for a domain. A longer one comes before its own beginning.
const STARTS: [(&str, Subdomains); 9] = [
    ("(^|\\.)", Subdomains::ItselfAndBelow),
    ("(\\.|^)", Subdomains::ItselfAndBelow),
    ("^(.*\\.)?", Subdomains::ItselfAndBelow),
    ("^(.+\\.)?", Subdomains::ItselfAndBelow),
    ("^.*\\.", Subdomains::Below),
    ("^.+\\.", Subdomains::Below),
    (".*\\.", Subdomains::Below),
    ("\\.", Subdomains::Below),
    ("^", Subdomains::Itself),
];
const CLASSES: [&str; 8] =
    ["alnum", "alpha", "digit", "lower", "punct", "space", "upper", "xdigit"];
