//! One entry of `http`: methods and a path.

use serde::{Deserialize, Serialize};

use super::Glob;
use super::readings::{decode, decode_within_segments, upper_escapes};
use crate::errors::Flaw;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct HttpEntry {
    pub(crate) path: PathPattern,
    /// Sorted, in capitals. Empty stands for every method.
    pub(crate) methods: Vec<String>,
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
        let matches = |path: &[u8]| self.path.0.iter().any(|glob| glob.matches(path));
        self.has_method(method) && (matches(path) || unscoped(path).is_some_and(|p| matches(&p)))
    }

    /// Whether, in a deny, it catches this reading. Many servers ignore case and a final slash.
    pub(crate) fn catches(&self, method: &str, path: &[u8]) -> bool {
        let matches = |path: &[u8]| self.path.0.iter().any(|glob| glob.matches_any_case(path));
        let twin = || path.strip_suffix(b"/").map_or_else(|| [path, b"/"].concat(), <[u8]>::to_vec);
        self.has_method(&method.to_ascii_uppercase()) && (matches(path) || matches(&twin()))
    }

    pub(super) fn spelling(&self) -> String {
        match &self.methods[..] {
            [] => format!("{{path: \"{}\"}}", self.path.0[0]),
            some => {
                format!("{{methods: [\"{}\"], path: \"{}\"}}", some.join("\", \""), self.path.0[0])
            }
        }
    }
}

impl PathPattern {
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
        pattern.0[0].to_string()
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
