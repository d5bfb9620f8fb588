//! Lets hyper use a socket that the session can still close, reset or splice afterwards.

use std::io::{self, IoSlice};
use std::ops::Deref;
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::time::{Sleep, sleep_until};

use super::layer::{PollIo, Written};
use crate::flow::Flow;
use crate::flow::sockets::UpstreamSocket;
use crate::sandbox::DataDirection;
use crate::socket::{self, SocketBuffers};

pub(crate) struct SocketIo<'a, S> {
    stream: S,
    peer: Peer<'a>,
    /// These bytes were read from the socket, and have not been given to hyper yet.
    unread: Vec<u8>,
    /// How many bytes are charged for already: at the start of `unread`, and for writing.
    charged: [usize; 2],
    /// Under a bandwidth limit, the wait before the next read and the next write.
    pauses: [Option<Pin<Box<Sleep>>>; 2],
}

/// Who is at the socket's other end.
enum Peer<'a> {
    /// Each byte is charged to this flow.
    Sandbox(&'a Flow),
    Origin(Rc<UpstreamSocket>),
}

impl Peer<'_> {
    fn buffers(&self) -> &SocketBuffers {
        match self {
            Self::Sandbox(flow) => &flow.sockets.client,
            Self::Origin(socket) => &socket.buffers,
        }
    }
}

/// An origin's socket, as hyper owns it.
pub(crate) struct OriginSocket {
    stream: Rc<UpstreamSocket>,
    _until_dropped: oneshot::Sender<()>,
}

/// The session's view of an [`OriginSocket`] that it has given to hyper.
pub(crate) struct SocketWatch {
    pub(super) stream: Weak<UpstreamSocket>,
    /// Resolves when the socket has been dropped.
    pub(super) dropped: oneshot::Receiver<()>,
}

impl Deref for OriginSocket {
    type Target = TcpStream;

    fn deref(&self) -> &TcpStream {
        &self.stream
    }
}

impl SocketIo<'static, OriginSocket> {
    pub(crate) fn to_origin(stream: Rc<UpstreamSocket>) -> (Self, SocketWatch) {
        let (peer, (_until_dropped, dropped)) =
            (Peer::Origin(Rc::clone(&stream)), oneshot::channel());
        let watch = SocketWatch { stream: Rc::downgrade(&stream), dropped };
        let stream = OriginSocket { stream, _until_dropped };
        (Self { stream, peer, unread: Vec::new(), charged: [0, 0], pauses: [None, None] }, watch)
    }
}

impl<'a, S: Deref<Target = TcpStream>> SocketIo<'a, S> {
    pub(crate) fn to_sandbox(flow: &'a Flow, stream: S, unread: Vec<u8>) -> Self {
        Self { stream, peer: Peer::Sandbox(flow), unread, charged: [0, 0], pauses: [None, None] }
    }

    /// Returns the socket, and the bytes that were read from it but not given to hyper.
    pub(super) fn into_parts(self) -> (S, Vec<u8>) {
        (self.stream, self.unread)
    }

    fn allowance(&self, direction: DataDirection) -> usize {
        match self.peer {
            Peer::Sandbox(flow) => flow.allowance(direction),
            Peer::Origin(_) => usize::MAX,
        }
    }

    /// Charges for up to `wanted` bytes if none are charged yet, and returns how many may pass now.
    fn poll_charge(
        &mut self,
        direction: DataDirection,
        wanted: usize,
        cx: &mut Context,
    ) -> PollIo<usize> {
        let Peer::Sandbox(flow) = self.peer else { return Poll::Ready(Ok(wanted)) };
        let (charged, pause) =
            (direction.pick(self.charged.each_mut()), direction.pick(self.pauses.each_mut()));
        if *charged == 0 {
            let bytes = wanted.min(flow.allowance(direction));
            *pause = flow.spend(direction, bytes)?.map(|turn| Box::pin(sleep_until(turn)));
            *charged = bytes;
        }
        if let Some(sleep) = pause {
            ready!(sleep.as_mut().poll(cx));
            *pause = None;
        }
        Poll::Ready(Ok(wanted.min(*charged)))
    }

    fn used(&mut self, direction: DataDirection, bytes: usize) {
        let charged = direction.pick(self.charged.each_mut());
        *charged = charged.saturating_sub(bytes);
    }
}

impl<S: Deref<Target = TcpStream> + Unpin> AsyncRead for SocketIo<'_, S> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context, buf: &mut ReadBuf) -> PollIo {
        let this = self.get_mut();
        if this.unread.is_empty() {
            let (start, capacity) = (buf.filled().len(), buf.remaining());
            let (size, room) = loop {
                ready!(this.stream.poll_read_ready(cx))?;
                let most = this.allowance(DataDirection::Out);
                let read = || this.stream.try_read_buf(&mut bytes::BufMut::limit(&mut *buf, most));
                match this.peer.buffers().read(&this.stream, read) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    result => break (result?, most.min(capacity)),
                }
            };
            if (1..room).contains(&size) {
                socket::note_emptied(&this.stream);
            }
            if size == 0 || this.poll_charge(DataDirection::Out, size, cx)? == Poll::Ready(size) {
                this.used(DataDirection::Out, size);
                return Poll::Ready(Ok(()));
            }
            // hyper must not get these bytes before the bandwidth limit allows it.
            this.unread = buf.filled().get(start..).unwrap_or_default().into();
            buf.set_filled(start);
        }
        let wanted = this.unread.len().min(buf.remaining());
        let size = ready!(this.poll_charge(DataDirection::Out, wanted, cx))?;
        buf.put_slice(this.unread.drain(..size).as_slice());
        this.used(DataDirection::Out, size);
        Poll::Ready(Ok(()))
    }
}

impl<S: Deref<Target = TcpStream> + Unpin> AsyncWrite for SocketIo<'_, S> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Written {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(self: Pin<&mut Self>, cx: &mut Context, bufs: &[IoSlice]) -> Written {
        let this = self.get_mut();
        let total = bufs.iter().map(|slice| slice.len()).sum();
        let most = ready!(this.poll_charge(DataDirection::In, total, cx))?;
        let first = bufs.iter().find(|slice| !slice.is_empty()).map_or(&[][..], |slice| slice);
        loop {
            ready!(this.stream.poll_write_ready(cx))?;
            let small_size = this.peer.buffers().small_send_size();
            let written = this.peer.buffers().write(&this.stream, || {
                if small_size.is_some() {
                    this.stream.try_io(Interest::WRITABLE, || socket::check_room(&this.stream))?;
                }
                let most = most.min(small_size.unwrap_or(most));
                if total <= most {
                    this.stream.try_write_vectored(bufs)
                } else {
                    this.stream.try_write(first.get(..most).unwrap_or(first))
                }
            });
            match written {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                written => {
                    return Poll::Ready(
                        written.inspect(|&size| this.used(DataDirection::In, size)),
                    );
                }
            }
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> PollIo {
        Poll::Ready(Ok(()))
    }

    /// The session decides how a sandbox's socket ends.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> PollIo {
        if let Peer::Origin(socket) = &self.peer {
            // It fails only if the origin has gone, which the next read shows.
            let _ = socket.shut_down();
        }
        Poll::Ready(Ok(()))
    }
}
