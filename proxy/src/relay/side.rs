//! One of the relay's two sockets, with the accounting of its buffers and its port.

use std::io;

use tokio::net::TcpStream;

use crate::flow::Flow;
use crate::flow::sockets::UpstreamSocket;
use crate::socket::{self, SocketBuffers};

pub(super) struct Side<'a> {
    pub(super) stream: &'a TcpStream,
    buffers: Option<&'a SocketBuffers>,
    upstream: Option<&'a UpstreamSocket>,
}

impl<'a> Side<'a> {
    pub(super) fn client(flow: &'a Flow, stream: &'a TcpStream) -> Self {
        Self { stream, buffers: Some(&flow.sockets.client), upstream: None }
    }

    /// `upstream` is the same socket, if the flow dialled it.
    pub(super) fn origin(stream: &'a TcpStream, upstream: Option<&'a UpstreamSocket>) -> Self {
        Self { stream, buffers: upstream.map(|it| &it.buffers), upstream }
    }

    pub(super) fn read(&self, read: impl FnOnce() -> io::Result<usize>) -> io::Result<usize> {
        match self.buffers {
            Some(buffers) => buffers.read(self.stream, read),
            None => read(),
        }
    }

    pub(super) fn write(&self, write: impl FnOnce() -> io::Result<usize>) -> io::Result<usize> {
        match self.buffers {
            Some(buffers) => buffers.write(self.stream, write),
            None => write(),
        }
    }

    /// See [`SocketBuffers::small_send_size`].
    pub(super) fn small_send_size(&self) -> Option<usize> {
        self.buffers?.small_send_size()
    }

    pub(super) fn shut_down(&self) -> io::Result<()> {
        self.upstream.map_or_else(|| socket::shut_down(self.stream), UpstreamSocket::shut_down)
    }
}
