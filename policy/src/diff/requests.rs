//! Compares the request rules that two policies have for one name and port.
//!
//! A request is gained only if one of its readings is, so it is enough to compare the patterns.
//! Each gap between them is put to the judge, and is undecided if the judge does not confirm it.

use super::probe::{ANY_METHOD, Gap, Probe};
use super::{Exhausted, StepBudget, bodies};
use crate::judge::RuleView;
use crate::requests::{Escape, GitEntry, Glob, HttpEntry};
use crate::rule::{Effect, Rule};
use crate::verdict::Protocol;

/// The denies with `http` that the looser policy does not keep whole.
pub(super) fn lifted<'a>(
    [strict, loose]: [&RuleView<'a>; 2],
    port: u16,
    budget: &mut StepBudget,
) -> Result<Vec<Gap<'a>>, Exhausted> {
    let kept: Vec<_> = loose.filters_on(port).flat_map(Rule::http).collect();
    let mut gaps = Vec::new();
    for rule in strict.filters_on(port) {
        let probes = beyond_http(rule, &kept, budget)?;
        gaps.extend(probes.map(|probes| Gap { rule, effect: Effect::Deny, probes }));
    }
    Ok(gaps)
}

/// What the looser policy lists and the stricter does not, where both admit the connection.
pub(super) fn listed<'a>(
    [strict, loose]: [&RuleView<'a>; 2],
    port: u16,
    spoken: Protocol,
    budget: &mut StepBudget,
) -> Result<Vec<Gap<'a>>, Exhausted> {
    let readers = |view: &RuleView<'a>| {
        Vec::from_iter(view.restrictions(port).filter(|it| it.can_read(port, spoken)))
    };
    let (had, has) = (readers(strict), readers(loose));
    let Some(&first) = had.first() else { return Ok(Vec::new()) };
    if has.is_empty() {
        let probes = ANY_METHOD.map(|method| Probe::new(method, "/x".into())).into();
        return Ok(vec![Gap { rule: first, effect: Effect::Deny, probes }]);
    }
    let http: Vec<_> = had.iter().flat_map(|rule| rule.heads()).collect();
    let git: Vec<_> = had.iter().flat_map(|rule| rule.git()).collect();
    let mut gaps = bodies::gaps(&had, &has, budget)?;
    for &rule in &has {
        let found = [beyond_http(rule, &http, budget)?, beyond_git(rule, &git, budget)?];
        let found = found.into_iter().flatten();
        gaps.extend(found.map(|probes| Gap { rule, effect: Effect::Allow, probes }));
    }
    // With the last `git` entry gone, `http` entries may list pushes.
    let with_git =
        |view: &RuleView<'a>| view.restrictions(port).find(|rule| !rule.git().is_empty());
    if let (Some(rule), None) = (with_git(strict), with_git(loose)) {
        let posts = has.iter().flat_map(|rule| rule.heads()).filter(|it| it.has_method("POST"));
        let push = |entry: &HttpEntry| {
            let path = entry.path.sample();
            Probe::new(
                "POST",
                format!("{}/git-receive-pack", path.trim_end_matches("/git-receive-pack")),
            )
        };
        let probes: Vec<_> = posts.map(push).collect();
        gaps.extend((!probes.is_empty()).then_some(Gap { rule, effect: Effect::Deny, probes }));
    }
    Ok(gaps)
}

/// `None` if `others` take in every method and path of the rule.
fn beyond_http(
    rule: &Rule,
    others: &[&HttpEntry],
    budget: &mut StepBudget,
) -> Result<Option<Vec<Probe>>, Exhausted> {
    budget.spend(rule.heads().count() * others.len())?;
    let mut probes: Option<Vec<_>> = None;
    for listing in rule.listings().filter(|it| !others.contains(&it.head)) {
        let (entry, body) = (listing.head, bodies::sample(listing));
        let any = ANY_METHOD.into_iter().filter(|_| entry.methods.is_empty());
        let mut methods = Vec::from_iter(entry.methods.iter().map(String::as_str).chain(any));
        // A call reads best as a POST.
        methods.sort_by_key(|&method| listing.has_calls() && method != "POST");
        for method in methods {
            let rivals = others.iter().filter(|other| other.has_method(method));
            let rivals: Vec<_> = rivals.flat_map(|other| other.path.globs()).collect();
            for glob in entry.path.globs() {
                if let Some(path) = escape(glob, &rivals, budget)? {
                    probes
                        .get_or_insert_default()
                        .push(Probe { body: body.clone(), ..Probe::new(method, path) });
                }
            }
        }
    }
    Ok(probes)
}

/// `None` if `others` take in every `git` entry of the rule.
fn beyond_git(
    rule: &Rule,
    others: &[&GitEntry],
    budget: &mut StepBudget,
) -> Result<Option<Vec<Probe>>, Exhausted> {
    budget.spend(rule.git().len() * others.len())?;
    let repos: Vec<_> = others.iter().map(|other| &other.repo).collect();
    let mut probes: Option<Vec<_>> = None;
    for entry in rule.git().iter().filter(|entry| !others.contains(entry)) {
        if let Some(repo) = escape(&entry.repo, &repos, budget)? {
            let fetch = Probe::new("POST", format!("/{repo}.git/git-upload-pack"));
            probes.get_or_insert_default().push(fetch);
        }
        let mut refs = Vec::new();
        for other in others.iter().filter(|other| !entry.push.is_empty() && !other.push.is_empty())
        {
            if escape(&entry.repo, &[&other.repo], budget)?.is_none() {
                refs.extend(&other.push);
            }
        }
        for glob in &entry.push {
            if let Some(name) = escape(glob, &refs, budget)? {
                let path = format!("/{}.git/git-receive-pack", entry.repo.sample());
                let push = Probe { push: Some(name), ..Probe::new("POST", path) };
                probes.get_or_insert_default().push(push);
            }
        }
    }
    Ok(probes)
}

/// A text to try, unless it is certain that `others` match all that `glob` does.
fn escape(
    glob: &Glob,
    others: &[&Glob],
    budget: &mut StepBudget,
) -> Result<Option<String>, Exhausted> {
    let (escape, steps) = glob.escape(others);
    budget.spend(steps)?;
    Ok(match escape {
        Escape::Never => None,
        Escape::By(text) => Some(text),
        Escape::Unknown => Some(glob.sample()),
    })
}
