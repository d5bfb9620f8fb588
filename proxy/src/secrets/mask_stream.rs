//! The filters that mask a stream, whether it is compressed or not.

use std::collections::VecDeque;
use std::mem::take;

use bytes::Bytes;

use super::coding::{Coding, Decoder, Encoder};
use super::mask::{Length, Mask};
use super::report::Withheld;

/// Turns what a host sends into what the sandbox may see.
pub(super) trait BodyFilter {
    /// Takes some of `input`, and gives what can be sent now. Its time and memory are bounded.
    fn step(&mut self, input: &mut Bytes) -> Result<Bytes, Withheld>;

    /// Whether it needs another step, though there is no input.
    fn has_backlog(&self) -> bool {
        false
    }

    /// Gives the rest, once there is no more input.
    fn end(&mut self) -> Result<Bytes, Withheld>;
}

pub(super) struct Uncompressed(pub(super) Mask, pub(super) Length);

/// Decompresses, masks and compresses again. It is for compressed data of no declared length.
pub(super) struct Recompress {
    decoder: Decoder,
    mask: Uncompressed,
    encoder: Encoder,
}

/// Checks compressed data that has a declared length, and may have a digest. The bytes pass
/// unchanged once they are known to be clean, and an echo ends the stream.
pub(super) struct Verify {
    decoder: Decoder,
    mask: Mask,
    /// This searches the compressed bytes themselves.
    raw_mask: Mask,
    /// Input that may hold the start of an echo, each piece with the length of the text so far.
    waiting: VecDeque<(Vec<u8>, usize)>,
    waiting_bytes: usize,
    decoded: usize,
}

impl BodyFilter for Uncompressed {
    fn step(&mut self, input: &mut Bytes) -> Result<Bytes, Withheld> {
        Ok(self.0.pass(take(input), self.1))
    }

    fn end(&mut self) -> Result<Bytes, Withheld> {
        Ok(self.0.end(Bytes::new(), self.1))
    }
}

impl Recompress {
    pub(super) fn new(coding: Coding, mask: Uncompressed) -> Self {
        Self { decoder: Decoder::new(coding), mask, encoder: Encoder::new(coding) }
    }
}

impl BodyFilter for Recompress {
    fn step(&mut self, input: &mut Bytes) -> Result<Bytes, Withheld> {
        self.encoder.pass(&self.mask.step(&mut self.decoder.step(input)?)?)
    }

    fn end(&mut self) -> Result<Bytes, Withheld> {
        self.decoder.end()?;
        self.encoder.end(&self.mask.end()?)
    }
}

impl Verify {
    pub(super) fn new(coding: Coding, mask: Mask) -> Self {
        let (decoder, raw_mask) = (Decoder::new(coding), mask.clone());
        Self { decoder, mask, raw_mask, waiting: VecDeque::new(), waiting_bytes: 0, decoded: 0 }
    }

    fn release(&mut self, is_last: bool) -> Result<Bytes, Withheld> {
        if self.mask.has_found() {
            return Err(Withheld::Echo);
        }
        let (clean, mut ready) = (self.decoded - self.mask.held(), Vec::new());
        while let Some((piece, _)) = self.waiting.pop_front_if(|(_, end)| *end <= clean) {
            ready.extend(piece);
        }
        self.waiting_bytes -= ready.len();
        if self.waiting_bytes > MAX_WAITING_BYTES {
            return Err(Withheld::Malformed("compressed data"));
        }
        self.raw_mask.verify(ready.into(), is_last)
    }
}

impl BodyFilter for Verify {
    fn step(&mut self, input: &mut Bytes) -> Result<Bytes, Withheld> {
        let before = input.clone();
        let text = self.decoder.step(input)?;
        let piece = before.slice(..before.len() - input.len());
        self.decoded += text.len();
        self.waiting_bytes += piece.len();
        match self.waiting.back_mut() {
            Some((last, end)) if *end == self.decoded => last.extend_from_slice(&piece),
            Some(_) | None => self.waiting.push_back((piece.into(), self.decoded)),
        }
        self.mask.pass(text, Length::Fixed);
        self.release(false)
    }

    /// A stream may stop early, as a range does. Only the client can tell whether that is an error.
    fn end(&mut self) -> Result<Bytes, Withheld> {
        self.mask.end(Bytes::new(), Length::Fixed);
        self.release(true)
    }
}

/// Only blocks that decompress to nothing can pile up so far behind the start of an echo.
const MAX_WAITING_BYTES: usize = 1 << 20;
/// A body or message up to this long is read whole, so that masking may change its length.
pub(super) const MAX_GATHERED_BYTES: usize = 256 << 10;
