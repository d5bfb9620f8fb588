//! Takes one request, plain or inspected, through the rules, the checks of its body and the
//! secrets, and writes its record.

mod content;
mod credentials;
mod push;

use std::cell::Cell;
use std::fmt::Display;
use std::rc::Rc;

use http_body_util::BodyExt;
use hyper::body::{Bytes, Incoming};
use hyper::header::{HeaderMap, UPGRADE};
use hyper::{Request, Response};
use outgate_api::journal::PendingRecord;
use outgate_api::record::{Entry, Event};
use outgate_api::secret::METHOD_OVERRIDES;
use outgate_policy::{Attempt, Decision, Hostname, Judge, Protocol, Reason, is_push};
use tokio::net::TcpStream;

use self::content::Content;
use super::caller::Caller;
use super::push_record::PushRecord;
use super::refusal;
use super::request_line::RequestLine;
use super::upload::Upload;
use crate::detect::RequestedHost;
use crate::flow::{ActiveRequest, Flow};
use crate::hold::{self, Hold};
use crate::mcp::ListFilter;
use crate::message::{self, Body, BoxError, Refusal};
use crate::sandbox::{JudgedRequest, read_request};
use crate::secrets::{AppliedSecrets, Masker, WebSocketMasker};

/// One request, from its head to the head of its response. It records the outcome when it is
/// dropped, so that an interrupted request has one too.
pub(super) struct Exchange<'a> {
    flow: &'a Flow,
    client: &'a TcpStream,
    line: RequestLine,
    /// The protocol in which it is refused, if that is not plain text.
    caller: Option<Caller>,
    /// What the request asks for if it is a git push.
    push: Option<Box<PushRecord>>,
    /// What its body holds, if that has been read for the rules.
    content: Option<Box<Content>>,
    /// The request's record, once the request is on its way upstream.
    record: Option<Box<RequestRecord>>,
    /// Both bodies share the registration, since either may outlast the other.
    active: Option<Rc<ActiveRequest>>,
    /// The decision of the request rules, if the host has any.
    decision: Option<Decision>,
    /// The secrets that were applied to the request, until the request is sent.
    applied: Option<Box<AppliedSecrets>>,
    /// Masks the response, if the host has secrets.
    masker: Option<Box<Masker>>,
    /// It has waited for an approval.
    was_held: Cell<bool>,
}

/// The record of a request that is let through, to which its outcome is added.
struct RequestRecord {
    entry: Entry,
    pending: PendingRecord,
}

/// What remains of a request after its origin has agreed to switch protocols.
pub(super) struct Upgrade {
    /// A change of policy judges the request for as long as the tunnel lasts.
    _active: Option<Rc<ActiveRequest>>,
    /// The origin's bytes must pass through this if its host has a secret.
    pub(super) masker: Option<Box<WebSocketMasker>>,
}

impl<'a> Exchange<'a> {
    pub(super) fn new(
        flow: &'a Flow,
        client: &'a TcpStream,
        line: RequestLine,
        headers: &HeaderMap,
    ) -> Self {
        let caller = Caller::of_aws(headers);
        let (push, content, record, active, decision, applied, masker, was_held) =
            Default::default();
        Self {
            flow,
            client,
            line,
            caller,
            push,
            content,
            record,
            active,
            decision,
            applied,
            masker,
            was_held,
        }
    }

    /// Waits while a person is asked about the request, or about its host. A denial is an `event`.
    pub(super) async fn hold(
        &self,
        event: Event,
        host: &RequestedHost,
        spoken: Protocol,
        request: &Request<Upload>,
    ) -> Result<(), Decision> {
        let (flow, overrides) = (self.flow, overrides(request.headers()));
        let Some(names) = host.names(flow.destination.ip()) else { return Ok(()) };
        let ask = |judge: &Judge| {
            let attempt = |request: Option<&outgate_policy::Request>| {
                let connection = Some((flow.destination.port(), spoken));
                hold::ask(flow, judge, names, Attempt { connection, request, ..Attempt::default() })
            };
            // No rule that lists requests lets these pass, but one for the whole host does.
            let read = (!opens_tunnel(request.headers())).then(|| {
                let body =
                    self.content.as_ref().and_then(|it| Some(it.request.body.as_ref()?.body()));
                read_request(request.method(), request.uri(), &overrides, body, |it| {
                    attempt(Some(it))
                })
            });
            read.and_then(Result::ok).unwrap_or_else(|| attempt(None))
        };
        let describe = &|decision: &Decision| self.describe(event, decision);
        let hold = Hold { flow, client: Some(self.client), describe };
        hold.wait(ask).await.map(|was_held| self.was_held.set(was_held))
    }

    /// Prepares a request to `name` for its origin, or records its refusal and returns the response.
    ///
    /// With [`Protocol::Tls`], the caller must send it only to an origin verified for that name.
    pub(super) async fn admit(
        &mut self,
        name: Option<&Hostname>,
        spoken: Protocol,
        mut request: Request<Upload>,
    ) -> Result<Request<Body>, Box<Response<Body>>> {
        let flow = self.flow;
        let Some(name) = name else {
            let request = self.prepare_body(request, None, || true).await?;
            return self.apply_secrets(None, spoken, None, request);
        };
        let body = self.content.as_mut().and_then(|it| it.request.body.take());
        let judged = JudgedRequest { body, ..self.as_judged(name, spoken, &request) };
        if judged.opens_tunnel && flow.inspects(name) {
            return Err(self.refuse(&Reason::Tunnel.into()));
        }
        let (active, request_decision) =
            ActiveRequest::admit(flow, judged).map_err(|it| self.refuse(&it))?;
        let active = Rc::clone(self.active.insert(Rc::new(active)));
        let (decision, push) = request_decision
            .map(|request_decision| (request_decision.decision, request_decision.push))
            .unzip();
        self.decision = decision;

        let mut signature = None;
        if flow.sandbox.has_secret_for(name) {
            let checked = Box::pin(self.check_signature(name, spoken, request)).await;
            (request, signature) = checked.map_err(|it| self.deny_for(Event::Request, it))?;
        }
        if self.content.as_ref().is_some_and(|it| it.lists.is_some()) {
            ListFilter::narrow_offers(request.headers_mut());
        }
        let request = match push.flatten() {
            Some(refs) => Box::pin(self.check_push(request, refs, active)).await?,
            None => {
                // Nothing masks a secret in an interim response.
                let keeps_headers = || !flow.sandbox.has_secret_for(name);
                self.prepare_body(request, Some(active), keeps_headers).await?
            }
        };
        self.apply_secrets(Some(name), spoken, signature, request)
    }

    /// Records a denial, and returns the response that explains it.
    pub(super) fn deny(&self, event: Event, decision: &Decision) -> Response<Body> {
        self.record_denial(self.describe(event, decision))
    }

    /// The same for a denial that no rule is behind.
    pub(super) fn deny_for(&self, event: Event, refusal: Refusal) -> Response<Body> {
        let entry = self.describe(event, &refusal.reason.into());
        self.record_denial(Entry { detail: refusal.cause.map(Into::into), ..entry })
    }

    fn record_denial(&self, entry: Entry) -> Response<Body> {
        let entry = self.flow.advise(entry);
        let response = self.refusal(&entry);
        let entry = Entry { status: Some(response.status().as_u16()), ..entry };
        self.flow.record_denial(entry);
        response.map(|body| boxed(body, None))
    }

    /// Stores the record of a request that is about to be sent, and must not be if this fails.
    /// `connection` is the decision on its connection.
    pub(super) fn record_sent(&mut self, connection: &Decision) -> Result<(), Reason> {
        let mut entry = self.describe(Event::Request, self.decision.as_ref().unwrap_or(connection));
        // A request that is sent a second time still has only one record.
        if let Some(RequestRecord { entry: earlier, .. }) = self.record.as_deref_mut() {
            (earlier.address, earlier.original_address) = (entry.address, entry.original_address);
            return Ok(());
        }
        let (journal, applied) = (&self.flow.sandbox.journal, self.applied.take());
        entry.secret = applied.as_ref().and_then(|applied| applied.name());
        self.push.iter_mut().for_each(|push| push.describe(&mut entry));
        let pending = journal.begin(&entry).map_err(|_| Reason::JournalUnavailable)?;
        let record = self.record.insert(RequestRecord { entry, pending }.into());
        if let Some(applied) = applied {
            let journal = journal.clone();
            self.masker = applied.record_sent(&record.entry, move |entry| journal.append(entry));
        }
        Ok(())
    }

    /// Passes the origin's response on.
    pub(super) async fn respond(&mut self, response: Response<Incoming>) -> Response<Body> {
        let (active, masker) = (self.active.take(), self.masker.take());
        let lists = self.content.as_mut().and_then(|it| it.lists.take());
        if masker.is_none() && lists.is_none() {
            return self.note_status(response.map(|body| boxed(body, active)), None);
        }
        // The record gets the status now, in case the client leaves while a short body is awaited.
        self.record.iter_mut().for_each(|it| it.entry.status = Some(response.status().as_u16()));
        let edited = Box::pin(async {
            let mut response = response.map(|body| boxed(body, None));
            if let Some(masker) = masker {
                response = masker.response(response).await.map_err(|why| why.to_string())?;
            }
            match lists {
                Some(lists) => lists.response(response).await,
                None => Ok(response),
            }
        });
        match edited.await {
            Ok(response) => self.note_status(response.map(|body| boxed(body, active)), None),
            Err(why) => self.withhold(&why),
        }
    }

    /// Passes on the origin's 101, unless the tunnel could not be searched for secrets.
    pub(super) fn switch_protocols(
        &mut self,
        response: Response<Incoming>,
    ) -> (Response<Body>, Option<Upgrade>) {
        let (mut head, body) = response.into_parts();
        match self.masker.take().map(|masker| masker.upgrade(&mut head)).transpose() {
            Ok(frames) => {
                let upgrade = Upgrade { _active: self.active.take(), masker: frames.map(Box::new) };
                (
                    self.note_status(Response::from_parts(head, boxed(body, None)), None),
                    Some(upgrade),
                )
            }
            Err(why) => (self.withhold(&why), None),
        }
    }

    /// Returns the 502 for an origin that failed.
    pub(super) fn fail(&mut self, cause: &str) -> Response<Body> {
        self.note_status(refusal::bad_gateway(cause).map(|body| boxed(body, None)), Some(cause))
    }

    fn withhold(&mut self, why: &dyn Display) -> Response<Body> {
        self.fail(&format!("its response was withheld: {why}"))
    }

    fn note_status(&mut self, response: Response<Body>, detail: Option<&str>) -> Response<Body> {
        if let Some(RequestRecord { entry, .. }) = self.record.as_deref_mut() {
            entry.status = Some(response.status().as_u16());
            let details = entry.detail.take().into_iter().chain(detail.map(str::to_owned));
            entry.detail = details.reduce(|earlier, later| format!("{earlier}; {later}"));
        }
        response
    }

    /// Readies the body of a request whose refs no rule judges.
    async fn prepare_body(
        &mut self,
        mut request: Request<Upload>,
        active: Option<Rc<ActiveRequest>>,
        keeps_interim_headers: impl FnOnce() -> bool,
    ) -> Result<Request<Body>, Box<Response<Body>>> {
        if is_push(&self.line.method, self.line.path.as_bytes()) {
            return Box::pin(self.read_push(request, active)).await;
        }
        Upload::relay_interim(&mut request, keeps_interim_headers);
        Ok(request.map(|body| boxed(body, active)))
    }

    fn refuse(&self, decision: &Decision) -> Box<Response<Body>> {
        Box::new(self.deny(Event::Request, decision))
    }

    fn describe(&self, event: Event, decision: &Decision) -> Entry {
        let request_id = self.push.as_ref().and_then(|push| push.request_id.clone());
        let mut entry = Entry { request_id, ..self.flow.entry(event, decision) };
        self.content.iter().for_each(|content| content.describe(&mut entry));
        self.line.clone().describe(entry)
    }

    fn as_judged(
        &self,
        name: &Hostname,
        spoken: Protocol,
        request: &Request<Upload>,
    ) -> JudgedRequest {
        JudgedRequest {
            name: name.clone(),
            port: self.flow.destination.port(),
            spoken,
            method: request.method().clone(),
            target: request.uri().clone(),
            overrides: overrides(request.headers()),
            opens_tunnel: opens_tunnel(request.headers()),
            refs: None,
            body: None,
        }
    }
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        if let Some(record) = self.record.take() {
            self.flow.thread.count(&record.entry);
            record.pending.finish(&record.entry);
        }
    }
}

/// Boxes a body. Its request stays `active`, where a change of policy finds it, until it is dropped.
fn boxed<B>(body: B, active: Option<Rc<ActiveRequest>>) -> Body
where
    B: hyper::body::Body<Data = Bytes, Error: Into<BoxError>> + 'static,
{
    Box::pin(body.map_err(move |error| {
        let _held = &active;
        error.into()
    }))
}

/// Whether the request asks for an upgrade that could carry other requests. A WebSocket cannot.
fn opens_tunnel(headers: &HeaderMap) -> bool {
    message::tokens(headers, UPGRADE).any(|token| token != "websocket")
}

/// Returns the methods that a framework may act on in place of the request's own. CGI and its
/// successors read `_` in a header's name as `-`.
fn overrides(headers: &HeaderMap) -> Vec<String> {
    let is_override = |name: &str| {
        let dashed = || name.bytes().map(|byte| if byte == b'_' { b'-' } else { byte });
        METHOD_OVERRIDES.iter().any(|known| known.len() == name.len() && known.bytes().eq(dashed()))
    };
    let values = headers.iter().filter(|(name, _)| is_override(name.as_str()));
    values.map(|(_, value)| String::from_utf8_lossy(value.as_bytes()).into_owned()).collect()
}
