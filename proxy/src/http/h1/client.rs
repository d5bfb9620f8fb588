//! A client's HTTP/1 connection, as hyper's server reads and writes it.

use std::cell::Cell;
use std::error::Error;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use hyper::body::{self, Body as _, Bytes, Incoming, SizeHint};
use hyper::header::{CONTENT_LENGTH, UPGRADE};
use hyper::{Request, Response, Version};
use tokio::io::ReadBuf;

use super::scanner::RequestScanner;
use crate::http::filter::FilteredReads;
use crate::http::layer::{Io, Layered, PollIo, StreamLayer, Written, poll_send};
use crate::http::upload::{HalfClose, InterimQueue, Upload};
use crate::message::{Body, BoxError, PollFrame, causes};

/// Escapes the client's targets, writes interim responses, and watches for the client's close.
pub(crate) struct ClientLayer {
    reads: FilteredReads<RequestScanner>,
    state: Rc<ClientState>,
    /// The part of an interim response that has not been written yet.
    unsent: Bytes,
}

/// The session passes each request through this, to keep the [`ClientLayer`] in step with hyper.
pub(crate) struct ClientHandle(Rc<ClientState>);

#[derive(Default)]
struct ClientState {
    scanner: RequestScanner,
    interim: Arc<InterimQueue>,
    /// This belongs to the request under way, until the client closes or sends another.
    half_close: Cell<Option<HalfClose>>,
    awaits_flush: Cell<bool>,
    is_closing: Cell<bool>,
    origin_closed_early: Cell<bool>,
}

/// A response's body whose error waits until the client has been sent all that came before it.
pub(crate) struct ResponseBody {
    body: Body,
    state: Rc<ClientState>,
    /// The body has a length or is chunked, so the client can tell its end from a close.
    is_framed: bool,
    error: Option<BoxError>,
}

/// Wraps a client's stream for hyper.
pub(crate) fn client_stream<S>(stream: S) -> (Layered<S, ClientLayer>, ClientHandle) {
    let state = Rc::<ClientState>::default();
    let (reads, handle) = (FilteredReads::new(state.scanner.clone()), Rc::clone(&state));
    (Layered::new(stream, ClientLayer { reads, state, unsent: Bytes::new() }), ClientHandle(handle))
}

/// Returns the stream, and what was read from it beyond the last request.
pub(crate) fn unwrap_client_stream<S>(wrapped: Layered<S, ClientLayer>) -> (S, Bytes) {
    (wrapped.stream, wrapped.layer.reads.unread)
}

impl ClientHandle {
    /// Has `exchange` answer a request. Call it as soon as hyper has parsed the head.
    pub(in crate::http) fn serve<F: Future<Output = Result<Response<Body>, BoxError>>>(
        &self,
        mut request: Request<Incoming>,
        exchange: impl FnOnce(Request<Upload>) -> F,
    ) -> impl Future<Output = Result<Response<ResponseBody>, BoxError>> {
        let (state, length) = (Rc::clone(&self.0), request.body().size_hint().exact());
        state.scanner.begin_body(request.headers_mut(), length);
        // A tunnel passes on a close by itself.
        let half_close = (!request.headers().contains_key(UPGRADE)).then(HalfClose::default);
        state.half_close.set(half_close.clone());
        let is_11 = request.version() == Version::HTTP_11;
        let interim = is_11.then(|| Arc::clone(&state.interim));
        let request = request.map(|body| Upload::of_http1(body, interim, half_close));
        async move {
            let interim = &state.interim;
            poll_fn(|cx| {
                interim.waker.register(cx.waker());
                Poll::Ready(())
            })
            .await;
            let response = exchange(request).await;
            // Interim responses go first. The flush that takes them wakes this task.
            poll_fn(|_| if interim.is_empty() { Poll::Ready(()) } else { Poll::Pending }).await;
            let response = response.inspect_err(|it| state.origin_closed_early.set(is_eof(it)))?;
            let is_framed = response.headers().contains_key(CONTENT_LENGTH)
                || (is_11 && response.version() == Version::HTTP_11);
            Ok(response.map(|body| ResponseBody { body, state, is_framed, error: None }))
        }
    }

    /// Ends the connection when the request under way has its response. hyper's own way to do so
    /// would add a header to it. The server must be polled afterwards.
    pub(crate) fn close_when_idle(&self) {
        self.0.is_closing.set(true);
    }

    /// Whether the connection failed because the origin closed, without a reset, before the end of
    /// its response. If so, a plain close tells the client the same.
    pub(crate) fn origin_closed_early(&self) -> bool {
        self.0.origin_closed_early.get()
    }
}

impl ClientLayer {
    /// hyper does not read while a request is being answered, so this reads one byte ahead.
    fn watch_for_close(&mut self, io: &mut impl Io, cx: &mut Context) -> io::Result<()> {
        if !self.state.scanner.is_at_end() || !self.reads.unread.is_empty() {
            return Ok(());
        }
        let Some(half_close) = self.state.half_close.take() else { return Ok(()) };
        let mut byte = [0];
        let mut buf = ReadBuf::new(&mut byte);
        match Pin::new(io).poll_read(cx, &mut buf)? {
            Poll::Pending => self.state.half_close.set(Some(half_close)),
            Poll::Ready(()) if buf.filled().is_empty() => half_close.note_client_closed(),
            Poll::Ready(()) => self.reads.unread = Bytes::copy_from_slice(buf.filled()),
        }
        Ok(())
    }
}

impl StreamLayer for ClientLayer {
    fn poll_read(&mut self, io: &mut impl Io, cx: &mut Context, buf: &mut ReadBuf) -> PollIo {
        let is_idle = self.state.scanner.is_between_requests() && self.reads.is_drained();
        if is_idle && self.state.is_closing.get() {
            return Poll::Ready(Ok(()));
        }
        self.reads.poll_read(io, cx, buf)
    }

    fn poll_write(&mut self, io: &mut impl Io, cx: &mut Context, bufs: &[IoSlice]) -> Written {
        ready!(poll_send(io, &mut self.unsent, cx))?;
        Pin::new(io).poll_write_vectored(cx, bufs)
    }

    /// hyper calls this each time it is polled, once its own buffer is empty.
    fn poll_flush(&mut self, io: &mut impl Io, cx: &mut Context) -> PollIo {
        self.watch_for_close(io, cx)?;
        loop {
            ready!(poll_send(io, &mut self.unsent, cx))?;
            let Some(head) = self.state.interim.pop() else { break };
            self.unsent = head;
            // The final response may be waiting for the queue, and the next push needs a waker.
            self.state.interim.waker.register(cx.waker());
            cx.waker().wake_by_ref();
        }
        ready!(Pin::new(io).poll_flush(cx))?;
        if self.state.awaits_flush.take() {
            cx.waker().wake_by_ref();
        }
        Poll::Ready(Ok(()))
    }
}

impl body::Body for ResponseBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context) -> PollFrame {
        let this = self.get_mut();
        if this.state.awaits_flush.get() {
            return Poll::Pending;
        }
        if let Some(error) = this.error.take() {
            this.state.origin_closed_early.set(this.is_framed && is_eof(&error));
            return Poll::Ready(Some(Err(error)));
        }
        match ready!(this.body.as_mut().poll_frame(cx)) {
            Some(Err(error)) => {
                this.error = Some(error);
                this.state.awaits_flush.set(true);
                Poll::Pending
            }
            frame => Poll::Ready(frame),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.error.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

fn is_eof(error: &BoxError) -> bool {
    let is_eof = |cause: &(dyn Error + 'static)| {
        cause.downcast_ref().is_some_and(hyper::Error::is_incomplete_message)
            || cause.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::UnexpectedEof)
    };
    causes(&**error).any(is_eof)
}
