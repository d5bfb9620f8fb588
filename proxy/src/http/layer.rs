//! The one wrapper for streams. A layer overrides the operations that it changes, and the others go
//! straight to the stream.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

pub(crate) trait Io: AsyncRead + AsyncWrite + Unpin {}

impl<S: AsyncRead + AsyncWrite + Unpin> Io for S {}

/// Changes how a stream is read or written.
pub(crate) trait StreamLayer: Unpin {
    fn poll_read(
        &mut self,
        stream: &mut impl Io,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(stream).poll_read(context, buffer)
    }

    fn poll_write(
        &mut self,
        stream: &mut impl Io,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(stream).poll_write_vectored(context, slices)
    }

    fn poll_flush(&mut self, stream: &mut impl Io, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(stream).poll_flush(context)
    }

    fn poll_shutdown(
        &mut self,
        stream: &mut impl Io,
        context: &mut Context,
    ) -> Poll<io::Result<()>> {
        Pin::new(stream).poll_shutdown(context)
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
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let Self { stream, layer } = self.get_mut();
        layer.poll_read(stream, context, buffer)
    }
}

impl<S: Io, L: StreamLayer> AsyncWrite for Layered<S, L> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let Self { stream, layer } = self.get_mut();
        layer.poll_write(stream, context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        let Self { stream, layer } = self.get_mut();
        layer.poll_flush(stream, context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        let Self { stream, layer } = self.get_mut();
        layer.poll_shutdown(stream, context)
    }
}

/// Writes all of `unsent`, and frees it.
pub(super) fn poll_send(
    stream: &mut impl Io,
    unsent: &mut Bytes,
    context: &mut Context,
) -> Poll<io::Result<()>> {
    while !unsent.is_empty() {
        match ready!(Pin::new(&mut *stream).poll_write(context, unsent))? {
            0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
            size if size == unsent.len() => *unsent = Bytes::new(),
            size => unsent.advance(size),
        }
    }
    Poll::Ready(Ok(()))
}
