//! Questions and their answers: in the control API, in records, and between a worker and its supervisor.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use outgate_policy::{Protocol, Reason};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::actor::Actor;
use crate::record::{Action, Entry, Labels, Process};

/// A sandbox's request for a rule that its policy has under `ask`.
///
/// `path`, `process` and `reason` are the sandbox's own text, and must be escaped wherever they are shown.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Question {
    /// Its id, which its grant gets too.
    pub id: String,
    /// The sandbox's name.
    pub sandbox: String,
    /// The sandbox's labels.
    #[serde(default)]
    #[schema(value_type = std::collections::BTreeMap<String, String>)]
    pub labels: Labels,
    /// The name, the address or the neighbour.
    pub host: String,
    /// The port.
    pub port: u16,
    /// `tls`, `http`, `tcp` or `udp`.
    #[schema(value_type = String)]
    pub protocol: Protocol,
    /// Exactly what approval allows. It never changes.
    pub rule: String,
    /// The entry of `ask` that covers it.
    pub entry: String,
    /// When it was first asked.
    #[schema(value_type = String, format = DateTime)]
    pub asked: Timestamp,
    /// What first caused it.
    #[serde(flatten)]
    pub cause: Cause,
    /// The names of the sandbox's secrets for this host, which approval brings into reach.
    #[serde(default)]
    pub secrets: Vec<String>,
    /// What has become of it.
    pub status: Status,
    /// Who answered it, and why so.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub answered_by: Option<Actor>,
    /// When its grant ends or, after a rejection, when it may be asked again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>, format = DateTime)]
    pub expires: Option<Timestamp>,
    /// Why it was withdrawn.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
}

/// What a sandbox was doing when it asked, as far as that is known.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Cause {
    /// The method of the request that waits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub method: Option<String>,
    /// Its path, without the query.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// The process.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub process: Option<Process>,
    /// The `exec` step that the process belongs to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step: Option<u64>,
    /// The reason that the sandbox gave. Nobody has checked it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

/// What has become of a question.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = QuestionStatus)]
pub enum Status {
    /// It waits for an answer.
    Pending,
    /// Its rule was granted.
    Approved,
    /// The answer was no.
    Rejected,
    /// It needs no answer any more.
    Withdrawn,
}

/// The body of an approval.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Approval {
    /// How long the grant lasts. The default is an hour, or `approvals.longest` if that is less.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seconds: Option<f64>,
    /// Why. The sandbox is not told.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

/// The body of a rejection.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Rejection {
    /// Why. The sandbox is told.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

/// A person's decision.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Answer {
    /// Grant the rule, for this many seconds or for the default time.
    Approve(Option<f64>),
    /// Refuse it.
    Reject,
}

/// A worker's request to put a question. It gets one [`RaiseReply`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Raise {
    /// The sandbox's name.
    pub sandbox: Arc<str>,
    /// Its id.
    pub sandbox_id: Arc<str>,
    /// The rule, in its normal spelling.
    pub rule: String,
    /// What the sandbox was doing.
    pub cause: Cause,
}

/// The id of the question, which may be an earlier one for the same rule; or why there is none.
pub type RaiseReply = Result<String, Reason>;

/// What a worker knows of a question.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Standing {
    /// Its id.
    pub id: Arc<str>,
    /// Its host.
    pub host: String,
    /// Its rule.
    pub rule: String,
    /// What has become of it.
    pub status: Status,
    /// As [`Question::expires`].
    pub expires: Option<Timestamp>,
    /// The reason for a rejection, or for a withdrawal.
    pub reason: Option<String>,
}

impl Question {
    /// What a worker is told.
    pub fn standing(&self) -> Standing {
        let rejector = self.answered_by.as_ref().filter(|_| self.status == Status::Rejected);
        Standing {
            id: self.id.as_str().into(),
            host: self.host.clone(),
            rule: self.rule.clone(),
            status: self.status,
            expires: self.expires,
            reason: rejector.and_then(|it| it.justification.clone()).or(self.detail.clone()),
        }
    }

    /// Its record, given an empty `approval` one of its sandbox.
    pub fn entry(&self, action: Action, empty: Entry) -> Entry {
        let Cause { method, path, process, step, reason } = self.cause.clone();
        let address = self.host.parse().ok();
        let entry = Entry {
            action: Some(action),
            question: Some(self.id.as_str().into()),
            rule: Some(self.rule.as_str().into()),
            grant: (action == Action::Approve).then(|| self.id.as_str().into()),
            protocol: Some(self.protocol.as_str().into()),
            host: address.is_none().then(|| self.host.clone()),
            address,
            port: Some(self.port),
            method,
            path,
            process,
            step,
            secret: (!self.secrets.is_empty()).then(|| self.secrets.join(",")),
            justification: reason.filter(|_| self.status == Status::Pending),
            expires: self.expires,
            detail: self.detail.clone(),
            ..empty
        };
        Actor::sign(self.answered_by.as_ref(), entry)
    }
}

impl Standing {
    /// Whether it stands in the way of a new question for its rule.
    pub fn is_current(&self, now: Timestamp) -> bool {
        match self.status {
            Status::Pending => true,
            Status::Rejected => self.expires.is_some_and(|expires| now < expires),
            Status::Approved | Status::Withdrawn => false,
        }
    }
}

/// How many of a sandbox's questions may be pending. Nobody reads more, and a build needs a dozen hosts.
pub const MAX_PENDING: usize = 32;
/// How long holds go on after a client has said that a person is still deciding.
pub const PROLONGATION: Duration = Duration::from_secs(10);
/// The most bytes in a [`Raise`]. A path and a rule have a few kilobytes at most.
pub const MAX_MESSAGE_BYTES: usize = 256 << 10;
