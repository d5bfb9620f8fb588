//! The lines on a command's stderr that tell of its denials, its secrets and its questions.

use std::collections::HashSet;

use outgate_common::text::escaped;

use crate::denial::Denial;
use crate::record::{Action, Entry, Event, Remedy, Verdict};

/// Turns a sandbox's records into the lines for one command. Each is printable ASCII, and comes once.
pub struct Notices {
    /// Absent for the command of `run`.
    step: Option<u64>,
    seen: HashSet<String>,
}

impl Notices {
    /// For the command that has this step, or else for that of `run`.
    pub fn of(step: Option<u64>) -> Self {
        Self { step, seen: HashSet::new() }
    }

    /// Whether another command has caused it. What no known process has caused is every command's.
    pub fn is_anothers(&self, entry: &Entry) -> bool {
        (entry.step.is_some() || entry.process.is_some()) && entry.step != self.step
    }

    /// Whether no more can follow it.
    pub fn is_last(&self, Entry { action, step, .. }: &Entry) -> bool {
        let is_over = *action == Some(Action::Exit) && step.is_some() && *step == self.step;
        is_over || *action == Some(Action::Detach)
    }

    /// The line for a record, if it has one that is new. A denial is given its `remedy`.
    pub fn line(&mut self, entry: &mut Entry) -> Option<String> {
        if self.seen.len() > MAX_LINES {
            return None;
        }
        let line = match entry.event {
            Event::Approval => of_question(entry)?,
            _ if is_denial(entry) => {
                // What only audit mode let pass comes with no word on how its sandbox is given a rule.
                entry.remedy.get_or_insert(Remedy::of(self.step.is_none()));
                Denial(entry).to_string()
            }
            _ => of_secret(entry)?,
        };
        let enough = || "further denials are not shown; `outgate log --denied` has them".into();
        let is_new = self.seen.insert(line.clone());
        is_new.then(|| if self.seen.len() > MAX_LINES { enough() } else { line })
    }

    /// Whether a record could have a line, or be the last, for any command.
    pub fn may_concern(entry: &Entry) -> bool {
        is_denial(entry)
            || matches!(entry.event, Event::Approval | Event::Secret)
            || matches!(entry.action, Some(Action::Exit | Action::Detach))
    }
}

fn is_denial(entry: &Entry) -> bool {
    matches!(entry.verdict, Some(Verdict::Deny | Verdict::WouldDeny))
        && !matches!(entry.event, Event::Sandbox | Event::Gap)
}

/// Only what explains why some work fails. An echo needs no line.
fn of_secret(entry: &Entry) -> Option<String> {
    let is_news = matches!(entry.action, Some(Action::Unfilled | Action::Withhold));
    let detail = entry.detail.as_deref().filter(|_| is_news)?;
    Some(format!("{}: {}", Denial(entry).target(), escaped(detail)))
}

fn of_question(entry: &Entry) -> Option<String> {
    let (id, rule) = (entry.question.as_ref()?, entry.rule.as_ref()?);
    Some(escaped(&match entry.action? {
        Action::Ask | Action::Wait => {
            format!("{rule} waits for outgate approve {id}, or outgate reject {id}")
        }
        Action::Approve => format!("{rule} is approved until {:.0}", entry.expires?),
        _ => return None,
    }))
}

/// A sandbox can make up names without end, and nobody reads more than this.
const MAX_LINES: usize = 200;
