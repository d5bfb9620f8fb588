//! One exchange with a secret's host without its sockets, for `fuzz/`.

use std::slice;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use hyper::header::CONTENT_LENGTH;
use hyper::{HeaderMap, Request, Response, StatusCode};
use outgate_api::record::{Entry, Event};
use outgate_api::secret::SecretConfig;
use tokio::io::AsyncReadExt;

use super::{AppliedSecrets, MaskedReader, UncheckedSignature};
use crate::message::Body;

/// Returns what the sandbox gets of `response`, whose body comes in chunks of this size. Returns
/// `None` if the request is refused or the whole response is withheld.
pub async fn exchange(
    secret: &SecretConfig,
    request: Request<&[u8]>,
    response: Response<&[u8]>,
    chunk: usize,
) -> Option<Response<Vec<u8>>> {
    let (secrets, host) = (slice::from_ref(secret), secret.host.exact());
    let (head, upload) = request.into_parts();
    let unchecked = UncheckedSignature::of(secrets, host?, &head).ok()?;
    let check = |it: UncheckedSignature| it.check(&head, upload, jiff::Timestamp::MAX);
    let signature = unchecked.map(check).transpose().ok()?.flatten();
    let upload = body_of(&head.headers, upload, chunk);
    let request = Request::from_parts(head, upload);
    let (applied, request) =
        AppliedSecrets::new(secrets, &Arc::default(), host, true, signature, request).ok()?;
    request.into_body().collect().await.ok()?;
    let masker = applied.record_sent(&Entry::new(Event::Request), |_| ())?;

    let ((mut head, sent), mut received) = (response.into_parts(), Vec::new());
    if head.status == StatusCode::SWITCHING_PROTOCOLS {
        let frames = Box::new(masker.upgrade(&mut head).ok()?);
        let (mut tunnel, mut buffer) = (MaskedReader::new(sent, Some(frames)), vec![0; chunk]);
        while let size @ 1.. = tunnel.read(&mut buffer).await.ok()? {
            received.extend(buffer.get(..size)?);
        }
        return Some(Response::from_parts(head, received));
    }
    let body = body_of(&head.headers, sent, chunk);
    let (head, mut body) =
        masker.response(Response::from_parts(head, body)).await.ok()?.into_parts();
    while let Some(Ok(frame)) = body.frame().await {
        received.extend(frame.into_data().unwrap_or_default());
    }
    Some(Response::from_parts(head, received))
}

fn body_of(headers: &HeaderMap, data: &[u8], chunk: usize) -> Body {
    if headers.contains_key(CONTENT_LENGTH) {
        return Box::pin(Full::from(data.to_vec()).map_err(Into::into));
    }
    let frames = data.chunks(chunk).map(|it| Ok(Frame::data(Bytes::copy_from_slice(it))));
    Box::pin(StreamBody::new(stream::iter(frames.collect::<Vec<_>>())))
}
