//! The `network` of a GitHub agentic workflow: every domain brings its subdomains, and blocks win.

use anyhow::{Context, bail, ensure};
use outgate_policy::{Ports, PresetStore};
use serde_json::Value;

use super::document::{self, strings};
use super::ecosystems;
use super::place::HostSet;
use super::plan::RuleList;

pub(super) fn plan(name: &str, text: &str, presets: &dyn PresetStore) -> anyhow::Result<RuleList> {
    let workflow = document::parse(name, &front_matter(text)?)?;
    ensure!(workflow.is_object(), "there is no front matter");
    let mut plan = RuleList::default();
    for key in ["imports", "runtimes"].into_iter().filter(|key| workflow.get(key).is_some()) {
        plan.lost(key, "it may allow hosts that are not in this file");
    }
    for key in ["/network/firewall", "/sandbox/agent"] {
        let options = workflow.pointer(key).map(Value::to_string).unwrap_or_default();
        if let Some(option) = FILTERS.iter().find(|option| options.contains(*option)) {
            plan.deny_all(option, "the firewall's own options are not read; remove it to go on");
        }
    }
    let network = &workflow["network"];
    let (blocked, allowed) = match network {
        Value::Object(_) => (strings(network, "blocked")?, strings(network, "allowed")?),
        _ if network.is_null() || network == "defaults" => (Vec::new(), vec!["defaults"]),
        _ => bail!("`network` must be `defaults` or a map"),
    };
    plan.unread_rules(network, &["allowed", "blocked"])?;
    for text in blocked {
        match is_ecosystem(text) {
            true => ecosystems::block(text, presets, &mut plan)?,
            false => add(text, false, &mut plan),
        }
    }
    for text in allowed {
        match is_ecosystem(text) {
            true => ecosystems::allow(text, presets, &mut plan)?,
            false => add(text, true, &mut plan),
        }
    }
    Ok(plan)
}

fn add(text: &str, allow: bool, plan: &mut RuleList) {
    let entry = format!("{} {text}", if allow { "allowed" } else { "blocked" });
    let (host, ports) = match text.split_once("://") {
        Some(("https", host)) if allow => (host, Ports::of(&[443])),
        Some(("http", host)) if allow => (host, Ports::of(&[80])),
        Some(("https" | "http", host)) => {
            plan.denies_more(&entry, "blocks the host under both schemes");
            (host, Ports::all())
        }
        _ => (text, if allow { Ports::web() } else { Ports::all() }),
    };
    plan.add(allow, &entry, HostSet::domain(host), &ports);
}

fn is_ecosystem(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_lowercase())
        && text.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-'))
}

/// The YAML between the first two `---`, on its own line numbers; or all of a file without them.
fn front_matter(text: &str) -> anyhow::Result<String> {
    let lines: Vec<_> = text.lines().collect();
    let is_fence = |line: &&str| line.trim_end() == "---";
    match lines.split_first() {
        Some((first, rest)) if is_fence(first) => {
            let end = rest.iter().position(is_fence).context("the front matter never ends")?;
            Ok(format!("\n{}", rest[..end].join("\n")))
        }
        _ => Ok(text.to_owned()),
    }
}

/// Options of the firewall that refuse part of what `network` allows.
const FILTERS: [&str; 2] = ["allow-urls", "block-domains"];
