//! HTTP/2 on either side of the gateway: hyper's settings, and the escaping of
//! [targets](crate::message::target) in header blocks.

pub(crate) mod frames;
mod hpack;
mod server;
pub(crate) mod unserved;

use hyper::client::conn::http2::{Builder, SendRequest};
use hyper::rt::Executor;
use hyper_util::rt::TokioIo;

use self::frames::FrameRewriter;
pub(super) use self::server::serve;
use super::filter::FilteredWrites;
use super::layer::{Io, Layered};
use super::tasks::Spawner;
use crate::flow::Flow;
use crate::message::{Body, MAX_HEAD_BYTES, target};

/// Starts HTTP/2 with an origin. The connection's errors reach the requests and bodies under way.
pub(super) async fn connect(
    flow: &Flow,
    stream: impl Io + 'static,
    spawner: &Spawner<'static>,
) -> hyper::Result<SendRequest<Body>> {
    let layer = FilteredWrites::new(FrameRewriter::new(target::unescape, None));
    let (stream_window, connection_window) = windows(flow);
    let (sender, connection) = Builder::new(spawner.clone())
        .initial_stream_window_size(stream_window)
        .initial_connection_window_size(connection_window)
        .max_send_buf_size(MAX_SEND_BUFFER_BYTES)
        .max_header_list_size(u32::try_from(MAX_HEAD_BYTES).unwrap_or(u32::MAX))
        .handshake(TokioIo::new(Layered::new(stream, layer)))
        .await?;
    spawner.execute(async move { drop(connection.await) });
    Ok(sender)
}

/// Returns how much either peer may send ahead: on one stream, and on all streams together.
fn windows(flow: &Flow) -> (u32, u32) {
    let stream = if flow.sockets.is_crowded() { SMALL_WINDOW } else { WINDOW };
    (stream, stream * WINDOWS_PER_CONNECTION)
}

/// This window gives one stream 20 MB/s from an origin 50 ms away.
const WINDOW: u32 = 1 << 20;
/// A sandbox with many connections gets this window, just as it gets small socket buffers.
const SMALL_WINDOW: u32 = 64 << 10;
/// A connection has several windows, so that a few streams which nobody reads do not stall the rest.
const WINDOWS_PER_CONNECTION: u32 = 4;
/// How much each stream may buffer for a peer that is slow to read.
const MAX_SEND_BUFFER_BYTES: usize = 64 << 10;
