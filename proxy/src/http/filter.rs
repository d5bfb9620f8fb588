//! Streams whose bytes are edited on their way to hyper, or from it.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::io::ReadBuf;

use super::layer::{Io, PollIo, StreamLayer, Written, poll_send};

/// Edits a stream of bytes, however it is cut into pieces.
pub(crate) trait StreamFilter {
    /// Handles the start of `input`, which is not empty.
    fn step(&mut self, input: &[u8], output: &mut Vec<u8>) -> io::Result<FilterStep>;

    /// Called when the reader has taken all that came before, and asks for more.
    fn resume(&mut self) {}
}

/// What a [`StreamFilter`] did with the start of its input.
pub(crate) enum FilterStep {
    /// This many bytes pass as they are.
    Pass(usize),
    /// This many bytes are replaced by what was appended to the output. Either may be empty.
    Replace(usize),
    /// Nothing more passes in this read.
    Pause,
}

/// Filters what is read from a stream. Bytes that pass unchanged are not copied.
pub(super) struct FilteredReads<F> {
    filter: F,
    /// These bytes have been read from the stream, and not yet filtered.
    pub(super) unread: Bytes,
    /// These bytes have been filtered, and not yet taken by the reader.
    ready: Bytes,
}

/// Filters what is written to a stream. The bytes reach it with the next write or flush.
pub(super) struct FilteredWrites<F> {
    filter: F,
    unsent: Bytes,
}

impl<F> FilteredReads<F> {
    pub(super) fn new(filter: F) -> Self {
        Self { filter, unread: Bytes::new(), ready: Bytes::new() }
    }

    /// Whether the reader has taken all that has been filtered.
    pub(super) fn is_drained(&self) -> bool {
        self.ready.is_empty()
    }
}

impl<F: StreamFilter + Unpin> StreamLayer for FilteredReads<F> {
    fn poll_read(&mut self, io: &mut impl Io, cx: &mut Context, buf: &mut ReadBuf) -> PollIo {
        let start = buf.filled().len();
        while self.ready.is_empty() {
            self.filter.resume();
            let mut output = Vec::new();
            if self.unread.is_empty() {
                ready!(Pin::new(&mut *io).poll_read(cx, buf))?;
                let fresh = buf.filled().get(start..).unwrap_or_default();
                if fresh.is_empty() {
                    return Poll::Ready(Ok(()));
                }
                let (unchanged, rest) = run(&mut self.filter, fresh, &mut output)?;
                if !rest.is_empty() {
                    self.unread = Bytes::copy_from_slice(rest);
                }
                buf.set_filled(start + unchanged.len());
            } else {
                let (unchanged, rest) = run(&mut self.filter, &self.unread, &mut output)?;
                if unchanged.is_empty() && output.is_empty() && rest.len() == self.unread.len() {
                    return Poll::Ready(Err(io::Error::other("the end of a request was lost")));
                }
                output = [unchanged, &output].concat();
                self.unread = self.unread.slice_ref(rest);
            }
            if output.len() > buf.remaining() {
                self.ready = output.into();
                break;
            }
            buf.put_slice(&output);
            if buf.filled().len() > start {
                return Poll::Ready(Ok(()));
            }
        }
        let (taken, rest) = self.ready.split_at(self.ready.len().min(buf.remaining()));
        buf.put_slice(taken);
        self.ready = self.ready.slice_ref(rest);
        Poll::Ready(Ok(()))
    }
}

impl<F> FilteredWrites<F> {
    /// The filter must never pause.
    pub(super) fn new(filter: F) -> Self {
        Self { filter, unsent: Bytes::new() }
    }
}

impl<F: StreamFilter + Unpin> StreamLayer for FilteredWrites<F> {
    fn poll_write(&mut self, io: &mut impl Io, cx: &mut Context, bufs: &[IoSlice]) -> Written {
        ready!(poll_send(io, &mut self.unsent, cx))?;
        let total = bufs.iter().map(|slice| slice.len()).sum();
        let (mut unsent, mut output) = (Vec::with_capacity(total), Vec::new());
        for slice in bufs {
            let (unchanged, _) = run(&mut self.filter, slice, &mut output)?;
            unsent.extend_from_slice(unchanged);
            unsent.append(&mut output);
        }
        self.unsent = unsent.into();
        Poll::Ready(Ok(total))
    }

    fn poll_flush(&mut self, io: &mut impl Io, cx: &mut Context) -> PollIo {
        ready!(poll_send(io, &mut self.unsent, cx))?;
        Pin::new(io).poll_flush(cx)
    }

    fn poll_shutdown(&mut self, io: &mut impl Io, cx: &mut Context) -> PollIo {
        ready!(self.poll_flush(io, cx))?;
        Pin::new(io).poll_shutdown(cx)
    }
}

/// Filters `input` until a pause. Returns its start, which passes unchanged ahead of what was
/// appended to the empty `output`, and its end, which was not looked at.
pub(crate) fn run<'a>(
    filter: &mut impl StreamFilter,
    input: &'a [u8],
    output: &mut Vec<u8>,
) -> io::Result<(&'a [u8], &'a [u8])> {
    let (mut unchanged, mut rest) = (0, input);
    while !rest.is_empty() {
        let is_in_place = unchanged + rest.len() == input.len();
        match filter.step(rest, output)? {
            FilterStep::Pass(size) => match rest.split_off(..size).unwrap_or_default() {
                passed if is_in_place && output.is_empty() => unchanged += passed.len(),
                passed => output.extend_from_slice(passed),
            },
            FilterStep::Replace(size) => rest = rest.get(size..).unwrap_or_default(),
            FilterStep::Pause => break,
        }
    }
    Ok((input.get(..unchanged).unwrap_or_default(), rest))
}
