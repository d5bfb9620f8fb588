//! HTTP/1 with JSON bodies on local sockets: the control API, Docker's API and its plugin protocol.

use std::error::Error;
use std::io;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HOST, HeaderMap};
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tracing::warn;

/// Why an exchange broke down.
pub type BoxError = Box<dyn Error + Send + Sync>;

/// Sends one request on a connection of its own.
pub async fn request(
    stream: UnixStream,
    method: Method,
    path: &str,
    headers: HeaderMap,
    body: Option<&impl Serialize>,
) -> Result<Response<Incoming>, BoxError> {
    let body = body.map(serde_json::to_vec).transpose()?.unwrap_or_default();
    let request = Request::builder().method(method).uri(path);
    let request = request.header(HOST, "localhost").header(CONTENT_TYPE, "application/json");
    let mut request = request.body(Full::<Bytes>::from(body))?;
    request.headers_mut().extend(headers);

    stream.set_nonblocking(true)?;
    let stream = TokioIo::new(tokio::net::UnixStream::from_std(stream)?);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
    tokio::spawn(connection);
    Ok(sender.send_request(request).await?)
}

/// The whole body of a response.
pub async fn read(body: Incoming) -> Result<Bytes, BoxError> {
    Ok(Limited::new(body, MAX_RESPONSE_BYTES).collect().await?.to_bytes())
}

/// The same as JSON. An empty body reads as `null`.
pub async fn read_json<T: DeserializeOwned>(body: Incoming) -> Result<T, BoxError> {
    let bytes = read(body).await?;
    Ok(serde_json::from_slice(if bytes.is_empty() { b"null" } else { &bytes })?)
}

/// Takes the outcome of `accept`. After a failure it pauses, since the cause is likely to last.
pub async fn accepted<T>(connection: io::Result<T>) -> Option<T> {
    if let Err(error) = &connection {
        warn!(%error, "cannot accept a connection");
        tokio::time::sleep(ACCEPT_PAUSE).await;
    }
    connection.ok()
}

/// Room for the list of some ten thousand containers or sandboxes.
const MAX_RESPONSE_BYTES: usize = 64 << 20;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
