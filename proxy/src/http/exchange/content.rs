//! The steps of an exchange whose body rules judge: it is read first, and refused in its own protocol.

use std::sync::Arc;

use http_body_util::Full;
use hyper::body::Bytes;
use hyper::{Request, Response, StatusCode};
use outgate_api::record::{Call, Entry, Verdict};
use outgate_policy::{Format, McpEnvelope, Mode, Protocol};

use super::{Exchange, Refusal};
use crate::body::{self, Purpose};
use crate::detect::RequestedHost;
use crate::http::caller::Caller;
use crate::http::refusal;
use crate::http::upload::Upload;
use crate::mcp::ListFilter;
use crate::sandbox::JudgedRequest;

/// What an exchange keeps of a body that has been read.
pub(super) struct Content {
    /// It holds the body until the request is admitted.
    pub(super) request: JudgedRequest,
    /// As a record names them, and whether that is not all.
    calls: (Vec<Call>, bool),
    pub(super) lists: Option<ListFilter>,
}

/// A request whose body must be read, and why.
pub(in crate::http) struct UnreadBody(JudgedRequest, Purpose);

impl Exchange<'_> {
    /// Returns `None` if the body can stream.
    pub(in crate::http) fn unread_body(
        &self,
        host: &RequestedHost,
        spoken: Protocol,
        request: &Request<Upload>,
    ) -> Option<UnreadBody> {
        let RequestedHost::Name(name) = host else { return None };
        let unread = self.flow.judge(|judge| {
            let may_read = judge.reads_bodies() || judge.policy.mode() == Mode::Audit;
            let judged = may_read.then(|| self.as_judged(name, spoken, request));
            let purpose = judged.as_ref().and_then(|it| {
                Purpose::of(judge, it, request.headers(), &self.flow.sandbox.bodies)
            });
            Ok(judged.zip(purpose).map(|(judged, purpose)| UnreadBody(judged, purpose)))
        });
        unread.ok()?
    }

    pub(in crate::http) async fn read_body(
        &mut self,
        UnreadBody(mut judged, purpose): UnreadBody,
        request: &mut Request<Upload>,
    ) -> Result<(), Refusal> {
        let is = |format| matches!(&purpose, Purpose::Judge(formats) if formats.contains(&format));
        let is_mcp = is(Format::Mcp);
        self.caller = match self.caller.take() {
            _ if is_mcp => Some(Caller::Mcp(McpEnvelope::default())),
            _ if is(Format::Graphql) => Some(Caller::Graphql),
            known => known.or(is(Format::Json).then_some(Caller::Json)),
        };
        let bytes = request.body_mut().read_whole(&self.flow.sandbox.bodies).await?;
        let read = body::read(self.flow, &judged, purpose, request.headers(), bytes).await?;
        let Some(read) = read else { return Ok(()) };
        let calls = Call::for_record(read.body().calls());
        if let Some(envelope) = read.body().mcp_envelope().filter(|_| is_mcp) {
            self.caller = Some(Caller::Mcp(envelope));
        }
        judged.body = Some(Arc::new(read));
        let lists = is_mcp.then(|| ListFilter::of(self.flow, &judged)).flatten();
        self.content = Some(Content { request: judged, calls, lists }.into());
        Ok(())
    }

    /// The response to the denial `entry`.
    pub(super) fn refusal(&self, entry: &Entry) -> Response<Full<Bytes>> {
        let Some(caller) = &self.caller else { return refusal::denied(entry) };
        let (status, body) = refusal::denied_call(entry, caller);
        let sessions = &self.flow.sandbox.mcp_sessions;
        let is_sent_down_stream = matches!(caller, Caller::Mcp(it) if !it.is_batch)
            && status == StatusCode::OK
            && self.content.as_ref().is_some_and(|it| {
                sessions.send(&it.request.name, &it.request.target.to_string(), body.clone())
            });
        let answer = if is_sent_down_stream {
            (StatusCode::ACCEPTED, String::new())
        } else {
            (status, body)
        };
        refusal::to_caller(caller, answer, self.content.is_some())
    }
}

impl Content {
    /// Names its calls, unless the record is a denial that names the refused ones.
    pub(super) fn describe(&self, entry: &mut Entry) {
        let has_refused = entry.calls.is_some() && entry.verdict == Some(Verdict::Deny);
        if !self.calls.0.is_empty() && !has_refused {
            entry.set_calls(self.calls.clone());
        }
    }
}
