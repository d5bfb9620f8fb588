//! Typed messages with descriptors, over a Unix stream socket.
//!
//! A frame is the length of its body (four bytes, little-endian), the number of its descriptors
//! (one byte) and a JSON body. The descriptors travel with the frame's first byte.

use std::io::{self, IoSlice, IoSliceMut};
use std::marker::PhantomData;
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::net::UnixStream;

/// The most descriptors in one message; the kernel's own limit is 253.
pub const MAX_DESCRIPTORS: usize = 250;

/// Splits one end of a stream socket pair into a sender of `S` and a receiver of `R`.
///
/// Call it inside a tokio runtime. A message longer than `max_incoming_bytes` is refused unread.
pub fn open<S, R>(
    socket: OwnedFd,
    max_incoming_bytes: usize,
) -> io::Result<(Sender<S>, Receiver<R>)> {
    rustix::io::ioctl_fionbio(&socket, true)?;
    let socket = Arc::new(UnixStream::from_std(socket.into())?);
    let sender = Sender {
        socket: Arc::clone(&socket),
        frame: Vec::new(),
        sent: 0,
        stays_open: false,
        message: PhantomData,
    };
    let receiver = Receiver {
        socket,
        limit: max_incoming_bytes,
        frame: Vec::new(),
        filled: 0,
        descriptors: Vec::new(),
        message: PhantomData,
    };
    Ok((sender, receiver))
}

/// Gives up both halves without ending the channel, for another process to [`open`] it. No message
/// may be part-way through.
pub fn into_socket<S, R>(mut sender: Sender<S>, _: Receiver<R>) -> io::Result<OwnedFd> {
    sender.stays_open = true;
    sender.socket.as_fd().try_clone_to_owned()
}

/// The sending half. Dropping it ends the peer's [`Receiver`].
#[derive(Debug)]
pub struct Sender<S> {
    socket: Arc<UnixStream>,
    frame: Vec<u8>,
    sent: usize,
    stays_open: bool,
    message: PhantomData<fn(S)>,
}

impl<S: Serialize> Sender<S> {
    /// Sends a message and copies of `descriptors`.
    ///
    /// A call that is cancelled has either sent nothing, or is completed by the next call.
    pub async fn send(&mut self, message: &S, descriptors: &[BorrowedFd<'_>]) -> Result<(), Error> {
        if self.sent > 0 {
            self.transmit(&[]).await?;
        }
        self.frame = encode(message, descriptors.len())?;
        self.transmit(descriptors).await
    }

    async fn transmit(&mut self, mut descriptors: &[BorrowedFd<'_>]) -> Result<(), Error> {
        while self.sent < self.frame.len() {
            let rest = &self.frame[self.sent..];
            self.sent += self
                .socket
                .async_io(Interest::WRITABLE, || send_part(&self.socket, rest, descriptors))
                .await
                .map_err(Error::Send)?;
            descriptors = &[];
        }
        (self.frame, self.sent) = (Vec::new(), 0);
        Ok(())
    }
}

impl<S> Drop for Sender<S> {
    fn drop(&mut self) {
        if !self.stays_open {
            // It fails only when the peer is gone already.
            let _ = rustix::net::shutdown(&self.socket, Shutdown::Write);
        }
    }
}

/// The receiving half.
#[derive(Debug)]
pub struct Receiver<R> {
    socket: Arc<UnixStream>,
    limit: usize,
    frame: Vec<u8>,
    filled: usize,
    descriptors: Vec<OwnedFd>,
    message: PhantomData<fn() -> R>,
}

impl<R: DeserializeOwned> Receiver<R> {
    /// The next message and its descriptors, or `None` once the peer has closed. Cancel-safe.
    pub async fn recv(&mut self) -> Result<Option<(R, Vec<OwnedFd>)>, Error> {
        if !self.fill(HEADER_BYTES).await? {
            return if self.filled == 0 { Ok(None) } else { Err(Error::Truncated) };
        }
        let header = &self.frame;
        let bytes = u32::from_le_bytes([header[0], header[1], header[2], header[3]]) as usize;
        let announced = usize::from(header[4]);
        if bytes > self.limit {
            return Err(Error::TooLong { bytes, limit: self.limit });
        }
        if !self.fill(HEADER_BYTES + bytes).await? {
            return Err(Error::Truncated);
        }

        self.filled = 0;
        let frame = mem::take(&mut self.frame);
        let descriptors = mem::take(&mut self.descriptors);
        if descriptors.len() != announced {
            return Err(Error::LostDescriptors { announced, received: descriptors.len() });
        }
        let message = serde_json::from_slice(&frame[HEADER_BYTES..]).map_err(Error::Decode)?;
        Ok(Some((message, descriptors)))
    }

    /// Reads up to `length` and no further, so that no descriptor of the next frame comes along.
    /// Returns false at the end of the stream.
    async fn fill(&mut self, length: usize) -> Result<bool, Error> {
        self.frame.resize(length.max(self.frame.len()), 0);
        while self.filled < length {
            if self.descriptors.len() > MAX_DESCRIPTORS {
                return Err(Error::TooManyDescriptors(self.descriptors.len()));
            }
            let rest = &mut self.frame[self.filled..length];
            let receive = || receive_part(&self.socket, rest, &mut self.descriptors);
            match self.socket.async_io(Interest::READABLE, receive).await {
                Ok(0) => return Ok(false),
                Ok(bytes) => self.filled += bytes,
                // The peer closed without reading all that we sent.
                Err(error) if error.kind() == io::ErrorKind::ConnectionReset => return Ok(false),
                Err(error) => return Err(Error::Receive(error)),
            }
        }
        Ok(true)
    }
}

/// Why a message did not cross.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The message has no JSON form.
    #[error("cannot encode a message")]
    Encode(#[source] serde_json::Error),
    /// The peer sent something other than the expected type.
    #[error("cannot decode a message")]
    Decode(#[source] serde_json::Error),
    /// The socket refused; usually the peer is gone.
    #[error("cannot send a message")]
    Send(#[source] io::Error),
    /// The socket failed.
    #[error("cannot receive a message")]
    Receive(#[source] io::Error),
    /// The peer closed in the middle of a message.
    #[error("the peer closed in the middle of a message")]
    Truncated,
    /// The message is over the limit.
    #[error("a message of {bytes} bytes is over the limit of {limit}")]
    TooLong {
        /// Its length.
        bytes: usize,
        /// The most that is accepted.
        limit: usize,
    },
    /// The message has more than [`MAX_DESCRIPTORS`].
    #[error("a message with {0} descriptors is over the limit of {MAX_DESCRIPTORS}")]
    TooManyDescriptors(usize),
    /// The kernel drops descriptors that the receiver has no room for.
    #[error("{received} of {announced} descriptors arrived; is the limit on open files too low?")]
    LostDescriptors {
        /// How many the sender named.
        announced: usize,
        /// How many came.
        received: usize,
    },
}

pub(crate) fn encode(message: &impl Serialize, descriptors: usize) -> Result<Vec<u8>, Error> {
    let count = u8::try_from(descriptors)
        .ok()
        .filter(|_| descriptors <= MAX_DESCRIPTORS)
        .ok_or(Error::TooManyDescriptors(descriptors))?;
    let mut frame = vec![0, 0, 0, 0, count];
    serde_json::to_writer(&mut frame, message).map_err(Error::Encode)?;
    let bytes = frame.len() - HEADER_BYTES;
    let length =
        u32::try_from(bytes).map_err(|_| Error::TooLong { bytes, limit: u32::MAX as usize })?;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    Ok(frame)
}

fn send_part(
    socket: &UnixStream,
    bytes: &[u8],
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); ANCILLARY_BYTES];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() && !ancillary.push(SendAncillaryMessage::ScmRights(descriptors)) {
        return Err(io::Error::other("no room for the descriptors"));
    }
    Ok(rustix::net::sendmsg(socket, &[IoSlice::new(bytes)], &mut ancillary, SendFlags::NOSIGNAL)?)
}

fn receive_part(
    socket: &UnixStream,
    bytes: &mut [u8],
    descriptors: &mut Vec<OwnedFd>,
) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); ANCILLARY_BYTES];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let parts = &mut [IoSliceMut::new(bytes)];
    let received = rustix::net::recvmsg(socket, parts, &mut ancillary, RecvFlags::CMSG_CLOEXEC)?;
    for message in ancillary.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            descriptors.extend(rights);
        }
    }
    Ok(received.bytes)
}

pub(crate) const HEADER_BYTES: usize = 5;
const ANCILLARY_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));
