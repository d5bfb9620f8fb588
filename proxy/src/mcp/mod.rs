//! The responses of an MCP server, in which lists show only what the sandbox may use.
//!
//! That spares an agent calls that would be refused. The refusal itself does not depend on it.

mod events;
mod lists;

use std::sync::Arc;

use http_body_util::{BodyExt, Full};
use hyper::header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HeaderValue};
use hyper::{HeaderMap, Method, Response};
use outgate_policy::{Call, CallKind, Judge, Request};

use self::events::EventStream;
use crate::flow::Flow;
use crate::message::{self, Body};
use crate::sandbox::{JudgedRequest, SandboxState};
use crate::shared::SharedState;

/// Filters the response to one request, by the policy of the moment at which a list arrives.
pub(crate) struct ListFilter {
    sandbox: Arc<SandboxState>,
    shared: Arc<SharedState>,
    /// A call to the same endpoint.
    request: JudgedRequest,
}

impl ListFilter {
    /// Returns `None` unless the response to this MCP request may hold a list. A stream always may: it
    /// resumes others, and in the oldest revision it carries every response.
    pub(crate) fn of(flow: &Flow, request: &JudgedRequest) -> Option<Self> {
        let mut calls = request.body.as_ref()?.body().calls();
        let asks_for_list =
            |call: &Call| call.kind == CallKind::Method && call.name.ends_with("/list");
        (request.method == Method::GET || calls.any(asks_for_list)).then(|| Self {
            sandbox: Arc::clone(&flow.sandbox),
            shared: Arc::clone(&flow.thread.shared),
            request: JudgedRequest { method: Method::POST, body: None, ..request.clone() },
        })
    }

    pub(crate) fn narrow_offers(headers: &mut HeaderMap) {
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    }

    /// An error says why the response cannot be passed on.
    pub(crate) async fn response(self, response: Response<Body>) -> Result<Response<Body>, String> {
        let is =
            |kind| message::tokens(response.headers(), CONTENT_TYPE).any(|it| it.contains(kind));
        let (is_stream, is_json) = (is("text/event-stream"), is("json"));
        if !response.status().is_success() || !(is_stream || is_json) {
            return Ok(response);
        }
        let (mut head, mut body) = response.into_parts();
        if message::tokens(&head.headers, CONTENT_ENCODING).any(|it| it != "identity") {
            return Err("it compressed a list of MCP, unasked".into());
        }
        if is_stream {
            head.headers.remove(CONTENT_LENGTH);
            return Ok(Response::from_parts(head, Box::pin(EventStream::new(body, self))));
        }
        let whole = self.sandbox.bodies.read(&mut body).await.map_err(|why| why.to_string())?;
        let whole = match self.apply(&whole)? {
            Some(filtered) => {
                self.sandbox.bodies.copy(filtered.as_bytes()).map_err(|why| why.to_string())?
            }
            None => whole,
        };
        if let Some(length) = head.headers.get_mut(CONTENT_LENGTH) {
            *length = whole.len().into();
        }
        Ok(Response::from_parts(head, Box::pin(Full::new(whole).map_err(Into::into))))
    }

    /// Returns `None` if this JSON-RPC message, or batch, stays as it is.
    fn apply(&self, message: &[u8]) -> Result<Option<String>, &'static str> {
        let JudgedRequest { name, port, spoken, .. } = &self.request;
        let filter = |judge: &Judge, request: &Request| {
            lists::filter(message, &|item| judge.shows(name, (*port, *spoken), request, item))
        };
        let filtered = self.sandbox.judge(&self.shared, |judge| {
            Ok(self.request.read(|request| filter(judge, request))?)
        });
        filtered.map_err(|denial| denial.reason.message())?
    }
}
