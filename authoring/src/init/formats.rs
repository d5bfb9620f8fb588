//! The formats that several ecosystems share.

use serde_json::Value;

#[derive(Clone, Copy)]
pub(super) enum DataFormat {
    Json,
    Toml,
    Yaml,
}

impl DataFormat {
    /// Each parser bounds its own depth, and the one for YAML its aliases.
    pub(super) fn parse(self, text: &str) -> Result<Value, &'static str> {
        match self {
            Self::Json => serde_json::from_str(text).map_err(|_| "it is not valid JSON"),
            Self::Toml => toml::from_str(text).map_err(|_| "it is not valid TOML"),
            Self::Yaml if lines(text).next().is_none() => Ok(Value::Null),
            Self::Yaml => {
                outgate_policy::from_yaml("", text.as_bytes()).map_err(|_| "it is not valid YAML")
            }
        }
    }
}

/// Calls `visit` with every string in a document and the keys that lead to it.
pub(super) fn strings<'a>(value: &'a Value, mut visit: impl FnMut(&[&'a str], &'a str)) {
    descend(value, &mut Vec::new(), &mut visit);
}

/// The items of a list, the values of a table, or nothing.
pub(super) fn members(value: &Value) -> impl Iterator<Item = &Value> {
    let values = value.as_object().into_iter().flat_map(|table| table.values());
    value.as_array().into_iter().flatten().chain(values)
}

/// Trimmed lines, without blank ones and `#` comments.
pub(super) fn lines(text: &str) -> impl Iterator<Item = &str> {
    let code = text.lines().map(|line| line.split(" #").next().unwrap_or_default().trim());
    code.filter(|line| !line.is_empty() && !line.starts_with('#'))
}

pub(super) fn unquote(text: &str) -> &str {
    text.trim().trim_matches(['"', '\''])
}

fn descend<'a>(
    value: &'a Value,
    keys: &mut Vec<&'a str>,
    visit: &mut impl FnMut(&[&'a str], &'a str),
) {
    match value {
        Value::String(text) => visit(keys, text),
        Value::Array(items) => items.iter().for_each(|item| descend(item, keys, visit)),
        Value::Object(fields) => {
            for (key, field) in fields {
                keys.push(key);
                descend(field, keys, visit);
                keys.pop();
            }
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}
