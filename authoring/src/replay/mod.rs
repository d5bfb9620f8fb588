//! The recorded attempts that a policy would have judged otherwise.

mod rejudge;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use outgate_api::record::{Entry, Event};
use outgate_audit::query::Filter;
use outgate_common::text::{counted, escaped};
use outgate_policy::{Decision, Judge, Outcome, Policy, Reason};
use serde::Serialize;
use serde_json::{Value, json};

use self::rejudge::rejudge;
use super::history::{self, PastPolicies, RecordTarget};

/// Judges the chosen records again with `judge`.
pub fn replay(filter: &Filter, journal: &Path, judge: Judge) -> anyhow::Result<Report> {
    let mut past = PastPolicies::new(journal, judge.guard.clone());
    let mut report = Report::default();
    let unreadable = history::read(filter, journal, |record| {
        if let Some(outcome) = rejudge(record, judge, &mut past) {
            report.add(&record.entry, past.outcome(record), outcome);
        }
    })?;
    if unreadable > 0 {
        report.unjudged.insert("the lines are damaged, or of a later release", unreadable);
    }
    Ok(report)
}

/// What would have changed.
#[derive(Default)]
pub struct Report {
    changes: BTreeMap<VerdictChange, u64>,
    /// Listed in `changes` or not.
    changed: u64,
    unlisted: u64,
    unchanged: u64,
    unjudged: BTreeMap<&'static str, u64>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct VerdictChange {
    was: Outcome,
    now: Outcome,
    destination: String,
    protocol: String,
    reason: Reason,
    rule: Option<Arc<str>>,
}

impl Report {
    fn add(
        &mut self,
        entry: &Entry,
        was: Option<Outcome>,
        outcome: Result<Decision, &'static str>,
    ) {
        let count = entry.count.unwrap_or(1);
        let add = |sum: &mut u64| *sum = sum.saturating_add(count);
        let (was, decision) = match (was, outcome) {
            (_, Err(why)) => return add(self.unjudged.entry(why).or_default()),
            (None, Ok(_)) => {
                return add(self.unjudged.entry("the record has no verdict").or_default());
            }
            (Some(was), Ok(decision)) if was == Outcome::from(&decision) => {
                return add(&mut self.unchanged);
            }
            (Some(was), Ok(decision)) => (was, decision),
        };
        let (now, Decision { reason, rule, .. }) = (Outcome::from(&decision), decision);
        let protocol =
            entry.protocol.as_deref().filter(|_| entry.event != Event::Dns).unwrap_or("dns");
        let (mut destination, protocol) = (RecordTarget(entry).to_string(), protocol.to_owned());
        // Plain HTTP that was refused for its name stands under that name, whatever its path.
        let is_by_name =
            was == Outcome::Deny && protocol == "http" && !rejudge::was_unlisted(entry);
        if let Some((method, path)) =
            entry.method.as_ref().zip(entry.sent_path()).filter(|_| !is_by_name)
        {
            destination = format!("{} {destination}{}", escaped(method), escaped(path));
            let calls = entry.calls.iter().flatten();
            destination.extend(calls.map(|call| format!(" {}", escaped(&call.to_string()))));
        }
        let change = VerdictChange { was, now, destination, protocol, reason, rule };
        add(&mut self.changed);
        if self.changes.len() < MAX_GROUPS || self.changes.contains_key(&change) {
            add(self.changes.entry(change).or_default());
        } else {
            add(&mut self.unlisted);
        }
    }

    /// By the kind of change, and then the most frequent first.
    fn sorted(&self) -> Vec<(&VerdictChange, u64)> {
        let mut changes: Vec<_> = self.changes.iter().map(|(it, &count)| (it, count)).collect();
        changes.sort_by_key(|&(it, count)| (it.was, it.now, std::cmp::Reverse(count)));
        changes
    }

    /// As one object, which names the new `policy`.
    pub fn json(&self, policy: &Policy) -> Value {
        let with_count = |(change, count): (&VerdictChange, u64)| {
            let mut change = json!(change);
            change["count"] = count.into();
            change
        };
        let unjudged = self.unjudged.iter().map(|(why, count)| json!({"why": why, "count": count}));
        json!({
            "policy": policy.hash(),
            "changed": self.changed,
            "unchanged": self.unchanged,
            "changes": self.sorted().into_iter().map(with_count).collect::<Value>(),
            "unlisted": self.unlisted,
            "not_judged": unjudged.collect::<Value>(),
        })
    }

    /// As text, grouped by the kind of change.
    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        for group in self.sorted().chunk_by(|(a, _), (b, _)| (a.was, a.now) == (b.was, b.now)) {
            writeln!(out, "{} -> {}", group[0].0.was, group[0].0.now)?;
            for (VerdictChange { destination, protocol, reason, rule, .. }, count) in group {
                let rule =
                    rule.as_ref().map(|rule| format!(" ({})", escaped(rule))).unwrap_or_default();
                writeln!(
                    out,
                    "{count:>8}  {destination} ({protocol}): {}{rule}",
                    reason.message()
                )?;
            }
        }
        if self.unlisted > 0 {
            writeln!(out, "{:>8}  more, past the first {MAX_GROUPS} groups", self.unlisted)?;
        }
        if !self.unjudged.is_empty() {
            writeln!(out, "not judged again")?;
        }
        self.unjudged.iter().try_for_each(|(why, count)| writeln!(out, "{count:>8}  {why}"))?;
        let total = counted(self.changed.saturating_add(self.unchanged), "attempt");
        writeln!(out, "{} of {total} would have been judged otherwise", self.changed)?;
        out.flush()
    }
}

/// A sandbox can make up names without end. Past this they are only counted.
const MAX_GROUPS: usize = 10_000;
