//! From "the first match decides" to "any deny wins".
//!
//! A deny that covers a later allow takes its ports from that allow. One that covers only part of
//! it must be written, and then also beats earlier allows: that narrows them, and is reported.

use std::collections::HashSet;

use anyhow::bail;
use outgate_policy::{Hostname, Mode, Ports};
use serde_json::{Value, json};

use super::place::{HostSet, Subdomains};
use super::plan::{Note, OrderedRule, RuleList, afford};
use crate::draft::{Draft, DraftRule};

/// A step and its position.
type Ranked = (usize, OrderedRule);

pub(super) fn draft(mut plan: RuleList) -> anyhow::Result<(Draft, Vec<Note>)> {
    let steps = std::mem::take(&mut plan.steps).into_iter().enumerate();
    let (mut allows, denies): (Vec<_>, Vec<_>) =
        steps.filter(|(_, step)| !step.ports.is_empty()).partition(|(_, step)| step.allow);
    afford(allows.len(), denies.len())?;
    let had_allows = !allows.is_empty();
    allows.retain_mut(|allow| trim(allow, &denies, &mut plan));
    let denies: Vec<_> = denies.into_iter().filter_map(|d| keep(d, &allows, &mut plan)).collect();

    let mut written = HashSet::new();
    for step in allows.iter().map(|(_, step)| step).chain(&denies) {
        for rule in rules(step) {
            if written.insert((step.allow, rule.to_string())) {
                write(step, rule, &mut plan)?;
            }
        }
    }
    let mut seen = HashSet::new();
    plan.notes.retain(|note| seen.insert(note.clone()));
    let is_closed = plan.draft.allow.is_empty() && plan.draft.mode != Some(Mode::Audit);
    if is_closed && (plan.lost_allow || plan.widened_deny && had_allows) {
        bail!("nothing that it allows could be kept:\n{}", summary(&plan.notes));
    }
    Ok((plan.draft, plan.notes))
}

fn summary(notes: &[Note]) -> String {
    let shown = notes.iter().take(MAX_SHOWN).map(|note| format!("  {note}"));
    let more = (notes.len() > MAX_SHOWN).then(|| format!("  and {} more", notes.len() - MAX_SHOWN));
    shown.chain(more).collect::<Vec<_>>().join("\n")
}

/// Takes from an allow the ports on which it is wholly denied first. Says whether any are left.
fn trim((rank, allow): &mut Ranked, denies: &[Ranked], plan: &mut RuleList) -> bool {
    for (_, deny) in denies.iter().take_while(|(other, _)| other < rank) {
        if deny.udp != allow.udp || !deny.place.covers(&allow.place) {
            continue;
        }
        allow.ports = allow.ports.difference(&deny.ports);
        if allow.ports.is_empty() {
            let message = format!("{} is denied first, by {}", allow.place, deny.entry);
            plan.dropped(&allow.entry, message);
            return false;
        }
    }
    true
}

/// The deny to write for this step, if one is needed or does no harm.
fn keep((rank, mut deny): Ranked, allows: &[Ranked], plan: &mut RuleList) -> Option<OrderedRule> {
    let audit = plan.draft.mode == Some(Mode::Audit);
    if deny.place == HostSet::Anywhere && !audit {
        // It has been taken from every later allow, and the default denies the rest.
        return None;
    }
    let near: Vec<_> = allows.iter().filter(|(_, a)| a.place.touches(&deny.place)).collect();
    let is_bare =
        |allow: &OrderedRule| plan.allows_bare_range && matches!(allow.place, HostSet::Range(_));
    let mut needed = if audit { Ports::all() } else { Ports::default() };
    for (other, allow) in near.iter().filter(|(_, allow)| allow.udp == deny.udp) {
        if *other > rank {
            needed = needed.union(&allow.ports);
        } else if allow.place.covers(&deny.place) && !is_bare(allow) {
            deny.ports = deny.ports.difference(&allow.ports);
        }
    }
    let harmed = |ports: &Ports| -> Vec<&OrderedRule> {
        let spared = near.iter().filter(|(other, allow)| *other < rank || allow.udp != deny.udp);
        spared.map(|(_, allow)| allow).filter(|a| !a.ports.intersection(ports).is_empty()).collect()
    };
    let ports = match harmed(&deny.ports).is_empty() {
        true => deny.ports.clone(),
        false => deny.ports.intersection(&needed),
    };
    if ports.is_empty() {
        let why = "an allow beats it, and what no rule allows is denied anyway";
        plan.dropped(&deny.entry, format!("the deny of {} is not needed: {why}", deny.place));
        return None;
    }
    for allow in harmed(&ports) {
        let message =
            format!("any part of it in {} is denied, since a deny always wins", deny.place);
        plan.changed(&allow.entry, message);
    }
    Some(OrderedRule { ports, ..deny })
}

fn write(step: &OrderedRule, rule: Value, plan: &mut RuleList) -> anyhow::Result<()> {
    let entry = DraftRule::new(rule).comment(&step.entry);
    if !step.allow {
        if let Some(why) = entry.refusal_as_deny() {
            bail!("{} cannot be written as a deny: {why}", step.entry);
        }
        plan.draft.deny.push(entry);
    } else if let Some(why) = entry.refusal_as_allow() {
        plan.lost(&step.entry, why);
    } else {
        if step.place == HostSet::Anywhere || step.place == HostSet::every_name() {
            plan.open(&step.entry, "allows the whole public internet, but no private range");
        } else if matches!(&step.place, HostSet::Names(base, _) if base == "*") {
            plan.open(&step.entry, "allows every public name that has few enough labels");
        }
        plan.draft.allow.push(entry);
    }
    Ok(())
}

/// The step in the policy's language.
fn rules(step: &OrderedRule) -> Vec<Value> {
    let udp = step.udp && step.allow;
    let scheme = if udp { "udp://" } else { "" };
    let by_name = matches!(step.place, HostSet::Names(..));
    let usual = match step.allow {
        true => by_name && !udp && step.ports == Ports::web(),
        false => step.ports == Ports::all(),
    };
    let ports = if usual { String::new() } else { format!(":{}", step.ports) };
    let line = |target: &str| format!("{scheme}{target}{ports}");
    let place = match &step.place {
        // A name that looks like a typo is worth dropping from an allow, but not from a deny.
        HostSet::Names(name, Subdomains::Itself) if !step.allow => {
            name.parse::<Hostname>().map_or_else(|_| name.clone(), |name| name.in_rule())
        }
        place => place.to_string(),
    };
    match &step.place {
        HostSet::Anywhere => ["*", "0.0.0.0/0", "[::/0]"].map(|all| line(all).into()).into(),
        HostSet::Names(_, Subdomains::Within(most)) => {
            vec![json!({ "host": line(&place), "depth": most })]
        }
        HostSet::Range(net) if net.addr().is_ipv6() => vec![line(&format!("[{net}]")).into()],
        HostSet::Names(..) | HostSet::Range(_) => vec![line(&place).into()],
    }
}

/// A list of thousands of hosts has a note for each, and the cause comes before them.
const MAX_SHOWN: usize = 30;
