//! One access line as steps, put in front of the steps of the lines after it.

use std::collections::VecDeque;

use anyhow::ensure;
use outgate_policy::Ports;

use super::acl::AclTest;
use super::config::{AccessLine, Acl, SquidConfig};
use super::search::Search;
use crate::import::place::HostSet;
use crate::import::plan::{OrderedRule, RuleList, afford};

pub(super) struct LineReader<'a> {
    config: &'a SquidConfig,
    /// The ACL that the sandbox is said to match.
    client: Option<&'a Acl>,
    bumps: bool,
    /// The transitions that all searches have made.
    work: usize,
    pub(super) steps: VecDeque<OrderedRule>,
}

/// The connections that one line matches: for an allow those that it surely does, and for a deny
/// all that it may.
struct Match<'a> {
    places: Vec<HostSet>,
    except: Vec<HostSet>,
    ports: Ports,
    /// ACLs that no rule can express, but that surely do not hold for some destinations.
    filters: Vec<(&'a str, NameFilter)>,
    /// An ACL of names that restricts bare addresses too, by a reverse lookup.
    reverse: Option<&'a str>,
    /// Whether a condition was left out.
    is_unsure: bool,
}

enum NameFilter {
    Patterns(Box<Search>),
    BareAddresses,
}

impl<'a> LineReader<'a> {
    pub(super) fn new(config: &'a SquidConfig, client: Option<&'a Acl>) -> Self {
        Self { config, client, bumps: config.bumps(), work: 0, steps: VecDeque::new() }
    }

    pub(super) fn prepend(&mut self, line: &AccessLine, plan: &mut RuleList) -> anyhow::Result<()> {
        let mut found = self.matched(line, plan)?;
        if found.ports.is_empty() || found.places.is_empty() {
            return Ok(());
        }
        let (allow, is_anywhere) = (line.action == "allow", found.places == [HostSet::Anywhere]);
        let is_filtered = !found.filters.is_empty();
        // An allow is cut down itself. A deny cuts down the allows after it.
        let mut steps = match allow {
            true => self.own_steps(line, &mut found)?,
            false => std::mem::take(&mut self.steps),
        };
        let allows_addresses =
            |step: &OrderedRule| step.allow && !matches!(step.place, HostSet::Names(..));
        if let Some(name) = found.reverse.filter(|_| steps.iter().any(allows_addresses)) {
            let why = format!("a reverse lookup may put any address in {name}, which lacks `-n`");
            steps = self.narrow(steps, &mut NameFilter::BareAddresses, &found, &why, plan)?;
        }
        if allow || is_anywhere {
            for (name, mut filter) in std::mem::take(&mut found.filters) {
                let why = format!("the ACL {name} may match it");
                steps = self.narrow(steps, &mut filter, &found, &why, plan)?;
            }
        }
        if !allow {
            self.steps = steps;
            if is_anywhere && is_filtered {
                return Ok(());
            }
            steps = self.own_steps(line, &mut found)?;
            let is_total = is_anywhere && found.except.is_empty() && found.ports == Ports::all();
            if is_total && !found.is_unsure {
                // No request gets to the later lines, so nothing is lost with them.
                (plan.lost_allow, plan.widened_deny) = (false, false);
            }
        }
        steps.into_iter().rev().for_each(|step| self.steps.push_front(step));
        ensure!(self.steps.len() <= MAX_STEPS, "the negations make more than {MAX_STEPS} rules");
        Ok(())
    }

    fn matched<'l>(&self, line: &'l AccessLine, plan: &mut RuleList) -> anyhow::Result<Match<'l>> {
        let allow = line.action == "allow";
        let mut found = Match {
            places: vec![HostSet::Anywhere],
            except: Vec::new(),
            ports: Ports::all(),
            filters: Vec::new(),
            reverse: None,
            is_unsure: false,
        };
        // The ports on which it may match, and why that is in doubt.
        let (mut possible, mut doubts) = (Ports::all(), Vec::new());
        for term in &line.terms {
            let name = term.strip_prefix('!').unwrap_or(term);
            let (acl, negated) = (self.config.acl(name)?, name != term);
            // Whether a connection fares worse for matching the ACL.
            let restricts = allow == negated;
            if restricts && acl.looks_up_addresses() {
                found.reverse = Some(name);
            }
            plan.allows_bare_range |= !restricts && acl.spares_names();
            match acl.test(self.client, self.bumps) {
                AclTest::Ports { surely, perhaps } => {
                    if acl.kind == "method" && line.directive == "http_access" {
                        plan.changed(&line.entry, "every port but 80 is taken to need CONNECT");
                    }
                    if surely != perhaps {
                        doubts.push(untestable(name, acl));
                    }
                    let (surely, perhaps) = match negated {
                        true => (perhaps.complement(), surely.complement()),
                        false => (surely, perhaps),
                    };
                    possible = possible.intersection(&perhaps);
                    found.ports = found.ports.intersection(if allow { &surely } else { &perhaps });
                }
                AclTest::Places { .. } if restricts && acl.is_bare_addresses() => {
                    found.filters.push((name, NameFilter::BareAddresses));
                }
                AclTest::Places { unread, .. } if restricts && !unread.is_empty() => {
                    match Search::new(acl, self.bumps) {
                        Some(search) => {
                            found.filters.push((name, NameFilter::Patterns(search.into())))
                        }
                        None => {
                            doubts.extend(not_understood(name, acl, &unread));
                            found.places.retain(|_| !allow);
                        }
                    }
                }
                AclTest::Places { places, unread } => {
                    doubts.extend(not_understood(name, acl, &unread));
                    if negated {
                        let message = format!("`!{name}` is written out as what it leaves");
                        plan.changed(&line.entry, message);
                        found.except.extend(places);
                        continue;
                    }
                    if allow && acl.kind == "dst" {
                        plan.changed(&line.entry, "allows the addresses, but no lookup of a name");
                    }
                    doubts.extend(found.intersect(&places, allow)?.map(String::from));
                }
            }
        }
        found.is_unsure = !doubts.is_empty();
        for doubt in doubts.iter().filter(|_| !possible.is_empty()) {
            plan.lost_allow |= allow;
            match allow {
                true if found.ports.is_empty() || found.places.is_empty() => {
                    plan.dropped(&line.entry, doubt);
                }
                true => plan.changed(&line.entry, format!("{doubt}, so it allows less")),
                false => plan.denies_more(&line.entry, format!("{doubt}, so it denies more")),
            }
        }
        if allow && possible.is_empty() {
            plan.dropped(&line.entry, "it never applies to this sandbox");
        }
        for (name, _) in
            found.filters.iter().filter(|_| !allow && found.places != [HostSet::Anywhere])
        {
            plan.denies_more(&line.entry, format!("denies each host for which {name} may match"));
        }
        Ok(found)
    }

    /// Keeps of the allows that the line touches what `filter` surely does not match.
    fn narrow(
        &mut self,
        steps: VecDeque<OrderedRule>,
        filter: &mut NameFilter,
        found: &Match,
        why: &str,
        plan: &mut RuleList,
    ) -> anyhow::Result<VecDeque<OrderedRule>> {
        afford(steps.len(), found.except.len())?;
        self.charge(steps.len() * WORK_PER_STEP)?;
        let mut kept = VecDeque::new();
        for step in steps {
            let shared = step.ports.intersection(&found.ports);
            let is_excepted = || found.except.iter().any(|hole| hole.covers(&step.place));
            if !step.allow || shared.is_empty() || is_excepted() {
                kept.push_back(step);
                continue;
            }
            let mut parts = self.unmatched(filter, &step.place, &shared)?;
            let mut whole = step.ports.difference(&shared);
            for (_, ports) in parts.extract_if(.., |(place, _)| *place == step.place) {
                whole = whole.union(&ports);
            }
            parts.extend((!whole.is_empty()).then(|| (step.place.clone(), whole.clone())));
            if parts.is_empty() {
                plan.lost(&step.entry, format!("{} is left out, since {why}", step.place));
            } else if whole != step.ports {
                plan.lost_allow = true;
                plan.changed(
                    &step.entry,
                    format!("part of {} is left out, since {why}", step.place),
                );
            }
            kept.extend(parts.into_iter().map(|(place, ports)| OrderedRule {
                place,
                ports,
                ..step.clone()
            }));
        }
        Ok(kept)
    }

    fn unmatched(
        &mut self,
        filter: &mut NameFilter,
        place: &HostSet,
        ports: &Ports,
    ) -> anyhow::Result<Vec<(HostSet, Ports)>> {
        Ok(match (filter, place) {
            (NameFilter::Patterns(search), _) => {
                let parts = search.unmatched(place, ports);
                self.charge(std::mem::take(&mut search.work))?;
                parts
            }
            (NameFilter::BareAddresses, HostSet::Range(_)) => Vec::new(),
            (NameFilter::BareAddresses, HostSet::Anywhere) => {
                vec![(HostSet::every_name(), ports.clone())]
            }
            (NameFilter::BareAddresses, HostSet::Names(..)) => vec![(place.clone(), ports.clone())],
        })
    }

    fn charge(&mut self, work: usize) -> anyhow::Result<()> {
        self.work += work;
        ensure!(self.work <= MAX_WORK, "there are too many patterns and hosts to compare");
        Ok(())
    }

    /// What the line excepts goes first, and fares as the later steps would have it.
    fn own_steps(
        &mut self,
        line: &AccessLine,
        found: &mut Match,
    ) -> anyhow::Result<VecDeque<OrderedRule>> {
        let Match { places, except, ports, filters, .. } = found;
        let allow = line.action == "allow";
        let mut steps = VecDeque::new();
        afford(places.len().saturating_mul(except.len()), self.steps.len())?;
        for step in self.steps.iter().filter(|_| !except.is_empty()) {
            let shared = step.ports.intersection(ports);
            let entry = if step.allow { &step.entry } else { &line.entry };
            for place in places.iter().filter(|_| !shared.is_empty()) {
                let part = |hole| place.and(hole, step.allow)?.and(&step.place, step.allow);
                steps.extend(except.iter().filter_map(part).map(|place| OrderedRule {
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
        for place in places.iter() {
            let mut ports = ports.clone();
            // A denied range also stands for the names that resolve into it, which are not known.
            let is_searched = !allow && matches!(place, HostSet::Names(..));
            for (_, filter) in filters.iter_mut().filter(|_| is_searched) {
                let parts = self.unmatched(filter, place, &ports)?;
                if let Some((_, spared)) = parts.iter().find(|(part, _)| part == place) {
                    ports = ports.difference(spared);
                }
            }
            let entry = line.entry.clone();
            steps.push_back(OrderedRule { allow, place: place.clone(), ports, udp: false, entry });
        }
        Ok(steps)
    }
}

impl Match<'_> {
    /// Keeps what is also among `places`. Gives the reason if no rule can say that exactly.
    fn intersect(
        &mut self,
        places: &[HostSet],
        allow: bool,
    ) -> anyhow::Result<Option<&'static str>> {
        afford(self.places.len(), places.len())?;
        let pairs = || self.places.iter().flat_map(|a| places.iter().map(move |b| (a, b)));
        let is_inexact = pairs().any(|(a, b)| a.touches(b) && a.and(b, true).is_none());
        self.places = pairs().filter_map(|(a, b)| a.and(b, allow)).collect();
        Ok(is_inexact.then_some("no rule can test both a name and an address"))
    }
}

fn untestable(name: &str, acl: &Acl) -> String {
    match acl.kind.as_str() {
        "another program" => "another program decides; remove the line to import the rest".into(),
        kind if acl.is_about_client() => format!("no rule can test {name} ({kind}; see --select)"),
        kind => format!("no rule can test {name} ({kind})"),
    }
}

fn not_understood(name: &str, acl: &Acl, values: &[String]) -> Vec<String> {
    match acl.kind.as_str() {
        "url_regex" | "urlpath_regex" if !values.is_empty() => vec![untestable(name, acl)],
        _ => values.iter().map(|value| format!("{value} in {name} is not understood")).collect(),
    }
}

/// Each negation can double the steps; a policy holds about this many rules.
const MAX_STEPS: usize = 1_000_000;
/// Looking at a step takes about as long as this many transitions.
const WORK_PER_STEP: usize = 10;
/// Bounds the time of an import. A host takes some thousands of transitions for each pattern.
const MAX_WORK: usize = 500_000_000;
