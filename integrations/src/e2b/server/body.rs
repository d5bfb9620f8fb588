//! Reads a request's body within limits of size and time.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use bytes::BytesMut;
use http_body_util::BodyExt;
use hyper::body::{Frame, Incoming, SizeHint};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::e2b::problem::{Kind, Problem};

pub(super) struct Reader {
    body: Body,
    unread: BytesMut,
    /// For the latest message.
    share: Share,
}

/// A part of one key's budget of our memory.
pub(super) struct Share {
    budget: Arc<Semaphore>,
    taken: Option<OwnedSemaphorePermit>,
}

impl Share {
    pub(super) fn of(budget: Arc<Semaphore>) -> Self {
        Self { budget, taken: None }
    }

    pub(super) fn grow(&mut self, bytes: usize) -> Result<(), Problem> {
        let full = |_| Kind::Busy.because("this key has too many large requests under way");
        let count = u32::try_from(bytes).unwrap_or(u32::MAX);
        let mut more = Arc::clone(&self.budget).try_acquire_many_owned(count).map_err(full)?;
        self.taken.take().into_iter().for_each(|before| more.merge(before));
        self.taken = Some(more);
        Ok(())
    }

    /// It is given back once the bytes have been sent.
    pub(super) fn cover(self, bytes: Vec<u8>) -> Bytes {
        struct Covered {
            bytes: Vec<u8>,
            _share: Share,
        }
        impl AsRef<[u8]> for Covered {
            fn as_ref(&self) -> &[u8] {
                &self.bytes
            }
        }
        Bytes::from_owner(Covered { bytes, _share: self })
    }
}

impl Reader {
    pub(super) fn new(body: Body, budget: Arc<Semaphore>) -> Self {
        Self { body, unread: BytesMut::new(), share: Share::of(budget) }
    }

    /// The whole body. An empty one reads as `{}`.
    pub(super) async fn whole(&mut self, limit: usize) -> Result<&[u8], Problem> {
        if self.fill(limit + 1).await? {
            return Err(too_large(limit));
        }
        Ok(if self.unread.is_empty() { b"{}" } else { &self.unread })
    }

    pub(super) async fn json<T: DeserializeOwned>(&mut self, limit: usize) -> Result<T, Problem> {
        parse(self.whole(limit).await?)
    }

    /// The next message of a Connect stream: a byte of flags, four of length, and JSON.
    pub(super) async fn message<T: DeserializeOwned>(
        &mut self,
        limit: usize,
    ) -> Result<Option<T>, Problem> {
        self.share.taken = None;
        let cut = || Kind::Invalid.because("the stream ends in the middle of a message");
        self.fill(5).await?;
        let (flags, length) = match self.unread.first_chunk() {
            Some(&[flags, a, b, c, d]) => (flags, u32::from_be_bytes([a, b, c, d]) as usize),
            None if self.unread.is_empty() => return Ok(None),
            None => return Err(cut()),
        };
        match flags {
            0 if length > limit => Err(too_large(limit)),
            0 if self.fill(5 + length).await? => {
                parse(&self.unread.split_to(5 + length).split_off(5)).map(Some)
            }
            0 => Err(cut()),
            END_OF_STREAM => Ok(None),
            _ => Err(Problem::unsupported("compressed messages", "send plain JSON")),
        }
    }

    /// Reads until `wanted` bytes are at hand, and tells whether they came.
    async fn fill(&mut self, wanted: usize) -> Result<bool, Problem> {
        while self.unread.len() < wanted {
            let Some(chunk) = next_chunk(&mut self.body).await? else { return Ok(false) };
            self.share.grow(chunk.len())?;
            self.unread.extend_from_slice(&chunk);
        }
        Ok(true)
    }
}

/// A request's body that is read to its end even if nobody wants it. Otherwise the connection would be
/// reset, and a client that is still sending would not hear why it is refused.
pub(super) struct Drained(pub(super) Option<Incoming>);

impl HttpBody for Drained {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(
            self.0.as_mut().map_or(Poll::Ready(None), |it| Pin::new(it).poll_frame(context))
        );
        self.0.take_if(|_| frame.is_none());
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map_or(SizeHint::with_exact(0), Incoming::size_hint)
    }
}

impl Drop for Drained {
    fn drop(&mut self) {
        if let Some(mut body) = self.0.take().filter(|body| !body.is_end_stream()) {
            tokio::spawn(timeout(
                DRAIN,
                async move { while let Some(Ok(_)) = body.frame().await {} },
            ));
        }
    }
}

/// The next bytes of a body, or `None` at its end.
pub(super) async fn next_chunk(body: &mut Body) -> Result<Option<Bytes>, Problem> {
    let frame = timeout(SILENCE, body.frame())
        .await
        .map_err(|_| Kind::TimedOut.because("the request has stalled"))?;
    let frame = frame.transpose().map_err(|_| Kind::Invalid.because("the request broke off"))?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

/// A message of a Connect stream.
pub(super) fn envelope(flags: u8, message: &Value) -> Bytes {
    let text = message.to_string();
    let length = u32::try_from(text.len()).unwrap_or(u32::MAX).to_be_bytes();
    [&[flags][..], &length, text.as_bytes()].concat().into()
}

pub(super) fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Problem> {
    let mut text = serde_json::Deserializer::from_slice(bytes);
    let parsed = serde_path_to_error::deserialize(&mut text)
        .map_err(|error| Kind::Invalid.because(error))?;
    text.end().map(|()| parsed).map_err(|error| Kind::Invalid.because(error))
}

fn too_large(limit: usize) -> Problem {
    Kind::TooLarge.because(format!("the message is larger than {} MiB", limit >> 20))
}

/// The flag of a stream's last message.
pub(super) const END_OF_STREAM: u8 = 2;
/// Well above the keepalives of a stream of input.
const SILENCE: Duration = Duration::from_secs(300);
const DRAIN: Duration = Duration::from_secs(10);
