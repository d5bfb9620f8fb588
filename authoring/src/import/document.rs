//! YAML and JSON of other tools, whose unknown keys must be seen to be reported.

use anyhow::{Context, bail};
use serde_json::Value;

pub(super) fn parse(name: &str, text: &str) -> anyhow::Result<Value> {
    // People comment their JSON with `//`. Emptying those lines keeps the numbers of the others.
    let is_code = |line: &&str| !line.trim_start().starts_with("//");
    let lines: Vec<_> =
        text.split('\n').map(|line| Some(line).filter(is_code).unwrap_or("")).collect();
    Ok(outgate_policy::from_yaml(name, lines.join("\n").as_bytes())?)
}

/// Each document of a stream that `---` divides.
pub(super) fn parse_all(name: &str, text: &str) -> anyhow::Result<Vec<Value>> {
    let lines: Vec<_> = text.lines().collect();
    let is_divider = |line: &&str| line.split('#').next().map(str::trim_end) == Some("---");
    let parts = lines.split(is_divider).map(|lines| lines.join("\n"));
    let parse = |(index, part): (usize, String)| match index {
        0 => parse(name, &part),
        _ => parse(&format!("{name} (after divider {index})"), &part),
    };
    parts.enumerate().map(parse).collect()
}

/// The list under `key`, which is empty if there is none.
pub(super) fn items<'a>(map: &'a Value, key: &str) -> anyhow::Result<&'a [Value]> {
    match &map[key] {
        _ if !map.is_object() && !map.is_null() => bail!("expected a map that may hold `{key}`"),
        Value::Null => Ok(&[]),
        Value::Array(items) => Ok(items),
        _ => bail!("`{key}` must be a list"),
    }
}

pub(super) fn strings<'a>(map: &'a Value, key: &str) -> anyhow::Result<Vec<&'a str>> {
    let texts = items(map, key)?.iter().map(Value::as_str).collect::<Option<_>>();
    texts.with_context(|| format!("`{key}` must be a list of strings"))
}

/// The keys that are not `known` and say something.
pub(super) fn other_keys<'a>(map: &'a Value, known: &[&str]) -> Vec<&'a str> {
    let is_set = |value: &Value| !value.is_null() && value.as_array().is_none_or(|a| !a.is_empty());
    let pairs = map.as_object().into_iter().flatten().filter(|(_, value)| is_set(value));
    pairs.map(|(key, _)| key.as_str()).filter(|key| !known.contains(key)).collect()
}
