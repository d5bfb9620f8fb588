//! The JSON pointers of conditions.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::errors::Flaw;

/// A JSON pointer, as its unescaped tokens. The token `*` stands for every item, and `**` for any depth.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Pointer(pub(crate) Vec<String>);

impl TryFrom<String> for Pointer {
    type Error = Flaw;

    fn try_from(text: String) -> Result<Self, Flaw> {
        let Some(tokens) = text.strip_prefix('/') else {
            let guess = text.trim_start_matches(['$', '.']).replace("[*]", "/*").replace('.', "/");
            return Err(Flaw::new(format!("`{text}` is not a JSON pointer"))
                .help(format!("start it with a slash, as in /{guess}")));
        };
        let unescape = |token: &str| {
            // In a `not`, a pointer that leads nowhere would refuse nothing.
            if token.is_empty()
                || (!["*", "**"].contains(&token) && token.contains(['*', '[', ']']))
            {
                return Err(Flaw::new(format!(
                    "`{text}` has an empty step, a `[` or part of a `*`"
                ))
                .help("each step is one key, or * for every item, as in /tools/*/type"));
            }
            if !token.split('~').skip(1).all(|rest| rest.starts_with(['0', '1'])) {
                return Err(Flaw::new("in a JSON pointer, `~` is written ~0, and `/` is ~1"));
            }
            Ok(token.replace("~1", "/").replace("~0", "~"))
        };
        let tokens: Vec<_> = tokens.split('/').map(unescape).collect::<Result<_, _>>()?;
        let mut deep = tokens.iter().skip_while(|token| *token != "**").skip(1).peekable();
        let is_key = |token: &&String| !token.contains('*') && token.parse::<usize>().is_err();
        if text.contains("**") && (!deep.peek().is_some_and(is_key) || deep.any(|it| it == "**")) {
            return Err(Flaw::new("a pointer can have one `**`, and a key must follow it"));
        }
        Ok(Self(tokens))
    }
}

impl From<Pointer> for String {
    fn from(pointer: Pointer) -> Self {
        pointer.to_string()
    }
}

impl fmt::Display for Pointer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|it| write!(f, "/{}", it.replace('~', "~0").replace('/', "~1")))
    }
}
