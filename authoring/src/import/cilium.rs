//! Cilium's network policies: `egressDeny` beats `egress`, and the DNS proxy bounds every name.

use std::collections::BTreeSet;

use anyhow::{bail, ensure};
use outgate_policy::Ports;
use serde_json::Value;

use super::document::{items, other_keys, strings};
use super::place::{HostSet, Subdomains, port_range};
use super::plan::{OrderedRule, RuleList, afford};

/// One `spec` of a policy.
struct CiliumSpec<'a> {
    /// The policy's name, with `/2` after it for the second of its `specs`.
    name: String,
    namespace: Option<&'a str>,
    rules: &'a Value,
}

pub(super) fn plan(documents: &[Value], select: Option<&str>) -> anyhow::Result<RuleList> {
    let mut plan = RuleList::default();
    let specs = specs(documents, &mut plan)?;
    ensure!(!specs.is_empty(), "there is no CiliumNetworkPolicy");
    let chosen = choose(&specs, select)?;

    // A deny holds for every pod that its policy selects, whichever policy was chosen.
    for CiliumSpec { name, rules, .. } in specs.iter().filter(|spec| !spec.is_apart_from(chosen[0]))
    {
        plan.unread_rules(rules, &SPEC_KEYS)?;
        for (number, rule) in (1..).zip(items(rules, "egressDeny")?) {
            add(rule, false, &format!("{name} egressDeny {number}"), &mut plan)?;
        }
    }
    if !chosen.iter().any(|spec| spec.denies_by_default()) {
        plan.lost(&chosen[0].name, "it leaves unlisted egress open, and the policy does not");
    }
    let mut lookups = Vec::new();
    for CiliumSpec { name, rules, .. } in chosen {
        for (number, rule) in (1..).zip(items(rules, "egress")?) {
            add(rule, true, &format!("{name} egress {number}"), &mut plan)?;
            for ports in items(rule, "toPorts")? {
                lookups.extend(items(&ports["rules"], "dns")?.iter().map(names));
            }
        }
    }
    if !lookups.is_empty() && !lookups.contains(&Some(HostSet::every_name())) {
        bound_names(&lookups.into_iter().flatten().collect::<Vec<_>>(), &mut plan)?;
    }
    Ok(plan)
}

fn specs<'a>(documents: &'a [Value], plan: &mut RuleList) -> anyhow::Result<Vec<CiliumSpec<'a>>> {
    let mut found = Vec::new();
    for document in documents {
        let name = document["metadata"]["name"].as_str().unwrap_or("unnamed");
        let namespace = document["metadata"]["namespace"].as_str();
        let spec = |name, rules| CiliumSpec { name, namespace, rules };
        match document["kind"].as_str() {
            Some("CiliumNetworkPolicy" | "CiliumClusterwideNetworkPolicy") => {
                found.extend(document.get("spec").map(|rules| spec(name.to_owned(), rules)));
                let numbered = (1..).zip(items(document, "specs")?);
                found.extend(
                    numbered.map(|(number, rules)| spec(format!("{name}/{number}"), rules)),
                );
            }
            Some(kind) if kind.ends_with("List") => {
                found.extend(specs(items(document, "items")?, plan)?);
            }
            // Kubernetes' own NetworkPolicy only allows. Those of administrators can also deny.
            Some(kind) if kind.ends_with("NetworkPolicy") && kind != "NetworkPolicy" => {
                bail!("{kind} {name} is not read, and may deny; remove it to import the rest")
            }
            Some(kind) => plan.dropped(&format!("{kind} {name}"), "it is not a Cilium policy"),
            None => ensure!(other_keys(document, &[]).is_empty(), "a document has no `kind`"),
        }
    }
    Ok(found)
}

/// The specs that stand for the sandbox, which all select the same pods. There is at least one.
fn choose<'a>(
    specs: &'a [CiliumSpec<'a>],
    select: Option<&str>,
) -> anyhow::Result<Vec<&'a CiliumSpec<'a>>> {
    let is_chosen = |spec: &&CiliumSpec| {
        let is_it = |name: &str| select == Some(name) || name.split('/').next() == select;
        select.is_none() || is_it(&spec.name) || is_it(&spec.full_name())
    };
    let chosen: Vec<_> = specs.iter().filter(is_chosen).collect();
    let namespaces: BTreeSet<_> = chosen.iter().filter_map(|spec| spec.namespace).collect();
    let is_alike =
        |spec: &&CiliumSpec| SELECTORS.iter().all(|key| spec.rules[key] == chosen[0].rules[key]);
    if chosen.is_empty() || namespaces.len() > 1 || !chosen.iter().all(is_alike) {
        let names: Vec<_> = specs.iter().map(CiliumSpec::full_name).collect();
        bail!("choose a policy with --select: {}", names.join(", "));
    }
    Ok(chosen)
}

impl CiliumSpec<'_> {
    fn full_name(&self) -> String {
        self.namespace.map_or_else(|| self.name.clone(), |space| format!("{space}:{}", self.name))
    }

    /// Whether no pod can match both selectors.
    fn is_apart_from(&self, other: &Self) -> bool {
        let [own, theirs] = [self, other].map(|it| &it.rules["endpointSelector"]["matchLabels"]);
        let differs = |(key, value): (&String, &Value)| {
            value.as_str().zip(theirs[key].as_str()).is_some_and(|(a, b)| a != b)
        };
        own.as_object().into_iter().flatten().any(differs)
    }

    fn denies_by_default(&self) -> bool {
        let has_rules = ["egress", "egressDeny"].iter().any(|key| !self.rules[key][0].is_null());
        self.rules["enableDefaultDeny"]["egress"].as_bool().unwrap_or(has_rules)
    }
}

fn add(rule: &Value, allow: bool, at: &str, plan: &mut RuleList) -> anyhow::Result<()> {
    let others = other_keys(rule, &["toFQDNs", "toCIDR", "toCIDRSet", "toEntities", "toPorts"]);
    if allow && !others.is_empty() {
        plan.lost(at, format!("a policy has nothing like {}", others.join(" or ")));
        return Ok(());
    }
    if others == ["icmps"] && items(rule, "toPorts")?.is_empty() {
        plan.dropped(at, "no rule allows ICMP, so it needs no deny");
        return Ok(());
    }
    let mut places = places(rule, allow, at, plan)?;
    for key in others {
        match key {
            "toEndpoints" | "toNodes" => places.extend(cluster(at, plan)),
            _ => places.push((key.to_owned(), None)),
        }
    }
    // Ports alone hold for every destination, but an empty list of destinations allows none.
    let alone = !allow || rule.as_object().is_some_and(|keys| keys.len() == 1);
    if alone && other_keys(rule, &[]) == ["toPorts"] {
        places.push(("toPorts".to_owned(), Some(HostSet::Anywhere)));
    }
    let [tcp, udp] = ports(rule, allow, at, plan)?;
    for (text, place) in places {
        let before = plan.steps.len();
        plan.add(allow, &format!("{at}, {text}"), place, &tcp);
        let twin = plan.steps.get(before).cloned();
        plan.steps.extend(twin.map(|step| OrderedRule { udp: true, ports: udp.clone(), ..step }));
    }
    Ok(())
}

/// Each destination of a rule, as it was written and as it was understood.
fn places(
    rule: &Value,
    allow: bool,
    at: &str,
    plan: &mut RuleList,
) -> anyhow::Result<Vec<(String, Option<HostSet>)>> {
    let mut places = Vec::new();
    for selector in items(rule, "toFQDNs")? {
        let text = selector["matchName"].as_str().or(selector["matchPattern"].as_str());
        let text = text.unwrap_or("toFQDNs");
        if is_suffix(text) {
            plan.changed(&format!("{at}, {text}"), "other names that end like it are left out");
        }
        places.push((text.to_owned(), names(selector).filter(|_| allow)));
    }
    places
        .extend(strings(rule, "toCIDR")?.iter().map(|text| ((*text).into(), HostSet::range(text))));
    for set in items(rule, "toCIDRSet")? {
        let text = set["cidr"].as_str().unwrap_or("a CIDR group");
        let holes: Option<Vec<_>> =
            strings(set, "except")?.into_iter().map(HostSet::range).collect();
        let is_plain = other_keys(set, &["cidr", "except"]).is_empty();
        match HostSet::range(text).zip(holes).filter(|_| is_plain) {
            Some((range, holes)) => {
                places.extend(range.without(&holes).into_iter().map(|p| (text.into(), Some(p))));
            }
            None => places.push((text.to_owned(), None)),
        }
    }
    for entity in strings(rule, "toEntities")? {
        match entity {
            "world" | "all" => places.push((entity.to_owned(), Some(HostSet::Anywhere))),
            "world-ipv4" => places.push((entity.to_owned(), HostSet::range("0.0.0.0/0"))),
            "world-ipv6" => places.push((entity.to_owned(), HostSet::range("::/0"))),
            _ if allow => places.push((entity.to_owned(), None)),
            _ => places.extend(cluster(at, plan)),
        }
    }
    Ok(places)
}

/// What a deny of pods or nodes must cover, when their addresses are unknown.
fn cluster(
    at: &str,
    plan: &mut RuleList,
) -> impl Iterator<Item = (String, Option<HostSet>)> + use<> {
    plan.denies_more(at, "the cluster's addresses are unknown, so the private ranges are denied");
    HostSet::private().map(|range| ("the cluster".to_owned(), Some(range)))
}

/// The ports of TCP and of UDP.
fn ports(rule: &Value, allow: bool, at: &str, plan: &mut RuleList) -> anyhow::Result<[Ports; 2]> {
    let groups = items(rule, "toPorts")?;
    if groups.is_empty() {
        return Ok([Ports::all(), Ports::all()]);
    }
    let [mut tcp, mut udp] = [Ports::default(), Ports::default()];
    for group in groups {
        let conditions = other_keys(group, &["ports"]);
        if allow && !conditions.is_empty() {
            let keys = conditions.join(" and ");
            plan.lost(at, format!("ports with `{keys}` are left out, as they would allow more"));
            continue;
        }
        let listed = items(group, "ports")?;
        if listed.is_empty() && allow {
            plan.lost(at, "an entry of toPorts names no port");
        } else if listed.is_empty() {
            return Ok([Ports::all(), Ports::all()]);
        }
        for port in listed {
            let numbers = numbers(port).unwrap_or_else(|| {
                let cause = format!("{port} is not a port number or a range");
                if allow {
                    plan.lost(at, cause);
                    return Ports::default();
                }
                plan.denies_more(at, format!("{cause}, and is taken as every port"));
                Ports::all()
            });
            match port["protocol"].as_str().unwrap_or_default().to_ascii_uppercase().as_str() {
                "TCP" => tcp = tcp.union(&numbers),
                "UDP" => udp = udp.union(&numbers),
                "" | "ANY" => (tcp, udp) = (tcp.union(&numbers), udp.union(&numbers)),
                other if allow => plan.lost(at, format!("{other} is neither TCP nor UDP")),
                "SCTP" => plan.dropped(at, "SCTP never leaves a sandbox"),
                other => bail!("{at} denies the protocol {other}, which is not understood"),
            }
        }
    }
    Ok([tcp, udp])
}

fn numbers(port: &Value) -> Option<Ports> {
    let number = |value: &Value| value.as_u64().or_else(|| value.as_str()?.parse().ok());
    if !other_keys(port, &["port", "endPort", "protocol"]).is_empty() {
        return None;
    }
    let end = if port["endPort"].is_null() { 0 } else { number(&port["endPort"])? };
    match (number(&port["port"])?, end) {
        (0, 0) => Some(Ports::all()),
        (low, high) => port_range(&format!("{low}-{}", high.max(low))),
    }
}

/// A `matchName` or a `matchPattern`, in which only a leading `**.` crosses a dot.
fn names(selector: &Value) -> Option<HostSet> {
    if let Some(name) = selector["matchName"].as_str() {
        return HostSet::name(name, Subdomains::Itself);
    }
    let pattern = selector["matchPattern"].as_str()?;
    match pattern.split_once('.') {
        _ if pattern == "*" => Some(HostSet::every_name()),
        Some(("**", base)) => HostSet::glob(base, Subdomains::Below),
        Some(("*", base)) => HostSet::glob(base, Subdomains::Within(1)),
        _ if is_suffix(pattern) => HostSet::glob(&pattern[1..], Subdomains::Itself),
        _ => HostSet::glob(pattern, Subdomains::Itself),
    }
}

/// `*example.com`, which a policy refuses because it also matches notexample.com.
fn is_suffix(pattern: &str) -> bool {
    pattern.strip_prefix('*').is_some_and(|rest| rest.starts_with(char::is_alphanumeric))
}

/// Keeps of each allow the names that the DNS proxy would have looked up.
fn bound_names(lookups: &[HostSet], plan: &mut RuleList) -> anyhow::Result<()> {
    afford(lookups.len(), plan.steps.len())?;
    for step in std::mem::take(&mut plan.steps) {
        let by_name = step.allow && !matches!(step.place, HostSet::Range(_));
        if !by_name || lookups.iter().any(|lookup| lookup.covers(&step.place)) {
            plan.steps.push(step);
            continue;
        }
        plan.lost_allow = true;
        plan.changed(&step.entry, "only the names that `rules.dns` lets it look up are kept");
        let kept = lookups.iter().filter_map(|lookup| lookup.and(&step.place, true));
        plan.steps.extend(kept.map(|place| OrderedRule { place, ..step.clone() }));
    }
    Ok(())
}

const SELECTORS: [&str; 2] = ["endpointSelector", "nodeSelector"];
/// The keys of a spec that are read, or that say nothing about egress.
const SPEC_KEYS: [&str; 7] = [
    "endpointSelector",
    "description",
    "labels",
    "egress",
    "egressDeny",
    "enableDefaultDeny",
    "ingressDeny",
];
