//! The one JSON reader behind `json`, `mcp` and `graphql` rules. It refuses what two servers could
//! read differently, and none of its errors quotes the text.

use std::collections::HashSet;
use std::fmt;

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::Number;

use super::{Json, MAX_VALUES, Node, append, fold_case};
use crate::body::{Body, Unreadable};

impl Json {
    /// Reads an object or an array, or nothing at all.
    pub(crate) fn read(bytes: &[u8]) -> Result<Self, Unreadable> {
        if bytes.is_empty() {
            return Ok(Self::default());
        }
        let text = str::from_utf8(bytes).map_err(|_| "it is not UTF-8")?;
        let mut parser = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}'));
        let json = Self {
            nodes: Vec::with_capacity((text.len() / 16).min(1024)),
            text: String::with_capacity(text.len()),
            outcomes: (text.len() > Body::QUICK_BYTES).then(Default::default),
        };
        let mut reader = Reader { json, keys: Vec::new() };
        let read = (&mut reader).deserialize(&mut parser).and_then(|()| parser.end());
        read.map_err(|error| match error.is_data() {
            true => error.to_string(),
            false => format!("it is not JSON: {error}"),
        })?;
        match reader.json.nodes.first() {
            Some(Node::Array(_) | Node::Object(_)) => Ok(reader.json),
            // Some servers would parse a string a second time.
            _ => Err("it is neither a JSON object nor an array".into()),
        }
    }
}

struct Reader {
    json: Json,
    /// The indexes of the keys of the objects that are still open.
    keys: Vec<usize>,
}

impl Reader {
    fn push<E: de::Error>(&mut self, node: Node) -> Result<(), E> {
        if self.json.nodes.len() == MAX_VALUES {
            return Err(E::custom(format_args!("it has more than {MAX_VALUES} keys and values")));
        }
        self.json.nodes.push(node);
        Ok(())
    }

    fn close(&mut self, index: usize, container: fn(usize) -> Node) {
        let end = self.json.nodes.len();
        self.json.nodes.get_mut(index).into_iter().for_each(|node| *node = container(end));
    }

    /// Checks the keys of the object that has just ended, which begin at `first`.
    fn check_keys(&self, first: usize) -> Result<(), &'static str> {
        let indexes = self.keys.get(first..).unwrap_or_default();
        let keys = || indexes.iter().filter_map(|&index| self.json.at(index)?.as_str());
        let is_plain = |key: &str| key.bytes().all(|byte| (1..0x80).contains(&byte));
        let is_repeated = if indexes.len() <= FEW_KEYS && keys().all(is_plain) {
            let repeats = |(at, key): (usize, &str)| {
                keys().take(at).any(|earlier| earlier.eq_ignore_ascii_case(key))
            };
            keys().enumerate().any(repeats)
        } else if keys().any(|key| key.contains('\0')) {
            // Parsers in C end a key there.
            return Err("it has a key with a NUL");
        } else {
            HashSet::<String>::from_iter(keys().map(|key| fold_case(key).collect())).len()
                < indexes.len()
        };
        match is_repeated {
            true => Err(
                "it repeats a key, or has two that differ only in case, in the object that ends",
            ),
            false => Ok(()),
        }
    }
}

impl<'de> DeserializeSeed<'de> for &mut Reader {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Reader {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E: de::Error>(self) -> Result<(), E> {
        self.push(Node::Null)
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<(), E> {
        self.push(Node::Bool(value))
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<(), E> {
        self.push(Node::Number(value.into()))
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<(), E> {
        self.push(Node::Number(value.into()))
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<(), E> {
        self.push(Number::from_f64(value).map_or(Node::Unknown(false), Node::Number))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        let node = append(&mut self.json.text, text);
        self.push(node)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let index = self.json.nodes.len();
        self.push(Node::Null)?;
        while items.next_element_seed(&mut *self)?.is_some() {}
        self.close(index, Node::Array);
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        let (index, first_key) = (self.json.nodes.len(), self.keys.len());
        self.push(Node::Null)?;
        while members.next_key_seed(&mut *self)?.is_some() {
            self.keys.push(self.json.nodes.len() - 1);
            members.next_value_seed(&mut *self)?;
        }
        self.check_keys(first_key).map_err(de::Error::custom)?;
        self.keys.truncate(first_key);
        self.close(index, Node::Object);
        Ok(())
    }
}

/// Up to so many keys, comparing each pair is quicker than hashing.
const FEW_KEYS: usize = 12;
