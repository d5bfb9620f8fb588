//! E2B's sandbox options: `allowOut` beats `denyOut`, and what neither names is allowed.

use anyhow::{bail, ensure};
use serde_json::Value;

use super::document::strings;
use super::place::{Place, Reach};
use super::plan::{Plan, afford};
use super::ports::Ports;

pub(super) fn plan(options: &Value) -> anyhow::Result<Plan> {
    let network = options.get("network").unwrap_or(options);
    // The default is open, so any other file would be read as allowing everything.
    let has = |map: &Value, keys: [&str; 2]| keys.iter().any(|key| map.get(key).is_some());
    ensure!(
        has(network, ALLOW) || has(network, DENY) || has(options, INTERNET),
        "there is no allowOut, denyOut or allowInternetAccess"
    );
    let mut plan = Plan::default();
    let known = [ALLOW, DENY, INTERNET].concat();
    plan.unread(network, &known);
    if options.get("network").is_some() {
        plan.unread(options, &["network", INTERNET[0], INTERNET[1]]);
    }
    let both = |[camel, snake]: [&str; 2]| {
        anyhow::Ok([strings(network, camel)?, strings(network, snake)?].concat())
    };
    let (allowed, denied) = (both(ALLOW)?, both(DENY)?);
    afford(allowed.len(), denied.len())?;

    for text in &allowed {
        let entry = format!("allowOut {text}");
        match range(text) {
            Some(range) => plan.add_all_traffic(true, &entry, &range),
            None if *text == "*" => {
                plan.add(true, &entry, Some(Place::every_name()), &Ports::web())
            }
            None => plan.add(true, &entry, Place::host(text, Reach::Below), &Ports::web()),
        }
    }
    let holes: Vec<_> = allowed.iter().copied().filter_map(range).collect();
    for text in denied {
        let Some(range) = range(text) else { bail!("denyOut takes only addresses, not {text}") };
        let (entry, pieces) = (format!("denyOut {text}"), range.without(&holes));
        if pieces != [range] {
            plan.changed(&entry, "the ranges of allowOut are cut out of it, since they win");
        }
        pieces.iter().for_each(|piece| plan.add_all_traffic(false, &entry, piece));
    }
    let mut open = !plan.steps.iter().any(|step| !step.allow && step.place == Place::Anywhere);
    for key in INTERNET {
        match options[key] {
            Value::Null => {}
            Value::Bool(internet) => open &= internet,
            _ => bail!("`{key}` must be true or false"),
        }
    }
    if open {
        plan.add_all_traffic(true, "no denyOut of 0.0.0.0/0", &Place::Anywhere);
    }
    Ok(plan)
}

fn range(text: &str) -> Option<Place> {
    if text == "0.0.0.0/0" { Some(Place::Anywhere) } else { Place::range(text) }
}

// Each as the JavaScript and the Python SDK spell it.
const ALLOW: [&str; 2] = ["allowOut", "allow_out"];
const DENY: [&str; 2] = ["denyOut", "deny_out"];
const INTERNET: [&str; 2] = ["allowInternetAccess", "allow_internet_access"];
