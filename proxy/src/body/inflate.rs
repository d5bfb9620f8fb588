//! Undoes a request's `Content-Encoding`, strictly: servers disagree on what follows a stream's end.

use std::io::Read;

use flate2::bufread::{GzDecoder, ZlibDecoder};
use hyper::body::Bytes;
use outgate_policy::Unreadable;
use ruzstd::decoding::StreamingDecoder;

use crate::message::whole::{BodyMemory, HoldError};

/// Returns the body as a server decodes it.
pub(super) fn undo(
    codings: &[String],
    bytes: &Bytes,
    memory: &BodyMemory,
) -> Result<Result<Bytes, Unreadable>, HoldError> {
    let mut rest = &bytes[..];
    let mut window = memory.reservation();
    let decoded = match codings {
        [] => return Ok(Ok(bytes.clone())),
        [name] if name == "gzip" || name == "x-gzip" => drain(GzDecoder::new(&mut rest), memory)?,
        [name] if name == "deflate" => drain(ZlibDecoder::new(&mut rest), memory)?,
        [name] if name == "zstd" => {
            window.grow(ZSTD_WINDOW_BYTES)?;
            match StreamingDecoder::new_with_max_window_size(&mut rest, ZSTD_WINDOW_BYTES as u64) {
                Ok(decoder) => drain(decoder, memory)?,
                Err(_) => None,
            }
        }
        _ => return Ok(Err("its Content-Encoding is not one of gzip, deflate and zstd".into())),
    };
    let whole = decoded.filter(|_| rest.is_empty());
    Ok(whole.ok_or_else(|| "it is not one stream of its Content-Encoding".into()))
}

/// Returns `None` if the stream is broken.
fn drain(mut decoder: impl Read, memory: &BodyMemory) -> Result<Option<Bytes>, HoldError> {
    let (mut decoded, mut chunk) = (memory.buffer(), vec![0; CHUNK_BYTES]);
    loop {
        match decoder.read(&mut chunk) {
            Ok(0) => return Ok(Some(decoded.into_bytes())),
            Ok(length) => decoded.extend(chunk.get(..length).unwrap_or_default())?,
            Err(_) => return Ok(None),
        }
    }
}

const CHUNK_BYTES: usize = 32 << 10;
/// The most that RFC 9659 lets a sender use in HTTP.
const ZSTD_WINDOW_BYTES: usize = 8 << 20;
