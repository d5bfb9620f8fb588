//! The fields of a stored line that filters and counts look at.

use std::borrow::Cow;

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
    pub(crate) port: Option<u16>,
    pub(crate) count: Option<u64>,
    pub(crate) bytes_out: u64,
    pub(crate) bytes_in: u64,
    pub(crate) step: Option<u64>,
    pub(crate) exit_status: Option<u8>,
    pub(crate) duration_ms: Option<u64>,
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

    pub(crate) fn is(&self, verdict: Verdict) -> bool {
        self.verdict == verdict.as_str()
    }

    pub(crate) fn is_denial(&self) -> bool {
        self.is(Verdict::Deny) || self.is(Verdict::WouldDeny)
    }

    /// Whether its verdict counts as a decision. A `close` repeats the verdict of a `connect`, or
    /// follows a refusal or a change of policy that has its own record. Only a spent byte budget
    /// ends a connection without any other record.
    pub(crate) fn is_decision(&self) -> bool {
        let budgets = [Reason::UploadLimit, Reason::DownloadLimit];
        self.event != "close" || budgets.iter().any(|reason| self.reason == reason.as_str())
    }

    /// The name, or else the address.
    pub(crate) fn destination(&self) -> &str {
        if self.host.is_empty() { &self.address } else { &self.host }
    }
}
