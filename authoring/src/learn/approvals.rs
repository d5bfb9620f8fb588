//! Rules for what people have approved again and again.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use jiff::Timestamp;
use outgate_api::record::{Action, Entry, Event, Record};
use outgate_audit::query::Filter;
use outgate_common::text::{counted, escaped};
use outgate_policy::{Hostname, Policy, Source, from_yaml, one_line_rule, risk};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::tally::MAX_KEYS;
use super::{MAX_NOTES, describe};
use crate::draft::{Draft, DraftRule};
use crate::history;

/// A policy with each rule that was approved at least `least` times, and never rejected or revoked.
pub fn from_approvals(filter: &Filter, journal: &Path, least: u64) -> anyhow::Result<Draft> {
    let mut answers = Answers::default();
    let unreadable = history::read(filter, journal, |record| answers.add(record))?;
    anyhow::ensure!(
        !answers.is_incomplete,
        "more than {MAX_KEYS} rules were answered or revoked; choose fewer records, as with --since"
    );

    let mut draft = Draft::default();
    draft.header.push(format!("Learned from the approvals of {}.", describe(filter)));
    draft.header.push("With these rules nobody is asked any more: review each one.".into());
    let warnings = Vec::from_iter(
        (unreadable > 0)
            .then(|| format!("{} of the journal could not be read", counted(unreadable, "line"))),
    );
    draft.header.extend(warnings.iter().map(|warning| format!("Incomplete: {warning}.")));

    let (mut rules, mut left_out) = (Vec::new(), Vec::new());
    for answered in answers.by_rule.into_values().filter(|it| it.approved > 0) {
        match answered.entry(least) {
            Ok(entry) => {
                draft.allow.push(entry);
                rules.push(answered);
            }
            Err(why) => left_out.push((answered, why)),
        }
    }
    left_out.sort_by_key(|(it, _)| std::cmp::Reverse(it.approved));
    draft.footer.extend((!left_out.is_empty()).then(|| "Approved, but left out:".to_owned()));
    let line = |(it, why): &(Answered, String)| format!("  {}: {why}", it.rule);
    draft.footer.extend(left_out.iter().take(MAX_NOTES).map(line));
    draft.footer.extend((left_out.len() > MAX_NOTES).then(|| "  others".to_owned()));
    let left_out = Vec::from_iter(left_out.into_iter().map(|(it, _)| it));
    draft.report = json!({"rules": rules, "left_out": left_out, "warnings": warnings});
    Ok(draft)
}

#[derive(Default)]
struct Answers {
    by_rule: BTreeMap<String, Answered>,
    /// A rule found no room. It may have been a rejection, so nothing can be learned.
    is_incomplete: bool,
}

#[derive(Default, Serialize)]
struct Answered {
    rule: String,
    approved: u64,
    rejected: u64,
    revoked: u64,
    /// The first few who approved.
    approvers: BTreeSet<String>,
    #[serde(skip)]
    has_more_approvers: bool,
    /// The latest approval.
    last: Option<Timestamp>,
    risk: Option<&'static str>,
}

impl Answers {
    fn add(&mut self, Record { entry, time, .. }: &Record) {
        let action = match (entry.event, entry.action) {
            (Event::Approval, Some(action @ (Action::Approve | Action::Reject)))
            | (Event::Policy, Some(action @ Action::Revoke)) => action,
            _ => return,
        };
        let Some(rule) = entry.rule.as_deref().and_then(|it| one_line_rule(it).ok()) else {
            return;
        };
        if self.by_rule.len() == MAX_KEYS && !self.by_rule.contains_key(&rule) {
            self.is_incomplete = true;
            return;
        }
        let answered =
            self.by_rule.entry(rule.clone()).or_insert(Answered { rule, ..Answered::default() });
        match action {
            Action::Approve => answered.approve(entry, *time),
            Action::Reject => answered.rejected += 1,
            _ => answered.revoked += 1,
        }
    }
}

impl Answered {
    fn approve(&mut self, entry: &Entry, time: Timestamp) {
        self.approved += 1;
        self.last = self.last.max(Some(time));
        let name = entry.host.as_ref().and_then(|it| Hostname::from_wire(it.as_bytes()).ok());
        self.risk = name.as_ref().and_then(risk).map(|risk| risk.message());
        let by_uid = || Some(format!("uid {}", entry.login_uid.or(entry.uid)?));
        let Some(person) = entry.user.as_deref().map(escaped).or_else(by_uid) else { return };
        if self.approvers.len() < MAX_APPROVERS {
            self.approvers.insert(person);
        } else {
            self.has_more_approvers |= !self.approvers.contains(&person);
        }
    }

    /// Its entry of `allow`, or why it gets none.
    fn entry(&self, least: u64) -> Result<DraftRule, String> {
        let approved = format!("approved {}", counted(self.approved, "time"));
        for (verb, count) in [("rejected", self.rejected), ("revoked", self.revoked)] {
            if count > 0 {
                return Err(format!("{approved}, and {verb} {}", counted(count, "time")));
            }
        }
        if self.approved < least {
            return Err(format!("only {approved}"));
        }
        let mut keys = keys(&self.rule).ok_or("it is not one destination")?;
        keys.insert("reason".into(), self.reason().into());
        let risk = self.risk.map(|risk| format!("RISKY: it {risk}"));
        Ok(risk.into_iter().fold(DraftRule::new(keys), DraftRule::comment))
    }

    /// Such as `Approved 3 times by approver-1, approver-2, last on 2026-12-25`.
    fn reason(&self) -> String {
        let mut people = Vec::from_iter(self.approvers.iter().map(String::as_str));
        people.extend(self.has_more_approvers.then_some("others"));
        let mut reason = format!("Approved {}", counted(self.approved, "time"));
        reason.extend((!people.is_empty()).then(|| format!(" by {}", people.join(", "))));
        reason.extend(self.last.map(|last| format!(", last on {}", last.strftime("%F"))));
        // In brackets, a name would accept a lint.
        reason.replace('[', "(").replace(']', ")")
    }
}

/// A one-line rule as a map, which has room for a `reason`.
fn keys(rule: &str) -> Option<Map<String, Value>> {
    let hash = |text: &str| Some(Policy::compile(&[Source::allow(text)]).ok()?.hash().clone());
    let (wanted, target) = (hash(rule)?, rule.strip_prefix("peer:").unwrap_or(rule));
    let short = [("peer", target), ("cidr", rule), ("host", rule)];
    let short = short.map(|(key, word)| Map::from_iter([(key.to_owned(), word.into())]));
    let long = rule.starts_with('{').then(|| from_yaml("rule", rule.as_bytes()).ok()).flatten();
    long.into_iter()
        .chain(short)
        .find(|keys| hash(&json!(keys).to_string()) == Some(wanted.clone()))
}

/// As many as a line has room for.
const MAX_APPROVERS: usize = 5;
