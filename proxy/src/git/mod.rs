//! A git push over HTTP, judged by its own list of commands.
//!
//! The list comes first in the body, and is held back until all of it has passed. The pack behind
//! it streams. A refused fetch needs nothing from here: git prints the text of a plain 403.

mod commands;
mod reader;
mod report;

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Bytes, Frame, SizeHint};
use hyper::{HeaderMap, Request, Response};
use outgate_api::record::{Entry, RefUpdate, Remedy};
use outgate_policy::{Reason, escape, escape_whole};
use tokio::time::timeout;

use self::commands::{CommandList, PushError, RefCommand};
use self::reader::ListReader;
use crate::message::PollFrame;

/// A `git-receive-pack` request whose list of commands has been read, as far as it could be.
pub(crate) struct UnjudgedPush<B> {
    request: Request<B>,
    list: ListReader,
    read: Result<(), PushError>,
}

impl<B: Body<Data = Bytes> + Unpin> UnjudgedPush<B> {
    pub(crate) async fn read(request: Request<B>) -> Self {
        let (head, mut rest) = request.into_parts();
        let (list, read) = read_list(&head.headers, &mut rest).await;
        Self { request: Request::from_parts(head, rest), list, read }
    }

    /// The refs that it names, unless it is refused whatever the rules say of them.
    pub(crate) fn refs(&self) -> Option<Vec<String>> {
        let commands = self.read.ok().map(|()| &self.list.commands.list)?;
        commands.iter().map(|it| (!it.deletes()).then(|| it.name.clone())).collect()
    }

    /// Passes it on, byte for byte, if `allows` takes each ref that it names.
    pub(crate) fn check(
        self,
        allows: impl Fn(&str) -> bool,
    ) -> Result<Request<CheckedPush<B>>, Box<RefusedPush<B>>> {
        let Self { request, list: ListReader { commands, held, .. }, read } = self;
        let (head, rest) = request.into_parts();
        let objections: Vec<_> = commands.list.iter().map(|it| objection(it, &allows)).collect();
        let first =
            commands.list.iter().zip(&objections).find_map(|(it, why)| Some((&it.name, (*why)?)));
        let (reason, detail) = match (read, first) {
            (Ok(()), None) => {
                let summary = PushSummary::of(&commands, None);
                return Ok(Request::from_parts(
                    head,
                    CheckedPush { held: held.into(), rest, summary },
                ));
            }
            (Ok(()), Some((name, why))) => (Reason::GitRef, format!("{}: {why}", recorded(name))),
            (Err(error), _) => (Reason::MalformedRequest, error.to_string()),
        };
        Err(Box::new(RefusedPush { reason, detail, commands, objections, rest }))
    }
}

/// Reads the refs of a push that no rule judges, and passes it on whatever it holds. Returns `None`
/// only if its body has broken.
pub(crate) async fn read_push<B: Body<Data = Bytes> + Unpin>(
    request: Request<B>,
) -> Option<Request<CheckedPush<B>>> {
    let (head, mut rest) = request.into_parts();
    let (ListReader { commands, held, .. }, read) = read_list(&head.headers, &mut rest).await;
    let unread = read.err().filter(|_| !commands.is_complete || commands.list.is_empty());
    let summary = PushSummary::of(&commands, unread);
    (read != Err(PushError::Broken))
        .then(|| Request::from_parts(head, CheckedPush { held: held.into(), rest, summary }))
}

async fn read_list<B: Body<Data = Bytes> + Unpin>(
    headers: &HeaderMap,
    body: &mut B,
) -> (ListReader, Result<(), PushError>) {
    let mut reader = ListReader::default();
    let read = timeout(LIST_DEADLINE, reader.read(headers, body)).await;
    (reader, read.unwrap_or(Err(PushError::Late)))
}

/// What a push that is let through asks for, as records show it.
#[derive(Default)]
pub(crate) struct PushSummary {
    pub(crate) updates: Vec<RefUpdate>,
    /// Why there may be more.
    pub(crate) unread: Option<&'static str>,
}

impl PushSummary {
    fn of(commands: &CommandList, unread: Option<PushError>) -> Self {
        let update = |command: &RefCommand| RefUpdate {
            name: escape_whole(command.name.as_bytes()),
            old: command.old.clone(),
            new: command.new.clone(),
        };
        let unread = unread.map(|error| match error {
            PushError::Certificate => "it is signed",
            PushError::TooLong => "it names too many",
            _ => "it does not start with a plain list of commands",
        });
        Self { updates: commands.list.iter().map(update).collect(), unread }
    }
}

/// A refused push, of which nothing went upstream.
pub(crate) struct RefusedPush<B> {
    pub(crate) reason: Reason,
    /// The record's detail, which names the first refused ref or what was not understood.
    pub(crate) detail: String,
    commands: CommandList,
    /// The reason why each command is refused, if it is.
    objections: Vec<Option<&'static str>>,
    rest: B,
}

impl<B: Body<Data = Bytes> + Unpin> RefusedPush<B> {
    /// Completes the request's `entry`.
    pub(crate) fn describe(&self, entry: Entry) -> Entry {
        let commands = self.commands.list.iter().zip(&self.objections);
        let refused: Vec<_> = commands.filter_map(|(it, why)| why.and(Some(it))).collect();
        // The advised rule is made from the record's refs, so the record must list them all in full.
        let is_curable = refused.len() <= MAX_RECORDED_REFS
            && refused.iter().all(|it| !it.deletes() && it.name.len() <= MAX_RECORDED_NAME);
        let refs = refused.iter().take(MAX_RECORDED_REFS).map(|it| recorded(&it.name));
        let is_about_refs = self.reason == Reason::GitRef;
        Entry {
            refs: is_about_refs.then(|| refs.collect()),
            remedy: (is_about_refs && !is_curable).then_some(Remedy::None),
            detail: Some(self.detail.clone()),
            ..entry
        }
    }

    /// Builds the response that git prints, which ends in `advice`. git reads no response before it
    /// has sent its pack, so the pack is read and dropped first.
    pub(crate) async fn respond(mut self, advice: &str) -> Response<Full<Bytes>> {
        let drain = async { while let Some(Ok(_)) = self.rest.frame().await {} };
        let _ = timeout(DRAIN_DEADLINE, drain).await;
        report::refusal(&self.commands, &self.objections, &self.detail, advice)
    }
}

/// The body of a push that passed: what was held back, and then the rest as it comes.
pub(crate) struct CheckedPush<B> {
    held: Bytes,
    rest: B,
    summary: PushSummary,
}

impl<B> CheckedPush<B> {
    pub(crate) fn take_summary(&mut self) -> PushSummary {
        std::mem::take(&mut self.summary)
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for CheckedPush<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> PollFrame<B::Error> {
        if self.held.is_empty() {
            return Pin::new(&mut self.rest).poll_frame(cx);
        }
        Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.held)))))
    }

    fn is_end_stream(&self) -> bool {
        self.held.is_empty() && self.rest.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let (held, rest) = (self.held.len() as u64, self.rest.size_hint());
        let mut hint = SizeHint::new();
        hint.set_lower(rest.lower().saturating_add(held));
        if let Some(upper) = rest.upper() {
            hint.set_upper(upper.saturating_add(held));
        }
        hint
    }
}

fn recorded(name: &str) -> String {
    escape(name.as_bytes().get(..MAX_RECORDED_NAME).unwrap_or(name.as_bytes()))
}

fn objection(command: &RefCommand, allows: impl Fn(&str) -> bool) -> Option<&'static str> {
    if !allows(&command.name) {
        Some("no rule allows a push to this ref")
    } else if command.deletes() {
        Some("a push may not delete a ref")
    } else {
        None
    }
}

/// An unfinished list holds memory. git knows all of it before it starts the request, but sends it
/// only with the first megabyte of a pack, which a large repository takes a while to make.
const LIST_DEADLINE: Duration = Duration::from_secs(120);
/// A client that is still sending after this may miss the explanation; it is refused all the same.
const DRAIN_DEADLINE: Duration = Duration::from_secs(120);
/// The sandbox chooses the name, and must not choose the size of a record.
const MAX_RECORDED_NAME: usize = 256;
const MAX_RECORDED_REFS: usize = 8;

#[cfg(test)]
mod tests;
