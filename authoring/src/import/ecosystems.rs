//! The named sets of hosts that a GitHub agentic workflow can list, filled in from presets.

use anyhow::{Context, anyhow, ensure};
use outgate_policy::{Ports, Preset, PresetStore, PresetSummary};
use serde_json::Value;

use super::document;
use super::place::{HostSet, Subdomains};
use super::plan::RuleList;
use crate::draft::DraftRule;

pub(super) fn allow(
    name: &str,
    presets: &dyn PresetStore,
    plan: &mut RuleList,
) -> anyhow::Result<()> {
    let entry = format!("allowed {name}");
    if let Some(preset) = operators(name, presets)? {
        ensure!(!preset.deny_only, "the preset {name} is a list of things to deny");
        // Its rules bypass the steps, where a deny of everything is applied and never written.
        if plan.steps.iter().any(|step| !step.allow && step.place == HostSet::Anywhere) {
            plan.lost(&entry, "everything is denied first");
            return Ok(());
        }
        plan.changed(&entry, "stands for the rules of the operator's preset of that name");
        for rule in &preset.rules {
            plan.draft.allow.push(DraftRule::new(parse(rule)?).comment(&entry));
        }
    } else if let Some((_, known, outside)) = BUILT_IN.iter().find(|(other, ..)| *other == name) {
        plan.changed(&entry, format!("only its hosts in {} are kept", known.join(", ")));
        for preset in Preset::built_in().filter(|preset| known.contains(&preset.name())) {
            let rules = preset.summary()?.rules;
            let hosts = rules.iter().map(|rule| target(rule));
            for host in hosts.filter(|host| !outside.iter().any(|end| host.ends_with(end))) {
                plan.add(true, &entry, HostSet::name(host, Subdomains::Itself), &Ports::web());
            }
        }
    } else if name == LOOPBACK {
        plan.dropped(&entry, "a sandbox's own loopback needs no rule");
    } else {
        plan.lost(
            &entry,
            format!("{}, or find them with `policy init` or `run --learn`", how(name)),
        );
    }
    Ok(())
}

/// A built-in preset is only part of an ecosystem, and so is of no use for blocking it.
pub(super) fn block(
    name: &str,
    presets: &dyn PresetStore,
    plan: &mut RuleList,
) -> anyhow::Result<()> {
    let entry = format!("blocked {name}");
    match operators(name, presets)? {
        Some(preset) => {
            plan.changed(&entry, "stands for the hosts of the operator's preset of that name");
            for rule in &preset.rules {
                let rule = parse(rule)?;
                let line = rule.as_str().or(rule["host"].as_str()).or(rule["cidr"].as_str());
                let host = target(line.unwrap_or_default());
                let place =
                    HostSet::range(host).or_else(|| HostSet::domain(host.trim_matches('.')));
                plan.add(false, &entry, place, &Ports::all());
            }
        }
        None if name == LOOPBACK => plan.dropped(&entry, "no rule can open the host's loopback"),
        None => plan.deny_all(&entry, &how(name)),
    }
    Ok(())
}

/// How to supply an ecosystem's hosts.
fn how(name: &str) -> String {
    let is_taken = Preset::built_in().any(|preset| preset.name().split('@').next() == Some(name));
    let or_preset = format!(" or in the preset file {name}.yaml (see --preset-dir)");
    let or_preset = if is_taken { "" } else { &or_preset };
    format!("its hosts are not built in; list them in its place{or_preset}")
}

/// The operator's preset of this name, or else its highest version.
fn operators(name: &str, presets: &dyn PresetStore) -> anyhow::Result<Option<PresetSummary>> {
    let rank = |other: &str| match other.strip_prefix(name)? {
        "" => Some(u64::MAX),
        version => version.strip_prefix('@')?.parse().ok(),
    };
    let names = presets.names().map_err(|error| anyhow!(error))?;
    let Some((_, best)) = names.iter().filter_map(|it| Some((rank(it)?, it))).max() else {
        return Ok(None);
    };
    let preset = presets.read(best).map_err(|error| anyhow!(error))?;
    preset.summary().map(Some).with_context(|| format!("the preset {best} is invalid"))
}

/// A rule of a preset's summary, which is text or a map on one line.
fn parse(rule: &str) -> anyhow::Result<Value> {
    if rule.starts_with('{') { document::parse("a preset", rule) } else { Ok(rule.into()) }
}

/// The middle of `[scheme://]target[:ports]`.
fn target(rule: &str) -> &str {
    let rest = rule.split_once("://").map_or(rule, |(_, rest)| rest);
    match rest.strip_prefix('[') {
        Some(bracketed) => bracketed.split(']').next().unwrap_or_default(),
        None if rest.matches(':').count() > 1 => rest,
        None => rest.split(':').next().unwrap_or_default(),
    }
}

/// An ecosystem, the presets that lie within it, and the endings of their hosts that do not.
/// The versions are fixed, since a later one may have hosts that the ecosystem lacks.
const BUILT_IN: [(&str, &[&str], &[&str]); 4] = [
    ("github", &["github@1"], &[]),
    (
        "containers",
        &["docker-hub@1", "ghcr@1", "quay@1"],
        &[".amazonaws.com", ".cloudflarestorage.com", ".githubusercontent.com"],
    ),
    ("codex-vendor", &["openai@1"], &[]),
    ("gemini-vendor", &["gemini@1"], &[]),
];
const LOOPBACK: &str = "local";
