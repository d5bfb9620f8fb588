//! Name patterns, and the spellings that are refused because tools disagree about them.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::errors::Flaw;
use crate::name::{self, Hostname, InvalidHostname};

/// A pattern on its own, spelled and matched as in a policy.
#[derive(Clone, Debug)]
pub struct NamePattern(pub(crate) Pattern);

impl NamePattern {
    /// Whether it covers this name, which must be in lower case and have no trailing dot.
    pub fn matches(&self, name: &str) -> bool {
        labels_before(&self.0, name).is_some_and(|extra| match self.0.reach {
            Reach::Itself => extra == 0,
            Reach::Below => extra > 0,
            Reach::ItselfAndBelow => true,
        })
    }
}

impl FromStr for NamePattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(Self).map_err(|flaw| flaw.to_string())
    }
}

/// A set of names: `base`, whose labels may hold `*`, and what may stand in front of it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Pattern {
    /// Empty for the pattern `*`.
    pub(crate) base: Arc<str>,
    pub(crate) reach: Reach,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    /// `example.com`
    Itself,
    /// `*.example.com`
    Below,
    /// `.example.com`
    ItselfAndBelow,
}

impl Pattern {
    /// The one name that the pattern spells out in full, if it matches any such.
    pub(crate) fn exact(&self) -> Option<Hostname> {
        let spelled_out = self.reach != Reach::Below;
        spelled_out.then(|| Hostname::from_wire(self.base.as_bytes()).ok()).flatten()
    }
}

impl FromStr for Pattern {
    type Err = Flaw;

    fn from_str(text: &str) -> Result<Self, Flaw> {
        if text == "*" {
            return Ok(Self { base: "".into(), reach: Reach::Below });
        }
        refuse_foreign_wildcards(text)?;
        let (reach, base) = match (text.strip_prefix("*."), text.strip_prefix('.')) {
            (Some(base), _) => (Reach::Below, base),
            (None, Some(base)) => (Reach::ItselfAndBelow, base),
            (None, None) => (Reach::Itself, text),
        };
        let invalid = |error: InvalidHostname| Flaw::new(error.to_string());
        let ascii = name::to_ascii(base).map_err(invalid)?;
        // IDNA turns look-alikes into `*`, and hides a real one inside Punycode.
        if !base.is_ascii()
            && (ascii.matches('*').count() != base.matches('*').count()
                || ascii.split('.').any(|label| label.starts_with("xn--") && label.contains('*')))
        {
            return Err(Flaw::new("a wildcard must be a plain `*` in a label of ASCII characters"));
        }
        let ascii = ascii.strip_suffix('.').unwrap_or(&ascii);
        if ascii.is_empty() {
            return Err(invalid(InvalidHostname::Empty));
        }
        let labels = ascii.split('.').map(str::as_bytes);
        let base = name::join(labels, |byte| byte == b'*' || name::is_name_byte(byte));
        let pattern = Self { base: base.map_err(invalid)?, reach };
        if reach == Reach::Itself && pattern.base.split('.').next() == Some("*") {
            return Err(Flaw::new("a wildcard must be followed by a plain dot"));
        }
        // IDNA drops invisible characters, which may have hidden a refused spelling.
        if !text.is_ascii() {
            refuse_foreign_wildcards(&pattern.to_string())?;
        }
        Ok(pattern)
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.reach {
            Reach::Itself => "",
            Reach::Below if self.base.is_empty() => "*",
            Reach::Below => "*.",
            Reach::ItselfAndBelow => ".",
        })?;
        f.write_str(&self.base)
    }
}

impl TryFrom<String> for Pattern {
    type Error = Flaw;

    fn try_from(text: String) -> Result<Self, Flaw> {
        text.parse()
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.to_string()
    }
}

/// How many labels `name` has in front of the pattern's base, if it ends in it. A `*` in `name` is
/// matched only by a `*` of the base, so `name` may itself be a base.
pub(crate) fn labels_before(pattern: &Pattern, name: &str) -> Option<usize> {
    let mut labels = name.rsplit_terminator('.');
    let ends = |glob| labels.next().is_some_and(|label| glob_matches(glob, label));
    pattern.base.rsplit_terminator('.').all(ends).then(|| labels.count())
}

/// Whether one label matches a glob, in which each `*` stands for any run of characters.
pub(crate) fn glob_matches(glob: &str, label: &str) -> bool {
    let mut pieces = glob.split('*');
    let Some(rest) = pieces.next().and_then(|first| label.strip_prefix(first)) else {
        return false;
    };
    let Some(last) = pieces.next_back() else { return rest.is_empty() };
    rest.strip_suffix(last)
        .and_then(|middle| pieces.try_fold(middle, |rest, piece| Some(rest.split_once(piece)?.1)))
        .is_some()
}

fn refuse_foreign_wildcards(text: &str) -> Result<(), Flaw> {
    if !text.contains('*') {
        return Ok(());
    }
    let bare = text.trim_start_matches(['*', '.']);
    if text.contains("**") {
        let help = match bare {
            "" => "write \"*\" for every name".to_owned(),
            _ if bare.contains("**") => "a single `*` matches within one label".to_owned(),
            _ => format!("write \"*.{bare}\", which matches at any depth"),
        };
        return Err(Flaw::new("`**` means different things in different tools").help(help));
    }
    if text.strip_prefix('*').is_some_and(|rest| rest.starts_with(char::is_alphanumeric)) {
        let help = format!("write \"*.{bare}\" for the names below it, or .{bare} to include it");
        return Err(Flaw::new(format!("`{text}` would also match not{bare}")).help(help));
    }
    let numeric = |c: char| c.is_ascii_digit() || c == '.' || c == '*';
    if text.chars().all(numeric) && !bare.is_empty() {
        return Err(Flaw::new("a wildcard cannot stand in an address")
            .help("write a range, such as 10.30.4.0/24"));
    }
    Ok(())
}
