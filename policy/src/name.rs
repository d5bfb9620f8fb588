//! Hostnames: one spelling for each, whether it came from a person, DNS, TLS or HTTP.
#![warn(clippy::indexing_slicing)]

use std::borrow::Cow;
use std::fmt::{self, Write};
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// Lowercase ASCII with no trailing dot, and never something a resolver might read as an address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Hostname(Arc<str>);

/// Why some text is not a hostname.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidHostname {
    /// There is no name at all.
    #[error("the name is empty")]
    Empty,
    /// The whole is longer than DNS allows.
    #[error("the name is longer than {MAX_NAME} characters")]
    TooLong,
    /// Two dots meet, or one comes first.
    #[error("the name has an empty label")]
    EmptyLabel,
    /// A label is longer than DNS allows.
    #[error("a label is longer than {MAX_LABEL} characters")]
    LongLabel,
    /// A byte is not a letter, a digit, a hyphen or an underscore.
    #[error("a name cannot contain `{}`", escape(&[*.0]))]
    Character(u8),
    /// The last label is a number, in decimal, octal or hexadecimal.
    #[error("the name ends in a number, so it could be read as an address")]
    Address,
    /// IDNA has no ASCII form for it.
    #[error("the name is not a valid international domain name")]
    Unicode,
}

impl Hostname {
    /// Reads an SNI or a Host without its port. Only case and one trailing dot are normalised.
    pub fn from_wire(bytes: &[u8]) -> Result<Self, InvalidHostname> {
        let bytes = bytes.strip_suffix(b".").unwrap_or(bytes);
        if bytes.is_empty() {
            return Err(InvalidHostname::Empty);
        }
        Self::from_labels(bytes.split(|&byte| byte == b'.'))
    }

    /// Reads the labels of a DNS question, without the root.
    pub fn from_labels<'a>(
        labels: impl Iterator<Item = &'a [u8]>,
    ) -> Result<Self, InvalidHostname> {
        join(labels, is_name_byte).map(Self)
    }

    /// The normal spelling.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The spelling that a rule reads as this name.
    pub fn in_rule(&self) -> String {
        unmistakable(self.to_string())
    }
}

impl FromStr for Hostname {
    type Err = InvalidHostname;

    /// Reads a name as a person types it, Unicode included.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::from_wire(to_ascii(text)?.as_bytes())
    }
}

impl TryFrom<String> for Hostname {
    type Error = InvalidHostname;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl fmt::Display for Hostname {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// Makes bytes from a sandbox fit for a log or a terminal.
///
/// Printable ASCII is kept; the rest, and the backslash, become `\xNN`. Past 256 bytes of input
/// the text ends in `...`.
pub fn escape(bytes: &[u8]) -> String {
    match bytes.split_at_checked(MAX_ESCAPED) {
        Some((start, [_, ..])) => escape_whole(start) + "...",
        Some(_) | None => escape_whole(bytes),
    }
}

/// Like [`escape`], for text whose length is bounded already.
pub fn escape_whole(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for &byte in bytes {
        if matches!(byte, b' '..=b'~') && byte != b'\\' {
            text.push(char::from(byte));
        } else {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}

/// Checks labels made of `legal` bytes, and joins them in lowercase.
pub(crate) fn join<'a>(
    labels: impl Iterator<Item = &'a [u8]>,
    legal: impl Fn(u8) -> bool,
) -> Result<Arc<str>, InvalidHostname> {
    let mut name = smallvec::SmallVec::<[u8; 256]>::new();
    let mut last = None;
    for label in labels {
        if label.is_empty() {
            return Err(InvalidHostname::EmptyLabel);
        }
        if let Some(&byte) = label.iter().find(|&&byte| !legal(byte)) {
            return Err(InvalidHostname::Character(byte));
        }
        if label.len() > MAX_LABEL {
            return Err(InvalidHostname::LongLabel);
        }
        if last.replace(label).is_some() {
            name.push(b'.');
        }
        if name.len() + label.len() > MAX_NAME {
            return Err(InvalidHostname::TooLong);
        }
        name.extend_from_slice(label);
    }
    if is_number(last.ok_or(InvalidHostname::Empty)?) {
        return Err(InvalidHostname::Address);
    }
    name.make_ascii_lowercase();
    Ok(String::from_utf8_lossy(&name).into())
}

pub(crate) fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_'
}

/// The IDNA form. ASCII is left alone, so that people can name whatever the wire can.
pub(crate) fn to_ascii(text: &str) -> Result<Cow<'_, str>, InvalidHostname> {
    if text.is_ascii() {
        return Ok(Cow::Borrowed(text));
    }
    idna::domain_to_ascii_cow(text.as_bytes(), idna::AsciiDenyList::EMPTY)
        .map_err(|_| InvalidHostname::Unicode)
}

/// The test of URL parsers, which covers every form that `inet_aton` takes.
fn is_number(label: &[u8]) -> bool {
    match label {
        [b'0', b'x' | b'X', digits @ ..] => digits.iter().all(u8::is_ascii_hexdigit),
        digits => digits.iter().all(u8::is_ascii_digit),
    }
}

const MAX_NAME: usize = 253;
const MAX_LABEL: usize = 63;
/// Holds any real name whole, and keeps a record short whatever a sandbox sends.
const MAX_ESCAPED: usize = 256;

/// Adds the trailing dot to a name that would be taken for a mistake or a preset without it.
pub(crate) fn unmistakable(mut name: String) -> String {
    if name.starts_with('-') || name == "preset" || NOT_NAMES.contains(&name.as_str()) {
        name.push('.');
    }
    name
}

/// Words that people write for "every name" or "no name".
pub(crate) const NOT_NAMES: &[&str] = &["all", "any", "none", "true", "false", "yes", "no"];
