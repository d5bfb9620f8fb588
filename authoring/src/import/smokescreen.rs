//! Smokescreen's ACL: a service's domains, the global denies, the global allows, then its action.

use anyhow::{Context, bail, ensure};
use outgate_policy::{Mode, Ports};
use serde_json::Value;

use super::document::{items, strings};
use super::place::{HostSet, Subdomains};
use super::plan::RuleList;

pub(super) fn plan(acl: &Value, select: Option<&str>) -> anyhow::Result<RuleList> {
    ensure!(acl["version"] == "v1", "expected `version: v1`");
    let service = service(acl, select)?;
    let mut plan = RuleList::default();
    let known = ["version", "services", "default", "global_deny_list", "global_allow_list"];
    plan.unread_rules(acl, &known)?;
    plan.unread_rules(service, &["name", "project", "action", "allowed_domains"])?;
    for (map, key, allow) in [
        (service, "allowed_domains", true),
        (acl, "global_deny_list", false),
        (acl, "global_allow_list", true),
    ] {
        for glob in strings(map, key)? {
            let (entry, place) = (format!("{key} {glob}"), HostSet::host(glob, Subdomains::Below));
            if allow && place.as_ref().is_some_and(HostSet::is_private) {
                plan.lost(&entry, "Smokescreen refuses a private address unless a flag opens it");
            } else {
                plan.add(allow, &entry, place, &Ports::all());
            }
        }
    }
    match service["action"].as_str() {
        Some("enforce") => {}
        Some("open") => plan.add(true, "action: open", Some(HostSet::Anywhere), &Ports::all()),
        Some("report") => {
            plan.draft.mode = Some(Mode::Audit);
            plan.open("action: report", "becomes `mode: audit`, in which unlisted traffic passes");
        }
        _ => bail!("`action` must be enforce, report or open"),
    }
    Ok(plan)
}

/// A misspelt name is refused: Smokescreen would give it the default rule, which may be wider.
fn service<'a>(acl: &'a Value, select: Option<&str>) -> anyhow::Result<&'a Value> {
    let named = |service: &'a Value| (service["name"].as_str().unwrap_or_default(), service);
    let mut services: Vec<_> = items(acl, "services")?.iter().map(named).collect();
    services.extend(acl.get("default").filter(|rule| !rule.is_null()).map(|r| ("default", r)));
    let names = services.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
    services.first().context("there are no services and no default")?;
    services.retain(|(name, _)| select.is_none_or(|select| select == *name));
    match (&services[..], select) {
        ([(_, only)], _) => Ok(only),
        ([_, ..], Some(name)) => bail!("several services are called {name}"),
        _ => bail!("choose a service with --select: {names}"),
    }
}
