//! The responses that the proxy gives in the origin's place. Most close the connection.

use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{CACHE_CONTROL, CONNECTION, CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::{Response, StatusCode};
use outgate_api::denial::Denial;
use outgate_api::record::{Entry, Remedy};
use outgate_policy::{Hostname, Reason};

use super::caller::Caller;

/// Says what was denied, why, and what would allow it.
pub(super) fn denied(entry: &Entry) -> Response<Full<Bytes>> {
    respond(status(entry), text(entry))
}

/// The same in the protocol of a `caller`, as a status and a body.
pub(super) fn denied_call(entry: &Entry, caller: &Caller) -> (StatusCode, String) {
    caller.refusal(entry, status(entry), text(entry).trim_end())
}

/// The connection stays open if the request `was_read` to its end.
pub(super) fn to_caller(
    caller: &Caller,
    (status, body): (StatusCode, String),
    was_read: bool,
) -> Response<Full<Bytes>> {
    let mut response = respond(status, body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(caller.content_type()));
    if was_read {
        response.headers_mut().remove(CONNECTION);
    }
    response
}

pub(super) fn bad_gateway(cause: &str) -> Response<Full<Bytes>> {
    respond(StatusCode::BAD_GATEWAY, format!("outgate: allowed, but the origin failed: {cause}\n"))
}

/// Returns the same response as bytes, for a connection that hyper does not serve.
pub(crate) fn refusal_bytes(entry: &Entry) -> Vec<u8> {
    let (status, text) = (status(entry), text(entry));
    let headers: String =
        HEADERS.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    format!("HTTP/1.1 {status}\r\n{headers}content-length: {}\r\n\r\n{text}", text.len()).into()
}

fn status(entry: &Entry) -> StatusCode {
    match entry.reason {
        Some(Reason::MalformedRequest | Reason::UnreadableBody) => StatusCode::BAD_REQUEST,
        Some(Reason::BodySize) => StatusCode::PAYLOAD_TOO_LARGE,
        Some(
            Reason::JournalUnavailable
            | Reason::BodyMemory
            | Reason::QueryLimit
            | Reason::PortLimit
            | Reason::SecretUnavailable,
        ) => StatusCode::SERVICE_UNAVAILABLE,
        Some(Reason::JournalShare | Reason::QuestionLimit) => StatusCode::TOO_MANY_REQUESTS,
        Some(_) | None => StatusCode::FORBIDDEN,
    }
}

fn text(entry: &Entry) -> String {
    let question = entry.question.as_ref().filter(|_| entry.remedy == Some(Remedy::Approve));
    let wait = question.map(|id| {
        format!("wait for the answer at http://{}/ask/{id}?wait=300\n", Hostname::AGENT_API)
    });
    format!("outgate: {}\n{}", Denial(entry), wait.unwrap_or_default())
}

fn respond(status: StatusCode, text: String) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::from(text));
    *response.status_mut() = status;
    response
        .headers_mut()
        .extend(HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

/// The text quotes what the client sent, so no browser may take it for a page.
const HEADERS: [(hyper::header::HeaderName, &str); 4] = [
    (CONTENT_TYPE, "text/plain; charset=utf-8"),
    (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (CACHE_CONTROL, "no-store"),
    (CONNECTION, "close"),
];
