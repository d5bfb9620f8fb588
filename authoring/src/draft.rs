//! A commented policy for a person to review, written from text that nobody vouches for.

use anyhow::Context;
use outgate_common::text::escaped;
use outgate_policy::{Errors, Policy, Source, yaml_string};
use serde::Serialize;
use serde_json::{Map, Value};

/// The policy being written. Comments are one line each, and may hold any text.
#[derive(Default, Serialize)]
pub struct Draft {
    /// Comments above the rules.
    #[serde(skip)]
    pub(crate) header: Vec<String>,
    /// Left out of the file if `None`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) mode: Option<outgate_policy::Mode>,
    pub(crate) allow: Vec<DraftRule>,
    pub(crate) deny: Vec<DraftRule>,
    /// Comments below the rules.
    #[serde(skip)]
    pub footer: Vec<String>,
    /// An object that says where the rules came from.
    #[serde(skip)]
    pub(crate) report: Value,
}

/// One rule. A single comment stands beside it, and several stand above it.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct DraftRule {
    rule: Value,
    comments: Vec<String>,
}

impl Draft {
    /// The file, which is known to compile.
    pub fn yaml(&self) -> anyhow::Result<String> {
        let mut text: String = self.header.iter().map(|line| comment(line) + "\n").collect();
        text += "version: 1\n";
        text.extend(self.mode.map(|mode| format!("mode: {mode}\n")));
        text += if self.allow.is_empty() { "allow: []\n" } else { "allow:\n" };
        text.extend(self.allow.iter().map(DraftRule::yaml));
        text += if self.deny.is_empty() { "" } else { "deny:\n" };
        text.extend(self.deny.iter().map(DraftRule::yaml));
        text += if self.footer.is_empty() { "" } else { "\n" };
        text.extend(self.footer.iter().map(|line| comment(line) + "\n"));
        compile(&text).context("cannot write a valid policy")?;
        Ok(text)
    }

    /// The file as `policy` and its entries as `allow` and `deny`, beside the fields of the report.
    pub fn json(&self) -> anyhow::Result<Value> {
        let mut fields: Map<_, _> = serde_json::from_value(serde_json::to_value(self)?)?;
        fields.insert("policy".to_owned(), self.yaml()?.into());
        fields.extend(
            serde_json::from_value::<Option<Map<_, _>>>(self.report.clone())?.unwrap_or_default(),
        );
        Ok(fields.into())
    }
}

impl DraftRule {
    /// A rule on one line, as a string, or a rule's keys, as a JSON object.
    pub(crate) fn new(rule: impl Into<Value>) -> Self {
        Self { rule: rule.into(), comments: Vec::new() }
    }

    pub(crate) fn comment(mut self, text: impl Into<String>) -> Self {
        self.comments.push(text.into());
        self
    }

    /// Why `allow` cannot hold it, if so: it is malformed, or names what the guard keeps closed.
    pub(crate) fn refusal_as_allow(&self) -> Option<String> {
        self.refusal("allow")
    }

    /// Why `deny` cannot hold it, if so.
    pub(crate) fn refusal_as_deny(&self) -> Option<String> {
        self.refusal("deny")
    }

    fn refusal(&self, list: &str) -> Option<String> {
        let errors = compile(&format!("{list}:\n  - {}\n", flow(&self.rule))).err()?;
        Some(errors.problems().first().map(|problem| problem.message.clone()).unwrap_or_default())
    }

    fn yaml(&self) -> String {
        let rule = format!("  - {}", block(&self.rule).unwrap_or_else(|| flow(&self.rule)));
        match &*self.comments {
            [only] if rule.len().max(COLUMN) + only.len() < WIDTH => {
                format!("{rule:COLUMN$}  {}\n", comment(only))
            }
            all => {
                let above: String =
                    all.iter().map(|line| format!("  {}\n", comment(line))).collect();
                format!("{above}{rule}\n")
            }
        }
    }
}

fn compile(text: &str) -> Result<Policy, Errors> {
    Policy::compile(&[Source::file("the new policy", text.as_bytes())?])
}

fn comment(text: &str) -> String {
    format!("# {}", escaped(text)).trim_end().to_owned()
}

/// A rule that lists calls, with each of its entries on a line.
fn block(rule: &Value) -> Option<String> {
    rule.get("mcp").or(rule.get("graphql"))?;
    let mut text = format!("host: {}", flow(rule.get("host")?));
    for (key, entries) in rule.as_object()?.iter().filter(|(key, _)| *key != "host") {
        text += &format!("\n    {key}:");
        text.extend(entries.as_array()?.iter().map(|entry| format!("\n      - {}", flow(entry))));
    }
    Some(text)
}

/// A value on one line.
fn flow(value: &Value) -> String {
    match value {
        Value::String(text) => scalar(text),
        Value::Array(items) => {
            format!("[{}]", items.iter().map(flow).collect::<Vec<_>>().join(", "))
        }
        Value::Object(fields) => {
            let mut fields: Vec<_> = fields.iter().collect();
            fields
                .sort_by_key(|(key, _)| !matches!(key.as_str(), "host" | "cidr" | "peer" | "path"));
            let field = |(key, value): (&String, _)| format!("{}: {}", scalar(key), flow(value));
            format!("{{{}}}", fields.into_iter().map(field).collect::<Vec<_>>().join(", "))
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => value.to_string(),
    }
}

/// Bare where YAML can read it only as this text; otherwise quoted, in printable ASCII.
fn scalar(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-/:".contains(c);
    if text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(is_plain)
        && !text.ends_with(':')
        && !text.eq_ignore_ascii_case("null")
    {
        return text.to_owned();
    }
    yaml_string(text)
}

/// Where comments beside rules line up; most names end before it.
const COLUMN: usize = 40;
/// A comment that would pass this column goes above its rule.
const WIDTH: usize = 100;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn no_text_becomes_a_rule() {
        let hostile = "x\"}\n  - evil.test\r  - evil.test\u{85}  - evil.test\u{2028}\x1b[2J\\";
        let entry = DraftRule::new(json!({ "host": "*.a.test", "ports": [22], "reason": hostile }));
        let draft = Draft {
            header: vec![hostile.into()],
            allow: vec![
                entry.comment(hostile),
                DraftRule::new("b.test:22").comment("a\n  - c.test"),
            ],
            footer: vec![hostile.into()],
            ..Draft::default()
        };
        let text = draft.yaml().expect("it compiles");
        assert!(text.bytes().all(|byte| matches!(byte, b'\n' | b' '..=b'~')), "{text}");
        let plain = compile("allow: ['*.a.test:22', 'b.test:22']").expect("it compiles");
        assert_eq!(compile(&text).expect("it compiles").hash(), plain.hash());
    }
}
