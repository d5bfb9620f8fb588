//! The survey as a policy, with what it could not find said at the end.

use std::collections::BTreeMap;

use outgate_policy::Place;
use outgate_policy::risk;
use serde_json::{Value, json};

use super::survey::{Sighting, Survey};
use crate::draft::{Draft, DraftRule};

/// The policy, and the fields that `--json` adds to it.
pub(super) fn of(survey: &Survey) -> (Draft, Value) {
    let mut draft = Draft { header: vec![HEADER.to_owned()], ..Draft::default() };
    let mut skipped: Vec<_> = survey.skipped.iter().cloned().collect();
    let mut found = Vec::new();
    for (endpoint, sightings) in &survey.found {
        let entry = DraftRule::new(endpoint.to_string());
        if let Some(why) = entry.refusal_as_allow() {
            skipped.extend(sightings.first().map(|first| (first.source.clone(), why)));
            continue;
        }
        let warning = warning(&endpoint.host);
        let shown = sightings.iter().take(MAX_SHOWN).map(describe);
        let more = (sightings.len() > MAX_SHOWN).then(|| "and in other places".to_owned());
        let review = warning.iter().map(|warning| format!("REVIEW: {warning}"));
        draft.allow.push(shown.chain(more).chain(review).fold(entry, DraftRule::comment));
        found.push(json!({ "rule": endpoint.to_string(), "from": sightings, "warning": warning }));
    }

    let unnamed = survey.unnamed();
    draft.footer.push(LEARN.to_owned());
    draft.footer.extend(unnamed.iter().map(|(tool, source)| {
        format!("  - the registry of {tool}: {source} needs one, but no file names it")
    }));
    draft.footer.extend(CLOSING.map(str::to_owned));
    let passed_over = survey.passed_over();
    draft.footer.extend(by_cause(&passed_over));
    if !skipped.is_empty() {
        draft.footer.extend([String::new(), "Left out:".to_owned()]);
        draft.footer.extend(skipped.iter().map(|(source, why)| format!("  - {source}: {why}")));
    }

    let unnamed: Vec<_> =
        unnamed.iter().map(|(tool, source)| json!({ "tool": tool, "source": source })).collect();
    let row = |source: &str, why: &str| json!({ "source": source, "why": why });
    let skipped: Vec<_> = skipped.iter().map(|(source, why)| row(source, why)).collect();
    let passed: Vec<_> = passed_over.iter().map(|(source, why)| row(source, why)).collect();
    (
        draft,
        json!({ "found": found, "unnamed": unnamed, "passed_over": passed, "skipped": skipped }),
    )
}

/// The lines that name the files which were passed over.
fn by_cause(files: &BTreeMap<String, &str>) -> Vec<String> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (source, why) in files {
        groups.entry(why).or_default().push(source);
    }
    let mut lines = Vec::new();
    if !groups.is_empty() {
        lines.extend([String::new(), "Dependency files that gave no rule:".to_owned()]);
    }
    for (why, mut sources) in groups {
        // The top of a project says the most about it.
        sources.sort_by_key(|source| source.matches('/').count());
        lines.extend(sources.iter().take(MAX_FILES).map(|source| format!("  - {source}: {why}")));
        if sources.len() > MAX_FILES {
            lines.push(format!("    and {} more, which --json lists", sources.len() - MAX_FILES));
        }
    }
    lines
}

fn describe(Sighting { tool, what, source }: &Sighting) -> String {
    format!("{tool} {what}, in {source}")
}

fn warning(host: &Place) -> Option<String> {
    match host {
        Place::Name(name) => risk(name).map(|risk| format!("{name} {}", risk.message())),
        Place::Peer(_) => None,
        Place::Address(_) => {
            Some("a rule by address opens it even on a private network".to_owned())
        }
    }
}

const HEADER: &str = "From `outgate policy init`. The project chose these hosts: review each one.";
const LEARN: &str = "Only a learning run (`outgate run --learn FILE -- COMMAND`) can find:";
const CLOSING: [&str; 4] = [
    "  - CDNs, and other hosts that these redirect to",
    "  - whatever install scripts, builds and tests fetch",
    "",
    "A name that resolves to a private address also needs `private: [RANGE]` in its rule.",
];
/// Keeps the rules in sight; `--json` has more.
const MAX_SHOWN: usize = 4;
/// For each cause; a monorepo has hundreds of manifests.
const MAX_FILES: usize = 10;
