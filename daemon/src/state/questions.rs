//! A sandbox's questions, from when a worker raises one until it is answered or withdrawn.
//!
//! They are part of the sandbox's saved state, and so outlast a take-over and a restart. The worker is
//! not trusted: each question is checked against the policy when it is raised, and after each change.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use outgate_api::actor::Actor;
use outgate_api::approval::{
    Answer, Cause, MAX_PENDING, PROLONGATION, Question, Raise, RaiseReply, Status,
};
use outgate_api::record::{Action, Entry, Event, Process};
use outgate_policy::{AskedRule, NotAsked, Place, Reason};

use super::State;
use super::grants::{grant_record, new_grant, new_id};
use crate::error::Refusal;
use crate::sandbox::{AttachedSandbox, SandboxState};

impl State {
    /// Puts a question, unless an equal one is pending or was lately rejected.
    pub(super) fn raise(
        &mut self,
        Raise { sandbox, sandbox_id, rule, cause }: Raise,
    ) -> RaiseReply {
        let sandbox = self.desired.sandboxes.get(&*sandbox).filter(|it| it.state.id == *sandbox_id);
        let mut sandbox = sandbox.ok_or(Reason::Stopping)?.clone();
        let (cause, now) = (bounded(cause), Timestamp::now());

        let is_same = |it: &&Arc<Question>| it.rule == rule && it.standing().is_current(now);
        if let Some(old) = sandbox.state.questions.iter().find(is_same).cloned() {
            // Only the first reason counts, so that a question does not change while it is read.
            if old.status == Status::Pending && old.cause.reason.is_none() && cause.reason.is_some()
            {
                let cause = Cause { reason: cause.reason, ..old.cause.clone() };
                let record =
                    sandbox.put_question(Question { cause, ..(*old).clone() }, Action::Update);
                self.commit(sandbox, [record]);
            }
            return Ok(old.id.clone());
        }
        if sandbox.is_quarantined {
            return Err(Reason::Quarantine);
        }
        if sandbox.state.pending().count() >= MAX_PENDING {
            return Err(Reason::QuestionLimit);
        }
        let asked = self.desired.judge(&sandbox.effective.policy).asked_rule(&rule);
        let asked = asked.ok().filter(|asked| asked.rule == rule).ok_or(Reason::NoRule)?;
        let id = new_id();
        let question = Question {
            id: id.clone(),
            sandbox: sandbox.state.name.clone(),
            labels: [].into(),
            host: match &asked.place {
                Place::Name(name) | Place::Peer(name) => name.to_string(),
                Place::Address(address) => address.to_string(),
            },
            port: asked.port,
            protocol: asked.protocol,
            secrets: secrets_in_reach(&sandbox, &asked),
            rule,
            entry: asked.entry.to_string(),
            asked: now,
            cause,
            status: Status::Pending,
            answered_by: None,
            expires: None,
            detail: None,
        };
        let record = sandbox.put_question(question, Action::Ask);
        self.commit(sandbox, [record]);
        Ok(id)
    }

    /// Giving the same answer again changes nothing. The opposite one is refused.
    pub(crate) fn answer(
        &mut self,
        id: &str,
        answer: Answer,
        actor: &Actor,
    ) -> Result<Question, Refusal> {
        let (sandbox, question) = self.desired.question(id)?;
        let (mut sandbox, mut question) = (sandbox.clone(), Question::clone(question));
        let by = question.answered_by.as_ref().map(Actor::name).unwrap_or_default();
        let conflict = |message| Err(Refusal::Conflict("id", message));
        match (question.status, answer) {
            (Status::Pending, _) => question.answered_by = Some(actor.clone()),
            (Status::Approved, Answer::Approve(_)) | (Status::Rejected, Answer::Reject) => {
                return Ok(sandbox.show(&question));
            }
            (Status::Approved, Answer::Reject) => {
                return conflict(format!("{by} has approved it; `outgate revoke` ends its grant"));
            }
            (Status::Rejected, Answer::Approve(_)) => {
                return conflict(format!(
                    "{by} has rejected it; `outgate grant` can still allow it"
                ));
            }
            (Status::Withdrawn, _) => {
                let why = question.detail.unwrap_or_default();
                return Err(Refusal::NoQuestion(format!("the question {id} was withdrawn: {why}")));
            }
        }
        let records = if let Answer::Approve(seconds) = answer {
            let usual = USUAL_GRANT.min(self.config().approvals.longest).as_secs_f64();
            let mut grant =
                new_grant(id.into(), question.rule.clone(), seconds.unwrap_or(usual), actor)?;
            // An approval does not outlast the entry that asked for it.
            let asked = self.desired.judge(&sandbox.effective.policy).asked_rule(&question.rule);
            let asked = asked.map_err(|why| Refusal::Conflict("id", why.to_string()))?;
            grant.expires = asked.expires.map_or(grant.expires, |it| it.min(grant.expires));
            (sandbox, _) = self.with_grant(sandbox, &grant)?;
            (question.status, question.expires) = (Status::Approved, Some(grant.expires));
            let granted = grant_record(&sandbox, Action::Grant, &grant, Some(actor));
            let granted = Entry { question: Some(id.into()), ..granted };
            vec![sandbox.put_question(question.clone(), Action::Approve), granted]
        } else {
            question.status = Status::Rejected;
            question.expires = Timestamp::now().checked_add(REJECTION_STANDS).ok();
            vec![sandbox.put_question(question.clone(), Action::Reject)]
        };
        let shown = sandbox.show(&question);
        self.commit(sandbox, records);
        Ok(shown)
    }

    /// Keeps the holds of a question's sandbox from ending for a moment, while a person decides.
    pub(crate) fn prolong_holds(&mut self, id: &str) -> Result<(), Refusal> {
        let sandbox = self.desired.question(id)?.0.clone();
        let held_until = Timestamp::now().checked_add(PROLONGATION).ok();
        self.put(AttachedSandbox { held_until, revision: sandbox.revision + 1, ..sandbox });
        Ok(())
    }

    /// Withdraws the sandbox's pending questions that would not be put as things now are.
    pub(super) fn review_questions(&mut self, name: &str) {
        let Some(sandbox) = self.desired.sandboxes.get(name) else { return };
        let judge = self.desired.judge(&sandbox.effective.policy);
        let objection = |question: &Question| match judge.asked_rule(&question.rule) {
            _ if sandbox.is_quarantined => Some(Reason::Quarantine.message().into()),
            Ok(asked)
                if secrets_in_reach(sandbox, &asked)
                    .iter()
                    .all(|it| question.secrets.contains(it)) =>
            {
                None
            }
            Ok(_) => Some("another secret would now come into reach".into()),
            Err(NotAsked::Allowed) => Some("it is allowed now".into()),
            Err(why) => Some(why.to_string()),
        };
        let outdated = sandbox.state.pending().filter_map(|it| Some(withdrawn(it, objection(it)?)));
        let outdated = Vec::from_iter(outdated);
        if !outdated.is_empty() {
            let mut sandbox = sandbox.clone();
            let records = outdated.into_iter().map(|it| sandbox.put_question(it, Action::Withdraw));
            let records = Vec::from_iter(records);
            self.commit(sandbox, records);
        }
    }

    /// Records that the pending questions of a sandbox which has gone need no answer.
    pub(super) fn abandon_questions(&self, state: &SandboxState) {
        for question in state.pending().map(|it| withdrawn(it, "the sandbox has gone".into())) {
            let empty = state.identity().entry(Event::Approval);
            self.parts.journal.append(&question.entry(Action::Withdraw, empty));
        }
    }
}

impl AttachedSandbox {
    /// Adds or replaces a question in this changed copy, and returns the record of that.
    fn put_question(&mut self, question: Question, action: Action) -> Entry {
        let record = question.entry(action, self.entry(Event::Approval));
        let questions = &mut self.state.questions;
        questions.retain(|it| it.id != question.id);
        questions.push(Arc::new(question));
        let is_closed = |it: &Arc<Question>| it.status != Status::Pending;
        if questions.iter().filter(|it| is_closed(it)).count() > MAX_CLOSED {
            questions.extract_if(.., |it| is_closed(it)).next();
        }
        record
    }
}

fn withdrawn(question: &Question, why: String) -> Question {
    Question { status: Status::Withdrawn, detail: Some(why), ..question.clone() }
}

fn secrets_in_reach(sandbox: &AttachedSandbox, asked: &AskedRule) -> Vec<String> {
    let Place::Name(host) = &asked.place else { return Vec::new() };
    let secrets = sandbox.keyring.config().into_iter().filter(|secret| secret.host.matches(host));
    secrets.map(|secret| secret.name.to_string()).collect()
}

/// A sandbox chooses these texts, and must not choose the size of our state.
fn bounded(Cause { method, path, process, step, reason }: Cause) -> Cause {
    let cut = |text: &str| text[..text.floor_char_boundary(MAX_TEXT_BYTES)].to_owned();
    Cause {
        method: method.as_deref().map(cut),
        path: path.as_deref().map(cut),
        process: process
            .map(|it| Process { exe: it.exe.as_deref().map(|it| cut(it).into()), ..it }),
        step,
        reason: reason.as_deref().map(cut),
    }
}

/// Long enough for the task at hand.
const USUAL_GRANT: Duration = Duration::from_hours(1);
/// For so long, an agent that tries again gets the same answer, and nobody is asked.
const REJECTION_STANDS: Duration = Duration::from_hours(1);
/// So many answered and withdrawn questions are kept for each sandbox, so that answers can be repeated.
const MAX_CLOSED: usize = 64;
const MAX_TEXT_BYTES: usize = 1024;
