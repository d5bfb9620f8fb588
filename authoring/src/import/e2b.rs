//! E2B's sandbox options: `allowOut` beats `denyOut`, and what neither names is allowed.

use anyhow::{bail, ensure};
use outgate_policy::Ports;
use serde_json::Value;

use super::document::{other_keys, strings};
use super::place::{HostSet, Subdomains};
use super::plan::{RuleList, afford};

pub(super) fn plan(options: &Value) -> anyhow::Result<RuleList> {
    // A key counts on either level, so that a misplaced deny is not lost.
    let maps = [options, &options["network"]];
    let known = [ALLOW, DENY, INTERNET].concat();
    // The default is open, so any other file would be read as allowing everything.
    ensure!(
        maps.iter().any(|map| known.iter().any(|key| map.get(key).is_some())),
        "there is no allowOut, denyOut or allowInternetAccess"
    );
    let mut plan = RuleList::default();
    let (mut allowed, mut denied, mut open) = (Vec::new(), Vec::new(), true);
    for map in maps {
        let known = [&known[..], &["network"]].concat();
        plan.unread_rules(map, &known)?;
        let is_switch = |key: &&str| key.to_lowercase().contains("internet");
        if let Some(key) = other_keys(map, &known).into_iter().find(is_switch) {
            bail!("`{key}` is not understood; did you mean {}?", INTERNET[0]);
        }
        for (allow, deny) in ALLOW.into_iter().zip(DENY) {
            allowed.extend(strings(map, allow)?);
            denied.extend(strings(map, deny)?);
        }
        for key in INTERNET {
            match map[key] {
                Value::Null => {}
                Value::Bool(internet) => open &= internet,
                _ => bail!("`{key}` must be true or false"),
            }
        }
    }
    afford(allowed.len(), denied.len())?;

    let mut holes = Vec::new();
    for &text in &allowed {
        let entry = format!("allowOut {text}");
        match range(text) {
            Some(range) if range.is_private() => {
                plan.lost(&entry, "E2B refuses private ranges, whatever allowOut says");
            }
            Some(range) => {
                plan.add_all_traffic(true, &entry, &range);
                holes.push(range);
            }
            None if text == "*" => {
                plan.add(true, &entry, Some(HostSet::every_name()), &Ports::web())
            }
            None => plan.add(true, &entry, HostSet::host(text, Subdomains::Below), &Ports::web()),
        }
    }
    for text in denied {
        let Some(range) = range(text) else { bail!("denyOut takes only addresses, not {text}") };
        open &= range != HostSet::Anywhere;
        let (entry, pieces) = (format!("denyOut {text}"), range.without(&holes));
        if pieces != [range] {
            plan.changed(&entry, "the ranges of allowOut are cut out of it, since they win");
        }
        pieces.iter().for_each(|piece| plan.add_all_traffic(false, &entry, piece));
    }
    let entry = "no denyOut of 0.0.0.0/0";
    if open && allowed.iter().any(|text| range(text).is_none()) {
        plan.changed(entry, "E2B takes domains only along with one, so the rest is denied");
    } else if open {
        plan.add_all_traffic(true, entry, &HostSet::Anywhere);
    }
    Ok(plan)
}

fn range(text: &str) -> Option<HostSet> {
    if text == "0.0.0.0/0" { Some(HostSet::Anywhere) } else { HostSet::range(text) }
}

// Each as the JavaScript and the Python SDK spell it.
const ALLOW: [&str; 2] = ["allowOut", "allow_out"];
const DENY: [&str; 2] = ["denyOut", "deny_out"];
const INTERNET: [&str; 2] = ["allowInternetAccess", "allow_internet_access"];
