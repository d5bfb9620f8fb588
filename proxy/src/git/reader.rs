//! Reads a push's body as far as the end of its commands, through gzip if necessary.

use std::io::Write;

use flate2::write::GzDecoder;
use http_body_util::BodyExt;
use hyper::HeaderMap;
use hyper::body::{Body, Bytes};
use hyper::header::CONTENT_ENCODING;

use super::commands::{CommandList, MAX_LIST_BYTES, PushError};

#[derive(Default)]
pub(super) struct ListReader {
    pub(super) commands: CommandList,
    /// All that was taken from the body, as it was sent. The origin gets these bytes, since only
    /// these were charged for.
    pub(super) held: Vec<u8>,
    inflater: Option<GzDecoder<Vec<u8>>>,
}

impl ListReader {
    /// Fills `commands` from the start of `body`.
    pub(super) async fn read<B: Body<Data = Bytes> + Unpin>(
        &mut self,
        headers: &HeaderMap,
        body: &mut B,
    ) -> Result<(), PushError> {
        let mut encodings = headers.get_all(CONTENT_ENCODING).iter().map(|it| it.as_bytes());
        self.inflater = match (encodings.next(), encodings.next()) {
            (None, _) => None,
            (Some(b"gzip" | b"x-gzip"), None) => Some(GzDecoder::new(Vec::new())),
            (Some(_), _) => return Err(PushError::Encoding),
        };
        while !self.commands.is_complete {
            if self.held.len() > MAX_LIST_BYTES {
                return Err(PushError::TooLong);
            }
            self.take(&next_chunk(body).await?.ok_or(PushError::Incomplete)?)?;
        }
        // Before a large push, git tries its credentials with an empty list. Nothing may follow
        // that, or a server that skipped it would find commands that we never saw.
        if self.commands.list.is_empty() {
            if self.inflater.is_some() || self.held.len() != self.commands.length {
                return Err(PushError::Syntax);
            }
            if let Some(more) = next_chunk(body).await? {
                self.held.extend_from_slice(&more);
                return Err(PushError::Syntax);
            }
        }
        Ok(())
    }

    fn take(&mut self, mut chunk: &[u8]) -> Result<(), PushError> {
        let commands = &mut self.commands;
        self.held.extend_from_slice(chunk);
        let Some(inflater) = &mut self.inflater else { return commands.advance(&self.held) };
        // Inflate a little at a time, so that no more is inflated than the list needs.
        while !chunk.is_empty() && !commands.is_complete {
            let step = chunk.get(..INFLATE_STEP).unwrap_or(chunk);
            let taken = inflater.write(step).ok().filter(|&taken| taken > 0);
            chunk = taken.and_then(|taken| chunk.get(taken..)).ok_or(PushError::Encoding)?;
            inflater.flush().map_err(|_| PushError::Encoding)?;
            commands.advance(inflater.get_ref())?;
        }
        Ok(())
    }
}

/// Returns the body's next bytes, or `None` at its end.
async fn next_chunk<B: Body<Data = Bytes> + Unpin>(
    body: &mut B,
) -> Result<Option<Bytes>, PushError> {
    while let Some(frame) = body.frame().await {
        let chunk =
            frame.map_err(|_| PushError::Broken)?.into_data().map_err(|_| PushError::Broken)?;
        if !chunk.is_empty() {
            return Ok(Some(chunk));
        }
    }
    Ok(None)
}

/// Deflate expands by a thousand at most, so one step gives about as much as the longest list.
const INFLATE_STEP: usize = 128;
