//! Finds the header blocks among a client's frames (RFC 9113, section 4), and frames them anew once
//! their `:path` has been rewritten. All other frames pass as they are.

use std::io;

use super::hpack::{MAX_BLOCK_BYTES, PathRewriter, Rewrite};
use super::unserved::UnservedRequests;
use crate::http::filter::{FilterStep, StreamFilter};
use crate::http::request_line::RequestLine;

pub(crate) struct FrameRewriter {
    rewriter: PathRewriter,
    unserved: Option<UnservedRequests>,
    /// How many bytes pass before the next frame begins.
    passing: usize,
    /// The part received so far of a frame's header, or of a whole frame of a header block.
    frame: Vec<u8>,
    /// The header block under way.
    block: Option<HeaderBlock>,
    last_stream: u32,
}

struct HeaderBlock {
    stream: u32,
    /// The `END_STREAM` and `PRIORITY` flags of the block's first frame.
    flags: u8,
    priority: Vec<u8>,
    fields: Vec<u8>,
}

/// A header block that cannot be read. Its connection cannot go on, since HPACK's state is lost.
#[derive(Debug, thiserror::Error)]
#[error("an HTTP/2 header block is malformed, or larger than {} KiB", MAX_BLOCK_BYTES >> 10)]
pub(crate) struct InvalidBlock;

impl FrameRewriter {
    pub(crate) fn new(rewrite: Rewrite, unserved: Option<UnservedRequests>) -> Self {
        Self {
            rewriter: PathRewriter::new(rewrite),
            unserved,
            passing: PREFACE_BYTES,
            frame: Vec::new(),
            block: None,
            last_stream: 0,
        }
    }

    /// Deals with `frame` if enough of it has come. Returns how many more bytes that needs.
    fn advance(&mut self, output: &mut Vec<u8>) -> Option<usize> {
        let Some((&[a, b, c, kind, flags, ref stream @ ..], payload)) =
            self.frame.split_first_chunk::<HEADER_BYTES>()
        else {
            return Some(HEADER_BYTES - self.frame.len());
        };
        let length = u32::from_be_bytes([0, a, b, c]) as usize;
        let stream = u32::from_be_bytes(*stream) & !RESERVED_BIT;
        match (&mut self.block, kind) {
            (None, HEADERS) | (Some(_), CONTINUATION) if length > MAX_BLOCK_BYTES => return None,
            (None, HEADERS) | (Some(_), CONTINUATION) if payload.len() < length => {
                return Some(length - payload.len());
            }
            (None, HEADERS) => self.block = Some(HeaderBlock::begin(stream, flags, payload)?),
            (Some(block), CONTINUATION) if block.stream == stream => block.append(payload)?,
            (Some(_), _) => return None,
            (None, _) => {
                output.append(&mut self.frame);
                self.passing = length;
                return Some(0);
            }
        }
        self.frame = Vec::new();
        if let Some(block) = self.block.take_if(|_| flags & END_HEADERS != 0) {
            let fields = self.rewrite(stream, &block.fields)?;
            HeaderBlock { fields, ..block }.write(output);
        }
        Some(0)
    }

    /// Returns the rewritten fields of a whole header block, and notes the request in them.
    fn rewrite(&mut self, stream: u32, fields: &[u8]) -> Option<Vec<u8>> {
        let (fields, [method, path]) = self.rewriter.rewrite(fields)?;
        // A block on a stream that is already open holds trailers.
        if let Some(unserved) = self.unserved.as_ref().filter(|_| stream > self.last_stream) {
            self.last_stream = stream;
            unserved.push(RequestLine::new(&method, &path));
        }
        Some(fields)
    }

    /// Handles the usual frames where they are, so that they need not be copied. Returns `Ok(None)`
    /// for a frame that must be gathered first.
    fn step_in_place(
        &mut self,
        input: &[u8],
        output: &mut Vec<u8>,
    ) -> io::Result<Option<FilterStep>> {
        let Some((&[a, b, c, kind, flags, ref stream @ ..], rest)) =
            input.split_first_chunk::<HEADER_BYTES>()
        else {
            return Ok(None);
        };
        let (length, stream) =
            (u32::from_be_bytes([0, a, b, c]) as usize, u32::from_be_bytes(*stream));
        if kind != HEADERS {
            self.passing = HEADER_BYTES + length;
            return Ok(Some(FilterStep::Pass(0)));
        }
        let is_simple = flags & !END_STREAM == END_HEADERS
            && stream & RESERVED_BIT == 0
            && length <= MAX_PAYLOAD_BYTES;
        let Some(sent) = rest.get(..length).filter(|_| is_simple) else { return Ok(None) };
        let fields = self.rewrite(stream, sent).ok_or_else(invalid_block)?;
        if fields == sent {
            return Ok(Some(FilterStep::Pass(HEADER_BYTES + length)));
        }
        HeaderBlock { stream, flags: flags & END_STREAM, priority: Vec::new(), fields }
            .write(output);
        Ok(Some(FilterStep::Replace(HEADER_BYTES + length)))
    }
}

fn invalid_block() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, InvalidBlock)
}

impl StreamFilter for FrameRewriter {
    fn step(&mut self, input: &[u8], output: &mut Vec<u8>) -> io::Result<FilterStep> {
        if self.passing > 0 {
            let size = self.passing.min(input.len());
            self.passing -= size;
            return Ok(FilterStep::Pass(size));
        }
        if self.frame.is_empty()
            && self.block.is_none()
            && let Some(step) = self.step_in_place(input, output)?
        {
            return Ok(step);
        }
        let wanted = self.advance(output).ok_or_else(invalid_block)?;
        let taken = input.get(..wanted).unwrap_or(input);
        self.frame.extend_from_slice(taken);
        self.advance(output).ok_or_else(invalid_block)?;
        Ok(FilterStep::Replace(taken.len()))
    }

    fn resume(&mut self) {
        self.unserved.iter().for_each(UnservedRequests::note_read);
    }
}

impl HeaderBlock {
    fn begin(stream: u32, flags: u8, mut payload: &[u8]) -> Option<Self> {
        let padding = if flags & PADDED != 0 { *payload.split_off_first()? } else { 0 };
        let priority = payload.split_off(..if flags & PRIORITY != 0 { 5 } else { 0 })?.to_vec();
        let fields = payload.get(..payload.len().checked_sub(padding.into())?)?.to_vec();
        Some(Self { stream, flags: flags & (END_STREAM | PRIORITY), priority, fields })
    }

    fn append(&mut self, payload: &[u8]) -> Option<()> {
        self.fields.extend_from_slice(payload);
        (self.fields.len() <= MAX_BLOCK_BYTES).then_some(())
    }

    fn write(self, output: &mut Vec<u8>) {
        let whole = [self.priority, self.fields].concat();
        let (mut rest, mut kind, mut flags) = (whole.as_slice(), HEADERS, self.flags);
        loop {
            let payload = rest.split_off(..rest.len().min(MAX_PAYLOAD_BYTES)).unwrap_or_default();
            let [.., a, b, c] = payload.len().to_be_bytes();
            output.extend([
                a,
                b,
                c,
                kind,
                if rest.is_empty() { flags | END_HEADERS } else { flags },
            ]);
            output.extend(self.stream.to_be_bytes());
            output.extend_from_slice(payload);
            if rest.is_empty() {
                return;
            }
            (kind, flags) = (CONTINUATION, 0);
        }
    }
}

const PREFACE_BYTES: usize = 24;
const HEADER_BYTES: usize = 9;
/// Every peer must accept a frame of this size.
const MAX_PAYLOAD_BYTES: usize = 16 << 10;
const RESERVED_BIT: u32 = 1 << 31;

const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;

const END_STREAM: u8 = 0x01;
const END_HEADERS: u8 = 0x04;
const PADDED: u8 = 0x08;
const PRIORITY: u8 = 0x20;
