//! `outgate log --summary`: the chosen records, added up by host and by rule.

use std::fmt::Write;

use jiff::Timestamp;
use outgate_common::text::{columns, grouped, size};
use serde_json::{Value, json};

use super::counter::Counter;
use super::fields::Fields;
use super::filter::Filter;
use super::tally::{Counts, Few, Tally, shown};
use crate::reader::{ReadError, Reader};

/// Records, added up by host and by rule.
#[derive(Default)]
pub struct Summary {
    /// How many records there were.
    pub records: u64,
    /// The times of the earliest and the latest record.
    pub(crate) span: Option<(Timestamp, Timestamp)>,
    pub(crate) total: Counts,
    /// Gaps that are not counts of denials: something happened that the journal lacks.
    pub(crate) gaps: u64,
    /// With the rules that decided about each.
    pub(crate) hosts: Tally<Few>,
    /// With the hosts that each decided about.
    pub(crate) rules: Tally<Few>,
}

impl Summary {
    /// Adds up the records that match.
    pub fn of(reader: &mut Reader, filter: &Filter) -> Result<Self, ReadError> {
        let (mut summary, mut counter) = (Self::default(), Counter::default());
        filter.scan(reader, |line, fields| {
            summary.note(line.time, fields);
            counter.count(line, fields, |_, fields, counts| summary.add(fields, counts));
        })?;
        Ok(summary)
    }

    /// Counts the record itself.
    pub(crate) fn note(&mut self, time: Timestamp, fields: &Fields<'_>) {
        let (first, last) = self.span.unwrap_or((time, time));
        self.span = Some((first.min(time), last.max(time)));
        self.records += 1;
        self.gaps += u64::from(fields.is_loss());
    }

    pub(crate) fn add(&mut self, fields: &Fields<'_>, counts: Counts) {
        if counts.is_empty() {
            return;
        }
        self.total.add(counts);
        let host = Some(fields.destination()).filter(|host| !host.is_empty()).unwrap_or(NO_HOST);
        let rules = self.hosts.add(host, counts, Few::default);
        if !fields.verdict.is_empty() || fields.event == "progress" {
            let reason = fields.rule.is_empty().then(|| format!("({})", fields.reason));
            let rule = reason.as_deref().unwrap_or(&fields.rule);
            rules.note(rule);
            self.rules.add(rule, counts, Few::default).note(host);
            if counts.is_withdrawal {
                self.rules.remove_if_empty(rule);
            }
        }
    }

    /// Every row, as one object.
    pub fn json(&self) -> Value {
        let rows = |tally: &Tally<Few>, key: &str, others: &str| {
            Vec::from_iter(tally.rows().into_iter().map(|(name, counts, few)| {
                let mut row = json!(counts);
                (row[key], row[others]) = (shown(name).into(), json!(few));
                row
            }))
        };
        json!({
            "records": self.records,
            "first": self.span.map(|span| span.0),
            "last": self.span.map(|span| span.1),
            "total": self.total,
            "gaps": self.gaps,
            "hosts": rows(&self.hosts, "host", "rules"),
            "other_hosts": self.hosts.rest,
            "rules": rows(&self.rules, "rule", "hosts"),
            "other_rules": self.rules.rest,
        })
    }

    /// The heaviest rows, as tables.
    pub fn text(&self) -> String {
        let Some((first, last)) = self.span else { return String::new() };
        let verdicts =
            |counts: Counts| [counts.allowed, counts.denied, counts.would_deny].map(grouped);
        let hosts = leading(&self.hosts, MAX_LINES).into_iter().map(|(host, counts, rules)| {
            let [allowed, denied, would_deny] = verdicts(counts);
            [
                host,
                allowed,
                denied,
                would_deny,
                size(counts.bytes_out),
                size(counts.bytes_in),
                rules,
            ]
        });
        let rules = leading(&self.rules, MAX_LINES).into_iter().map(|(rule, counts, hosts)| {
            let [allowed, denied, would_deny] = verdicts(counts);
            [rule, allowed, denied, would_deny, hosts]
        });
        let [allowed, denied, would_deny] = verdicts(self.total);
        let mut text = format!(
            "{}\n{}\n{} records from {first:.0} to {last:.0}\n\
             {allowed} allowed, {denied} denied, {would_deny} would be denied; {} out, {} in\n",
            columns(["HOST", ">ALLOWED", ">DENIED", ">WOULD-DENY", ">OUT", ">IN", "RULES"], hosts),
            columns(["RULE", ">ALLOWED", ">DENIED", ">WOULD-DENY", "HOSTS"], rules),
            grouped(self.records),
            size(self.total.bytes_out),
            size(self.total.bytes_in),
        );
        if self.gaps > 0 {
            writeln!(text, "gaps, whose events are in no count: {}", self.gaps)
                .expect("a string takes any text");
        }
        text
    }
}

/// The `most` heaviest rows, safe to show, and one for all the others.
pub(super) fn leading(tally: &Tally<Few>, most: usize) -> Vec<(String, Counts, String)> {
    let (mut rows, mut rest) = (tally.rows(), tally.rest);
    rows.drain(most.min(rows.len())..).for_each(|row| rest.add(row.1));
    let rows = rows.into_iter().map(|(key, counts, few)| (shown(key), counts, few.to_string()));
    rows.chain((!rest.is_empty()).then(|| ("(all others)".into(), rest, String::new()))).collect()
}

/// For gaps, and packets too malformed to have an address. No valid name has parentheses.
const NO_HOST: &str = "(unknown)";

/// About a screen; `--json` has every row.
const MAX_LINES: usize = 50;
