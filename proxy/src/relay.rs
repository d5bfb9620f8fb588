//! Moves bytes between two sockets with `splice(2)`, until both ways have ended.
//!
//! An idle connection holds no buffer: one is borrowed only while data is in flight.

mod buffer;

use std::cell::Cell;
use std::io;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};
use outgate_api::record::Ending;
use outgate_policy::Protocol;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{SendFlags, Shutdown};
use socket2::SockRef;
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::time::{sleep_until, timeout};

pub(crate) use self::buffer::BufferPool;
use self::buffer::{BUFFER_BYTES, Buffer};
use crate::flow::Flow;
use crate::sandbox::Way;

/// Relays both ways and records the end. `opening` runs before the way out starts, to send what has
/// been read from the client already. `overhear` is shown the origin's first bytes before the client
/// gets them, for as long as it returns true.
///
/// Both sockets reset when dropped, unless this saw each side finish.
pub(crate) async fn relay(
    flow: &Flow,
    client: &TcpStream,
    origin: &TcpStream,
    opening: impl Future<Output = io::Result<()>>,
    overhear: impl Fn(&[u8]) -> bool,
) {
    let other_way = Cell::new(OtherWay::Open);
    let out = pin!(async {
        opening.await.map_err(Fault::Sink)?;
        pump(flow, Way::Out, client, origin, &other_way, &|_| false).await
    });
    let back = pin!(pump(flow, Way::In, origin, client, &other_way, &overhear));
    let (first, other) = match select(out, back).await {
        Either::Left((first, other)) => (first, Either::Left(other)),
        Either::Right((first, other)) => (first, Either::Right(other)),
    };
    let outcome = match first {
        Ok(()) => {
            other_way.set(OtherWay::Ended);
            other.await
        }
        Err(Fault::Sink(error)) => {
            // A peer that answers and resets, as for an upload that it refuses, is still heard.
            other_way.set(OtherWay::Broken);
            let _ = timeout(LAST_WORDS, other).await;
            Err(Fault::Sink(error))
        }
        Err(fault @ Fault::Source(_)) => Err(fault),
    };
    match outcome {
        Ok(()) => {
            close_gently(client);
            close_gently(origin);
            flow.finish(Ending::Closed, None);
        }
        Err(Fault::Source(error) | Fault::Sink(error)) => {
            flow.finish(Ending::Reset, Some(error.kind().to_string()));
        }
    }
}

/// Makes dropping `stream` deliver what is queued, instead of resetting.
pub(crate) fn close_gently(stream: &TcpStream) {
    // If this fails the peer gets a reset, which is the safe mistake.
    let _ = SockRef::from(stream).set_linger(None);
}

/// Pays for `bytes` and sends them.
pub(crate) async fn forward(flow: &Flow, way: Way, bytes: &[u8], to: &TcpStream) -> io::Result<()> {
    pause(flow.spend(way, bytes.len())?).await;
    send(bytes, to).await
}

/// Waits until all that was written has been sent. Once closed, a socket whose peer never reads
/// would hold its buffer outside of every limit.
pub(crate) async fn drain(stream: &TcpStream) {
    if SockRef::from(stream).set_tcp_notsent_lowat(1).is_ok() {
        await_room(stream).await;
    }
}

/// Tells tokio that a short read has emptied the socket, which saves the read that would show it.
/// Nothing may be awaited between that read and this, and an urgent byte also cuts a read short.
pub(crate) fn note_emptied(stream: &TcpStream) {
    let _ = stream.try_io(Interest::READABLE, || Err::<(), _>(io::ErrorKind::WouldBlock.into()));
}

pub(crate) async fn send(mut bytes: &[u8], to: &TcpStream) -> io::Result<()> {
    while !bytes.is_empty() {
        let write = || Ok(rustix::net::send(to, bytes, SendFlags::NOSIGNAL)?);
        let sent = to.async_io(Interest::WRITABLE, write).await?;
        bytes = bytes.get(sent..).unwrap_or_default();
    }
    Ok(())
}

/// Which end of one way failed.
enum Fault {
    Source(io::Error),
    Sink(io::Error),
}

/// What has become of the opposite way.
#[derive(Clone, Copy, PartialEq)]
enum OtherWay {
    Open,
    Ended,
    Broken,
}

async fn pump(
    flow: &Flow,
    way: Way,
    from: &TcpStream,
    to: &TcpStream,
    other_way: &Cell<OtherWay>,
    overhear: &dyn Fn(&[u8]) -> bool,
) -> Result<(), Fault> {
    // A short exchange is cheaper to copy than to splice.
    let (mut is_bulk, mut moved) = (false, 0_usize);
    let (buffers, is_tls) = (&flow.shard.buffers, flow.protocol() == Protocol::Tls);
    let (mut end, mut next_turn) = (None, TURN_BYTES);
    while end.is_none() {
        let ready = from.ready(Interest::READABLE).await.map_err(Fault::Source)?;
        let share = is_bulk.then(|| flow.sandbox.pipes.take()).flatten();
        let pipe = share.as_ref().and_then(|_| buffers.pipe());
        let (mut buffer, most) = (pipe.unwrap_or_else(|| buffers.buffer()), flow.allowance(way));
        let fill = || match buffer.fill(from, most) {
            // `splice` cannot pass an urgent byte, and shows it as the end or, which no TLS stream
            // need outlive, as no data.
            filled if buffer.is_pipe() && is_doubtful(&filled, is_tls) => {
                buffers.give_back(std::mem::replace(&mut buffer, buffers.buffer()));
                buffer.fill(from, most)
            }
            filled => filled,
        };
        end = end_of(from.try_io(Interest::READABLE, fill));
        if buffer.len() > 0 && buffer.room(most) > 0 && !buffer.is_pipe() {
            if ready.is_read_closed() {
                end = end_of(buffer.fill(from, most));
            } else if is_tls {
                note_emptied(from);
            }
        }

        let size = buffer.len();
        let is_overheard = !is_bulk && overhear(buffer.copied());
        moved = moved.saturating_add(size);
        let before_fin = matches!(end, Some(Ok(()))) && moved < BUFFER_BYTES;
        let mut was_held = false;
        if size > 0 {
            pause(flow.spend(way, size).map_err(Fault::Source)?).await;
            let before_fin = || before_fin && other_way.get() != OtherWay::Broken;
            was_held = empty(&mut buffer, to, before_fin).await.map_err(Fault::Sink)?;
        }
        buffers.give_back(buffer);
        drop(share);
        is_bulk |= size >= BULK_BYTES && !is_overheard;
        if was_held && end.is_none() {
            // A slow reader is better waited for with no buffer in hand.
            await_room(to).await;
        } else if moved >= next_turn {
            next_turn = moved.saturating_add(TURN_BYTES);
            // A bulk transfer takes turns with the thread's other connections.
            tokio::task::yield_now().await;
        }
    }
    end.transpose().map_err(Fault::Source)?;
    // Once a write has taken the socket's error, a read shows the reset as a plain end.
    if other_way.get() == OtherWay::Broken {
        return Ok(());
    }
    if moved >= BUFFER_BYTES {
        drain(to).await;
    }
    // The close that follows at once sends the same FIN.
    if other_way.get() == OtherWay::Ended {
        return Ok(());
    }
    rustix::net::shutdown(to, Shutdown::Write).map_err(|errno| Fault::Sink(errno.into()))
}

/// Says whether it took more than one write.
async fn empty(
    buffer: &mut Buffer,
    to: &TcpStream,
    before_fin: impl Fn() -> bool,
) -> io::Result<bool> {
    let mut writes = 0;
    while buffer.len() > 0 {
        let write = || {
            writes += 1;
            buffer.empty(to, before_fin())
        };
        to.async_io(Interest::WRITABLE, write).await?;
    }
    Ok(writes > 1)
}

/// Asks the kernel, since tokio takes a socket for writable until a write has failed.
async fn await_room(stream: &TcpStream) {
    let has_room = || {
        let mut polls = [PollFd::new(stream, PollFlags::OUT)];
        let ready = poll(&mut polls, Some(&Timespec::default()))?;
        if ready > 0 { Ok(()) } else { Err(io::ErrorKind::WouldBlock.into()) }
    };
    // The next write meets the same error.
    let _ = stream.async_io(Interest::WRITABLE, has_room).await;
}

/// How the stream ended, if a read shows that it has.
fn end_of(read: io::Result<usize>) -> Option<io::Result<()>> {
    match read {
        Ok(size) => (size == 0).then_some(Ok(())),
        Err(error) => (!is_blocked(&error)).then_some(Err(error)),
    }
}

fn is_doubtful(spliced: &io::Result<usize>, is_tls: bool) -> bool {
    spliced.as_ref().map_or_else(|error| is_blocked(error) && !is_tls, |&size| size == 0)
}

fn is_blocked(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::WouldBlock
}

/// Boxed, so that only a connection under a bandwidth limit pays for the timer's size.
async fn pause(until: Option<tokio::time::Instant>) {
    if let Some(time) = until {
        Box::pin(sleep_until(time)).await;
    }
}

/// A read of this size marks a stream that is worth a pipe.
const BULK_BYTES: usize = 16 << 10;
/// About a tenth of a millisecond's work.
const TURN_BYTES: usize = 384 << 10;
/// How long the last bytes of a peer that has reset may take to reach the other.
const LAST_WORDS: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests;
