//! Taking an origin's echo of a secret out of its response, as the response streams by.

use std::mem::take;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::Response;
use hyper::body::{Body, Bytes, Frame, SizeHint};
use hyper::ext::ReasonPhrase;
use hyper::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, HeaderValue};
use memchr::memmem;

use super::messages::Messages;
use super::swaps::Swaps;

/// A response's body and trailers, without the echoes.
pub(crate) struct Scrubbed<B> {
    body: B,
    echoes: Swaps,
    /// Otherwise there is nothing to find, or it is compressed and a change would only break it.
    searches_data: bool,
    /// The end of the data so far, which may begin an echo. It is shorter than one, and since a
    /// value has no line break, it never holds up an event.
    held: Bytes,
    /// In gRPC, whose messages have no line break to end them.
    messages: Option<Messages>,
    /// They wait while `held` goes out.
    trailers: Option<HeaderMap>,
    ended: bool,
}

pub(super) fn response<B: Body>(response: Response<B>, echoes: Swaps) -> Response<Scrubbed<B>> {
    let (mut head, body) = response.into_parts();
    let mut codings = head.headers.get_all(CONTENT_ENCODING).iter().map(HeaderValue::as_bytes);
    let searches_data = !echoes.is_empty()
        && !body.is_end_stream()
        && !codings.any(|coding| COMPRESSIONS.iter().any(|it| coding.eq_ignore_ascii_case(it)));
    if searches_data && !echoes.keeps_length() {
        // The head leaves before we know whether the body holds an echo.
        head.headers.remove(CONTENT_LENGTH);
    }
    let phrase = head.extensions.get::<ReasonPhrase>();
    if phrase.is_some_and(|phrase| echoes.apply(phrase.as_bytes()).is_some()) {
        head.extensions.remove::<ReasonPhrase>();
    }
    scrub_headers(&mut head.headers, &echoes);
    let held = Bytes::new();
    let kind = head.headers.get(CONTENT_TYPE).map(HeaderValue::as_bytes).unwrap_or_default();
    let messages = kind.starts_with(b"application/grpc").then(Messages::default);
    let body =
        Scrubbed { body, echoes, searches_data, held, messages, trailers: None, ended: false };
    Response::from_parts(head, body)
}

impl<B: Body<Data = Bytes> + Unpin> Body for Scrubbed<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let this = self.get_mut();
        while !this.ended {
            // On an error, what is held stays unsent: it may be most of a value.
            let frame = ready!(Pin::new(&mut this.body).poll_frame(context)).transpose()?;
            match frame.map(Frame::into_data) {
                Some(Ok(data)) => {
                    let data = this.pass(data);
                    if !data.is_empty() {
                        return Poll::Ready(Some(Ok(Frame::data(data))));
                    }
                }
                Some(Err(frame)) => {
                    this.trailers = frame.into_trailers().ok();
                    this.trailers.iter_mut().for_each(|it| scrub_headers(it, &this.echoes));
                    this.ended = true;
                }
                None => this.ended = true,
            }
        }
        let held = take(&mut this.held);
        if held.is_empty() {
            return Poll::Ready(this.trailers.take().map(|it| Ok(Frame::trailers(it))));
        }
        Poll::Ready(Some(Ok(Frame::data(this.echoes.apply(&held).map_or(held, Bytes::from)))))
    }

    fn is_end_stream(&self) -> bool {
        self.held.is_empty() && self.trailers.is_none() && (self.ended || self.body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        if !self.searches_data {
            return self.body.size_hint();
        }
        let rest = self.body.size_hint().exact().filter(|_| self.echoes.keeps_length());
        rest.map(|rest| SizeHint::with_exact(rest + self.held.len() as u64)).unwrap_or_default()
    }
}

impl<B> Scrubbed<B> {
    /// What can be sent now that `data` has come.
    fn pass(&mut self, data: Bytes) -> Bytes {
        if !self.searches_data {
            return data;
        }
        let is_whole = self.messages.as_mut().is_some_and(|messages| messages.end_with(&data));
        let text = if self.held.is_empty() { data } else { [&*self.held, &*data].concat().into() };
        if is_whole {
            self.held.clear();
            return self.echoes.apply(&text).map_or(text, Bytes::from);
        }
        let (ready, held) = self.echoes.apply_so_far(text);
        self.held = held;
        ready
    }
}

fn scrub_headers(headers: &mut HeaderMap, echoes: &Swaps) {
    if echoes.is_empty() {
        return;
    }
    for value in headers.values_mut() {
        if let Some(clean) = echoes.apply(value.as_bytes()) {
            *value = HeaderValue::from_bytes(&clean).unwrap_or(HeaderValue::from_static(""));
        }
    }
    // Names have lost their case by now.
    for echo in echoes.olds().map(<[u8]>::to_ascii_lowercase) {
        let names = headers.keys().filter(|name| memmem::find(name.as_ref(), &echo).is_some());
        for name in names.cloned().collect::<Vec<_>>() {
            headers.remove(name);
        }
    }
}

/// Any other coding is searched, since it may be no coding at all.
const COMPRESSIONS: [&[u8]; 4] = [b"gzip", b"deflate", b"br", b"zstd"];
