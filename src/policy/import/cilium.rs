//! Cilium's network policies: `egressDeny` beats `egress`, and the DNS proxy bounds every name.

use anyhow::{bail, ensure};
use serde_json::Value;

use super::document::{items, other_keys, strings};
use super::place::{Place, Reach};
use super::plan::{Plan, Step, afford};
use super::ports::Ports;

/// One `spec`, under the name by which it is selected.
type Spec<'a> = (String, &'a Value);

pub(super) fn plan(documents: &[Value], select: Option<&str>) -> anyhow::Result<Plan> {
    let mut plan = Plan::default();
    let specs = specs(documents, &mut plan)?;
    ensure!(!specs.is_empty(), "there is no CiliumNetworkPolicy");
    let is_chosen = |name: &str| {
        select.is_none_or(|select| name == select || name.split('/').next() == Some(select))
    };
    let chosen: Vec<_> = specs.iter().filter(|(name, _)| is_chosen(name)).collect();
    let pods = chosen.first().map(|(_, spec)| &spec["endpointSelector"]);
    let Some(pods) =
        pods.filter(|&pods| chosen.iter().all(|(_, s)| s["endpointSelector"] == *pods))
    else {
        let names: Vec<_> = specs.iter().map(|(name, _)| name.as_str()).collect();
        bail!("choose a policy with --select: {}", names.join(", "));
    };

    // A deny holds for every pod that its policy selects, whichever policy was chosen.
    for (name, spec) in specs.iter().filter(|(_, s)| !are_apart(pods, &s["endpointSelector"])) {
        for (number, rule) in (1..).zip(items(spec, "egressDeny")?) {
            add(rule, false, &format!("{name} egressDeny {number}"), &mut plan)?;
        }
    }
    let mut lookups = Vec::new();
    for (name, spec) in chosen {
        plan.unread(spec, &["endpointSelector", "description", "labels", "egress", "egressDeny"]);
        for (number, rule) in (1..).zip(items(spec, "egress")?) {
            add(rule, true, &format!("{name} egress {number}"), &mut plan)?;
            for ports in items(rule, "toPorts")? {
                lookups.extend(items(&ports["rules"], "dns")?.iter().map(names));
            }
        }
    }
    if !lookups.is_empty() && !lookups.contains(&Some(Place::every_name())) {
        bound_names(&lookups.into_iter().flatten().collect::<Vec<_>>(), &mut plan)?;
    }
    Ok(plan)
}

fn specs<'a>(documents: &'a [Value], plan: &mut Plan) -> anyhow::Result<Vec<Spec<'a>>> {
    let mut found = Vec::new();
    for document in documents {
        let name = document["metadata"]["name"].as_str().unwrap_or("unnamed");
        match document["kind"].as_str() {
            Some("CiliumNetworkPolicy" | "CiliumClusterwideNetworkPolicy") => {
                found.extend(document.get("spec").map(|spec| (name.to_owned(), spec)));
                let numbered = (1..).zip(items(document, "specs")?);
                found.extend(numbered.map(|(number, spec)| (format!("{name}/{number}"), spec)));
            }
            Some(kind) if kind.ends_with("List") => {
                found.extend(specs(items(document, "items")?, plan)?);
            }
            Some(kind) => plan.dropped(&format!("{kind} {name}"), "it is not a Cilium policy"),
            None => ensure!(other_keys(document, &[]).is_empty(), "a document has no `kind`"),
        }
    }
    Ok(found)
}

/// Whether no pod can match both selectors.
fn are_apart(a: &Value, b: &Value) -> bool {
    let mut labels = a["matchLabels"].as_object().into_iter().flatten();
    labels.any(|(key, value)| b["matchLabels"].get(key).is_some_and(|other| other != value))
}

fn add(rule: &Value, allow: bool, at: &str, plan: &mut Plan) -> anyhow::Result<()> {
    let others = other_keys(rule, &["toFQDNs", "toCIDR", "toCIDRSet", "toEntities", "toPorts"]);
    if allow && !others.is_empty() {
        plan.dropped(at, format!("a policy has nothing like {}", others.join(" or ")));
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
        places.push(("toPorts".to_owned(), Some(Place::Anywhere)));
    }
    let [tcp, udp] = ports(rule, allow, at, plan)?;
    for (text, place) in places {
        let before = plan.steps.len();
        plan.add(allow, &format!("{at}, {text}"), place, &tcp);
        let twin = plan.steps.get(before).cloned();
        plan.steps.extend(twin.map(|step| Step { udp: true, ports: udp.clone(), ..step }));
    }
    Ok(())
}

/// Each destination of a rule, as it was written and as it was understood.
fn places(
    rule: &Value,
    allow: bool,
    at: &str,
    plan: &mut Plan,
) -> anyhow::Result<Vec<(String, Option<Place>)>> {
    let mut places = Vec::new();
    for selector in items(rule, "toFQDNs")? {
        let text = selector["matchName"].as_str().or(selector["matchPattern"].as_str());
        let text = text.unwrap_or("toFQDNs");
        if is_suffix(text) {
            plan.changed(&format!("{at}, {text}"), "other names that end like it are left out");
        }
        places.push((text.to_owned(), names(selector).filter(|_| allow)));
    }
    places.extend(strings(rule, "toCIDR")?.iter().map(|text| ((*text).into(), Place::range(text))));
    for set in items(rule, "toCIDRSet")? {
        let text = set["cidr"].as_str().unwrap_or("a CIDR group");
        let holes: Option<Vec<_>> = strings(set, "except")?.into_iter().map(Place::range).collect();
        match Place::range(text).zip(holes) {
            Some((range, holes)) => {
                places.extend(range.without(&holes).into_iter().map(|p| (text.into(), Some(p))));
            }
            None => places.push((text.to_owned(), None)),
        }
    }
    for entity in strings(rule, "toEntities")? {
        match entity {
            "world" | "all" => places.push((entity.to_owned(), Some(Place::Anywhere))),
            "world-ipv4" => places.push((entity.to_owned(), Place::range("0.0.0.0/0"))),
            "world-ipv6" => places.push((entity.to_owned(), Place::range("::/0"))),
            _ if allow => places.push((entity.to_owned(), None)),
            _ => places.extend(cluster(at, plan)),
        }
    }
    Ok(places)
}

/// What a deny of pods or nodes must cover, when their addresses are unknown.
fn cluster(at: &str, plan: &mut Plan) -> [(String, Option<Place>); 5] {
    plan.changed(at, "the cluster's addresses are unknown, so the private ranges are denied");
    ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7"]
        .map(|range| ("the cluster".to_owned(), Place::range(range)))
}

/// The ports of TCP and of UDP.
fn ports(rule: &Value, allow: bool, at: &str, plan: &mut Plan) -> anyhow::Result<[Ports; 2]> {
    let groups = items(rule, "toPorts")?;
    if groups.is_empty() {
        return Ok([Ports::all(), Ports::all()]);
    }
    let [mut tcp, mut udp] = [Ports::default(), Ports::default()];
    for group in groups {
        let conditions = other_keys(group, &["ports"]);
        if allow && !conditions.is_empty() {
            let keys = conditions.join(" and ");
            plan.dropped(at, format!("ports with `{keys}` are left out, as they would allow more"));
            continue;
        }
        let listed = items(group, "ports")?;
        if listed.is_empty() && allow {
            plan.dropped(at, "an entry of toPorts names no port");
        } else if listed.is_empty() {
            return Ok([Ports::all(), Ports::all()]);
        }
        for port in listed {
            let numbers = numbers(port).unwrap_or_else(|| {
                let fate = if allow { "left out" } else { "taken as every port" };
                plan.changed(at, format!("port {} is not a number, and is {fate}", port["port"]));
                if allow { Ports::default() } else { Ports::all() }
            });
            match port["protocol"].as_str().unwrap_or_default().to_ascii_uppercase().as_str() {
                "TCP" => tcp = tcp.or(&numbers),
                "UDP" => udp = udp.or(&numbers),
                "" | "ANY" => (tcp, udp) = (tcp.or(&numbers), udp.or(&numbers)),
                other => plan.dropped(at, format!("{other} never leaves a sandbox")),
            }
        }
    }
    Ok([tcp, udp])
}

fn numbers(port: &Value) -> Option<Ports> {
    let number = |value: &Value| value.as_u64().or_else(|| value.as_str()?.parse().ok());
    match (number(&port["port"])?, number(&port["endPort"]).unwrap_or(0)) {
        (0, 0) => Some(Ports::all()),
        (low, high) => Ports::parse(&format!("{low}-{}", high.max(low))),
    }
}

/// A `matchName` or a `matchPattern`, in which only a leading `**.` crosses a dot.
fn names(selector: &Value) -> Option<Place> {
    if let Some(name) = selector["matchName"].as_str() {
        return Place::name(name, Reach::Itself);
    }
    let pattern = selector["matchPattern"].as_str()?;
    match pattern.split_once('.') {
        _ if pattern == "*" => Some(Place::every_name()),
        Some(("**", base)) => Place::glob(base, Reach::Below),
        Some(("*", base)) => Place::glob(base, Reach::OneBelow),
        _ if is_suffix(pattern) => Place::glob(&pattern[1..], Reach::Itself),
        _ => Place::glob(pattern, Reach::Itself),
    }
}

/// `*example.com`, which a policy refuses because it also matches notexample.com.
fn is_suffix(pattern: &str) -> bool {
    pattern.strip_prefix('*').is_some_and(|rest| rest.starts_with(char::is_alphanumeric))
}

/// Keeps of each allow the names that the DNS proxy would have looked up.
fn bound_names(lookups: &[Place], plan: &mut Plan) -> anyhow::Result<()> {
    afford(lookups.len(), plan.steps.len())?;
    for step in std::mem::take(&mut plan.steps) {
        let by_name = step.allow && !matches!(step.place, Place::Range(_));
        if !by_name || lookups.iter().any(|lookup| lookup.covers(&step.place)) {
            plan.steps.push(step);
            continue;
        }
        plan.changed(&step.entry, "only the names that `rules.dns` lets it look up are kept");
        let kept = lookups.iter().filter_map(|lookup| lookup.and(&step.place, true));
        plan.steps.extend(kept.map(|place| Step { place, ..step.clone() }));
    }
    Ok(())
}
