//! Moves bytes between two sockets with `splice(2)`, until both directions have ended.
//!
//! An idle connection holds no buffer: one is borrowed only while data is in flight.

mod buffer;
mod side;

use std::cell::Cell;
use std::io;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, TryFutureExt, select};
use outgate_api::record::Ending;
use outgate_policy::Protocol;
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::time::{sleep_until, timeout};

use self::buffer::RelayBuffer;
use self::side::Side;
use crate::flow::Flow;
use crate::sandbox::DataDirection;
use crate::socket::{await_room, close_gently, drain, is_blocked, note_emptied, send};

/// Relays in both directions and records the end. Both sockets reset when they are dropped, unless
/// each side was seen to finish.
///
/// `prelude` runs before anything else goes to the origin, and sends what has already been read from
/// the client. If it returns a value, the relay stops without a record and returns that value.
/// `observe` sees the origin's first bytes before the client does, for as long as it returns true.
pub(crate) async fn relay<T>(
    flow: &Flow,
    client: &TcpStream,
    origin: &TcpStream,
    prelude: impl Future<Output = io::Result<Option<T>>>,
    observe: impl Fn(&[u8]) -> bool,
) -> Option<T> {
    let other_direction = Cell::new(OtherDirection::Open);
    let upstream = flow.sockets.upstream();
    let (inside, outside) = (Side::client(flow, client), Side::origin(origin, upstream.as_deref()));
    let out = pin!(async {
        if let Some(value) = prelude.await.map_err(PumpError::Sink)? {
            return Ok(Some(value));
        }
        pump(flow, DataDirection::Out, &inside, &outside, &other_direction, &|_| false)
            .await
            .map(|()| None)
    });
    let back = pin!(
        pump(flow, DataDirection::In, &outside, &inside, &other_direction, &observe)
            .map_ok(|()| None)
    );
    let (first, other) =
        match flow.sockets.shrinking_idle_buffers(client, pin!(select(out, back))).await {
            Either::Left((first, other)) => (first, Either::Left(other)),
            Either::Right((first, other)) => (first, Either::Right(other)),
        };
    let outcome = match first {
        Ok(None) => {
            other_direction.set(OtherDirection::Ended);
            flow.sockets.shrinking_idle_buffers(client, pin!(other)).await
        }
        Err(PumpError::Sink(error)) => {
            // A peer may answer and then reset, as it does to refuse an upload. Its answer still
            // passes.
            other_direction.set(OtherDirection::Broken);
            match timeout(RESET_GRACE, other).await {
                Ok(Ok(Some(value))) => Ok(Some(value)),
                Ok(Ok(None) | Err(_)) | Err(_) => Err(PumpError::Sink(error)),
            }
        }
        first @ (Ok(Some(_)) | Err(PumpError::Source(_))) => first,
    };
    match outcome {
        Ok(Some(value)) => return Some(value),
        Ok(None) => {
            close_gently(client);
            close_gently(origin);
            flow.finish(Ending::Closed, None);
        }
        Err(PumpError::Source(error) | PumpError::Sink(error)) => {
            flow.finish(Ending::Reset, Some(error.kind().to_string()));
        }
    }
    None
}

/// Like [`relay`], for bytes that nothing reads. `inside` is the socket that faces the flow's sandbox.
pub(crate) async fn relay_opaque(flow: &Flow, inside: &TcpStream, outside: &TcpStream) {
    relay(flow, inside, outside, async { Ok(None::<()>) }, |_| false).await;
}

/// Charges `bytes` to the sandbox and sends them.
pub(crate) async fn forward(
    flow: &Flow,
    direction: DataDirection,
    bytes: &[u8],
    to: &TcpStream,
) -> io::Result<()> {
    pause(flow.spend(direction, bytes.len())?).await;
    send(bytes, to).await
}

/// Says which socket failed, for one direction of the relay.
enum PumpError {
    Source(io::Error),
    Sink(io::Error),
}

/// The state of the relay's opposite direction.
#[derive(Clone, Copy, PartialEq)]
enum OtherDirection {
    Open,
    Ended,
    Broken,
}

async fn pump(
    flow: &Flow,
    direction: DataDirection,
    source: &Side<'_>,
    sink: &Side<'_>,
    other_direction: &Cell<OtherDirection>,
    observe: &dyn Fn(&[u8]) -> bool,
) -> Result<(), PumpError> {
    let (from, to) = (source.stream, sink.stream);
    // A short exchange is cheaper to copy than to splice.
    let (mut is_bulk, mut moved) = (false, 0_usize);
    let is_tls = flow.protocol() == Protocol::Tls;
    let (mut end, mut next_turn) = (None, TURN_BYTES);
    while end.is_none() {
        let ready = from.ready(Interest::READABLE).await.map_err(PumpError::Source)?;
        let slot = is_bulk.then(|| flow.sandbox.pipes.take()).flatten();
        let pipe = slot.as_ref().and_then(|_| RelayBuffer::pipe());
        let mut buffer = pipe.unwrap_or_else(RelayBuffer::memory);
        let most = flow.allowance(direction).min(sink.small_send_size().unwrap_or(usize::MAX));
        let fill = || match buffer.fill(from, most) {
            // `splice` cannot pass an urgent byte, and reports it as the end or as no data. A read
            // tells which it is. TLS has no urgent bytes, so there no data is taken at its word.
            filled if buffer.is_pipe() && may_be_urgent_byte(&filled, is_tls) => {
                std::mem::replace(&mut buffer, RelayBuffer::memory()).release();
                buffer.fill(from, most)
            }
            filled => filled,
        };
        end = end_of(from.try_io(Interest::READABLE, || source.read(fill)));
        if buffer.len() > 0 && buffer.room(most) > 0 && !buffer.is_pipe() {
            if ready.is_read_closed() {
                end = end_of(buffer.fill(from, most));
            } else if is_tls {
                note_emptied(from);
            }
        }

        let size = buffer.len();
        let is_observed = !is_bulk && observe(buffer.copied());
        moved = moved.saturating_add(size);
        let before_fin = matches!(end, Some(Ok(()))) && moved < DRAIN_BYTES;
        let mut was_held = false;
        if size > 0 {
            pause(flow.spend(direction, size).map_err(PumpError::Source)?).await;
            let before_fin = || before_fin && other_direction.get() != OtherDirection::Broken;
            was_held = empty(&mut buffer, sink, before_fin).await.map_err(PumpError::Sink)?;
        }
        buffer.release();
        drop(slot);
        is_bulk |= size >= BULK_BYTES && !is_observed;
        if (was_held || sink.small_send_size().is_some()) && end.is_none() {
            // Wait for a slow reader now, while no buffer is held.
            await_room(to).await;
        } else if moved >= next_turn {
            next_turn = moved.saturating_add(TURN_BYTES);
            // A bulk transfer takes turns with the thread's other connections.
            tokio::task::yield_now().await;
        }
    }
    end.transpose().map_err(PumpError::Source)?;
    // Once a write has taken the socket's error, a read shows the reset as a plain end.
    if other_direction.get() == OtherDirection::Broken {
        return Ok(());
    }
    if moved >= DRAIN_BYTES {
        drain(to).await;
    }
    // The close that follows at once sends the same FIN.
    if other_direction.get() == OtherDirection::Ended {
        return Ok(());
    }
    sink.shut_down().map_err(PumpError::Sink)
}

/// Sends all of `buffer`, and returns whether that took more than one write.
async fn empty(
    buffer: &mut RelayBuffer,
    sink: &Side<'_>,
    before_fin: impl Fn() -> bool,
) -> io::Result<bool> {
    let mut writes = 0;
    while buffer.len() > 0 {
        let write = || {
            writes += 1;
            sink.write(|| buffer.empty(sink.stream, before_fin()))
        };
        sink.stream.async_io(Interest::WRITABLE, write).await?;
    }
    Ok(writes > 1)
}

/// Returns how the stream ended, if a read shows that it has.
fn end_of(read: io::Result<usize>) -> Option<io::Result<()>> {
    match read {
        Ok(size) => (size == 0).then_some(Ok(())),
        Err(error) => (!is_blocked(&error)).then_some(Err(error)),
    }
}

fn may_be_urgent_byte(spliced: &io::Result<usize>, is_tls: bool) -> bool {
    spliced.as_ref().map_or_else(|error| is_blocked(error) && !is_tls, |&size| size == 0)
}

/// Waits until the given time. The timer is boxed, so that other connections do not carry its size.
async fn pause(until: Option<tokio::time::Instant>) {
    if let Some(time) = until {
        Box::pin(sleep_until(time)).await;
    }
}

/// A read of this size marks a stream that is worth a pipe.
const BULK_BYTES: usize = 16 << 10;
/// A stream of this size is sent whole before its socket is closed, since no limit covers a closed
/// socket. A shorter one is spared the system calls.
const DRAIN_BYTES: usize = 4 << 10;
/// A transfer yields after this many bytes, which is about a tenth of a millisecond's work.
const TURN_BYTES: usize = 384 << 10;
/// How long the last bytes of a peer that has reset may take to reach the other.
const RESET_GRACE: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests;
