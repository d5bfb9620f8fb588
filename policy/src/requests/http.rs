//! One entry of `http`: methods, a path, and perhaps conditions on the body.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::readings::{decode, decode_within_segments, upper_escapes};
use super::{Conditions, Escape, Glob};
use crate::errors::Flaw;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct HttpEntry {
    pub(crate) path: PathPattern,
    /// Sorted, in capitals. Empty stands for every method.
    pub(crate) methods: Vec<String>,
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub(crate) json: Conditions,
}

/// A path as it was written and then, if it has escapes, as servers decode it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct PathPattern(Vec<Glob>);

impl HttpEntry {
    pub(crate) fn has_method(&self, method: &str) -> bool {
        self.methods.is_empty() || self.methods.iter().any(|own| own == method)
    }

    /// Whether, in an allow, it lists this reading.
    pub(crate) fn lists(&self, method: &str, path: &[u8]) -> bool {
        self.has_method(method) && self.path.lists(path)
    }

    /// Whether, in a deny, it catches this reading.
    pub(crate) fn catches(&self, method: &str, path: &[u8]) -> bool {
        self.has_method(&method.to_ascii_uppercase()) && self.path.catches(path)
    }

    /// Whether its `json` has a say on this reading.
    pub(crate) fn guards(&self, method: &str, path: &[u8]) -> bool {
        self.has_method(&method.to_ascii_uppercase()) && self.path.reaches(path)
    }

    /// Whether it lists all the methods and paths that `other` does. Where that is hard to tell, the
    /// answer is no.
    pub(crate) fn includes_head(&self, other: &Self) -> bool {
        let has_methods = self.methods.is_empty()
            || (!other.methods.is_empty() && other.methods.iter().all(|it| self.has_method(it)));
        has_methods && self.path.includes(&other.path)
    }

    pub(super) fn spelling(&self) -> String {
        let methods = match &self.methods[..] {
            [] => String::new(),
            some => format!("methods: [\"{}\"], ", some.join("\", \"")),
        };
        let json =
            if self.json.is_empty() { String::new() } else { format!(", json: {}", self.json) };
        format!("{{{methods}path: \"{}\"{json}}}", self.path)
    }
}

impl PathPattern {
    pub(crate) fn lists(&self, path: &[u8]) -> bool {
        let matches = |path: &[u8]| self.0.iter().any(|glob| glob.matches(path));
        matches(path) || unscoped(path).is_some_and(|path| matches(&path))
    }

    /// Many servers ignore case and a final slash.
    fn catches(&self, path: &[u8]) -> bool {
        let matches = |path: &[u8]| self.0.iter().any(|glob| glob.matches_any_case(path));
        let twin = || path.strip_suffix(b"/").map_or_else(|| [path, b"/"].concat(), <[u8]>::to_vec);
        matches(path) || matches(&twin())
    }

    /// Whether `path` may lead to one of its endpoints. Rails also ignores a suffix such as `.json`.
    pub(crate) fn reaches(&self, path: &[u8]) -> bool {
        let bare = path.strip_suffix(b"/").unwrap_or(path);
        let dot = bare.iter().rposition(|byte| b"./".contains(byte)).filter(|&at| bare[at] == b'.');
        self.catches(path) || self.lists(path) || dot.is_some_and(|at| self.catches(&bare[..at]))
    }

    pub(crate) fn includes(&self, other: &Self) -> bool {
        let own = Vec::from_iter(&self.0);
        other.0.iter().all(|glob| matches!(glob.escape(&own).0, Escape::Never))
    }

    /// Whether some path may lead to endpoints of both. Where that is hard to tell, the answer is yes.
    pub(crate) fn may_overlap(&self, other: &Self) -> bool {
        let (own, theirs) = (self.to_string().to_lowercase(), other.to_string().to_lowercase());
        match (own.split_once('*'), theirs.split_once('*')) {
            _ if self.0.len() + other.0.len() > 2 => true,
            (None, None) => self.reaches(theirs.as_bytes()) || other.reaches(own.as_bytes()),
            (a, b) => {
                let (a, b) = (a.map_or(&*own, |it| it.0), b.map_or(&*theirs, |it| it.0));
                a.starts_with(b) || b.starts_with(a)
            }
        }
    }

    pub(crate) fn is_literal(&self) -> bool {
        self.0[0].is_literal()
    }

    /// The pattern with its stars filled in.
    pub(crate) fn sample(&self) -> String {
        self.0[0].sample()
    }

    pub(crate) fn everything() -> Self {
        Self::try_from("/**".to_owned()).expect("this pattern is valid")
    }

    pub(crate) fn globs(&self) -> &[Glob] {
        &self.0
    }
}

impl TryFrom<String> for PathPattern {
    type Error = Flaw;

    fn try_from(text: String) -> Result<Self, Flaw> {
        if !text.starts_with('/') {
            return Err(Flaw::new("a path starts with `/`")
                .help("leave out the scheme and the host; /** is every path"));
        }
        let written = Glob::try_from(text)?.map(upper_escapes);
        if ["%2A", "%25"].iter().any(|escape| written.to_string().contains(escape)) {
            return Err(Flaw::new("a path cannot hold %2A or %25").help("match it with a *"));
        }
        let mut globs =
            vec![written.clone(), written.map(decode_within_segments), written.map(decode)];
        globs.dedup();
        Ok(Self(globs))
    }
}

impl From<PathPattern> for String {
    fn from(pattern: PathPattern) -> Self {
        pattern.to_string()
    }
}

impl fmt::Display for PathPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0[0].fmt(f)
    }
}

/// One method of an entry, in capitals.
pub(crate) fn method(text: &str) -> Result<String, Flaw> {
    let method = text.to_ascii_uppercase();
    // A misspelt method in a deny would catch nothing.
    if METHODS.contains(&&*method) {
        Ok(method)
    } else if text == "*" {
        Err(Flaw::new("`*` is not a method").help("leave `methods` out to mean all"))
    } else {
        Err(Flaw::unknown("method", &method, METHODS))
    }
}

/// npm asks for the package `@scope/name` as `@scope%2Fname`, which registries take for the same.
fn unscoped(path: &[u8]) -> Option<Vec<u8>> {
    let last = path.iter().rposition(|&byte| byte == b'/')?;
    let scope = path[last..].strip_prefix(b"/@")?.windows(3).position(|it| it == b"%2F")?;
    let (front, back) = path.split_at(last + 2 + scope);
    Some([front, b"/", &back[3..]].concat())
}

/// Those of HTTP itself, of WebDAV and of caches.
const METHODS: &[&str] = &[
    "GET",
    "HEAD",
    "POST",
    "PUT",
    "PATCH",
    "DELETE",
    "OPTIONS",
    "TRACE",
    "QUERY",
    "PROPFIND",
    "PROPPATCH",
    "MKCOL",
    "COPY",
    "MOVE",
    "LOCK",
    "UNLOCK",
    "REPORT",
    "SEARCH",
    "MERGE",
    "PURGE",
];
