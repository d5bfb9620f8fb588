//! Operations on a socket that every protocol needs: writing, waiting and closing.
//!
//! The proxy's sockets reset when they are dropped, so that a crash never looks like a complete
//! message. A clean close has to be asked for.

mod buffers;
pub(crate) mod options;

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::pin::Pin;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{SendFlags, Shutdown};
use socket2::SockRef;
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::time::timeout;

pub(crate) use self::buffers::{BufferBudget, DEFAULT_BUFFER_BYTES, SocketBuffers};

/// Makes dropping `stream` deliver what is queued, instead of resetting.
pub(crate) fn close_gently(stream: &TcpStream) {
    // If this fails the peer gets a reset, which is the safe mistake.
    let _ = SockRef::from(stream).set_linger(None);
}

/// Sends `bytes` and closes so that they arrive. Closing with unread input would reset the
/// connection, and the client might never see why it was refused.
pub(crate) async fn send_and_close(client: &TcpStream, bytes: &[u8]) {
    let close = async {
        send(bytes, client).await?;
        shut_down(client)?;
        close_gently(client);
        let discard = || Ok(rustix::io::read(client, &mut [0; 16 << 10])?);
        while client.async_io(Interest::READABLE, discard).await? > 0 {}
        io::Result::Ok(())
    };
    let _ = timeout(CLOSE_DEADLINE, close).await;
}

/// Sends a FIN.
pub(crate) fn shut_down(stream: &TcpStream) -> io::Result<()> {
    Ok(rustix::net::shutdown(stream, Shutdown::Write)?)
}

/// Runs `work`, and returns `None` if `stream` is reset first. Nothing else would notice the reset
/// while the stream is not being read.
pub(crate) async fn unless_reset<T>(
    stream: &TcpStream,
    work: Pin<&mut impl Future<Output = T>>,
) -> Option<T> {
    tokio::select! {
        biased;
        output = work => Some(output),
        _ = stream.ready(Interest::ERROR) => None,
    }
}

/// Stops delaying ACKs. A new socket delays them for a reply to carry, which suits a whole
/// ClientHello. Any other client may have more to send, and wait for an ACK under Nagle's algorithm.
pub(crate) fn enable_quick_acks(client: &TcpStream) {
    // If this fails, that client is delayed by 40 ms.
    let _ = SockRef::from(client).set_tcp_quickack(true);
}

/// Waits until all that was written has been sent. Once closed, a socket whose peer never reads
/// would hold its buffer outside of every limit.
pub(crate) async fn drain(stream: &TcpStream) {
    if SockRef::from(stream).set_tcp_notsent_lowat(1).is_ok() {
        await_room(stream).await;
    }
}

/// Whether the peer has acknowledged all that was written.
pub(crate) fn has_sent_all(stream: &TcpStream) -> bool {
    options::queued_bytes(stream).is_ok_and(|queued| queued.send == 0)
}

/// Tells tokio that a short read has emptied the socket, which saves the read that would show it.
/// Nothing may be awaited between that read and this, and an urgent byte also cuts a read short.
pub(crate) fn note_emptied(stream: &TcpStream) {
    let _ = stream.try_io(Interest::READABLE, || Err::<(), _>(io::ErrorKind::WouldBlock.into()));
}

pub(crate) async fn send(mut bytes: &[u8], to: &TcpStream) -> io::Result<()> {
    while !bytes.is_empty() {
        let write = || Ok(rustix::net::send(to, bytes, SendFlags::NOSIGNAL)?);
        // tokio takes a new socket for full until the next turn of its event loop.
        let sent = match write() {
            Err(error) if is_blocked(&error) => to.async_io(Interest::WRITABLE, write).await?,
            sent => sent?,
        };
        bytes = bytes.get(sent..).unwrap_or_default();
    }
    Ok(())
}

/// Waits until a write would succeed. tokio assumes that it would, so this asks the kernel.
pub(crate) async fn await_room(stream: &TcpStream) {
    // An error can be ignored, since the next write meets it too.
    let _ = stream.async_io(Interest::WRITABLE, || check_room(stream)).await;
}

/// Fails with `WouldBlock` if the send buffer is nearly full.
pub(crate) fn check_room(stream: &TcpStream) -> io::Result<()> {
    check_ready(stream, PollFlags::OUT)
}

/// Fails with `WouldBlock` unless one of these events has come, or the socket has failed.
pub(crate) fn check_ready(socket: &impl AsFd, events: PollFlags) -> io::Result<()> {
    let ready = poll(&mut [PollFd::new(socket, events)], Some(&Timespec::default()))?;
    if ready > 0 { Ok(()) } else { Err(io::ErrorKind::WouldBlock.into()) }
}

pub(crate) fn is_blocked(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::WouldBlock
}

/// Returns the local address to bind, for a socket that will connect to `peer`.
pub(crate) fn any_local(peer: SocketAddr) -> SocketAddr {
    if peer.is_ipv4() { ([0u8; 4], 0).into() } else { ([0u16; 8], 0).into() }
}

/// How long a refused client may go on sending.
const CLOSE_DEADLINE: Duration = Duration::from_secs(1);
