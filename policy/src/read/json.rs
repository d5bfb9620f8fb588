//! A test's `body` or `arguments`, which is JSON as text or is written in YAML.

use serde_json::Value as Json;

use crate::requests::ValuePattern;
use crate::yaml::{Node, Value};

pub(super) fn text(node: &Node) -> String {
    node.as_text().map_or_else(|| convert(node).to_string(), Into::into)
}

fn convert(node: &Node) -> Json {
    match &node.value {
        Value::Null => Json::Null,
        Value::Text(text) => match ValuePattern::new(text, node.is_plain) {
            ValuePattern::Text(_) => Json::from(&**text),
            typed => typed.sample(),
        },
        Value::List(items) => items.iter().map(convert).collect(),
        Value::Map(pairs) => {
            pairs.iter().map(|(key, it)| (key.as_text().unwrap_or_default(), convert(it))).collect()
        }
    }
}
