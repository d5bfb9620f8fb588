//! sandbox-runtime's settings: denies come first, and an entry without a port means every port.
//!
//! Claude Code keeps them under `sandbox`, and adds the domains of its `WebFetch` permissions.

use anyhow::{Context, ensure};
use outgate_policy::Ports;
use serde_json::Value;

use super::document::strings;
use super::place::{HostSet, Subdomains};
use super::plan::RuleList;

pub(super) fn plan(file: &Value) -> anyhow::Result<RuleList> {
    let (settings, permissions) = (file.get("sandbox").unwrap_or(file), &file["permissions"]);
    let network = &settings["network"];
    ensure!(!network.is_null() || !permissions.is_null(), "there is no `network`");
    ensure!(
        file.get("sandbox").is_none() || file.get("network").is_none(),
        "there is a `network` beside `sandbox`; move its lists into `sandbox.network`"
    );
    let mut plan = RuleList::default();
    plan.unread(file, &["sandbox", "network", "permissions"]);
    plan.unread(settings, &["network", "permissions"]);
    let known = [&[ALLOWED, DENIED, RESOLVED, "deniedDomainReasons"], &FILTERED[..]].concat();
    plan.unread_rules(network, &known)?;
    plan.unread_rules(permissions, &["allow", "deny"])?;

    for key in FILTERED.into_iter().filter(|&key| !network[key].is_null() && network[key] != false)
    {
        plan.deny_all(key, "it implies a filter that is not in the file; remove it to go on");
    }
    add(&mut plan, network, DENIED, false)?;
    add_permissions(&mut plan, permissions, "deny")?;
    // An allowed address is exempt from the list of resolved ones.
    let allowed = strings(network, ALLOWED)?.into_iter().map(destination);
    let exempt = allowed.filter(|(_, ports)| *ports == Ports::all()).filter_map(|(place, _)| place);
    let exempt: Vec<_> = exempt.collect();
    for text in strings(network, RESOLVED)? {
        let entry = format!("{RESOLVED} {text}");
        let range = HostSet::range(text).with_context(|| format!("{entry} is not a range"))?;
        plan.denies_more(&entry, "also holds for addresses that are dialled without a name");
        for piece in range.without(&exempt) {
            plan.add(false, &entry, Some(piece), &Ports::all());
        }
    }
    add(&mut plan, network, ALLOWED, true)?;
    add_permissions(&mut plan, permissions, "allow")?;
    Ok(plan)
}

fn add(plan: &mut RuleList, network: &Value, key: &str, allow: bool) -> anyhow::Result<()> {
    for text in strings(network, key)? {
        let (place, ports) = destination(text);
        // Only the deny list may hold a bare `*`.
        let place = place.filter(|place| !allow || *place != HostSet::Anywhere);
        plan.add(allow, &format!("{key} {text}"), place, &ports);
    }
    Ok(())
}

fn add_permissions(plan: &mut RuleList, permissions: &Value, list: &str) -> anyhow::Result<()> {
    let (allow, key) = (list == "allow", format!("permissions.{list}"));
    for rule in strings(permissions, list)? {
        let compact = rule.split_whitespace().collect::<String>().to_lowercase();
        let argument = compact.strip_prefix("webfetch").filter(|it| !matches!(*it, "" | "(*)"));
        // The rules of other tools are not quoted, since a command may hold a secret.
        let Some(argument) = argument else {
            plan.dropped(&key, "only `WebFetch(domain:...)` rules apply to the sandbox's network");
            continue;
        };
        let domain = argument.strip_prefix("(domain:").and_then(|rest| rest.strip_suffix(')'));
        let (place, ports) = match domain.map(|domain| (domain, destination(domain))) {
            Some(("*", _)) if allow => (Some(HostSet::every_name()), Ports::all()),
            // A `*` inside a name holds only for fetches, which are under the policy too.
            Some((domain, (None, ports))) if !allow => match domain.strip_prefix("*.") {
                Some(base) => (HostSet::glob(base, Subdomains::Below), ports),
                None => (HostSet::glob(domain, Subdomains::Itself), ports),
            },
            Some((_, (place, ports))) => {
                (place.filter(|it| !allow || *it != HostSet::Anywhere), ports)
            }
            None => (None, Ports::all()),
        };
        plan.add(allow, &format!("{key} {rule}"), place, &ports);
    }
    Ok(())
}

fn destination(text: &str) -> (Option<HostSet>, Ports) {
    let ported = text.rsplit_once(':').and_then(|(host, port)| {
        let port = port.parse().ok().filter(|&port| port > 0)?;
        (host.ends_with(']') || !host.contains(':')).then(|| (host, Ports::of(&[port])))
    });
    let (host, ports) = ported.unwrap_or((text, Ports::all()));
    let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    (
        if host == "*" { Some(HostSet::Anywhere) } else { HostSet::host(host, Subdomains::Below) },
        ports,
    )
}

const ALLOWED: &str = "allowedDomains";
const DENIED: &str = "deniedDomains";
const RESOLVED: &str = "deniedResolvedAddresses";
/// These hand requests to a filter whose rules are not in the file.
const FILTERED: [&str; 5] =
    ["mitmProxy", "refuseOpaqueTunnels", "filterRequest", "httpProxyPort", "socksProxyPort"];
