//! The shapes that keys take: a map of known keys, a list, a single value.

use crate::errors::{Flaw, Reporter};
use crate::yaml::{Node, Value};

/// A JSON Schema of policy files. It knows their shapes; what the values say is for the reader.
pub const SCHEMA: &str = include_str!("../../schema.json");

/// A kind of map, and the keys that it takes.
pub(super) struct Shape {
    /// Completes "`key` belongs …".
    place: &'static str,
    example: &'static str,
    pub(super) keys: &'static [&'static str],
}

pub(super) const POLICY: Shape = Shape {
    place: "at the top level",
    example: "allow: [example.com]",
    keys: &["version", "mode", "allow", "ask", "deny", "only", "ingress", "limits", "tests"],
};

pub(super) const RULE: Shape = Shape {
    place: "inside a rule",
    example: "{host: example.com, ports: [22]}",
    keys: &[
        "host", "cidr", "peer", "ports", "protocol", "private", "depth", "expires", "id", "reason",
        "http", "git", "mcp", "graphql",
    ],
};

pub(super) const HTTP: Shape = Shape {
    place: "inside an entry of `http`",
    example: "http: [{methods: [GET], path: /docs/**}]",
    keys: &["methods", "path", "json"],
};

pub(super) const GIT: Shape = Shape {
    place: "inside an entry of `git`",
    example: "git: [{repo: acme/app, push: [refs/heads/agent/*]}]",
    keys: &["repo", "push"],
};

pub(super) const MCP: Shape = Shape {
    place: "inside an entry of `mcp`",
    example: "mcp: [{path: /mcp, tools: [search]}]",
    keys: &["path", "tools", "resources", "prompts", "methods"],
};

pub(super) const GRAPHQL: Shape = Shape {
    place: "inside an entry of `graphql`",
    example: "graphql: [{path: /graphql, query: [viewer]}]",
    keys: &["path", "query", "mutation", "subscription", "persisted"],
};

pub(super) const CALL: Shape = Shape {
    place: "inside an item of `tools` or `prompts`",
    example: "tools: [{name: create_issue, arguments: {/repo: acme/app}}]",
    keys: &["name", "arguments"],
};

pub(super) const CONDITION: Shape = Shape {
    place: "under a JSON pointer",
    example: "/tools/*/type: {not: [web_*]}",
    keys: &["not", "only"],
};

pub(super) const PRESET: Shape = Shape {
    place: "inside an entry of `allow` or `deny`",
    example: "- preset: github",
    keys: &["preset", "expires", "reason"],
};

pub(super) const PRESET_FILE: Shape = Shape {
    place: "at the top level",
    example: "allow: [example.com]",
    keys: &["version", "note", "allow", "deny"],
};

pub(super) const TEST: Shape = Shape {
    place: "inside an entry of `tests`",
    example: "- deny: example.com:443",
    keys: &[
        "allow",
        "ask",
        "deny",
        "protocol",
        "method",
        "push",
        "call",
        "arguments",
        "body",
        "resolves_to",
        "reason",
    ],
};

pub(super) const INGRESS: Shape = Shape {
    place: "inside an entry of `ingress`",
    example: "{from: host, ports: [8080]}",
    keys: &["from", "ports"],
};

pub(super) const LIMITS: Shape = Shape {
    place: "under `limits`",
    example: "upload: 100 MB",
    keys: &[
        "connections",
        "connections_per_second",
        "upload",
        "download",
        "bandwidth",
        "wildcard_names",
    ],
};

/// The entries of a map whose keys have been checked.
pub(super) struct MapEntries<'n, 'a> {
    pairs: &'n [(Node<'a>, Node<'a>)],
    /// Whether something was reported, which may be why a required key is missing.
    pub(super) flawed: bool,
}

impl<'n, 'a> MapEntries<'n, 'a> {
    pub(super) fn of(node: &'n Node<'a>, shape: &Shape, report: &mut Reporter) -> Self {
        let mut fields = Self { pairs: &[], flawed: false };
        match &node.value {
            Value::Null => {}
            Value::Map(pairs) => fields.pairs = pairs,
            Value::Text(_) | Value::List(_) => {
                let flaw = Flaw::new(format!("expected keys with values {}", shape.place));
                report.add(node.span.clone(), flaw.help(format!("such as `{}`", shape.example)));
                fields.flawed = true;
            }
        }
        for (key, _) in fields.pairs {
            let known = key.as_text().map_or(Err(Flaw::new("expected a key")), |k| shape.check(k));
            fields.flawed |= report.check(&key.span, known).is_none();
        }
        fields
    }

    /// The key as it stands in the file, and its value.
    pub(super) fn pair(&self, key: &str) -> Option<&'n (Node<'a>, Node<'a>)> {
        self.pairs.iter().find(|(name, _)| name.as_text() == Some(key))
    }

    /// The entries of a list. One value may stand for a list of itself, and blanks are skipped.
    pub(super) fn list(&self, key: &str) -> impl Iterator<Item = &'n Node<'a>> + use<'n, 'a> {
        let entries = self.pair(key).map(|(_, node)| match &node.value {
            Value::List(entries) => entries,
            Value::Null | Value::Text(_) | Value::Map(_) => std::slice::from_ref(node),
        });
        entries.into_iter().flatten().filter(|entry| !matches!(entry.value, Value::Null))
    }

    /// The entries of `allow` or `deny`. A lone `-a.test.` could be a name, but is far more likely
    /// a list that lacks its space, and a deny would then miss its host.
    pub(super) fn rules(
        &self,
        key: &str,
        report: &mut Reporter,
    ) -> impl Iterator<Item = &'n Node<'a>> + use<'n, 'a> {
        let mut entries = self.list(key);
        if let Some((_, node)) = self.pair(key)
            && let Some(name) = node.as_text().and_then(|text| text.strip_prefix('-'))
        {
            let flaw = Flaw::new("a list needs a space after its dash");
            report.add(node.span.clone(), flaw.help(format!("write `- {}`", name.trim())));
            entries.next();
        }
        entries
    }

    /// The single value of a key; `None` if it is absent or has been reported.
    pub(super) fn value<T>(
        &self,
        key: &str,
        report: &mut Reporter,
        parse: impl FnOnce(&str) -> Result<T, Flaw>,
    ) -> Option<T> {
        let (name, node) = self.pair(key)?;
        match node.value {
            Value::Null => report.check(&name.span, Err(no_value(key))),
            _ => report.check(&node.span, single(key, node).and_then(parse)),
        }
    }

    /// The sound values of a key that takes one or more; `None` if it is absent.
    pub(super) fn values<T>(
        &self,
        key: &str,
        report: &mut Reporter,
        parse: impl Fn(&str) -> Result<T, Flaw>,
    ) -> Option<Vec<T>> {
        let (name, _) = self.pair(key)?;
        if self.list(key).next().is_none() {
            report.add(name.span.clone(), no_value(key));
        }
        let read = |node: &Node| report.check(&node.span, single(key, node).and_then(&parse));
        Some(self.list(key).filter_map(read).collect())
    }
}

impl Shape {
    fn check(&self, key: &str) -> Result<(), Flaw> {
        if self.keys.contains(&key) {
            return Ok(());
        }
        if self.keys == PRESET.keys && RULE.keys.contains(&key) {
            return Err(Flaw::new(format!("`{key}` cannot be set on a preset"))
                .help("write a rule of its own for the host"));
        }
        if self.keys == PRESET_FILE.keys {
            return Err(Flaw::unknown("key", key, self.keys));
        }
        if self.keys == RULE.keys && key.starts_with("pres") {
            return Err(Flaw::unknown("key", key, PRESET.keys));
        }
        if self.keys == CONDITION.keys {
            return Err(Flaw::new(format!("expected `not` or `only`, but this is `{key}`"))
                .help("to judge a key within an object, add it to the pointer"));
        }
        if [(HTTP.keys, "method"), (TEST.keys, "methods")].contains(&(self.keys, key)) {
            return Err(Flaw::unknown("key", key, self.keys));
        }
        let homes =
            [POLICY, RULE, PRESET, INGRESS, LIMITS, HTTP, GIT, MCP, GRAPHQL, CALL, CONDITION, TEST];
        Err(match homes.iter().find(|home| home.keys.contains(&key)) {
            Some(home) => Flaw::new(format!("`{key}` belongs {}", home.place))
                .help(format!("check its indentation, or write as in `{}`", home.example)),
            None => Flaw::unknown("key", key, self.keys),
        })
    }
}

fn single<'n>(key: &str, node: &'n Node) -> Result<&'n str, Flaw> {
    node.as_text().ok_or_else(|| Flaw::new(format!("expected a single value for `{key}`")))
}

fn no_value(key: &str) -> Flaw {
    Flaw::new(format!("`{key}` has no value")).help("give it one, or remove the key")
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::verdict::{Mode, Protocol};

    #[test]
    fn the_schema_has_the_readers_keys_and_words() {
        let schema: serde_json::Value = SCHEMA.parse().unwrap();
        let part = |name: &str| &schema["definitions"][name];
        for (map, shape) in [
            (&schema, POLICY),
            (part("rule"), RULE),
            (part("http"), HTTP),
            (part("git"), GIT),
            (part("mcp"), MCP),
            (part("graphql"), GRAPHQL),
            (part("call"), CALL),
            (part("condition"), CONDITION),
            (part("preset"), PRESET),
            (part("ingress"), INGRESS),
            (part("limits"), LIMITS),
            (part("test"), TEST),
        ] {
            let keys = map["properties"].as_object().unwrap().keys().map(String::as_str);
            assert_eq!(BTreeSet::from_iter(keys), shape.keys.iter().copied().collect());
            assert_eq!(map["additionalProperties"], false);
        }
        let words =
            |map: &serde_json::Value, key| map["properties"][key]["anyOf"][0]["enum"].clone();
        assert_eq!(words(&schema, "mode"), serde_json::json!(Mode::ALL));
        assert_eq!(words(part("rule"), "protocol"), serde_json::json!(Protocol::ALL));
    }
}
