//! Serves HTTP/2 to a client.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::{Pin, pin};

use hyper::body::Incoming;
use hyper::server::conn::http2::Builder;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use outgate_api::record::{Entry, Event};
use outgate_policy::Reason;
use tokio::sync::Notify;

use super::frames::{FrameRewriter, InvalidBlock};
use super::unserved::UnservedRequests;
use super::{MAX_SEND_BUFFER_BYTES, windows};
use crate::flow::Flow;
use crate::http::filter::FilteredReads;
use crate::http::layer::{Io, Layered};
use crate::http::request_line::RequestLine;
use crate::http::tasks::{Spawner, Tasks};
use crate::http::upload::Upload;
use crate::message::{Body, BoxError, MAX_HEAD_BYTES, causes, target};

/// Has `exchange` answer each request. When `go_away` is notified, the client is told to take further
/// requests to a new connection.
pub(in crate::http) async fn serve<F: Future<Output = Result<Response<Body>, BoxError>>>(
    flow: &Flow,
    client: impl Io,
    go_away: &Notify,
    background: &Spawner<'static>,
    exchange: impl Fn(Request<Upload>, RequestLine) -> F,
) -> hyper::Result<()> {
    let unserved = UnservedRequests::default();
    let rewriter = FrameRewriter::new(target::escape, Some(unserved.clone()));
    let client = Layered::new(client, FilteredReads::new(rewriter));
    let streams = Tasks::default();
    let service = service_fn(|request: Request<Incoming>| {
        let line = RequestLine::of(&request);
        unserved.remove(&line);
        Box::pin(exchange(request.map(|body| Upload::of_http2(body, background.clone())), line))
    });
    let (stream_window, connection_window) = windows(flow);
    let mut server = Builder::new(streams.spawner())
        .auto_date_header(false)
        .max_concurrent_streams(MAX_STREAMS)
        .max_pending_accept_reset_streams(MAX_STREAMS as usize)
        .initial_stream_window_size(stream_window)
        .initial_connection_window_size(connection_window)
        .max_send_buf_size(MAX_SEND_BUFFER_BYTES)
        .max_header_list_size(u32::try_from(MAX_HEAD_BYTES).unwrap_or(u32::MAX))
        .serve_connection(TokioIo::new(client), service);

    let (mut go_away, said_go_away) = (pin!(go_away.notified()), Cell::new(false));
    let served = poll_fn(|cx| {
        if !said_go_away.get() && go_away.as_mut().poll(cx).is_ready() {
            said_go_away.set(true);
            Pin::new(&mut server).graceful_shutdown();
        }
        let served = Pin::new(&mut server).poll(cx);
        if served.is_pending() {
            // After a GOAWAY, the client sends what was not served again.
            for request in unserved.take_refused().into_iter().filter(|_| !said_go_away.get()) {
                record_refusal(flow, Some(request), REFUSED.into());
            }
        }
        served
    });
    let served = streams.run_with(pin!(served)).await;
    if let Some(detail) = served.as_ref().err().and_then(client_error) {
        record_refusal(flow, None, detail);
    }
    served
}

/// Returns what the client did wrong, if that is why its connection ended.
fn client_error(error: &hyper::Error) -> Option<String> {
    causes(error).find_map(|cause| match cause.downcast_ref::<h2::Error>() {
        Some(error) if error.is_library() => Some(format!("HTTP/2: {}", error.reason()?)),
        Some(_) => None,
        // `h2` keeps only the text of an error that it met in a read.
        None => Some(cause.to_string()).filter(|text| *text == InvalidBlock.to_string()),
    })
}

fn record_refusal(flow: &Flow, request: Option<RequestLine>, detail: String) {
    let entry = flow.entry(Event::Request, &Reason::MalformedRequest.into());
    let entry = request.into_iter().fold(entry, |entry, line| line.describe(entry));
    flow.record_denial(Entry { detail: Some(detail), ..entry });
}

const REFUSED: &str = "the request is not valid HTTP/2, or its head or its number is over a limit";
/// The most streams open at once, which is the least that RFC 9113 advises. As many may be reset.
const MAX_STREAMS: u32 = 100;
