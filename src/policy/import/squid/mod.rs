//! Squid's access lines: the first whose ACLs all hold decides, and else the opposite of the last.

mod acl;
mod config;

use std::collections::VecDeque;
use std::path::Path;

use anyhow::{Context, bail, ensure};

use self::acl::Test;
use self::config::{Acl, Config, Line};
use super::place::Place;
use super::plan::{Plan, Step, afford};
use super::ports::Ports;

/// The connections that one line matches.
struct Match {
    places: Vec<Place>,
    except: Vec<Place>,
    ports: Ports,
}

pub(super) fn plan(path: &Path, text: &str, select: Option<&str>) -> anyhow::Result<Plan> {
    let config = Config::parse(path, text)?;
    let selected = select.map(|name| acl(&config, name)).transpose()?;
    ensure!(
        selected.is_none_or(|acl| acl.is_about_client() || acl.is_about_place()),
        "--select takes an ACL of clients or of destinations"
    );
    let mut plan = Plan::default();
    let wanted = select.filter(|_| selected.is_some_and(Acl::is_about_place));
    let lines = [vetoes(&config), access(&config, wanted, &mut plan)?].concat();

    // From the last line up, because a negation is written in terms of the lines after it.
    let end = Line { entry: "the end of the list".into(), ..everything("deny") };
    let (mut steps, mut notes) = (VecDeque::new(), VecDeque::from_iter(plan.notes.drain(..)));
    for line in lines.iter().chain([&end]).rev() {
        let client = selected.filter(|acl| acl.is_about_client());
        let matched = matched(line, &config, client, &mut plan).context(line.entry.clone())?;
        let earlier = line_steps(line, &matched, &steps)?;
        earlier.into_iter().rev().for_each(|step| steps.push_front(step));
        ensure!(steps.len() <= MAX_STEPS, "the negations make more than {MAX_STEPS} rules");
        plan.notes.drain(..).rev().for_each(|note| notes.push_front(note));
    }

    let terms = lines.iter().filter(|line| line.action == "allow").flat_map(|line| &line.terms);
    let is_client = |name: &&String| acl(&config, name).is_ok_and(Acl::is_about_client);
    let mut clients: Vec<_> = terms.filter(is_client).cloned().collect();
    clients.sort();
    clients.dedup();
    if select.is_none() && !clients.is_empty() && !steps.iter().any(|step| step.allow) {
        bail!("say which client the sandbox is with --select: {}", clients.join(", "));
    }
    (plan.steps, plan.notes) = (steps.into(), notes.into());
    Ok(plan)
}

fn acl<'a>(config: &'a Config, name: &str) -> anyhow::Result<&'a Acl> {
    config.acls.get(&name.to_ascii_lowercase()).with_context(|| format!("there is no ACL {name}"))
}

fn everything(action: &str) -> Line {
    let entry = "the default, which is the opposite of the last line".into();
    Line {
        directive: "http_access".into(),
        action: action.into(),
        terms: vec!["all".into()],
        entry,
    }
}

/// The lines of `http_access` with their default; of the allows, only those that name `wanted`.
fn access(config: &Config, wanted: Option<&str>, plan: &mut Plan) -> anyhow::Result<Vec<Line>> {
    let mut lines = config.lines.clone();
    lines.retain(|line| line.directive == "http_access");
    match (lines.last(), wanted) {
        (None, None) => {
            bail!("there is no http_access line; to allow one ACL, name it with --select")
        }
        (None, Some(name)) => {
            let entry = format!("acl {name}");
            plan.changed(&entry, "no http_access line uses it, so it is taken as an allowlist");
            lines.push(Line { terms: vec![name.into()], entry, ..everything("allow") });
        }
        (Some(last), _) if last.action == "deny" && last.terms != ["all"] => {
            lines.push(everything("allow"));
        }
        (Some(_), _) => {}
    }
    lines.retain(|line| {
        let names = |wanted: &str| line.terms.iter().any(|term| term.eq_ignore_ascii_case(wanted));
        let keep = line.action == "deny" || wanted.is_none_or(names);
        if !keep {
            plan.dropped(&line.entry, "it does not name the selected ACL");
        }
        keep
    });
    Ok(lines)
}

/// The other directives that can refuse a request, as denies to put before `http_access`.
fn vetoes(config: &Config) -> Vec<Line> {
    let mut directives: Vec<_> = config.lines.iter().map(|line| line.directive.as_str()).collect();
    directives.sort_unstable();
    directives.dedup();
    let is_step = |term: &str| acl(config, term).is_ok_and(|acl| acl.kind == "at_step");
    let mut vetoes = Vec::new();
    for directive in directives.into_iter().filter(|&directive| directive != "http_access") {
        let mut lines = config.lines.clone();
        lines.retain(|line| line.directive == directive);
        if let Some(last) = lines.last().filter(|last| last.action == "allow") {
            lines.push(Line {
                entry: format!("the deny after {}", last.entry),
                ..everything("deny")
            });
        }
        // What an earlier line has let through, where one ACL says so.
        let mut spared = Vec::from_iter((directive == "ssl_bump").then(|| "CONNECT".to_owned()));
        for mut line in lines {
            line.terms.retain(|term| !is_step(term));
            match (line.action.as_str(), &line.terms[..]) {
                ("deny" | "terminate", terms) => {
                    let terms = [terms, &spared].concat();
                    vetoes.push(Line { action: "deny".into(), terms, ..line });
                }
                ("allow" | "splice" | "bump", [only]) => {
                    spared.push(only.strip_prefix('!').map_or(format!("!{only}"), String::from));
                }
                _ => {}
            }
        }
    }
    vetoes
}

/// For an allow, what the line surely matches; for a deny, all that it may.
fn matched(
    line: &Line,
    config: &Config,
    client: Option<&Acl>,
    plan: &mut Plan,
) -> anyhow::Result<Match> {
    let allow = line.action == "allow";
    let mut found =
        Match { places: vec![Place::Anywhere], except: Vec::new(), ports: Ports::all() };
    // The ports on which it may match, and why that is in doubt.
    let (mut possible, mut doubts) = (Ports::all(), Vec::new());
    for term in &line.terms {
        let (name, negated) = term.strip_prefix('!').map_or((&**term, false), |name| (name, true));
        let acl = acl(config, name)?;
        let hint = if acl.is_about_client() { "; see --select" } else { "" };
        match acl.test(client) {
            Test::Ports { surely, perhaps } => {
                if acl.kind == "method" && line.directive == "http_access" {
                    plan.changed(&line.entry, "every port but 80 is taken to need CONNECT");
                }
                if surely != perhaps {
                    doubts.push(format!("no rule can test {name} ({}{hint})", acl.kind));
                }
                let (surely, perhaps) =
                    if negated { (perhaps.others(), surely.others()) } else { (surely, perhaps) };
                possible = possible.and(&perhaps);
                found.ports = found.ports.and(if allow { &surely } else { &perhaps });
            }
            Test::Places { places, unread } => {
                doubts.extend(
                    unread.iter().map(|value| format!("{value} in {name} is not understood")),
                );
                if !unread.is_empty() && allow == negated {
                    // The missing values would have restricted it.
                    found.places.retain(|_| !allow);
                } else if negated {
                    plan.changed(
                        &line.entry,
                        format!("`!{name}` is written out as what it leaves"),
                    );
                    found.except.extend(places);
                } else {
                    afford(found.places.len(), places.len())?;
                    let pairs =
                        || found.places.iter().flat_map(|a| places.iter().map(move |b| (a, b)));
                    if pairs().any(|(a, b)| a.touches(b) && a.and(b, true).is_none()) {
                        doubts.push("no rule can test both a name and an address".to_owned());
                    }
                    if allow && acl.kind == "dst" {
                        plan.changed(&line.entry, "allows the addresses, but no lookup of a name");
                    }
                    found.places = pairs().filter_map(|(a, b)| a.and(b, allow)).collect();
                }
            }
        }
    }
    for doubt in doubts.iter().filter(|_| !possible.is_empty()) {
        match allow {
            true if found.ports.is_empty() || found.places.is_empty() => {
                plan.dropped(&line.entry, doubt)
            }
            true => plan.changed(&line.entry, format!("{doubt}, so it allows less")),
            false => plan.changed(&line.entry, format!("{doubt}, so it denies more")),
        }
    }
    if allow && possible.is_empty() {
        plan.dropped(&line.entry, "it never applies to this sandbox");
    }
    Ok(found)
}

/// The steps of one line. What it excepts goes first, and fares as the `later` steps would have it.
fn line_steps(line: &Line, matched: &Match, later: &VecDeque<Step>) -> anyhow::Result<Vec<Step>> {
    let Match { places, except, ports } = matched;
    let allow = line.action == "allow";
    let mut steps = Vec::new();
    if ports.is_empty() {
        return Ok(steps);
    }
    afford(places.len().saturating_mul(except.len()), later.len())?;
    for step in later.iter().filter(|_| !except.is_empty()) {
        let shared = step.ports.and(ports);
        let entry = if step.allow { &step.entry } else { &line.entry };
        for place in places.iter().filter(|_| !shared.is_empty()) {
            let part = |hole| place.and(hole, step.allow)?.and(&step.place, step.allow);
            let parts = except.iter().filter_map(part);
            steps.extend(parts.map(|place| Step {
                place,
                ports: shared.clone(),
                entry: entry.clone(),
                ..*step
            }));
            ensure!(steps.len() <= MAX_STEPS, "the negations make more than {MAX_STEPS} rules");
        }
    }
    if !allow {
        // The line's own denies follow, and cover these.
        steps.truncate(steps.iter().rposition(|step| step.allow).map_or(0, |last| last + 1));
    }
    let own = |place: &Place| Step {
        allow,
        place: place.clone(),
        ports: ports.clone(),
        udp: false,
        entry: line.entry.clone(),
    };
    steps.extend(places.iter().map(own));
    Ok(steps)
}

/// Each negation can double the steps; a policy holds about this many rules.
const MAX_STEPS: usize = 1_000_000;
