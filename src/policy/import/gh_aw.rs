//! The `network` of a GitHub agentic workflow: every domain brings its subdomains, and blocks win.

use anyhow::{Context, bail};
use serde_json::Value;

use super::document::{self, strings};
use super::place::{Place, Reach};
use super::plan::Plan;
use super::ports::Ports;

pub(super) fn plan(name: &str, text: &str) -> anyhow::Result<Plan> {
    let workflow = document::parse(name, &front_matter(text)?)?;
    let mut plan = Plan::default();
    for key in ["imports", "runtimes"].into_iter().filter(|key| workflow.get(key).is_some()) {
        plan.dropped(key, "it may bring network rules that are not in this file");
    }
    let network = &workflow["network"];
    match network {
        _ if !workflow.is_object() => bail!("there is no front matter"),
        Value::Object(_) => plan.unread(network, &["allowed", "blocked"]),
        _ if network.is_null() || network == "defaults" => {
            plan.dropped("network: defaults", ECOSYSTEM);
            return Ok(plan);
        }
        _ => bail!("`network` must be `defaults` or a map"),
    }
    for (key, allow) in [("blocked", false), ("allowed", true)] {
        for text in strings(network, key)? {
            let entry = format!("{key} {text}");
            let (host, ports) = match text.split_once("://") {
                Some(("https", host)) if allow => (host, Ports::one(443)),
                Some(("http", host)) if allow => (host, Ports::one(80)),
                Some(("https" | "http", host)) => {
                    plan.changed(&entry, "blocks the host under both schemes");
                    (host, Ports::all())
                }
                _ => (text, if allow { Ports::web() } else { Ports::all() }),
            };
            if !is_ecosystem(text) {
                plan.add(allow, &entry, place(host), &ports);
            } else if allow {
                plan.dropped(&entry, ECOSYSTEM);
            } else {
                plan.changed(&entry, format!("taken to deny everything: {ECOSYSTEM}"));
                plan.add(false, &entry, Some(Place::Anywhere), &ports);
            }
        }
    }
    Ok(plan)
}

fn place(host: &str) -> Option<Place> {
    Place::host(host, Reach::ItselfAndBelow).map(|place| match place {
        Place::Names(base, _) => Place::Names(base, Reach::ItselfAndBelow),
        address => address,
    })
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

const ECOSYSTEM: &str = "an ecosystem's hosts are not built in; list them in its place, \
                         or find them with `policy init` or `run --learn`";
