//! Entries that name a preset, and the files behind them.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde::Serialize;

use super::fields::{MapEntries, PRESET, PRESET_FILE};
use super::{rule, values};
use crate::errors::{Errors, Flaw, Reporter};
use crate::ports::Ports;
use crate::preset::Preset;
use crate::rule::{Effect, Origin, Rule};
use crate::yaml::{self, Node, Value};

/// Gives the preset that a name stands for.
pub(crate) type Find<'a> = &'a mut dyn FnMut(&str) -> Result<Preset, Flaw>;

/// An entry that names a preset.
pub(super) struct PresetRef {
    name: String,
    expires: Option<Timestamp>,
    reason: Option<Arc<str>>,
}

/// What a preset holds, for people.
#[derive(Debug, Serialize)]
pub struct PresetSummary {
    /// What it lets out.
    pub note: String,
    /// Whether it may stand only in `deny`.
    pub deny_only: bool,
    /// Its rules, each on one line.
    pub rules: Vec<String>,
}

impl Preset {
    /// Checks it, and says what it holds.
    pub fn summary(&self) -> Result<PresetSummary, Errors> {
        let contents = contents(self)?;
        let rules = contents.rules.iter().map(|rule| match contents.effect {
            Effect::Allow => rule.spelling(),
            Effect::Deny => rule.short_spelling(Effect::Deny),
        });
        Ok(PresetSummary {
            note: contents.note.to_string(),
            deny_only: contents.effect == Effect::Deny,
            rules: rules.collect(),
        })
    }
}

/// What a preset's file says.
struct Contents {
    name: Arc<str>,
    note: Arc<str>,
    /// The list that its rules were written for.
    effect: Effect,
    rules: Vec<Rule>,
}

/// Turns the entries of one source into rules, reading each preset once.
pub(super) struct Expander<'a> {
    file: Arc<str>,
    find: Find<'a>,
    known: HashMap<String, Result<Contents, Flaw>>,
    expanded: usize,
}

impl<'a> Expander<'a> {
    pub(super) fn new(file: &str, find: Find<'a>) -> Self {
        Self { file: file.into(), find, known: HashMap::new(), expanded: 0 }
    }

    /// Adds the rules that one entry stands for.
    pub(super) fn read(
        &mut self,
        node: &Node,
        effect: Effect,
        report: &mut Reporter,
        rules: &mut Vec<Rule>,
    ) {
        if !is_mention(node) {
            rules.extend(rule::read(node, effect, &self.file, report));
        } else if let Some(mention) = PresetRef::read(node, effect, report) {
            let expansion = self.expand(&mention, effect, node.line);
            let expansion = report.check(&node.span, expansion).into_iter().flatten();
            let span = (node.span.start, node.span.end);
            rules.extend(expansion.map(|rule| Rule { span, ..rule }));
        }
    }

    fn expand(
        &mut self,
        mention: &PresetRef,
        effect: Effect,
        line: usize,
    ) -> Result<Vec<Rule>, Flaw> {
        let name = &mention.name;
        if self.known.len() == MAX_PRESETS && !self.known.contains_key(name) {
            return Err(Flaw::new(format!("the file names more than {MAX_PRESETS} presets")));
        }
        let load = || contents(&(self.find)(name)?).map_err(|errors| broken(name, &errors));
        let preset = self.known.entry(name.clone()).or_insert_with(load);
        let preset = preset.as_ref().map_err(Flaw::clone)?;
        if (preset.effect, effect) == (Effect::Deny, Effect::Allow) {
            return Err(Flaw::new(format!("`{name}` is a list of things to deny"))
                .help("move it under `deny`"));
        }
        self.expanded += preset.rules.len();
        if self.expanded > MAX_EXPANDED {
            return Err(Flaw::new(format!("the presets come to more than {MAX_EXPANDED} rules")));
        }
        let adopt = |rule: &Rule| {
            let reason = mention.reason.clone().or_else(|| rule.origin.as_ref()?.reason.clone());
            let origin =
                Origin { file: self.file.clone(), line, reason, preset: Some(preset.name.clone()) };
            let rule = if preset.effect == effect {
                let expires = rule.expires.into_iter().chain(mention.expires).min();
                Rule { expires, ..rule.clone() }
            } else {
                // Whoever denies a service means its hosts, not some of their ports.
                Rule { depth: rule.depth, ..Rule::new(rule.target.clone(), Ports::all(), None) }
            };
            Rule { origin: Some(origin), ..rule }
        };
        Ok(preset.rules.iter().map(adopt).collect())
    }
}

impl PresetRef {
    /// Reads a node for which [`is_mention`] holds.
    pub(super) fn read(node: &Node, effect: Effect, report: &mut Reporter) -> Option<Self> {
        if let Some(text) = node.as_text() {
            let name = report.check(&node.span, name(text.strip_prefix(PREFIX)?))?;
            return Some(Self { name, expires: None, reason: None });
        }
        let fields = MapEntries::of(node, &PRESET, report);
        let expires = fields.value("expires", report, |text| match effect {
            Effect::Allow => values::expiry(text),
            Effect::Deny => Err(Flaw::new(rule::DENY_CANNOT_EXPIRE)),
        });
        let reason = fields.value("reason", report, values::reason);
        Some(Self { name: fields.value("preset", report, name)?, expires, reason })
    }

    /// On one line, which reads back as the same entry.
    pub(super) fn spelling(&self) -> String {
        match self.expires {
            Some(expires) => format!("{{preset: \"{}\", expires: \"{expires}\"}}", self.name),
            None => format!("{PREFIX}{}", self.name),
        }
    }
}

pub(super) fn is_mention(node: &Node) -> bool {
    match &node.value {
        Value::Text(text) => text.trim_start().starts_with(PREFIX),
        Value::Map(pairs) => pairs.iter().any(|(key, _)| key.as_text() == Some("preset")),
        Value::Null | Value::List(_) => false,
    }
}

/// Reads a preset's file.
fn contents(preset: &Preset) -> Result<Contents, Errors> {
    yaml::read(&preset.file, &preset.text, |root, report| {
        let fields = MapEntries::of(root, &PRESET_FILE, report);
        fields.value("version", report, values::version);
        let note = fields.value("note", report, values::reason).unwrap_or_default();
        let (key, effect) = match (fields.pair("allow"), fields.pair("deny")) {
            (Some(_), Some((deny, _))) => {
                report
                    .add(deny.span.clone(), Flaw::new("a preset has `allow` or `deny`, not both"));
                ("allow", Effect::Allow)
            }
            (Some(_), None) => ("allow", Effect::Allow),
            (None, _) => ("deny", Effect::Deny),
        };
        // A file that is being rewritten is empty for a moment, and must not drop its denials.
        if fields.list(key).next().is_none() && report.is_clean() {
            report
                .add(root.span.clone(), Flaw::new("a preset needs rules, under `allow` or `deny`"));
        }
        let (file, entries) = (preset.file.as_str().into(), fields.rules(key, report));
        let read = |node: &Node| {
            if is_mention(node) {
                return report.check(&node.span, Err(Flaw::new("a preset cannot name another")));
            }
            rule::read(node, effect, &file, report)
        };
        let rules = entries.filter_map(read).collect();
        Contents { name: preset.name.as_str().into(), note, effect, rules }
    })
}

fn name(text: &str) -> Result<String, Flaw> {
    let name = text.trim().to_ascii_lowercase();
    let is_plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.' | '@');
    if name.starts_with(char::is_alphanumeric) && name.chars().all(is_plain) {
        return Ok(name);
    }
    Err(Flaw::new(format!("`{text}` is not the name of a preset"))
        .help("write one name, such as github or github@1"))
}

fn broken(name: &str, errors: &Errors) -> Flaw {
    let first = errors.problems().iter().take(1);
    let first = first.map(|it| format!("{}:{}: {}", it.file, it.line, it.message));
    Flaw::new(format!("the preset `{name}` is invalid: {}", String::from_iter(first)))
        .help("`outgate policy presets` shows all of its errors")
}

const PREFIX: &str = "preset:";
/// Each name costs a look at the operator's folder.
const MAX_PRESETS: usize = 256;
/// As many rules as the largest file could have spelled out.
const MAX_EXPANDED: usize = 1_000_000;
