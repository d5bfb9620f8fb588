//! A JSON document as rules look at it, and which keys a server may take for one.

mod reader;

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::{Mutex, PoisonError};

use serde_json::Number;

use super::Unreadable;

/// A document as a flat list of its values. The default is the absence of one.
#[derive(Debug, Default)]
pub(crate) struct Json {
    nodes: Vec<Node>,
    /// All keys and strings, end to end.
    text: String,
    /// For a large document: which value has met which condition, by the hash of both.
    outcomes: Option<(RandomState, Mutex<HashMap<u64, bool>>)>,
}

/// One value of a [`Json`].
#[derive(Clone, Copy)]
pub(crate) struct JsonRef<'a> {
    json: &'a Json,
    pub(super) index: usize,
}

/// What a value is.
#[derive(Clone, Copy)]
pub(crate) enum Kind<'a> {
    Null,
    Bool(bool),
    Number(&'a Number),
    Text(&'a str),
    Array,
    Object,
    /// It is not known, and is supposed to meet every condition, or none.
    Unknown(bool),
}

/// A container is followed by its contents, and holds the index after them. A key precedes its value.
#[derive(Clone, Debug)]
enum Node {
    Null,
    Bool(bool),
    Number(Number),
    Text(usize, usize),
    Array(usize),
    Object(usize),
    Unknown(bool),
}

impl Json {
    pub(crate) fn unknown(meets_conditions: bool) -> Self {
        Self { nodes: vec![Node::Unknown(meets_conditions)], ..Self::default() }
    }

    pub(crate) fn root(&self) -> Option<JsonRef<'_>> {
        self.at(0)
    }

    pub(super) fn at(&self, index: usize) -> Option<JsonRef<'_>> {
        (index < self.nodes.len()).then_some(JsonRef { json: self, index })
    }

    /// The memory that it holds.
    pub(super) fn size(&self) -> usize {
        self.text.capacity() + self.nodes.capacity() * size_of::<Node>()
    }

    /// The most memory that reading so many bytes can take.
    pub(super) fn most_size(bytes: usize) -> usize {
        bytes + bytes.min(MAX_VALUES) * size_of::<Node>()
    }

    /// Frees the long strings, such as images, which from now on meet every new condition.
    pub(super) fn forget_long_strings(&mut self) {
        let all = std::mem::take(&mut self.text);
        for node in &mut self.nodes {
            let Node::Text(start, end) = *node else { continue };
            *node = match all.get(start..end).filter(|text| text.len() <= MAX_KEPT_BYTES) {
                Some(text) => append(&mut self.text, text),
                None => Node::Unknown(true),
            };
        }
    }
}

impl<'a> JsonRef<'a> {
    pub(crate) fn kind(self) -> Kind<'a> {
        match self.json.nodes.get(self.index) {
            Some(Node::Null) | None => Kind::Null,
            Some(&Node::Bool(value)) => Kind::Bool(value),
            Some(Node::Number(number)) => Kind::Number(number),
            Some(&Node::Text(start, end)) => {
                Kind::Text(self.json.text.get(start..end).unwrap_or_default())
            }
            Some(Node::Array(_)) => Kind::Array,
            Some(Node::Object(_)) => Kind::Object,
            Some(&Node::Unknown(meets)) => Kind::Unknown(meets),
        }
    }

    pub(crate) fn as_str(self) -> Option<&'a str> {
        if let Kind::Text(text) = self.kind() { Some(text) } else { None }
    }

    /// Whether it meets `condition`. A large document is searched only the first time, so that this can
    /// be done on a thread that nobody else waits for.
    pub(crate) fn remember(self, condition: impl Hash, meets: impl FnOnce() -> bool) -> bool {
        let Some((hasher, outcomes)) = &self.json.outcomes else { return meets() };
        let mut outcomes = outcomes.lock().unwrap_or_else(PoisonError::into_inner);
        *outcomes.entry(hasher.hash_one((self.index, condition))).or_insert_with(meets)
    }

    /// The items of an array, or the values of an object.
    pub(crate) fn items(self) -> impl Iterator<Item = Self> {
        let keys = usize::from(matches!(self.kind(), Kind::Object));
        self.contents().skip(keys).step_by(1 + keys)
    }

    /// The keys of an object, with their values.
    pub(crate) fn members(self) -> impl Iterator<Item = (&'a str, Self)> {
        let is_object = matches!(self.kind(), Kind::Object);
        let mut contents = self.contents().take_while(move |_| is_object);
        std::iter::from_fn(move || {
            Some((contents.next()?.as_str().unwrap_or_default(), contents.next()?))
        })
    }

    /// The value of one of a protocol's own keys, unless it is absent or null.
    pub(super) fn field(self, name: &str) -> Result<Option<Self>, Unreadable> {
        let mut found = None;
        for (key, value) in self.members().filter(|(key, _)| passes_for(key, name)) {
            if key != name {
                return Err(format!("it has another spelling of the key `{name}`").into());
            }
            found = Some(value).filter(|value| !matches!(value.kind(), Kind::Null));
        }
        Ok(found)
    }

    /// The same, for a value that must be a string.
    pub(super) fn text_field(self, name: &str) -> Result<Option<&'a str>, Unreadable> {
        let text = |value: Self| value.as_str().ok_or_else(|| format!("its `{name}` is no string"));
        Ok(self.field(name)?.map(text).transpose()?)
    }

    /// The objects of a batch, or this one alone.
    pub(super) fn batch(self) -> Result<Vec<Self>, Unreadable> {
        let members = match self.kind() {
            Kind::Array => Vec::from_iter(self.items().take(MAX_BATCH + 1)),
            _ => vec![self],
        };
        if members.len() > MAX_BATCH {
            return Err(format!("its batch has more than {MAX_BATCH} members").into());
        }
        let are_objects = members.iter().all(|member| matches!(member.kind(), Kind::Object));
        match are_objects && !members.is_empty() {
            true => Ok(members),
            false => Err("its batch is not a list of objects".into()),
        }
    }

    fn contents(self) -> impl Iterator<Item = Self> {
        let (end, first) = (self.end(), Self { index: self.index + 1, ..self });
        std::iter::successors(Some(first), |it| Some(Self { index: it.end(), ..*it }))
            .take_while(move |it| it.index < end)
    }

    fn end(self) -> usize {
        match self.json.nodes.get(self.index) {
            Some(&(Node::Array(end) | Node::Object(end))) => end,
            _ => self.index + 1,
        }
    }
}

/// Whether some server takes `key` for `name`. Go ignores case, and protobuf reads `top_k` as `topK`.
pub(crate) fn passes_for(key: &str, name: &str) -> bool {
    fn letters(text: &str) -> impl Iterator<Item = u8> {
        text.bytes().filter(|byte| !b"_-".contains(byte)).map(|byte| byte.to_ascii_lowercase())
    }
    let is_letter = |c: &char| !"_-".contains(*c);
    // No server's rule makes a key much longer, and the sandbox must not choose the work.
    if key == name || key.len() > 8 * name.len() + 8 {
        return key == name;
    }
    match key.is_ascii() && name.is_ascii() {
        true => letters(key).eq(letters(name)),
        false => fold_case(key).filter(is_letter).eq(fold_case(name).filter(is_letter)),
    }
}

/// This also folds what Go and Java take for ASCII letters: the long s, the Kelvin sign, a dotted I.
fn fold_case(key: &str) -> impl Iterator<Item = char> {
    key.chars()
        .flat_map(char::to_uppercase)
        .flat_map(char::to_lowercase)
        .filter(|&c| c != '\u{307}')
}

fn append(all: &mut String, text: &str) -> Node {
    all.push_str(text);
    Node::Text(all.len() - text.len(), all.len())
}

/// A full context of a million tokens, sent as numbers, fits. serde_json limits the depth to 128.
const MAX_VALUES: usize = 1 << 20;
/// Servers that take batches set their own limit at 10 to 100.
const MAX_BATCH: usize = 256;
/// Longer than a name, a path or a command.
const MAX_KEPT_BYTES: usize = 1024;
