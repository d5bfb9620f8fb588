//! What `fuzz/` gives its bytes to: all that frames a request, and all that a sandbox's tools write.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, HeaderValue, Method};
use outgate_guest::records::{FileEvent, FileInfo};
use outgate_policy::Policy;
use serde_json::Value;
use tokio::sync::Semaphore;

use super::body::{Reader, envelope};
use super::control::Egress;
use super::envd::{FileQuery, Inflater, Multipart};
use super::{route, tool};

/// The messages of a Connect stream that arrives in pieces of `size`, and whether it ended well.
pub async fn messages(bytes: &[u8], size: usize) -> (Vec<Value>, bool) {
    let mut reader = Reader::new(in_pieces(bytes, size), Arc::new(Semaphore::new(1 << 20)));
    let mut messages = Vec::new();
    loop {
        match reader.message(1 << 10).await {
            Ok(Some(message)) => messages.push(message),
            ended => return (messages, ended.is_ok()),
        }
    }
}

/// The stream of those messages.
pub fn stream(messages: &[Value]) -> Vec<u8> {
    messages.iter().flat_map(|message| envelope(0, message)).collect()
}

/// The files of a form whose boundary is `b`, if it is whole.
pub async fn files(bytes: &[u8], size: usize) -> Option<Vec<(String, Vec<u8>)>> {
    let (mut form, mut files) = (Multipart::new(in_pieces(bytes, size), "b".into()), Vec::new());
    while let Some(name) = form.next_file().await.ok()? {
        let mut content = Vec::new();
        while let Some(chunk) = form.chunk().await.ok()? {
            content.extend(chunk);
        }
        files.push((name, content));
    }
    Some(files)
}

/// The most that one step of undoing gzip gives.
pub fn inflate(bytes: &[u8]) -> usize {
    let (mut inflater, mut input, mut most) =
        (Inflater::default(), Bytes::copy_from_slice(bytes), 0);
    while !input.is_empty()
        && let Ok(output) = inflater.take(&mut input)
    {
        most = most.max(output.len());
    }
    inflater.finish().map_or(most, |rest| most.max(rest.len()))
}

/// Reads a tool's records.
pub async fn records(mut bytes: &[u8]) {
    while let Ok(Some(body)) = tool::read_record(&mut bytes).await {
        FileInfo::decode(&body).map(super::envd::describe);
        FileEvent::decode(&body);
    }
}

/// Whether the bytes, as a host and as a query, pass for signed with a token that they do not know.
pub fn is_signed(bytes: &[u8]) -> bool {
    let host = HeaderValue::from_bytes(bytes).map(|host| (axum::http::header::HOST, host));
    let _ = route::target(&HeaderMap::from_iter(host));
    let uri = axum::http::Uri::try_from([b"/files?", bytes].concat());
    uri.is_ok_and(|uri| FileQuery::of(&uri).is_signed_by("token", &Method::GET))
}

/// The policy that a caller's network options make by themselves.
pub fn narrowing(bytes: &[u8]) -> Option<Policy> {
    let narrow = serde_json::from_slice::<Egress>(bytes).ok()?.narrowing().ok()?.narrow?;
    Policy::compile(&[narrow.source().ok()?]).ok()
}

fn in_pieces(bytes: &[u8], size: usize) -> Body {
    let pieces = Vec::from_iter(
        bytes.chunks(size.max(1)).map(|it| Ok::<_, Infallible>(Bytes::copy_from_slice(it))),
    );
    Body::from_stream(futures_util::stream::iter(pieces))
}
