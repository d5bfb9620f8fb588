//! Markup that text cannot break out of: tags come from literals, and all else is escaped.

use std::fmt;

#[derive(Default)]
pub(super) struct Html(String);

impl Html {
    /// The only way in for text. The result is fit for an element or a quoted attribute.
    pub(super) fn text(text: impl fmt::Display) -> Self {
        let mut safe = String::new();
        for character in escaped(&text.to_string()).chars() {
            match character {
                '&' => safe.push_str("&amp;"),
                '<' => safe.push_str("&lt;"),
                '>' => safe.push_str("&gt;"),
                '"' => safe.push_str("&quot;"),
                '\'' => safe.push_str("&#39;"),
                _ => safe.push(character),
            }
        }
        Self(safe)
    }

    /// For [`html!`]: puts one part in the place of each `{}`.
    pub(super) fn fill(template: &'static str, parts: Vec<Self>) -> Self {
        let mut pieces = template.split("{}");
        let first = pieces.next().unwrap_or_default().to_owned();
        Self(parts.iter().zip(pieces).fold(first, |all, (part, piece)| all + &part.0 + piece))
    }

    pub(super) fn into_string(self) -> String {
        self.0
    }
}

impl<T: fmt::Display> From<T> for Html {
    fn from(text: T) -> Self {
        Self::text(text)
    }
}

impl FromIterator<Html> for Html {
    fn from_iter<I: IntoIterator<Item = Self>>(parts: I) -> Self {
        Self(parts.into_iter().map(|part| part.0).collect())
    }
}

/// Like `format!`, but escapes every argument that is not [`Html`] already.
macro_rules! html {
    ($template:expr $(, $part:expr)* $(,)?) => {
        Html::fill($template, vec![$(Html::from($part)),*])
    };
}
pub(super) use html;

use outgate_common::text::escaped;
