//! Denials, with alike ones taken together and the rule that would allow each.

use jiff::Timestamp;
use outgate_api::denial::Denial;
use outgate_api::record::{Entry, Event, Reason, Verdict};
use serde::Serialize;

use super::fields::Fields;
use super::tally::{Counts, Few, Tally, shown};
use crate::reader::Line;

/// Real denials and audit mode's are kept apart, so that a flood of one hides none of the other.
#[derive(Default)]
pub(crate) struct DenialTally {
    pub(crate) denied: Tally<DenialKind>,
    pub(crate) would_deny: Tally<DenialKind>,
}

/// One kind of denial, in printable ASCII.
#[derive(Serialize)]
pub(crate) struct DenialKind {
    pub(crate) target: String,
    pub(crate) reason: String,
    /// The reason, for people.
    pub(crate) why: String,
    /// The one-line rule that would allow it, if a rule can.
    pub(crate) allow_with: Option<String>,
    /// The command that grants it, for each of the first few sandboxes that take grants.
    pub(crate) grants: Vec<String>,
    pub(crate) sandboxes: Few,
    /// The executables that tried it, where they are known.
    pub(crate) programs: Few,
    pub(crate) last: Timestamp,
}

impl DenialTally {
    pub(crate) fn add(&mut self, line: Line<'_>, fields: &Fields<'_>, counts: Counts) {
        if !fields.is_denial() || !fields.is_decision() {
            return;
        }
        let Fields { reason, protocol, rule, port, .. } = fields;
        let key = format!("{reason} {protocol} {port:?} {} {rule}", fields.destination());
        let tally = if fields.is(Verdict::Deny) { &mut self.denied } else { &mut self.would_deny };
        let kind = tally.add(&key, counts, || DenialKind::of(line, fields));
        if kind.sandboxes.note(&fields.sandbox) {
            let entry = serde_json::from_str::<Entry>(line.text).ok();
            kind.grants.extend(entry.and_then(|entry| Denial(&entry).grant()));
        }
        kind.programs.note(&fields.process.exe);
        kind.last = kind.last.max(fields.happened(line.time));
        if counts.is_withdrawal {
            tally.remove_if_empty(&key);
        }
    }
}

impl DenialKind {
    fn of(line: Line<'_>, fields: &Fields<'_>) -> Self {
        // A later release's reason is no `Entry` of ours, and is shown as it is spelled.
        let entry = serde_json::from_str::<Entry>(line.text).ok();
        let target = match &entry {
            Some(entry) if entry.event == Event::Gap => "(not recorded singly)".into(),
            Some(entry) => Denial(entry).target(),
            None => fields.destination().into(),
        };
        let why = match entry.as_ref().and_then(|entry| entry.reason) {
            Some(Reason::Rule) => format!("the rule {} denies it", fields.rule),
            Some(reason) => reason.message().into(),
            None => fields.reason.to_string(),
        };
        Self {
            target: shown(&target),
            reason: shown(&fields.reason),
            why: shown(&why),
            allow_with: entry.and_then(|entry| Denial(&entry).rule()),
            grants: Vec::new(),
            sandboxes: Few::default(),
            programs: Few::default(),
            last: fields.happened(line.time),
        }
    }
}
