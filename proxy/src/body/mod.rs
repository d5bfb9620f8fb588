//! Reads a request's whole body for the `json`, `mcp` and `graphql` rules, before any of it is sent.
//!
//! A small body is parsed in place. A large or a compressed one is parsed in the background.

mod inflate;

use std::sync::Arc;

use hyper::body::Bytes;
use hyper::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, EXPECT, UPGRADE};
use hyper::{HeaderMap, Method};
use outgate_policy::{Attempt, Body, Formats, Judge, Message, Mode, Reason, Request};

use crate::flow::Flow;
use crate::message::whole::{BodyMemory, HoldError, Reservation};
use crate::message::{self, target};
use crate::sandbox::{JudgedBody, JudgedRequest, read_request};

/// Why a body is read.
pub(crate) enum Purpose {
    /// Rules judge it in these formats.
    Judge(Formats),
    /// In audit mode, its record names its calls, so that `learn` can write rules for them.
    Recognize,
}

/// What the reader needs of a request, in a form that can go to another thread.
struct Unread {
    request: JudgedRequest,
    purpose: Purpose,
    headers: Vec<(String, Vec<u8>)>,
    codings: Vec<String>,
    bytes: Bytes,
    memory: BodyMemory,
}

impl Purpose {
    /// Returns `None` if the body of `request` can stream unread.
    pub(crate) fn of(judge: &Judge, request: &JudgedRequest, headers: &HeaderMap) -> Option<Self> {
        let formats = |it: &Request| judge.formats(&request.name, request.port, it);
        let formats = judge.reads_bodies().then(|| request.read(formats).ok()).flatten();
        match formats.filter(|formats| !formats.is_empty()) {
            Some(formats) => Some(Self::Judge(formats)),
            None if judge.policy.mode() == Mode::Audit => {
                may_be_a_call(request, headers).then_some(Self::Recognize)
            }
            None => None,
        }
    }
}

/// Reads `bytes`, the whole body of `request`. Returns `None` for one that was not recognized.
pub(crate) async fn read(
    flow: &Flow,
    request: &JudgedRequest,
    purpose: Purpose,
    headers: &HeaderMap,
    bytes: Bytes,
) -> Result<Option<JudgedBody>, HoldError> {
    let memory = flow.sandbox.bodies.clone();
    if headers.contains_key(UPGRADE) {
        let body = Body::unreadable("the messages after an upgrade are not judged".into());
        return Ok(Some(JudgedBody::new(body, memory.reservation())));
    }
    let chosen = headers.iter().filter(|(name, _)| Message::reads_header(name.as_str()));
    let codings = message::tokens(headers, CONTENT_ENCODING);
    let unread = Unread {
        request: request.clone(),
        purpose,
        headers: chosen.map(|(name, it)| (name.as_str().into(), it.as_bytes().into())).collect(),
        codings: codings
            .filter(|it| !bytes.is_empty() && !matches!(&**it, "" | "identity"))
            .collect(),
        bytes,
        memory,
    };
    if unread.codings.is_empty() && unread.bytes.len() <= Body::QUICK_BYTES {
        return unread.read();
    }

    let (sandbox, shared) = (Arc::clone(&flow.sandbox), Arc::clone(&flow.thread.shared));
    let work = move || {
        let read = unread.read();
        if let Ok(Some(body)) = &read {
            let _ = sandbox.judge(&shared, |judge| Ok(unread.try_rules(judge, body.body())?));
        }
        read
    };
    flow.sandbox.in_background(work).await?
}

impl Unread {
    fn read(&self) -> Result<Option<JudgedBody>, HoldError> {
        let mut reservation = self.memory.reservation();
        let body = match inflate::undo(&self.codings, &self.bytes, &self.memory)? {
            Ok(bytes) => self.parse(&bytes, &mut reservation)?,
            Err(why) => Some(Body::unreadable(why)),
        };
        Ok(body.map(|body| JudgedBody::new(body, reservation)))
    }

    fn parse(
        &self,
        bytes: &[u8],
        reservation: &mut Reservation,
    ) -> Result<Option<Body>, HoldError> {
        reservation.grow(Body::most_size(bytes.len()))?;
        let target = self.request.target.query().and(target::for_rules(&self.request.target));
        let query = target.as_ref().and_then(|it| Some(it.split_once('?')?.1));
        let (method, headers) = (self.request.method.as_str(), &self.headers);
        let message = Message { method, query, headers, bytes };
        Ok(match &self.purpose {
            Purpose::Judge(formats) => Some(Body::read(&message, formats)),
            Purpose::Recognize => Body::recognize(&message),
        })
    }

    /// A large body remembers which conditions it meets, so the verdict that counts is then quick.
    fn try_rules(&self, judge: &Judge, body: &Body) -> Result<(), Reason> {
        let JudgedRequest { name, port, spoken, method, target, overrides, .. } = &self.request;
        read_request(method, target, overrides, Some(body), |request| {
            let (request, connection) = (Some(request), Some((*port, *spoken)));
            let attempt = Attempt { name: Some(name), connection, request, ..Attempt::default() };
            if request.is_some_and(|it| judge.request(name, *port, *spoken, it).is_err()) {
                judge.ask(&attempt);
            }
        })
    }
}

/// Whether it could be MCP or GraphQL, and holding its body back cannot change how it behaves.
fn may_be_a_call(request: &JudgedRequest, headers: &HeaderMap) -> bool {
    let length = headers.get(CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse::<usize>().ok());
    let is_json = message::tokens(headers, CONTENT_TYPE).any(|kind| kind.contains("json"));
    let is_call = match request.method {
        Method::POST => is_json && length.is_some_and(|length| length <= MAX_RECOGNIZED_BYTES),
        Method::GET => request.target.query().is_some_and(|query| query.contains("query=")),
        _ => false,
    };
    is_call && [CONTENT_ENCODING, EXPECT, UPGRADE].iter().all(|it| !headers.contains_key(it))
}

/// Above any call but one that uploads a file.
const MAX_RECOGNIZED_BYTES: usize = 1 << 20;
