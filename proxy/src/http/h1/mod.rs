//! HTTP/1 on either side of the gateway: hyper's settings, and layers for what hyper would drop.

mod client;
mod origin;
mod scanner;

use hyper::client::conn::http1::Builder as ClientBuilder;
use hyper::server::conn::http1::Builder as ServerBuilder;

pub(super) use self::client::{client_stream, unwrap_client_stream};
pub(super) use self::origin::{OriginHandle, OriginStream, origin_stream};
use crate::message::MAX_HEADERS;

/// Returns the settings for serving a sandbox.
pub(super) fn server() -> ServerBuilder {
    let mut builder = ServerBuilder::new();
    builder
        .half_close(true)
        .preserve_header_case(true)
        .auto_date_header(false)
        .header_read_timeout(None)
        .max_headers(MAX_HEADERS + 1)
        .max_buf_size(MAX_BUFFER_BYTES);
    builder
}

/// Returns the settings for talking to an origin.
pub(super) fn client() -> ClientBuilder {
    let mut builder = ClientBuilder::new();
    builder
        .preserve_header_case(true)
        .max_buf_size(MAX_BUFFER_BYTES)
        .max_headers(MAX_HEADERS)
        // The proxy must accept the faulty responses that clients accept.
        .allow_spaces_after_header_name_in_responses(true)
        .allow_obsolete_multiline_headers_in_responses(true)
        .ignore_invalid_headers_in_responses(true);
    builder
}

/// The size of each of hyper's buffers. It also bounds the head of a request after the first.
const MAX_BUFFER_BYTES: usize = 128 << 10;
