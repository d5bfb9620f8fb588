//! Masks gRPC, gRPC-Web or Connect message by message, so that no message waits for the next.

use std::mem::take;

use bytes::Bytes;
use hyper::HeaderMap;

use super::coding::Coding;
use super::mask::{Length, Mask};
use super::mask_stream::{BodyFilter, MAX_GATHERED_BYTES, Uncompressed, Verify};
use super::report::Withheld;

pub(super) struct GrpcMasker {
    /// Each message is searched with a copy of this.
    mask: Mask,
    /// The compression of the messages that are marked as compressed.
    coding: Option<Coding>,
    /// The part received so far of a message's prefix, and of its data if that is read whole.
    gathered: Vec<u8>,
    /// The filter of a message that streams, and how much of it is still to come.
    streaming: Option<(Box<dyn BodyFilter>, usize)>,
    /// Data that was gathered, and then proved too long to decompress whole.
    backlog: Bytes,
}

impl GrpcMasker {
    pub(super) fn is_type(content_type: &str) -> bool {
        ["application/grpc", "application/connect+"].iter().any(|it| content_type.starts_with(it))
    }

    pub(super) fn new(headers: &HeaderMap, mask: Mask) -> Result<Self, Withheld> {
        let coding = Coding::declared(headers, "grpc-encoding")?
            .or(Coding::declared(headers, "connect-content-encoding")?);
        Ok(Self { mask, coding, gathered: Vec::new(), streaming: None, backlog: Bytes::new() })
    }

    /// Whether the messages are compressed, in which case masking may change their length.
    pub(super) fn are_compressed(&self) -> bool {
        self.coding.is_some()
    }

    /// Moves `input` to `gathered` until that has `length` bytes, and says whether it has.
    fn gather(&mut self, input: &mut Bytes, length: usize) -> bool {
        let wanted = length.saturating_sub(self.gathered.len());
        self.gathered.extend_from_slice(&input.split_to(wanted.min(input.len())));
        self.gathered.len() >= length
    }

    fn begin(&mut self, input: &mut Bytes) -> Result<Bytes, Withheld> {
        self.gather(input, PREFIX_BYTES);
        let &[flags, a, b, c, d, ..] = self.gathered.as_slice() else { return Ok(Bytes::new()) };
        let length = u32::from_be_bytes([a, b, c, d]) as usize;
        let coding = self.coding.filter(|_| flags & COMPRESSED != 0);
        if flags & !(COMPRESSED | LAST) != 0 || (flags & COMPRESSED != 0 && coding.is_none()) {
            return Err(MALFORMED);
        }
        let filter: Box<dyn BodyFilter> = match coding {
            None => Box::new(Uncompressed(self.mask.clone(), Length::Fixed)),
            Some(coding) if length > MAX_GATHERED_BYTES => {
                Box::new(Verify::new(coding, self.mask.clone()))
            }
            Some(_) if !self.gather(input, PREFIX_BYTES + length) => return Ok(Bytes::new()),
            Some(coding) => {
                let data = Bytes::from(self.gathered.split_off(PREFIX_BYTES));
                if let Some(text) = coding.decode(data.clone(), MAX_GATHERED_BYTES)? {
                    self.gathered.clear();
                    let mut mask = self.mask.clone();
                    let data = match mask.changed(&text, Length::Fixed) {
                        Some(masked) => coding.encode(&masked)?,
                        None => mask.verify(data, true)?,
                    };
                    let length = u32::try_from(data.len()).map_err(|_| MALFORMED)?;
                    return Ok([&[flags][..], &length.to_be_bytes(), &data].concat().into());
                }
                self.backlog = data;
                Box::new(Verify::new(coding, self.mask.clone()))
            }
        };
        self.streaming = (length > 0).then_some((filter, length));
        Ok(take(&mut self.gathered).into())
    }
}

impl BodyFilter for GrpcMasker {
    fn step(&mut self, input: &mut Bytes) -> Result<Bytes, Withheld> {
        let mut output = Vec::new();
        loop {
            if let Some((filter, left)) = &mut self.streaming {
                let source = if self.backlog.is_empty() { &mut *input } else { &mut self.backlog };
                let mut data = source.slice(..source.len().min(*left));
                let offered = data.len();
                output.extend_from_slice(&filter.step(&mut data)?);
                let taken = source.split_to(offered - data.len()).len();
                *left -= taken;
                if *left == 0 {
                    output.extend_from_slice(&filter.end()?);
                    self.streaming = None;
                }
            } else {
                output.extend_from_slice(&self.begin(input)?);
            }
            // Decompressing is slow enough that other connections get a turn after each step.
            if input.is_empty() || self.are_compressed() {
                return Ok(output.into());
            }
        }
    }

    fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    fn end(&mut self) -> Result<Bytes, Withheld> {
        let is_between_messages = self.gathered.is_empty() && self.streaming.is_none();
        if is_between_messages { Ok(Bytes::new()) } else { Err(MALFORMED) }
    }
}

/// A message starts with one byte of flags and four of length.
const PREFIX_BYTES: usize = 5;
const COMPRESSED: u8 = 1;
/// The flags with which gRPC-Web and Connect mark the message that holds the trailers.
const LAST: u8 = 0x80 | 2;
const MALFORMED: Withheld = Withheld::Malformed("gRPC");
