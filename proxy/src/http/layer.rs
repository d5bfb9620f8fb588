//! The one wrapper for streams. A layer overrides the operations that it changes, and the others go
//! straight to the stream.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

pub(crate) type PollIo<T = ()> = Poll<io::Result<T>>;
/// The result of a write, which is how many bytes were taken.
pub(crate) type Written = PollIo<usize>;

pub(crate) trait Io: AsyncRead + AsyncWrite + Unpin {}

impl<S: AsyncRead + AsyncWrite + Unpin> Io for S {}

/// Changes how a stream is read or written.
pub(crate) trait StreamLayer: Unpin {
    fn poll_read(&mut self, io: &mut impl Io, cx: &mut Context, buf: &mut ReadBuf) -> PollIo {
        Pin::new(io).poll_read(cx, buf)
    }

    fn poll_write(&mut self, io: &mut impl Io, cx: &mut Context, bufs: &[IoSlice]) -> Written {
        Pin::new(io).poll_write_vectored(cx, bufs)
    }

    fn poll_flush(&mut self, io: &mut impl Io, cx: &mut Context) -> PollIo {
        Pin::new(io).poll_flush(cx)
    }

    fn poll_shutdown(&mut self, io: &mut impl Io, cx: &mut Context) -> PollIo {
        Pin::new(io).poll_shutdown(cx)
    }
}

/// A stream that is read and written through a layer.
pub(crate) struct Layered<S, L> {
    pub(crate) stream: S,
    pub(crate) layer: L,
}

impl<S, L> Layered<S, L> {
    pub(crate) fn new(stream: S, layer: L) -> Self {
        Self { stream, layer }
    }
}

impl<S: Io, L: StreamLayer> AsyncRead for Layered<S, L> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context, buf: &mut ReadBuf) -> PollIo {
        let Self { stream, layer } = self.get_mut();
        layer.poll_read(stream, cx, buf)
    }
}

impl<S: Io, L: StreamLayer> AsyncWrite for Layered<S, L> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Written {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(self: Pin<&mut Self>, cx: &mut Context, bufs: &[IoSlice]) -> Written {
        let Self { stream, layer } = self.get_mut();
        layer.poll_write(stream, cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context) -> PollIo {
        let Self { stream, layer } = self.get_mut();
        layer.poll_flush(stream, cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context) -> PollIo {
        let Self { stream, layer } = self.get_mut();
        layer.poll_shutdown(stream, cx)
    }
}

/// Writes all of `unsent`, and frees it.
pub(super) fn poll_send(stream: &mut impl Io, unsent: &mut Bytes, cx: &mut Context) -> PollIo {
    while !unsent.is_empty() {
        match ready!(Pin::new(&mut *stream).poll_write(cx, unsent))? {
            0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
            size if size == unsent.len() => *unsent = Bytes::new(),
            size => unsent.advance(size),
        }
    }
    Poll::Ready(Ok(()))
}
