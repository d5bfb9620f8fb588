//! The body of a client's request, and the events that pass between client and origin while it is
//! sent: interim responses, and the client's close.

use std::cell::Cell;
use std::collections::VecDeque;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::task::AtomicWaker;
use http_body_util::BodyExt;
use hyper::body::{self, Bytes, Frame, Incoming, SizeHint};
use hyper::header::{EXPECT, HeaderMap};
use hyper::rt::Executor;
use hyper::{Request, StatusCode, Version};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::tasks::Spawner;
use crate::lock;
use crate::message::PollFrame;
use crate::message::whole::{BodyMemory, HoldError};

/// The body of a client's request.
pub(super) struct Upload {
    /// This is taken when it has been read ahead, or when the upload is dropped.
    body: Option<Incoming>,
    /// All of it, once it has been read ahead, and until it is sent.
    whole: Option<Bytes>,
    /// The body is not read until this resolves.
    continued: Option<Pin<Box<dyn Future<Output = ()>>>>,
    /// The origin's interim responses go here, if the client can take them.
    interim: Option<Arc<InterimQueue>>,
    half_close: Option<HalfClose>,
    /// In HTTP/2, a task discards the rest of a body that is dropped before its end.
    spawner: Option<Spawner<'static>>,
}

impl Upload {
    pub(super) fn of_http1(
        body: Incoming,
        interim: Option<Arc<InterimQueue>>,
        half_close: Option<HalfClose>,
    ) -> Self {
        Self { body: Some(body), whole: None, continued: None, interim, half_close, spawner: None }
    }

    pub(super) fn of_http2(body: Incoming, spawner: Spawner<'static>) -> Self {
        let spawner = Some(spawner);
        Self {
            body: Some(body),
            whole: None,
            continued: None,
            interim: None,
            half_close: None,
            spawner,
        }
    }

    pub(super) fn half_close(&self) -> Option<HalfClose> {
        self.half_close.clone()
    }

    /// Reads the body to its end, unless that has been done. It is still sent as it came.
    pub(super) async fn read_whole(&mut self, memory: &BodyMemory) -> Result<Bytes, HoldError> {
        if let Some(body) = &mut self.body {
            self.whole = Some(memory.read(body).await?).filter(|whole| !whole.is_empty());
            self.body = None;
        }
        Ok(self.whole.clone().unwrap_or_default())
    }

    /// Passes the origin's interim responses on to an HTTP/1.1 client. They keep their headers only
    /// if `keeps_headers` returns true.
    ///
    /// hyper itself tells a client "100 Continue" when its body is first read. So under `Expect`,
    /// that read waits until the origin has said so, and an origin that refuses the upload never
    /// gets it.
    pub(super) fn relay_interim(request: &mut Request<Self>, keeps_headers: impl FnOnce() -> bool) {
        if request.body().body.is_none() {
            request.headers_mut().remove(EXPECT);
        }
        let expects = request.version() < Version::HTTP_2 && request.headers().contains_key(EXPECT);
        let (upload, said) = (request.body_mut(), expects.then(|| Arc::new(Notify::new())));
        upload.continued = said.clone().map(|said| {
            Box::pin(async move {
                let _ = timeout(CONTINUE_WAIT, said.notified()).await;
            }) as _
        });
        let interim = upload.interim.take();
        if said.is_none() && interim.is_none() {
            return;
        }
        let keeps_headers = keeps_headers();
        hyper::ext::on_informational(request, move |response| match (&said, &interim) {
            (Some(said), _) if response.status() == StatusCode::CONTINUE => said.notify_one(),
            (_, Some(interim)) => {
                let headers = keeps_headers.then(|| response.headers());
                interim.push(interim_head(response.status(), headers));
            }
            (_, None) => {}
        });
    }
}

impl body::Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> PollFrame<hyper::Error> {
        if let Some(continued) = &mut self.continued {
            ready!(continued.as_mut().poll(cx));
            self.continued = None;
        }
        if let Some(whole) = self.whole.take() {
            return Poll::Ready(Some(Ok(Frame::data(whole))));
        }
        self.body.as_mut().map_or(Poll::Ready(None), |body| Pin::new(body).poll_frame(cx))
    }

    fn is_end_stream(&self) -> bool {
        self.whole.is_none() && self.body.as_ref().is_none_or(Incoming::is_end_stream)
    }

    /// An exact size of zero would have hyper add a `Content-Length` that the client did not send.
    fn size_hint(&self) -> SizeHint {
        if let Some(whole) = &self.whole {
            return SizeHint::with_exact(whole.len() as u64);
        }
        self.body
            .as_ref()
            .filter(|body| !body.is_end_stream())
            .map(Incoming::size_hint)
            .unwrap_or_default()
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        self.half_close.iter().for_each(|it| it.0.upload_ended.set(true));
        let rest = self.body.take().filter(|body| !body::Body::is_end_stream(body));
        // Dropping the rest would reset its stream at once. That is legal, but curl 7.88 then drops
        // the response that came with the reset.
        if let Some((spawner, mut rest)) = self.spawner.as_ref().zip(rest) {
            spawner.execute(async move {
                let _ =
                    timeout(LINGER, async { while let Some(Ok(_)) = rest.frame().await {} }).await;
            });
        }
    }
}

/// Passes a client's close on to the origin of its last request, which is how an origin learns that
/// nobody waits for the response. It needs no waker: the origin is polled after the client each time.
#[derive(Clone, Default)]
pub(super) struct HalfClose(Rc<HalfCloseEvents>);

#[derive(Default)]
struct HalfCloseEvents {
    client_closed: Cell<bool>,
    upload_ended: Cell<bool>,
}

impl HalfClose {
    pub(super) fn note_client_closed(&self) {
        self.0.client_closed.set(true);
    }

    pub(super) fn is_due(&self) -> bool {
        self.0.client_closed.get() && self.0.upload_ended.get()
    }
}

/// The interim responses that wait to be written to an HTTP/1.1 client. It is thread-safe only
/// because hyper demands that of the callback which fills it.
#[derive(Default)]
pub(super) struct InterimQueue {
    heads: Mutex<VecDeque<Bytes>>,
    /// This is checked at every flush, where taking the lock would cost too much.
    has_heads: AtomicBool,
    pub(super) waker: AtomicWaker,
}

impl InterimQueue {
    pub(super) fn is_empty(&self) -> bool {
        !self.has_heads.load(Ordering::Relaxed)
    }

    pub(super) fn pop(&self) -> Option<Bytes> {
        let mut heads = (!self.is_empty()).then(|| lock(&self.heads))?;
        self.has_heads.store(heads.len() > 1, Ordering::Relaxed);
        heads.pop_front()
    }

    fn push(&self, head: Bytes) {
        let mut heads = lock(&self.heads);
        if heads.len() < MAX_INTERIM {
            heads.push_back(head);
        }
        self.has_heads.store(true, Ordering::Relaxed);
        self.waker.wake();
    }
}

fn interim_head(status: StatusCode, headers: Option<&HeaderMap>) -> Bytes {
    let reason = status.canonical_reason().unwrap_or_default();
    let mut head = format!("HTTP/1.1 {} {reason}\r\n", status.as_u16()).into_bytes();
    for (name, value) in headers.into_iter().flatten() {
        head.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
    }
    head.extend(b"\r\n");
    head.into()
}

/// How long an upload waits for an origin that ignores `Expect`. Clients wait as long before they
/// send regardless.
const CONTINUE_WAIT: Duration = Duration::from_secs(1);
/// How long a client may go on with an upload that has been answered. Clients stop once they have
/// read the response.
const LINGER: Duration = Duration::from_secs(10);
/// This many interim responses may wait for a slow client. Further ones are dropped.
const MAX_INTERIM: usize = 8;
