//! Reads a push's body as far as the end of its commands, through gzip if necessary.

use std::io::Write;

use flate2::write::GzDecoder;
use http_body_util::BodyExt;
use hyper::HeaderMap;
use hyper::body::{Body, Bytes};
use hyper::header::CONTENT_ENCODING;

use super::commands::{CommandList, MAX_LIST_BYTES, PushError};

pub(super) struct ListReader {
    /// The bytes as they were sent. The origin gets these, since only these were charged for.
    held: Vec<u8>,
    inflater: Option<GzDecoder<Vec<u8>>>,
}

impl ListReader {
    pub(super) fn new(headers: &HeaderMap) -> Result<Self, PushError> {
        let mut encodings = headers.get_all(CONTENT_ENCODING).iter().map(|it| it.as_bytes());
        let inflater = match (encodings.next(), encodings.next()) {
            (None, _) => None,
            (Some(b"gzip" | b"x-gzip"), None) => Some(GzDecoder::new(Vec::new())),
            (Some(_), _) => return Err(PushError::Encoding),
        };
        Ok(Self { held: Vec::new(), inflater })
    }

    /// Fills `commands`, and returns the bytes that it took from `body`.
    pub(super) async fn read<B: Body<Data = Bytes> + Unpin>(
        mut self,
        body: &mut B,
        commands: &mut CommandList,
    ) -> Result<Bytes, PushError> {
        while !commands.is_complete {
            if self.held.len() > MAX_LIST_BYTES {
                return Err(PushError::TooLong);
            }
            self.take(&next_chunk(body).await?.ok_or(PushError::Incomplete)?, commands)?;
        }
        // Before a large push, git tries its credentials with an empty list. Nothing may follow
        // that, or a server that skipped it would find commands that we never saw.
        if commands.list.is_empty() {
            let plain = self.inflater.is_none() && self.held.len() == commands.length;
            if !plain || next_chunk(body).await?.is_some() {
                return Err(PushError::Syntax);
            }
        }
        Ok(self.held.into())
    }

    fn take(&mut self, mut chunk: &[u8], commands: &mut CommandList) -> Result<(), PushError> {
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
        let chunk = frame
            .map_err(|_| PushError::Incomplete)?
            .into_data()
            .map_err(|_| PushError::Incomplete)?;
        if !chunk.is_empty() {
            return Ok(Some(chunk));
        }
    }
    Ok(None)
}

/// Deflate expands by a thousand at most, so one step gives about as much as the longest list.
const INFLATE_STEP: usize = 128;
