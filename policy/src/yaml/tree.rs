//! A document as a tree that remembers where everything stood.
//!
//! Scalars stay text: what `no` or `22:22` means is for the key to decide, not for YAML.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use serde_saphyr::granit_parser::{Event, Options, Parser, ScalarStyle, Span, StrInput};

use super::{MAX_FILE_BYTES, syntax, too_large};
use crate::errors::{Flaw, Reporter};

#[derive(Clone, Debug)]
pub(crate) struct Node<'a> {
    pub(crate) value: Value<'a>,
    pub(crate) span: Range<usize>,
    pub(crate) line: usize,
    /// It is a scalar without quotes.
    pub(crate) is_plain: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Value<'a> {
    Null,
    Text(Cow<'a, str>),
    List(Rc<[Node<'a>]>),
    Map(Rc<[(Node<'a>, Node<'a>)]>),
}

impl Node<'_> {
    pub(crate) fn as_text(&self) -> Option<&str> {
        match &self.value {
            Value::Text(text) => Some(text.trim()),
            Value::Null | Value::List(_) | Value::Map(_) => None,
        }
    }
}

/// Parses the report's text. What cannot be read is reported, and stands as null.
pub(crate) fn parse<'a>(report: &mut Reporter<'a>) -> Node<'a> {
    try_parse(report).unwrap_or_else(
        |(ParseError::Syntax(span, flaw) | ParseError::Final(span, flaw))| {
            report.add(span, flaw);
            NOTHING
        },
    )
}

pub(super) fn try_parse<'a>(report: &mut Reporter<'a>) -> Result<Node<'a>, ParseError> {
    let mut options = Options::default();
    options.emit_unresolved_aliases = true;
    let events = Parser::new_from_str_with_options(report.text, options);
    Builder { events, report, anchors: HashMap::new(), weight: 0, aliases: 0 }.document()
}

/// An error that ends a reading.
pub(super) enum ParseError {
    /// The rest of the file may be sound.
    Syntax(Range<usize>, Flaw),
    /// Reading on is of no use, or is what a limit forbids.
    Final(Range<usize>, Flaw),
}

struct Builder<'a, 'r> {
    events: Parser<'a, StrInput<'a>>,
    report: &'r mut Reporter<'a>,
    /// Each anchored node, with its weight.
    anchors: HashMap<usize, (Node<'a>, usize)>,
    /// The size so far with every alias expanded: the bytes of text, and a charge for each node.
    weight: usize,
    aliases: usize,
}

impl<'a> Builder<'a, '_> {
    fn document(&mut self) -> Result<Node<'a>, ParseError> {
        if self.report.text.len() > MAX_FILE_BYTES {
            return Err(ParseError::Final(0..0, too_large()));
        }
        // A crash can leave a file ending in zeros, which must not read as a shorter policy.
        if let Some(at) = self.report.text.find('\0') {
            let flaw = Flaw::new("the file holds a NUL byte").help("is it binary, or damaged?");
            return Err(ParseError::Final(at..at + 1, flaw));
        }
        let mut root = NOTHING;
        let mut start = 0..0;
        loop {
            match self.next()? {
                (Event::StreamEnd { .. }, _) => return Ok(root),
                (Event::StreamStart { .. } | Event::DocumentEnd { .. }, _) => {}
                (Event::DocumentStart { .. }, span) => start = bytes(span),
                (event, span) => match (self.node(event, span, 0)?, &root.value) {
                    (Node { value: Value::Null, .. }, _) => {}
                    (node, Value::Null) => root = node,
                    _ => self.report.add(
                        start.clone(),
                        Flaw::new("a second document starts here, but a file holds one policy")
                            .help("merge the two, or give each a file of its own"),
                    ),
                },
            }
        }
    }

    fn next(&mut self) -> Result<(Event<'a>, Span), ParseError> {
        let text = self.report.text;
        match self.events.next() {
            Some(event) => event.map_err(|error| {
                let (span, flaw) = syntax::explain(text, &error);
                ParseError::Syntax(span, flaw)
            }),
            None => {
                Err(ParseError::Final(text.len()..text.len(), Flaw::new("the file ends too soon")))
            }
        }
    }

    fn node(&mut self, event: Event<'a>, at: Span, depth: usize) -> Result<Node<'a>, ParseError> {
        let span = bytes(at);
        if depth > syntax::MAX_DEPTH {
            return Err(ParseError::Final(span, syntax::too_deep()));
        }
        if event.tag().is_some() {
            let start = at.tag_start().and_then(|tag| tag.byte_offset()).unwrap_or(span.start);
            let flaw = Flaw::new("YAML reads a leading `!` as a tag, and tags are not supported");
            let flaw = flaw.help("to exclude a name, list it under `deny`");
            self.report.add(syntax::word_at(self.report.text, start), flaw);
        }
        let (anchor, weight_before) = (event.anchor_id(), self.weight);
        let is_plain = match &event {
            Event::Scalar { style, .. } => matches!(style, ScalarStyle::Plain { .. }),
            Event::Alias { anchor_id, .. } => {
                self.anchors.get(anchor_id).is_some_and(|(node, _)| node.is_plain)
            }
            _ => false,
        };
        let value = match event {
            Event::Scalar { value, style, .. } => self.scalar(value, style, &span),
            Event::SequenceStart { .. } => Value::List(self.children(depth)?.into()),
            Event::MappingStart { .. } => {
                let children = self.children(depth)?;
                self.map(children)
            }
            Event::Alias { anchor_id, .. } => self.alias(anchor_id, &span)?,
            Event::UnresolvedAlias { name, .. } => {
                let word = format!("*{name}");
                self.report.add(span.clone(), syntax::unquoted_wildcard(&word));
                Value::Text(word.into())
            }
            _ => return Err(ParseError::Final(span, Flaw::new("a value is missing here"))),
        };
        self.weight += NODE_WEIGHT;
        if self.weight > MAX_WEIGHT {
            let flaw = Flaw::new("the file holds too many values, counting what aliases repeat");
            return Err(ParseError::Final(span, flaw));
        }
        // A block map has no text of its own, so errors about it point at its first key.
        let span = match &value {
            Value::Map(pairs) if span.is_empty() => {
                pairs.first().map_or(span, |(key, _)| key.span.clone())
            }
            _ => span,
        };
        let node = Node { value, span, line: at.start.line(), is_plain };
        if let Some(anchor) = anchor {
            self.anchors.insert(anchor, (node.clone(), self.weight - weight_before));
        }
        Ok(node)
    }

    fn scalar(&mut self, text: Cow<'a, str>, style: ScalarStyle, span: &Range<usize>) -> Value<'a> {
        self.weight += text.len();
        if !text.is_ascii() && text.contains('\u{fffd}') {
            let flaw = Flaw::new("this is not valid UTF-8").help("save the file as UTF-8");
            self.report.add(span.clone(), flaw);
        }
        match (style, &*text) {
            (ScalarStyle::Plain { .. }, "" | "~" | "null" | "Null" | "NULL") => Value::Null,
            _ => Value::Text(text),
        }
    }

    fn children(&mut self, depth: usize) -> Result<Vec<Node<'a>>, ParseError> {
        let mut children = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd { .. } | Event::MappingEnd { .. }, _) => return Ok(children),
                (event, span) => children.push(self.node(event, span, depth + 1)?),
            }
        }
    }

    /// Pairs keys with values, reports repeated keys, and applies `<<`.
    fn map(&mut self, children: Vec<Node<'a>>) -> Value<'a> {
        let mut lines = HashMap::new();
        let mut pairs = Vec::with_capacity(children.len() / 2);
        let mut merged = Vec::new();
        let mut children = children.into_iter();
        while let Some((key, value)) = children.next().zip(children.next()) {
            if let Some(name) = key.as_text()
                && let Some(line) = lines.insert(name.to_owned(), key.line)
            {
                let flaw = Flaw::new(format!("`{name}` is already on line {line}"));
                self.report.add(key.span.clone(), flaw.help("merge the two"));
            }
            match (key.as_text(), &value.value) {
                (Some("<<"), Value::Map(defaults)) => merged.extend(defaults.iter().cloned()),
                _ => pairs.push((key, value)),
            }
        }
        for (key, value) in merged {
            // YAML lets the nearer key win, which could silently drop a `deny`.
            match key.as_text().and_then(|name| Some((name, lines.get(name)?))) {
                Some((name, line)) => {
                    let flaw = Flaw::new(format!("`{name}` is merged where line {line} sets it"));
                    self.report.add(key.span.clone(), flaw.help("keep only one of the two"));
                }
                None => pairs.push((key, value)),
            }
        }
        Value::Map(pairs.into())
    }

    fn alias(&mut self, anchor: usize, span: &Range<usize>) -> Result<Value<'a>, ParseError> {
        self.aliases += 1;
        if self.aliases > MAX_ALIASES {
            let flaw = Flaw::new(format!("the file has more than {MAX_ALIASES} aliases"));
            return Err(ParseError::Final(span.clone(), flaw));
        }
        let Some((node, weight)) = self.anchors.get(&anchor) else {
            return Err(ParseError::Final(
                span.clone(),
                Flaw::new("this alias stands inside its own anchor"),
            ));
        };
        self.weight += weight;
        Ok(node.value.clone())
    }
}

fn bytes(span: Span) -> Range<usize> {
    span.byte_range().unwrap_or_default()
}

const NOTHING: Node<'static> = Node { value: Value::Null, span: 0..0, line: 1, is_plain: false };

/// Enough for every rule of the largest file to share a list of ports.
const MAX_ALIASES: usize = 500_000;
/// Bounds memory and time however aliases multiply: about four million values.
const MAX_WEIGHT: usize = 4 * MAX_FILE_BYTES;
const NODE_WEIGHT: usize = 32;
