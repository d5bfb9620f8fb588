//! An MCP server's event stream, passed on event by event.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::body::{Bytes, Frame};
use memchr::memchr2;

use super::ListFilter;
use crate::message::whole::HeldBytes;
use crate::message::{Body, BoxError, PollFrame};
use crate::sandbox::McpSession;

pub(super) struct EventStream {
    /// The server's body, until it has ended.
    server: Option<Body>,
    filter: ListFilter,
    splitter: Splitter,
    input: Bytes,
    /// The start of the next event.
    event: HeldBytes,
    /// In the oldest revision, refusals of the session's requests must arrive here.
    session: Option<McpSession>,
}

/// Finds the blank lines at which events end. A line ends in CR, LF or both.
#[derive(Default)]
struct Splitter {
    is_within_line: bool,
    is_within_event: bool,
    is_after_return: bool,
}

impl EventStream {
    pub(super) fn new(server: Body, filter: ListFilter) -> Self {
        let (event, splitter) = (filter.sandbox.bodies.buffer(), Splitter::default());
        Self { server: Some(server), filter, splitter, input: Bytes::new(), event, session: None }
    }

    /// Takes the event that has been gathered, and returns what the client gets for it.
    fn take_event(&mut self) -> Result<Bytes, BoxError> {
        let memory = &self.filter.sandbox.bodies;
        let event = std::mem::replace(&mut self.event, memory.buffer()).into_bytes();
        let text = String::from_utf8_lossy(&event);
        let lines = || text.trim_start_matches('\u{feff}').split(['\r', '\n']);
        let field = |name| lines().filter_map(move |line| line.strip_prefix(name));
        let data = Vec::from_iter(field("data:")).join("\n");
        if field("event:").any(|name| name.trim() == "endpoint") {
            self.session =
                McpSession::open(&self.filter.sandbox, &self.filter.request.name, data.trim());
        }
        let Some(data) = self.filter.apply(data.as_bytes())? else { return Ok(event) };
        let others = lines().filter(|line| !line.is_empty() && !line.starts_with("data:"));
        let others = String::from_iter(others.flat_map(|line| [line, "\n"]));
        Ok(memory.copy(format!("{others}data: {}\n\n", data.replace('\n', " ")).as_bytes())?)
    }
}

impl hyper::body::Body for EventStream {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context) -> PollFrame {
        let this = self.get_mut();
        let data = |bytes: Result<_, _>| Poll::Ready(Some(bytes.map(Frame::data)));
        loop {
            if let Some(Poll::Ready(Some(refusal))) = this.session.as_mut().map(|it| it.poll(cx)) {
                return data(Ok(format!("event: message\ndata: {refusal}\n\n").into()));
            }
            if !this.input.is_empty() {
                let end = this.splitter.end_of_event(&this.input);
                this.event.extend(&this.input.split_to(end.unwrap_or(this.input.len())))?;
                if end.is_some() {
                    return data(this.take_event());
                }
            }
            let Some(server) = &mut this.server else { return Poll::Ready(None) };
            match ready!(server.as_mut().poll_frame(cx)).transpose()? {
                Some(frame) => this.input = frame.into_data().unwrap_or_default(),
                None => {
                    this.server = None;
                    if !this.event.as_ref().is_empty() {
                        return data(this.take_event());
                    }
                }
            }
        }
    }
}

impl Splitter {
    /// Reads `input` up to the end of an event, and returns its length so far.
    fn end_of_event(&mut self, input: &[u8]) -> Option<usize> {
        let mut at = 0;
        while let Some(rest) = input.get(at..).filter(|rest| !rest.is_empty()) {
            let text = memchr2(b'\r', b'\n', rest).unwrap_or(rest.len());
            if text > 0 {
                *self =
                    Self { is_within_line: true, is_within_event: true, is_after_return: false };
            }
            let is_return = *rest.get(text)? == b'\r';
            at += text + 1;
            let completes_return =
                std::mem::replace(&mut self.is_after_return, is_return) && !is_return;
            self.is_within_event &= completes_return || std::mem::take(&mut self.is_within_line);
            if !self.is_within_event {
                // The two bytes of a line's end stay together if they arrive together.
                let has_feed = is_return && input.get(at) == Some(&b'\n');
                self.is_after_return &= !has_feed;
                return Some(at + usize::from(has_feed));
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_end_at_the_same_places_however_the_stream_is_cut() {
        for end in ["\n", "\r\n", "\r"] {
            let stream = ["id: 1", "data: a", "", ": ping", "", "data: b"].join(end);
            for size in 1..stream.len() {
                let (mut splitter, mut events) = (Splitter::default(), vec![Vec::new()]);
                for mut chunk in stream.as_bytes().chunks(size) {
                    while let Some(length) = splitter.end_of_event(chunk) {
                        events.last_mut().unwrap().extend(chunk.split_off(..length).unwrap());
                        events.push(Vec::new());
                    }
                    events.last_mut().unwrap().extend(chunk);
                }
                let words = |it: &Vec<u8>| String::from_utf8_lossy(it).replace(['\r', '\n'], "");
                let events = Vec::from_iter(events.iter().map(words).filter(|it| !it.is_empty()));
                assert_eq!(events, ["id: 1data: a", ": ping", "data: b"], "{end:?} {size}");
            }
        }
    }
}
