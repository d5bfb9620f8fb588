//! Decodes the compressions that can be searched, and keeps a host from choosing others.

use std::io::{self, Write};
use std::mem::take;

use bytes::{Buf, Bytes};
use flate2::Compression;
use flate2::write::{
    DeflateDecoder, DeflateEncoder, GzEncoder, MultiGzDecoder, ZlibDecoder, ZlibEncoder,
};
use hyper::header::{ACCEPT_ENCODING, CONTENT_TYPE, HeaderMap, HeaderValue, RANGE, TE};
use outgate_policy::escape;

use super::report::Withheld;
use crate::message;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Coding {
    Gzip,
    /// What HTTP and gRPC call `deflate`.
    Zlib,
    /// What WebSockets use, and some servers send as `deflate`.
    Raw,
}

/// Decompresses a stream in steps of bounded size.
pub(super) struct Decoder {
    coding: Coding,
    /// This is made when the first byte has shown which kind of `deflate` the stream is.
    inner: Option<Box<dyn Codec>>,
}

pub(super) struct Encoder(Box<dyn Codec>);

/// Removes from a request's offers the compressions that cannot be searched.
pub(super) fn narrow_offers(headers: &mut HeaderMap) {
    // The middle of a compressed stream cannot be read.
    let is_range = headers.contains_key(RANGE);
    let must_be_plain = is_range || content_type(headers).starts_with(GRPC_WEB_TEXT);
    for header in [ACCEPT_ENCODING.as_str(), "grpc-accept-encoding", "connect-accept-encoding"] {
        let is_readable =
            |name: &str| name == "identity" || (named(name).is_some() && !must_be_plain);
        retain_items(headers, header, is_readable, Some("identity"));
    }
    retain_items(headers, TE.as_str(), |name| name == "trailers", None);
}

/// Keeps the items of a list whose names pass `keep`. A list that loses none stays as it was sent.
pub(super) fn retain_items(
    headers: &mut HeaderMap,
    header: &'static str,
    keep: impl Fn(&str) -> bool,
    if_none: Option<&'static str>,
) {
    let (kept, dropped): (Vec<_>, Vec<_>) =
        items(headers, header).partition(|item| keep(&name_of(item)));
    if dropped.is_empty() {
        return;
    }
    let kept = HeaderValue::try_from(kept.join(", ")).ok().filter(|it| !it.is_empty());
    match kept.or(if_none.map(HeaderValue::from_static)) {
        Some(value) => headers.insert(header, value),
        None => headers.remove(header),
    };
}

/// Returns the items of a header that is a list, as text and without the empty ones.
pub(super) fn items(headers: &HeaderMap, header: &str) -> impl Iterator<Item = String> {
    let items = message::items(headers, header).filter(|item| !item.is_empty());
    items.map(|item| String::from_utf8_lossy(item).into_owned())
}

/// Returns an item in lower case, without its parameters.
pub(super) fn name_of(item: &str) -> String {
    item.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
}

/// Returns the content type in lower case and without parameters, or an empty string.
pub(super) fn content_type(headers: &HeaderMap) -> String {
    name_of(headers.get(CONTENT_TYPE).and_then(|it| it.to_str().ok()).unwrap_or_default())
}

/// Builds the error for an unknown `item` of `header`. It quotes the item, so mask that first.
pub(super) fn unknown(header: &'static str, item: &str) -> Withheld {
    let shown = item.as_bytes().get(..MAX_QUOTED_BYTES).unwrap_or(item.as_bytes());
    Withheld::Unknown(header, escape(shown))
}

impl Coding {
    /// Returns the compression that `header` of a response declares.
    pub(super) fn declared(
        headers: &HeaderMap,
        header: &'static str,
    ) -> Result<Option<Self>, Withheld> {
        let is_coding = |item: &String| !NO_CODINGS.contains(&name_of(item).as_str());
        match items(headers, header).filter(is_coding).collect::<Vec<_>>().as_slice() {
            [] => Ok(None),
            [one] => named(&name_of(one)).map(Some).ok_or_else(|| unknown(header, one)),
            several => Err(unknown(header, &several.join(", "))),
        }
    }

    /// Decompresses a whole text. Returns `None` if the result is longer than `limit`.
    pub(super) fn decode(self, mut input: Bytes, limit: usize) -> Result<Option<Bytes>, Withheld> {
        let (mut decoder, mut text) = (Decoder::new(self), Vec::new());
        while !input.is_empty() {
            text.extend_from_slice(&decoder.step(&mut input)?);
            if text.len() > limit {
                return Ok(None);
            }
        }
        Ok(Some(text.into()))
    }

    pub(super) fn encode(self, text: &[u8]) -> Result<Bytes, Withheld> {
        Encoder::new(self).end(text)
    }

    fn malformed(self) -> Withheld {
        Withheld::Malformed(if self == Self::Gzip { "gzip" } else { "deflate" })
    }
}

impl Decoder {
    pub(super) fn new(coding: Coding) -> Self {
        Self { coding, inner: None }
    }

    /// Takes some of `input`, and gives all that it decompresses to.
    pub(super) fn step(&mut self, input: &mut Bytes) -> Result<Bytes, Withheld> {
        self.step_to_end(input)?.ok_or(self.coding.malformed())
    }

    /// Works like [`Self::step`], but returns `None` if the stream has ended before `input`.
    pub(super) fn step_to_end(&mut self, input: &mut Bytes) -> Result<Option<Bytes>, Withheld> {
        let Some(&first) = input.first() else { return Ok(Some(Bytes::new())) };
        let codec = self.inner.get_or_insert_with(|| match self.coding {
            Coding::Gzip => Box::new(MultiGzDecoder::new(Vec::new())),
            Coding::Zlib if first & 0x8f == 8 => Box::new(ZlibDecoder::new(Vec::new())),
            Coding::Zlib | Coding::Raw => Box::new(DeflateDecoder::new(Vec::new())),
        });
        // One write fills one buffer of the decoder's, however well the text is compressed.
        let taken = codec.write(input).and_then(|taken| codec.flush().map(|()| taken));
        let taken = taken.map_err(|_| self.coding.malformed())?;
        input.advance(taken);
        let output = codec.output();
        Ok((taken > 0 || !output.is_empty()).then_some(output))
    }

    /// Refuses a stream that was cut short.
    pub(super) fn end(&mut self) -> Result<(), Withheld> {
        self.inner.as_mut().map_or(Ok(()), |it| it.end()).map_err(|_| self.coding.malformed())
    }
}

impl Encoder {
    pub(super) fn new(coding: Coding) -> Self {
        let level = Compression::fast();
        Self(match coding {
            Coding::Gzip => Box::new(GzEncoder::new(Vec::new(), level)),
            Coding::Zlib => Box::new(ZlibEncoder::new(Vec::new(), level)),
            Coding::Raw => Box::new(DeflateEncoder::new(Vec::new(), level)),
        })
    }

    /// Compresses `text` and flushes, so that the client can read all of it at once.
    pub(super) fn pass(&mut self, text: &[u8]) -> Result<Bytes, Withheld> {
        if text.is_empty() {
            return Ok(Bytes::new());
        }
        let written = self.0.write_all(text).and_then(|()| self.0.flush());
        self.output(written)
    }

    pub(super) fn end(&mut self, text: &[u8]) -> Result<Bytes, Withheld> {
        let written = self.0.write_all(text).and_then(|()| self.0.end());
        self.output(written)
    }

    fn output(&mut self, written: io::Result<()>) -> Result<Bytes, Withheld> {
        written.map(|()| self.0.output()).map_err(|_| Coding::Raw.malformed())
    }
}

/// What flate2's writers have in common.
trait Codec: Write {
    fn output(&mut self) -> Bytes;
    fn end(&mut self) -> io::Result<()>;
}

macro_rules! codecs {
    ($($writer:ident),+) => {$(
        impl Codec for $writer<Vec<u8>> {
            fn output(&mut self) -> Bytes {
                take(self.get_mut()).into()
            }

            fn end(&mut self) -> io::Result<()> {
                self.try_finish()
            }
        }
    )+};
}
codecs!(MultiGzDecoder, ZlibDecoder, DeflateDecoder, GzEncoder, ZlibEncoder, DeflateEncoder);

fn named(name: &str) -> Option<Coding> {
    match name {
        "gzip" | "x-gzip" => Some(Coding::Gzip),
        "deflate" => Some(Coding::Zlib),
        _ => None,
    }
}

/// This is gRPC in Base64, whose messages cannot be decompressed here.
pub(super) const GRPC_WEB_TEXT: &str = "application/grpc-web-text";
/// Servers and stored objects declare these for a body that is not compressed.
const NO_CODINGS: [&str; 8] =
    ["identity", "none", "utf-8", "utf8", "binary", "7bit", "8bit", "aws-chunked"];
/// This much of a coding's name is enough to recognise it.
const MAX_QUOTED_BYTES: usize = 40;
