//! Keeps a request that waited for an approval from being completed for a client that has given up.
//!
//! A client's close comes behind its body, so it cannot be seen while a large body lies unread. It
//! arrives with the body's last bytes, and those are then not sent.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::body::{self, Bytes, SizeHint};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::net::TcpStream;

use crate::message::{Body, BoxError, PollFrame};

/// A body that fails once its client has closed.
pub(super) struct UnlessAbandoned {
    body: Body,
    /// Without a descriptor to spare, the client cannot be shown to be there.
    client: Option<OwnedFd>,
}

impl UnlessAbandoned {
    pub(super) fn wrap(body: Body, client: &TcpStream) -> Body {
        Box::pin(Self { body, client: client.as_fd().try_clone_to_owned().ok() })
    }

    fn is_client_there(&self) -> bool {
        self.client.as_ref().is_some_and(|client| {
            poll(&mut [PollFd::new(client, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(0)
        })
    }
}

impl body::Body for UnlessAbandoned {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> PollFrame {
        let frame = ready!(self.body.as_mut().poll_frame(cx));
        if self.is_client_there() {
            return Poll::Ready(frame);
        }
        Poll::Ready(Some(Err(io::Error::other("the client left while its request waited").into())))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
