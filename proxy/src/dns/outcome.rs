//! The outcome of a DNS query, and its record.

use std::fmt::Write;
use std::net::IpAddr;
use std::sync::Arc;

use hickory_proto::op::ResponseCode;
use hickory_proto::rr::{RData, RecordType};
use outgate_api::journal::PendingRecord;
use outgate_api::record::Entry;
use outgate_policy::{Decision, Reason, Verdict, escape};

use super::message::mnemonic;
use crate::initiator::Initiator;
use crate::lookup::query_entry;
use crate::sandbox::SandboxState;
use crate::thread::ThreadState;

pub(super) struct QueryOutcome {
    pub(super) code: ResponseCode,
    pub(super) decision: Decision,
    pub(super) source: ReplySource,
    pub(super) withheld: Vec<IpAddr>,
    pub(super) detail: Option<String>,
    /// The neighbour that has the name.
    pub(super) peer: Option<Arc<str>>,
    /// The query's record, if a server was asked.
    pub(super) pending: Option<PendingRecord>,
    shown: Vec<String>,
    /// The length of the answers in `shown` that are not addresses.
    text_bytes: usize,
    /// How many answers there was no room for in `shown`.
    unlisted: usize,
}

/// Where the reply came from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ReplySource {
    /// The policy's decision alone produced the reply.
    Policy,
    /// The gateway answered by itself, for the decision's reason. The record has no verdict.
    Local,
    Upstream,
}

impl QueryOutcome {
    pub(super) fn new(code: ResponseCode, decision: Decision) -> Self {
        let (withheld, detail, shown, text_bytes, unlisted) = Default::default();
        Self {
            code,
            decision,
            source: ReplySource::Policy,
            withheld,
            detail,
            peer: None,
            pending: None,
            shown,
            text_bytes,
            unlisted,
        }
    }

    pub(super) fn local(code: ResponseCode, reason: Reason) -> Self {
        Self { source: ReplySource::Local, ..Self::new(code, reason.into()) }
    }

    /// Refuses a query. NXDOMAIN has no SOA, so that nobody caches it and a new rule works at once.
    pub(super) fn refused(decision: Decision) -> Self {
        let code = match decision.reason {
            Reason::QueryLimit
            | Reason::QuestionLimit
            | Reason::JournalUnavailable
            | Reason::JournalShare
            | Reason::DownloadLimit => ResponseCode::ServFail,
            Reason::QueryType => ResponseCode::NotImp,
            _ => ResponseCode::NXDomain,
        };
        Self::new(code, decision)
    }

    pub(super) fn is_denial(&self) -> bool {
        self.source != ReplySource::Local && self.decision.verdict == Verdict::Deny
    }

    pub(super) fn is_empty(&self) -> bool {
        self.shown.is_empty()
    }

    /// Notes an answer that the sandbox is given.
    pub(super) fn show(&mut self, data: &RData) {
        if let Some(address) = data.ip_addr() {
            self.shown.push(address.to_string());
        } else if self.text_bytes < MAX_TEXT_BYTES {
            // `to_string` would panic on data that has no text form.
            let mut text = String::new();
            let _ = write!(text, "{data}");
            let text = escape(text.as_bytes());
            self.text_bytes += text.len();
            self.shown.push(text);
        } else {
            self.unlisted += 1;
        }
    }

    pub(super) fn record(
        self,
        thread: &ThreadState,
        sandbox: &Arc<SandboxState>,
        initiator: &Initiator,
        asked: Option<(String, RecordType)>,
    ) {
        let unlisted =
            (self.unlisted > 0).then(|| format!("{} more answers are not listed", self.unlisted));
        let entry = Entry {
            verdict: Some(self.decision.verdict).filter(|_| self.source != ReplySource::Local),
            rcode: Some(mnemonic(self.code).into()),
            answers: Some(self.shown).filter(|_| self.code == ResponseCode::NoError),
            withheld: Some(self.withheld).filter(|withheld| !withheld.is_empty()),
            detail: self.detail.or(unlisted),
            peer: self.peer,
            ..query_entry(sandbox, initiator, &self.decision, asked)
        };
        let is_refused = self.decision.verdict == Verdict::Deny;
        // A query that went upstream is never folded into a count, even if it ends as a denial.
        if is_refused && self.source != ReplySource::Upstream {
            return thread.record_denial(sandbox, entry);
        }
        sandbox.recent_denials.note(&entry);
        let entry = if is_refused { sandbox.advise(&thread.shared, entry) } else { entry };
        thread.count(&entry);
        match self.pending {
            Some(pending) => pending.finish(&entry),
            None => sandbox.journal.append(&entry),
        }
    }
}

/// An answer can have 64 KiB of text that its zone's owner chose. A record lists about this much.
const MAX_TEXT_BYTES: usize = 2048;
