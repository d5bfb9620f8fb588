//! sandbox-runtime's settings: denies come first, and an entry without a port means every port.

use anyhow::Context;
use serde_json::Value;

use super::document::strings;
use super::place::{Place, Reach};
use super::plan::Plan;
use super::ports::Ports;

pub(super) fn plan(settings: &Value) -> anyhow::Result<Plan> {
    let settings = settings.get("sandbox").unwrap_or(settings);
    let network = settings.get("network").context("there is no `network`")?;
    let mut plan = Plan::default();
    plan.unread(settings, &["network"]);
    plan.unread(network, &[ALLOWED, DENIED, RESOLVED, FILTERED[0], FILTERED[1]]);

    for key in FILTERED.into_iter().filter(|&key| !network[key].is_null() && network[key] != false)
    {
        plan.add(false, key, None, &Ports::all());
    }
    add(&mut plan, network, DENIED, false)?;
    // An allowed address is exempt from the list of resolved ones.
    let allowed = strings(network, ALLOWED)?.into_iter().map(destination);
    let exempt = allowed.filter(|(_, ports)| *ports == Ports::all()).filter_map(|(place, _)| place);
    let exempt: Vec<_> = exempt.collect();
    for text in strings(network, RESOLVED)? {
        let entry = format!("{RESOLVED} {text}");
        let range = Place::range(text).with_context(|| format!("{entry} is not a range"))?;
        plan.changed(&entry, "also holds for addresses that are dialled without a name");
        for piece in range.without(&exempt) {
            plan.add(false, &entry, Some(piece), &Ports::all());
        }
    }
    add(&mut plan, network, ALLOWED, true)?;
    Ok(plan)
}

fn add(plan: &mut Plan, network: &Value, key: &str, allow: bool) -> anyhow::Result<()> {
    for text in strings(network, key)? {
        let (place, ports) = destination(text);
        // Only the deny list may hold a bare `*`.
        let place = place.filter(|place| !allow || *place != Place::Anywhere);
        plan.add(allow, &format!("{key} {text}"), place, &ports);
    }
    Ok(())
}

fn destination(text: &str) -> (Option<Place>, Ports) {
    let ported = text.rsplit_once(':').and_then(|(host, port)| {
        let port = port.parse().ok().filter(|&port| port > 0)?;
        (host.ends_with(']') || !host.contains(':')).then(|| (host, Ports::one(port)))
    });
    let (host, ports) = ported.unwrap_or((text, Ports::all()));
    let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    (if host == "*" { Some(Place::Anywhere) } else { Place::host(host, Reach::Below) }, ports)
}

const ALLOWED: &str = "allowedDomains";
const DENIED: &str = "deniedDomains";
const RESOLVED: &str = "deniedResolvedAddresses";
/// These hand requests to a filter whose rules are not in the file.
const FILTERED: [&str; 2] = ["mitmProxy", "refuseOpaqueTunnels"];
