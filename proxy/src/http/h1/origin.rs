//! An origin's HTTP/1 connection, as hyper's client reads and writes it.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use hyper::body::Bytes;
use hyper::{Request, Uri};
use memchr::memmem;
use rustix::rand::{GetRandomFlags, getrandom};
use tokio::io::ReadBuf;

use crate::http::layer::{Io, Layered, PollIo, StreamLayer, Written, poll_send};
use crate::http::upload::HalfClose;
use crate::message::target;

pub(crate) type OriginStream<S> = Layered<S, OriginLayer>;

/// Restores escaped [targets](target), and passes on the client's close.
pub(crate) struct OriginLayer {
    request: Rc<RefCell<PendingRequest>>,
    /// What is left of a head whose target was restored.
    unsent: Bytes,
    /// An origin may answer and close before an upload ends. So a write's error is kept until its
    /// answer has been read, and is then the error of a read.
    write_error: Option<io::Error>,
    /// All that the origin sent has been read.
    has_ended: bool,
}

/// Each request passes through this just before it is sent.
pub(crate) struct OriginHandle(Rc<RefCell<PendingRequest>>);

/// What the layer still has to do for the latest request.
#[derive(Default)]
struct PendingRequest {
    /// A random token that hyper writes for the target, and the target. Since the sandbox cannot
    /// guess the token, it cannot have a part of a body replaced.
    target: Option<(String, Bytes)>,
    half_close: Option<HalfClose>,
}

/// The target that a token stands for.
#[derive(Clone)]
struct Replaced(Uri);

/// Wraps an origin's stream for hyper.
pub(crate) fn origin_stream<S>(stream: S) -> (OriginStream<S>, OriginHandle) {
    let request = Rc::default();
    let handle = OriginHandle(Rc::clone(&request));
    let layer = OriginLayer { request, unsent: Bytes::new(), write_error: None, has_ended: false };
    (Layered::new(stream, layer), handle)
}

impl OriginHandle {
    pub(in crate::http) fn prepare<B>(
        &self,
        request: &mut Request<B>,
        half_close: Option<HalfClose>,
    ) -> io::Result<()> {
        let mut pending = self.0.borrow_mut();
        pending.half_close = half_close;
        if request.uri().path_and_query().is_none_or(|it| it.as_str().is_ascii()) {
            return Ok(());
        }
        // hyper may not have written the previous request yet, if the origin answered it unread.
        if pending.target.is_some() {
            return Err(io::Error::other("it answered a request that it had not been sent"));
        }
        let mut random = [0; 16];
        getrandom(&mut random, GetRandomFlags::empty())?;
        let token = format!("/{:032x}", u128::from_ne_bytes(random));
        let uri = std::mem::replace(request.uri_mut(), token.parse().map_err(io::Error::other)?);
        let sent = target::unescape(uri.to_string().as_bytes()).into_owned();
        pending.target = Some((token, sent.into()));
        request.extensions_mut().insert(Replaced(uri));
        Ok(())
    }

    /// Undoes [`Self::prepare`], for a request that came back unsent.
    pub(crate) fn restore<B>(request: &mut Request<B>) {
        if let Some(Replaced(uri)) = request.extensions_mut().remove() {
            *request.uri_mut() = uri;
        }
    }
}

impl OriginLayer {
    fn poll_restore(&mut self, io: &mut impl Io, cx: &mut Context, bufs: &[IoSlice]) -> Written {
        ready!(poll_send(io, &mut self.unsent, cx))?;
        let (io, target) = (Pin::new(&mut *io), &mut self.request.borrow_mut().target);
        let Some((token, sent)) = target else {
            return io.poll_write_vectored(cx, bufs);
        };
        // hyper keeps a head in one slice.
        let first = bufs.iter().find(|slice| !slice.is_empty()).map_or(&[][..], |slice| slice);
        let Some(start) = memmem::find(first, token.as_bytes()) else {
            return io.poll_write(cx, first);
        };
        // The head goes in one write. An origin that refuses the target would reset on a later piece.
        let (before, rest) = first.split_at(start);
        self.unsent = [before, sent, rest.split_at(token.len()).1].concat().into();
        *target = None;
        Poll::Ready(Ok(first.len()))
    }

    fn poll_finish(&mut self, io: &mut impl Io, cx: &mut Context) -> PollIo {
        ready!(poll_send(io, &mut self.unsent, cx))?;
        ready!(Pin::new(&mut *io).poll_flush(cx))?;
        let half_close = &mut self.request.borrow_mut().half_close;
        if half_close.as_ref().is_some_and(HalfClose::is_due) {
            ready!(Pin::new(&mut *io).poll_shutdown(cx))?;
            *half_close = None;
        }
        Poll::Ready(Ok(()))
    }

    /// Tries to write. After an error it is never ready; the socket's next read ends the connection.
    fn deferring_error<T>(&mut self, write: impl FnOnce(&mut Self) -> PollIo<T>) -> PollIo<T> {
        if self.write_error.is_none() {
            match ready!(write(self)) {
                Err(error) if !self.has_ended => self.write_error = Some(error),
                written => return Poll::Ready(written),
            }
        }
        Poll::Pending
    }
}

impl StreamLayer for OriginLayer {
    fn poll_read(&mut self, io: &mut impl Io, cx: &mut Context, buf: &mut ReadBuf) -> PollIo {
        let before = buf.filled().len();
        ready!(Pin::new(&mut *io).poll_read(cx, buf))?;
        let is_end = buf.filled().len() == before;
        self.has_ended = is_end;
        // A broken pipe means that the origin closed before it reset, so its answer is whole.
        let error = self.write_error.take_if(|_| is_end);
        Poll::Ready(error.filter(|it| it.kind() != io::ErrorKind::BrokenPipe).map_or(Ok(()), Err))
    }

    fn poll_write(&mut self, io: &mut impl Io, cx: &mut Context, bufs: &[IoSlice]) -> Written {
        self.deferring_error(|this| this.poll_restore(io, cx, bufs))
    }

    /// hyper calls this each time it is polled, once its own buffer is empty.
    fn poll_flush(&mut self, io: &mut impl Io, cx: &mut Context) -> PollIo {
        self.deferring_error(|this| this.poll_finish(io, cx))
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn a_head_with_a_restored_target_leaves_in_one_write() {
        // This kind of socket keeps the borders between writes.
        let kind = SocketType::SEQPACKET;
        let pair = socketpair(AddressFamily::UNIX, kind, SocketFlags::NONBLOCK, None).unwrap();
        let [ours, mut origin] = [pair.0, pair.1]
            .map(|it| tokio::net::UnixStream::from_std(UnixStream::from(it)).unwrap());
        let (mut stream, handle) = origin_stream(ours);
        let mut request = Request::get(&*target::escape(b"/a>b")).body(()).unwrap();
        handle.prepare(&mut request, None).unwrap();

        let head = format!("GET {} HTTP/1.1\r\n\r\n", request.uri());
        stream.write_all(head.as_bytes()).await.unwrap();
        stream.flush().await.unwrap();

        let mut first = Vec::with_capacity(100);
        origin.read_buf(&mut first).await.unwrap();
        assert_eq!(first, b"GET /a>b HTTP/1.1\r\n\r\n");
    }
}
