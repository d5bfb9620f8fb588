//! The fields of a stored line that filters and counts look at.

use std::borrow::Cow;

use jiff::Timestamp;
use outgate_api::record::{Reason, Verdict};
use serde::Deserialize;
use serde_json::{Map, Value};

/// Text is as it was stored, not yet safe to show, and empty where the record has none. Unlike a
/// typed record, this takes the events and reasons of a later release.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Fields<'a> {
    #[serde(borrow)]
    pub(crate) event: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) action: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) sandbox: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) sandbox_id: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) verdict: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) reason: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) rule: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) protocol: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) host: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) address: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) command: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) node: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) policy: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) request_id: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) rcode: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) detail: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) question: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) grant: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) user: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) via: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) justification: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) secret: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) process: ProcessFields<'a>,
    pub(crate) uid: Option<u32>,
    pub(crate) login_uid: Option<u32>,
    pub(crate) expires: Option<Timestamp>,
    pub(crate) occurred: Option<Timestamp>,
    pub(crate) status: Option<u16>,
    pub(crate) port: Option<u16>,
    pub(crate) count: Option<u64>,
    bytes_out: u64,
    bytes_in: u64,
    new_bytes_out: Option<u64>,
    new_bytes_in: Option<u64>,
    pub(crate) step: Option<u64>,
    pub(crate) exit_status: Option<u8>,
    pub(crate) duration_ms: Option<u64>,
}

/// The part of `process` that is looked at.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct ProcessFields<'a> {
    #[serde(borrow)]
    pub(crate) exe: Cow<'a, str>,
}

impl<'a> Fields<'a> {
    /// A field of an unexpected type counts as absent, and costs no other field.
    pub(crate) fn of(line: &'a str) -> Self {
        serde_json::from_str(line).unwrap_or_else(|_| {
            let read = |fields| Self::deserialize(Value::Object(fields));
            let mut fields: Map<_, _> = serde_json::from_str(line).unwrap_or_default();
            fields
                .retain(|key, value| read(Map::from_iter([(key.clone(), value.clone())])).is_ok());
            read(fields).unwrap_or_default()
        })
    }

    /// A `progress` has no verdict, but its bytes belong with those of its connection's `close`. Its
    /// reason tells whether a rule or audit mode let the connection pass.
    pub(crate) fn is(&self, verdict: Verdict) -> bool {
        if self.event != "progress" {
            return self.verdict == verdict.as_str();
        }
        let is_allowed = self.is_direct()
            || [Reason::Rule, Reason::Published].iter().any(|it| self.reason == it.as_str());
        verdict == if is_allowed { Verdict::Allow } else { Verdict::WouldDeny }
    }

    /// Whether it is about a flow that goes past the proxy.
    pub(crate) fn is_direct(&self) -> bool {
        [Reason::Ingress, Reason::Passthrough].iter().any(|reason| self.reason == reason.as_str())
    }

    pub(crate) fn is_denial(&self) -> bool {
        self.is(Verdict::Deny) || self.is(Verdict::WouldDeny)
    }

    /// Whether its verdict counts as a decision. A `close` repeats the verdict of a `connect`, or
    /// follows a refusal or a change of policy that has its own record. Only a spent byte budget
    /// ends a connection without any other record.
    pub(crate) fn is_decision(&self) -> bool {
        let budgets = [Reason::UploadLimit, Reason::DownloadLimit];
        match &*self.event {
            "progress" => false,
            "close" => budgets.iter().any(|reason| self.reason == reason.as_str()),
            _ => true,
        }
    }

    /// Whether it is a gap that is no count of denials: something happened that the journal lacks.
    pub(crate) fn is_loss(&self) -> bool {
        self.event == "gap" && !self.is_denial()
    }

    /// The one-line rule that a grant added or a question asks for, if the record is about one.
    pub(crate) fn added_rule(&self) -> Option<&str> {
        let is_about = self.event == "approval" || self.event == "policy" && !self.grant.is_empty();
        is_about.then_some(&self.rule)
    }

    /// Whether it is a request or a lookup whose outcome is left to a `response`.
    pub(crate) fn awaits_outcome(&self) -> bool {
        matches!(&*self.event, "request" | "dns")
            && !self.request_id.is_empty()
            && self.status.is_none()
            && self.rcode.is_empty()
    }

    /// The bytes out and in that no earlier record has.
    pub(crate) fn new_bytes(&self) -> (u64, u64) {
        (self.new_bytes_out.unwrap_or(self.bytes_out), self.new_bytes_in.unwrap_or(self.bytes_in))
    }

    /// When it happened, given when it was recorded. A gap stands at its end.
    pub(crate) fn happened(&self, recorded: Timestamp) -> Timestamp {
        self.occurred.filter(|_| self.event != "gap").unwrap_or(recorded)
    }

    /// The name, or else the address.
    pub(crate) fn destination(&self) -> &str {
        if self.host.is_empty() { &self.address } else { &self.host }
    }
}
