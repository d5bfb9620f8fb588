//! What every request goes through, plain or inspected: the rules, the secrets, a push's list of
//! refs, and the record.

use std::cell::RefCell;
use std::rc::Rc;

use hyper::body::Incoming;
use hyper::header::{EXPECT, HeaderMap, UPGRADE};
use hyper::{Request, Response};
use outgate_api::denial::Denial;
use outgate_api::record::{Entry, Event};
use outgate_policy::{Decision, Hostname, Protocol, Reason, Refs};

use super::body::{Body, Upload, boxed};
use super::refusal;
use super::request::{self, RequestLine};
use crate::flow::Flow;
use crate::inspection::{self, Asked, Running};
use crate::secrets::{Applied, Frames, Masker, Withheld};
use crate::{git, secrets};

/// One request, from its head to the head of its response. It is recorded when dropped, so that
/// one which is cut short is too.
pub(crate) struct Exchange<'a> {
    flow: &'a Flow,
    method: String,
    path: String,
    /// Once it is on its way upstream.
    entry: Option<Entry>,
    /// Shared with both bodies, either of which may outlast the other.
    running: Option<Rc<Running>>,
    /// What the rules for requests said, if there are any.
    decision: Option<Decision>,
    /// If the sandbox has secrets: what was done to the request, until it leaves.
    applied: Option<Box<Applied>>,
    /// From then on, if its host has some.
    masker: Option<Box<Masker>>,
}

/// What a request leaves behind when its origin has agreed to switch protocols.
pub(crate) struct Tunnel {
    /// A change judges the request for as long as the tunnel lasts.
    _running: Option<Rc<Running>>,
    /// What the origin's bytes must pass through, if it has a secret.
    pub(crate) frames: Option<Box<Frames>>,
}

impl<'a> Exchange<'a> {
    pub(crate) fn begin<B>(flow: &'a Flow, request: &Request<B>) -> Self {
        let RequestLine { method, path } = RequestLine::of(request);
        Self {
            flow,
            method,
            path,
            entry: None,
            running: None,
            decision: None,
            applied: None,
            masker: None,
        }
    }

    /// Readies a request to `name` for its origin, or records its refusal and gives the answer.
    ///
    /// With [`Protocol::Tls`], the caller must send it only to an origin verified for that name.
    pub(crate) async fn admit(
        &mut self,
        name: Option<&Hostname>,
        spoken: Protocol,
        mut request: Request<Upload>,
    ) -> Result<Request<Body>, Box<Response<Body>>> {
        let flow = self.flow;
        let Some(name) = name else {
            Upload::relay_interim(&mut request, true);
            return self.apply_secrets(None, spoken, request.map(|it| boxed(it, None)));
        };
        let opens_tunnel = opens_tunnel(request.headers());
        if opens_tunnel && inspection::is_inspected(flow, name) {
            return Err(self.refuse(&Reason::Tunnel.into()));
        }
        let asked = Asked {
            name: name.clone(),
            port: flow.destination.port(),
            spoken,
            method: request.method().clone(),
            target: request.uri().clone(),
            overrides: overrides(request.headers()),
            opens_tunnel,
            refs: None,
        };
        let (running, request_decision) =
            Running::admit(flow, asked).map_err(|it| self.refuse(&it))?;
        let running = Rc::clone(self.running.insert(Rc::new(running)));
        let (decision, push) = request_decision
            .map(|request_decision| (request_decision.decision, request_decision.push))
            .unzip();
        self.decision = decision;

        let request = match push.flatten() {
            Some(refs) => Box::pin(self.screen_push(request, &refs, running)).await?,
            None => {
                // Nothing masks a secret in an interim response.
                Upload::relay_interim(&mut request, !flow.sandbox.has_secret_for(name));
                request.map(|body| boxed(body, Some(running)))
            }
        };
        self.apply_secrets(Some(name), spoken, request)
    }

    /// Records a denial, and says it to the client.
    pub(crate) fn deny(&self, event: Event, decision: &Decision) -> Response<Body> {
        let entry = self.flow.sandbox.advise(self.flow.shared(), self.describe(event, decision));
        let response = refusal::denied(&entry);
        let entry = Entry { status: Some(response.status().as_u16()), ..entry };
        self.flow.shard.record_denial(&self.flow.sandbox, entry);
        response.map(|body| boxed(body, None))
    }

    /// From here on the request is owed a record. `connection` is the decision on its connection.
    pub(crate) fn depart(&mut self, connection: &Decision) {
        let entry = self.describe(Event::Request, self.decision.as_ref().unwrap_or(connection));
        // A request that is sent again departs again.
        let mut secret = self.entry.take().and_then(|earlier| earlier.secret);
        if let Some(applied) = self.applied.take() {
            let journal = self.flow.shard.journal.clone();
            secret = applied.name();
            self.masker = applied.depart(&entry, move |entry| journal.append(entry));
        }
        self.entry = Some(Entry { secret, ..entry });
    }

    /// Passes the origin's response on.
    pub(crate) async fn answer(mut self, response: Response<Incoming>) -> Response<Body> {
        let running = self.running.take();
        let Some(masker) = self.masker.take() else {
            return self.conclude(response.map(|body| boxed(body, running)), None);
        };
        // For the record, should the client leave while a short body is awaited.
        self.entry.iter_mut().for_each(|entry| entry.status = Some(response.status().as_u16()));
        match Box::pin(masker.response(response.map(|body| boxed(body, None)))).await {
            Ok(response) => self.conclude(response.map(|body| boxed(body, running)), None),
            Err(why) => self.withhold(&why),
        }
    }

    /// Passes on the origin's 101. There is no tunnel if we could not read it for secrets.
    pub(crate) fn switch(
        mut self,
        response: Response<Incoming>,
    ) -> (Response<Body>, Option<Tunnel>) {
        let (mut head, body) = response.into_parts();
        match self.masker.take().map(|masker| masker.upgrade(&mut head)).transpose() {
            Ok(frames) => {
                let tunnel = Tunnel { _running: self.running.take(), frames: frames.map(Box::new) };
                (self.conclude(Response::from_parts(head, boxed(body, None)), None), Some(tunnel))
            }
            Err(why) => (self.withhold(&why), None),
        }
    }

    /// Answers for an origin that failed.
    pub(crate) fn fail(self, cause: &str) -> Response<Body> {
        self.conclude(refusal::bad_gateway(cause).map(|body| boxed(body, None)), Some(cause))
    }

    fn withhold(self, why: &Withheld) -> Response<Body> {
        self.fail(&format!("its response was withheld: {why}"))
    }

    fn apply_secrets(
        &mut self,
        name: Option<&Hostname>,
        spoken: Protocol,
        mut request: Request<Body>,
    ) -> Result<Request<Body>, Box<Response<Body>>> {
        let applied =
            secrets::apply(&self.flow.sandbox, name, spoken == Protocol::Tls, &mut request);
        self.applied = applied.map_err(|reason| self.refuse(&reason.into()))?;
        Ok(request)
    }

    fn conclude(mut self, response: Response<Body>, detail: Option<&str>) -> Response<Body> {
        if let Some(entry) = &mut self.entry {
            entry.status = Some(response.status().as_u16());
            entry.detail = detail.map(str::to_owned);
        }
        response
    }

    async fn screen_push(
        &mut self,
        mut request: Request<Upload>,
        refs: &Refs,
        running: Rc<Running>,
    ) -> Result<Request<Body>, Box<Response<Body>>> {
        let share = self.flow.sandbox.pushes.take();
        let _share = share.ok_or_else(|| self.refuse(&Reason::ConnectionLimit.into()))?;
        // Reading the list has hyper tell the client to go on.
        request.headers_mut().remove(EXPECT);
        let named = RefCell::new(Vec::new());
        let allows = |name: &str| {
            named.borrow_mut().push(name.to_owned());
            refs.allows(name)
        };
        match git::screen_push(request, allows).await {
            Ok(request) => {
                let named = named.take();
                if let Some(would_deny) = named.iter().find_map(|name| refs.objection(name)) {
                    self.decision = Some(would_deny.clone());
                }
                running.pushes(self.flow, named).map_err(|it| self.refuse(&it))?;
                Ok(request.map(|body| boxed(body, Some(running))))
            }
            Err(refused) => {
                let entry = self.describe(Event::Request, &refused.reason.into());
                let entry = self.flow.sandbox.advise(self.flow.shared(), refused.describe(entry));
                let advice = Denial(&entry).advice();
                self.flow.shard.record_denial(&self.flow.sandbox, entry);
                Err(Box::new(refused.respond(&advice).await.map(|body| boxed(body, None))))
            }
        }
    }

    fn refuse(&self, decision: &Decision) -> Box<Response<Body>> {
        Box::new(self.deny(Event::Request, decision))
    }

    fn describe(&self, event: Event, decision: &Decision) -> Entry {
        Entry {
            method: Some(self.method.clone()),
            path: Some(self.path.clone()),
            ..self.flow.entry(event, decision)
        }
    }
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        if let Some(entry) = &self.entry {
            self.flow.shard.record(entry);
        }
    }
}

/// A WebSocket belongs to the path that it was opened on. Of other protocols we cannot say so.
fn opens_tunnel(headers: &HeaderMap) -> bool {
    request::tokens(headers, UPGRADE).any(|token| token != "websocket")
}

/// The methods that a framework may act on in place of the request's own. CGI and its heirs read
/// `_` in a header's name as `-`.
fn overrides(headers: &HeaderMap) -> Vec<String> {
    let is_override = |name: &str| {
        let dashed = || name.bytes().map(|byte| if byte == b'_' { b'-' } else { byte });
        OVERRIDES.iter().any(|known| known.len() == name.len() && known.bytes().eq(dashed()))
    };
    let values = headers.iter().filter(|(name, _)| is_override(name.as_str()));
    values.map(|(_, value)| String::from_utf8_lossy(value.as_bytes()).into_owned()).collect()
}

const OVERRIDES: [&str; 3] = ["x-http-method-override", "x-http-method", "x-method-override"];
