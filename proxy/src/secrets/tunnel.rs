//! Reads from a secret's host after its connection has become a WebSocket.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::io::{AsyncRead, ReadBuf};

use super::websocket::WebSocketMasker;

/// Reads what the host sends, through a [`WebSocketMasker`] if there is one.
pub(crate) struct MaskedReader<R> {
    host: R,
    frames: Option<Box<WebSocketMasker>>,
    input: Bytes,
    output: Bytes,
    has_failed: bool,
}

impl<R> MaskedReader<R> {
    pub(crate) fn new(host: R, frames: Option<Box<WebSocketMasker>>) -> Self {
        Self { host, frames, input: Bytes::new(), output: Bytes::new(), has_failed: false }
    }
}

impl<R: AsyncRead + Unpin> AsyncRead for MaskedReader<R> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let Some(frames) = &mut this.frames else {
            return Pin::new(&mut this.host).poll_read(cx, buffer);
        };
        while this.output.is_empty() && !this.has_failed {
            // A flood of frames, or a decompression bomb, must leave other connections their turn.
            let progress = ready!(tokio::task::coop::poll_proceed(cx));
            if this.input.is_empty() {
                let start = buffer.filled().len();
                ready!(Pin::new(&mut this.host).poll_read(cx, buffer))?;
                this.input = Bytes::copy_from_slice(buffer.filled().split_at(start).1);
                buffer.set_filled(start);
                // What the masker still holds is not sent, since it may be most of a secret.
                if this.input.is_empty() {
                    break;
                }
            }
            progress.made_progress();
            let mut output = Vec::new();
            if let Err(why) = frames.step(&mut this.input, &mut output) {
                frames.close(&why, &mut output);
                this.has_failed = true;
            }
            this.output = output.into();
        }
        buffer.put_slice(&this.output.split_to(this.output.len().min(buffer.remaining())));
        Poll::Ready(Ok(()))
    }
}
