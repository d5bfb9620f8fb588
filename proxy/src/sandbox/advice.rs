//! Adds to a denial the rule that would allow it, or the question that it waited for.

use outgate_api::approval::Status;
use outgate_api::denial::{self, is_for_want_of_a_rule};
use outgate_api::record::{Entry, Remedy};
use outgate_policy::{Hostname, Reason};

use super::SandboxState;
use super::neighbours::is_stand_in;
use crate::host::HostState;

impl SandboxState {
    /// Fills in the `remedy` and `allow_with` of `entry`, by the current policy.
    pub(crate) fn advise(&self, host_state: &HostState, mut entry: Entry) -> Entry {
        if matches!(entry.reason, Some(Reason::Unanswered | Reason::Rejected)) {
            return self.refer_to_question(entry);
        }
        if entry.remedy.is_some() || !entry.reason.is_some_and(is_for_want_of_a_rule) {
            return entry;
        }
        let names = entry.address.map(|address| self.names_for(address)).unwrap_or_default();
        let is_real = entry.address.is_some_and(|address| !is_stand_in(address));
        let is_resolved =
            is_real && names.iter().any(|name| entry.host.as_deref() == Some(name.as_str()));
        let how = Remedy::of(self.config.load().one_command);
        let advised = self.judge(host_state, |judge| {
            // No rule for an address lets a client that sends no name reach an inspected host.
            let is_inspected = |name: &Hostname| {
                self.has_secret_for(name) || entry.port.is_some_and(|it| judge.inspects(name, it))
            };
            if entry.host.is_none() && names.iter().any(is_inspected) {
                entry.remedy = Some(Remedy::None);
            }
            denial::advise(&mut entry, judge, how, is_resolved);
            Ok(())
        });
        if advised.is_err() { Entry { remedy: Some(Remedy::None), ..entry } } else { entry }
    }

    /// Names the question for the entry's `rule`, and gives the reason if that was rejected.
    fn refer_to_question(&self, entry: Entry) -> Entry {
        let Some(question) = entry.rule.as_deref().and_then(|rule| self.question_for(rule)) else {
            return entry;
        };
        let is_pending = question.status == Status::Pending;
        Entry {
            question: Some(question.id),
            remedy: is_pending.then_some(Remedy::Approve),
            justification: question.reason,
            ..entry
        }
    }
}
