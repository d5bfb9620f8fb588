//! The worker's parsers as functions of bytes, for `fuzz/`.

use std::convert::Infallible;

use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::Request;
use hyper::body::{Bytes, Frame};
use hyper::header::{CONTENT_ENCODING, HeaderValue};
use outgate_policy::{Protocol, Reason};

use crate::detect::{DetectedProtocol, RequestedHost, Sniffer};
pub use crate::dns::fuzz::reply;
use crate::http::filter::{self, StreamFilter};
use crate::http::h2::frames::FrameRewriter;
use crate::http::h2::unserved::UnservedRequests;
use crate::message::target;
pub use crate::secrets::fuzz::exchange;
pub use crate::tls::fuzz::follow;

/// The host that was named, or the reason and the escaped text if what was named is invalid.
pub type ParsedHost = Result<Option<String>, (Reason, Option<String>)>;

/// Feeds the sniffer a stream in segments of this size, and returns what it detects.
pub fn sniff(stream: &[u8], segment: usize) -> Option<(Protocol, ParsedHost)> {
    let mut sniffer = Sniffer::default();
    let detected = stream.chunks(segment).find_map(|segment| {
        sniffer.push(segment);
        sniffer.detect()
    })?;
    Some(match detected {
        DetectedProtocol::Tls { name, .. } => (Protocol::Tls, parsed_host(name)),
        DetectedProtocol::Http(name) => (Protocol::Http, parsed_host(name)),
        DetectedProtocol::Opaque => (Protocol::Tcp, Ok(None)),
    })
}

/// Returns the host that a request on port 80 names, and edits the request as for its origin.
pub fn validate(request: &mut Request<()>) -> ParsedHost {
    parsed_host(crate::http::request::validate(request, "http", 80))
}

/// Returns a request's target as hyper is given it.
pub fn escape_target(sent: &str) -> Vec<u8> {
    target::escape(sent.as_bytes()).into()
}

/// Escapes or restores the targets in a client's HTTP/2, which comes in segments of this size. Also
/// returns each request's method and path. Returns `None` if the stream is refused.
pub fn rewrite_frames(
    stream: &[u8],
    segment: usize,
    restore: bool,
) -> Option<(Vec<u8>, Vec<[String; 2]>)> {
    let (unserved, mut rewritten) = (UnservedRequests::default(), Vec::new());
    let rewrite = if restore { target::unescape } else { target::escape };
    let mut frames = FrameRewriter::new(rewrite, Some(unserved.clone()));
    for segment in stream.chunks(segment) {
        let mut output = Vec::new();
        rewritten.extend(filter::run(&mut frames, segment, &mut output).ok()?.0);
        rewritten.extend(output);
    }
    frames.resume();
    Some((rewritten, unserved.take_refused().into_iter().map(|it| [it.method, it.path]).collect()))
}

/// Checks a push that comes in chunks of this size. Returns what the origin gets, or else the
/// record's detail and the client's response.
pub async fn push(
    body: &[u8],
    chunk: usize,
    is_gzip: bool,
    allows: fn(&str) -> bool,
) -> Result<Bytes, (String, Bytes)> {
    let frame = |chunk| Ok::<_, Infallible>(Frame::data(Bytes::copy_from_slice(chunk)));
    let mut request = Request::new(StreamBody::new(stream::iter(body.chunks(chunk).map(frame))));
    if is_gzip {
        request.headers_mut().insert(CONTENT_ENCODING, HeaderValue::from_static("gzip"));
    }
    match crate::git::UnjudgedPush::read(request).await.check(allows) {
        Ok(passed) => {
            let Ok(body) = passed.collect().await;
            Ok(body.to_bytes())
        }
        Err(refused) => {
            let detail = refused.detail.clone();
            let Ok(answer) = refused.respond("").await.collect().await;
            Err((detail, answer.to_bytes()))
        }
    }
}

fn parsed_host(named: RequestedHost) -> ParsedHost {
    match named {
        RequestedHost::Name(name) => Ok(Some(name.to_string())),
        RequestedHost::Address(address) => Ok(Some(address.to_string())),
        RequestedHost::Missing => Ok(None),
        RequestedHost::Invalid(reason, text) => Err((reason, text)),
    }
}
