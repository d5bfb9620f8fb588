//! Reads a request's whole body for the `json`, `mcp` and `graphql` rules, before any of it is sent.
//!
//! A small body is parsed in place. A large or a compressed one is parsed in the background.

mod inflate;

use std::sync::Arc;

use hyper::body::Bytes;
use hyper::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, EXPECT, UPGRADE};
use hyper::{HeaderMap, Method};
use outgate_policy::{Attempt, Body, Format, Formats, Judge, Message, Mode, Reason, Request};

use crate::flow::Flow;
use crate::message::whole::{BodyMemory, HoldError};
use crate::message::{self, target};
use crate::sandbox::{JudgedBody, JudgedRequest, read_request};

/// Why a body is read.
pub(crate) enum Purpose {
    /// Rules judge it in these formats.
    Judge(Formats),
    /// In audit mode, its record names its calls, so that `learn` can write rules for them.
    Recognize,
}

/// A body, with what its request's headers say about it.
struct Sent {
    headers: Vec<(String, Vec<u8>)>,
    codings: Vec<String>,
    bytes: Bytes,
}

impl Purpose {
    /// Returns `None` if the body of `request` can stream unread.
    pub(crate) fn of(
        judge: &Judge,
        request: &JudgedRequest,
        headers: &HeaderMap,
        memory: &BodyMemory,
    ) -> Option<Self> {
        let formats = |it: &Request| judge.formats(&request.name, request.port, it);
        let formats = judge.reads_bodies().then(|| request.read(formats).ok()).flatten();
        match formats.filter(|formats| !formats.is_empty()) {
            Some(formats) => Some(Self::Judge(formats)),
            None if judge.policy.mode() == Mode::Audit => {
                let has_room = || memory.reservation().grow(2 * MAX_RECOGNIZED_BYTES).is_ok();
                (may_be_a_call(request, headers) && has_room()).then_some(Self::Recognize)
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
    let memory = &flow.sandbox.bodies;
    if headers.contains_key(UPGRADE) {
        let body = Body::unreadable("the messages after an upgrade are not judged".into());
        return Ok(Some(JudgedBody::new(body, memory.reservation())));
    }
    let chosen = headers.iter().filter(|(name, _)| Message::reads_header(name.as_str()));
    let is_coding = |name: &String| !bytes.is_empty() && !matches!(&**name, "" | "identity");
    let sent = Sent {
        headers: chosen.map(|(name, it)| (name.as_str().into(), it.as_bytes().into())).collect(),
        codings: message::tokens(headers, CONTENT_ENCODING).filter(is_coding).collect(),
        bytes,
    };
    if sent.codings.is_empty() && sent.bytes.len() <= Body::QUICK_BYTES {
        return sent.parse(request, &purpose, memory);
    }

    let (sandbox, shared) = (Arc::clone(&flow.sandbox), Arc::clone(&flow.thread.shared));
    let request = request.clone();
    let work = move || {
        let parsed = sent.parse(&request, &purpose, &sandbox.bodies)?;
        if let Some(body) = &parsed {
            let _ = sandbox.judge(&shared, |judge| Ok(try_rules(judge, &request, body.body())?));
        }
        Ok(parsed)
    };
    Box::pin(flow.sandbox.in_background(work)).await?
}

impl Sent {
    fn parse(
        &self,
        request: &JudgedRequest,
        purpose: &Purpose,
        memory: &BodyMemory,
    ) -> Result<Option<JudgedBody>, HoldError> {
        let mut reservation = memory.reservation();
        let bytes = &match inflate::undo(&self.codings, &self.bytes, memory)? {
            Ok(bytes) => bytes,
            Err(why) => return Ok(Some(JudgedBody::new(Body::unreadable(why), reservation))),
        };
        let target = request.target.query().and_then(|_| target::for_rules(&request.target));
        let query = target.as_ref().and_then(|it| Some(it.split_once('?')?.1));
        let message = Message {
            method: request.method.as_str(),
            query,
            headers: &self.headers,
            bytes,
            is_compressed: !self.codings.is_empty(),
        };
        let length = bytes.len() + query.map_or(0, str::len);
        let body = match purpose {
            Purpose::Judge(formats) => {
                reservation.grow(Body::most_size(length, formats))?;
                Some(Body::read(&message, formats))
            }
            Purpose::Recognize => {
                let has_room =
                    reservation.grow(Body::most_size(length, &[Format::Graphql])).is_ok();
                has_room.then(|| Body::recognize(&message)).flatten()
            }
        };
        Ok(body.map(|body| JudgedBody::new(body, reservation)))
    }
}

/// A large body remembers which conditions it meets, so the verdict that counts is then quick.
fn try_rules(judge: &Judge, request: &JudgedRequest, body: &Body) -> Result<(), Reason> {
    let JudgedRequest { name, port, spoken, method, target, overrides, .. } = request;
    read_request(method, target, overrides, Some(body), |request| {
        if judge.request(name, *port, *spoken, request).is_err() {
            let (request, connection) = (Some(request), Some((*port, *spoken)));
            judge.ask(&Attempt { name: Some(name), connection, request, ..Attempt::default() });
        }
    })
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
