//! Errors that point at the text and offer the repair.

use std::fmt;
use std::ops::Range;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet, Title};
use serde::Serialize;

/// All that is wrong with some sources. It displays plainly, and serialises as a list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(transparent)]
pub struct Errors {
    problems: Vec<Problem>,
    /// How many more there were.
    #[serde(skip)]
    unlisted: usize,
}

/// One error. Its text is free of control characters.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Problem {
    /// The name of the source.
    pub file: String,
    /// Counted from 1.
    pub line: usize,
    /// In characters, counted from 1.
    pub column: usize,
    /// What is wrong.
    pub message: String,
    /// How to fix it.
    pub help: Option<String>,
    /// The line, and the part of it to underline; `None` if the line is too long to show.
    #[serde(skip)]
    excerpt: Option<(String, Range<usize>)>,
}

impl Errors {
    /// The errors, by source and then by position.
    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }

    /// The same text as `Display` gives, with ANSI colours.
    pub fn coloured(&self) -> String {
        self.render(&Renderer::styled())
    }

    pub(crate) fn join(first: Option<Self>, second: Self) -> Self {
        let Some(mut first) = first else { return second };
        first.problems.extend(second.problems);
        first.unlisted += second.unlisted;
        first
    }

    fn render(&self, renderer: &Renderer) -> String {
        let mut parts: Vec<_> = self.problems.iter().map(|p| p.render(renderer)).collect();
        if self.unlisted > 0 {
            parts.push(format!("and {} more errors", self.unlisted));
        }
        parts.join("\n\n")
    }
}

impl fmt::Display for Errors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.render(&Renderer::plain()))
    }
}

impl std::error::Error for Errors {}

impl Problem {
    pub(crate) fn new(file: &str, text: &str, span: Range<usize>, flaw: &Flaw) -> Self {
        let (before, after) = text.split_at(text.floor_char_boundary(span.start));
        let lead = before.rsplit('\n').next().unwrap_or_default();
        let rest = after.lines().next().unwrap_or_default();
        let (marked, trail) = rest.split_at(rest.floor_char_boundary(span.len()));
        let excerpt = (lead.len() + rest.len() <= MAX_EXCERPT).then(|| {
            let [lead, marked, trail] = [lead, marked, trail].map(printable);
            (format!("{lead}{marked}{trail}"), lead.len()..lead.len() + marked.len())
        });
        let shortened = |text: &str| match text.split_at(text.floor_char_boundary(MAX_MESSAGE)) {
            (whole, "") => printable(whole),
            (head, _) => printable(head) + "...",
        };
        Self {
            file: printable(file),
            line: before.matches('\n').count() + 1,
            column: lead.chars().count() + 1,
            message: shortened(&flaw.message),
            help: flaw.help.as_deref().map(shortened),
            excerpt,
        }
    }

    fn render(&self, renderer: &Renderer) -> String {
        self.render_under(Level::ERROR.primary_title(&self.message), renderer)
    }

    pub(crate) fn render_under(&self, title: Title, renderer: &Renderer) -> String {
        let group = match &self.excerpt {
            Some((line, span)) => title.element(
                Snippet::source(line).path(&self.file).line_start(self.line).annotation(
                    AnnotationKind::Primary.span(span.clone()).label(self.help.as_ref()),
                ),
            ),
            None => {
                let place = annotate_snippets::Origin::path(&self.file);
                (title.element(place.line(self.line).char_column(self.column)))
                    .elements(self.help.iter().map(|help| Level::HELP.message(help)))
            }
        };
        renderer.render(&[group])
    }
}

/// What is wrong with a value, before it is known where the value stands.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Flaw {
    message: String,
    help: Option<String>,
}

impl Flaw {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), help: None }
    }

    pub(crate) fn help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }

    /// A word that is not among `known`; `what` says what kind of word.
    pub(crate) fn unknown(what: &str, word: &str, known: &[&str]) -> Self {
        let flaw = Self::new(format!("unknown {what} `{word}`"));
        let word: String = word.to_lowercase().chars().take(MAX_COMPARED).collect();
        let distance = |known: &str| strsim::damerau_levenshtein(known, &word);
        let close = |known: &&&str| distance(known) <= known.len() / 3 || word.starts_with(**known);
        match known.iter().filter(close).min_by_key(|known| distance(known)) {
            Some(nearest) => flaw.help(format!("did you mean `{nearest}`?")),
            None => flaw.help(format!("expected one of: {}", known.join(", "))),
        }
    }
}

/// Collects the errors of one source.
pub(crate) struct Reporter<'a> {
    pub(crate) file: &'a str,
    pub(crate) text: &'a str,
    flaws: Vec<(Range<usize>, Flaw)>,
    unlisted: usize,
}

impl<'a> Reporter<'a> {
    pub(crate) fn new(file: &'a str, text: &'a str) -> Self {
        Self { file, text, flaws: Vec::new(), unlisted: 0 }
    }

    pub(crate) fn add(&mut self, span: Range<usize>, flaw: Flaw) {
        if self.flaws.len() == MAX_PROBLEMS {
            self.unlisted += 1;
        // An alias repeats its anchor's errors, and one mistake can trip two checks.
        } else if self.flaws.iter().all(|(known, _)| known.start != span.start) {
            self.flaws.push((span, flaw));
        }
    }

    pub(crate) fn is_clean(&self) -> bool {
        self.flaws.is_empty()
    }

    pub(crate) fn has_flaw_in(&self, part: &Range<usize>) -> bool {
        self.flaws.iter().any(|(span, _)| part.contains(&span.start))
    }

    /// The same errors, to be shown in another text of the same layout.
    pub(crate) fn against<'b>(self, file: &'b str, text: &'b str) -> Reporter<'b> {
        Reporter { file, text, flaws: self.flaws, unlisted: self.unlisted }
    }

    /// The value, or `None` once its flaw has been added.
    pub(crate) fn check<T>(&mut self, span: &Range<usize>, result: Result<T, Flaw>) -> Option<T> {
        result.map_err(|flaw| self.add(span.clone(), flaw)).ok()
    }

    /// `value`, if nothing was wrong.
    pub(crate) fn finish<T>(self, value: T) -> Result<T, Errors> {
        if self.flaws.is_empty() { Ok(value) } else { Err(self.errors()) }
    }

    /// The errors so far, and a last one.
    pub(crate) fn fail(mut self, span: Range<usize>, flaw: Flaw) -> Errors {
        self.add(span, flaw);
        self.errors()
    }

    fn errors(mut self) -> Errors {
        self.flaws.sort_by_key(|(span, _)| span.start);
        let locate = |(span, flaw)| Problem::new(self.file, self.text, span, &flaw);
        Errors { problems: self.flaws.into_iter().map(locate).collect(), unlisted: self.unlisted }
    }
}

/// Whether a character could drive a terminal, or reorder the text around it.
pub(crate) fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn printable(text: &str) -> String {
    text.replace('\t', " ").replace(is_unprintable, "\u{fffd}")
}

/// The errors listed for one source; past this it is the wrong file, and the rest are counted.
const MAX_PROBLEMS: usize = 100;
/// A generated file may be one line of megabytes.
const MAX_EXCERPT: usize = 4096;
/// Messages quote values, which may be as long as the file.
const MAX_MESSAGE: usize = 400;
/// Longer than any key, and short enough to compare quickly.
const MAX_COMPARED: usize = 40;
