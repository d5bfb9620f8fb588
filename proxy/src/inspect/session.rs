//! The client's half of an inspected connection, and each request's way through it.

use std::cell::Cell;
use std::error::Error;
use std::rc::Rc;

use hyper::body::{Bytes, Incoming};
use hyper::header::UPGRADE;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode, Version};
use hyper_util::rt::TokioIo;
use outgate_api::record::{Entry, Event};
use outgate_policy::{Hostname, Protocol, Reason, Ruling};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, copy_bidirectional, join, split};
use tokio::sync::Notify;

use super::origin::{Fault, Origin};
use super::tasks::Tasks;
use crate::dial::Failure;
use crate::flow::Flow;
use crate::http::body::{Body, BoxError};
use crate::http::checkpoint::Exchange;
use crate::http::{self, MAX_HEAD_BYTES, request};
use crate::route::Route;
use crate::scrutiny::Running;
use crate::tcp::sniff::Named;

pub(super) struct Session<'a> {
    flow: &'a Flow,
    /// From the hello. The origin has proved to be this host, and requests may name no other.
    name: &'a Hostname,
    /// Or why there is none.
    origin: Result<Origin<'a>, String>,
    /// The request whose origin agreed to switch protocols. A change judges it while that lasts.
    upgraded: Cell<Option<Rc<Running>>>,
    /// Tells an HTTP/2 client to take further requests to a new connection.
    retire: Notify,
}

impl<'a> Session<'a> {
    pub(super) fn new(
        flow: &'a Flow,
        name: &'a Hostname,
        origin: Result<Origin<'a>, String>,
    ) -> Self {
        Self { flow, name, origin, upgraded: Cell::default(), retire: Notify::new() }
    }

    pub(super) async fn serve(
        &self,
        client: impl AsyncRead + AsyncWrite + Unpin,
        is_h2: bool,
    ) -> Result<(), BoxError> {
        if is_h2 { self.serve_http2(client).await } else { self.serve_http1(client).await }
    }

    pub(super) fn hang_up(&self) {
        self.origin.iter().for_each(Origin::hang_up);
    }

    async fn serve_http1(
        &self,
        client: impl AsyncRead + AsyncWrite + Unpin,
    ) -> Result<(), BoxError> {
        let service = service_fn(|request| Box::pin(self.exchange(request)));
        let mut server = http::server().serve_connection(TokioIo::new(client), service);
        match (&mut server).await {
            Ok(()) => {}
            // hyper has answered 400.
            Err(error) if error.is_parse() => {
                let entry = self.flow.entry(Event::Request, &Reason::MalformedRequest.into());
                let entry = Entry { detail: Some(error.to_string()), ..entry };
                self.flow.shard.record_denial(&self.flow.sandbox, entry);
                return Ok(());
            }
            Err(error) => return Err(error.into()),
        }
        let (Some(_running), Ok(origin)) = (self.upgraded.take(), &self.origin) else {
            return Ok(());
        };
        let (origin, first_frames) = origin.tunnel().await.ok_or("the origin did not switch")?;
        let parts = server.into_parts();
        let mut client = rewound(parts.read_buf, parts.io.into_inner());
        copy_bidirectional(&mut client, &mut rewound(first_frames, origin)).await?;
        Ok(())
    }

    async fn serve_http2(
        &self,
        client: impl AsyncRead + AsyncWrite + Unpin,
    ) -> Result<(), BoxError> {
        let (spawner, streams) = Tasks::new();
        let (stream_window, connection_window) = windows(self.flow);
        let mut server = http2::Builder::new(spawner)
            .auto_date_header(false)
            .max_concurrent_streams(MAX_STREAMS)
            .max_pending_accept_reset_streams(MAX_STREAMS as usize)
            .initial_stream_window_size(stream_window)
            .initial_connection_window_size(connection_window)
            .max_send_buf_size(MAX_SEND_BUFFER_BYTES)
            .max_header_list_size(u32::try_from(MAX_HEAD_BYTES).unwrap_or(u32::MAX))
            .serve_connection(TokioIo::new(client), service_fn(|it| Box::pin(self.exchange(it))));
        let serve = async {
            tokio::select! {
                biased;
                served = &mut server => return served,
                () = self.retire.notified() => std::pin::Pin::new(&mut server).graceful_shutdown(),
            }
            server.await
        };
        Ok(streams.beside(serve).await?)
    }

    /// An error resets the client's stream or connection, as the origin's failure would have.
    async fn exchange(&self, mut request: Request<Incoming>) -> Result<Response<Body>, BoxError> {
        self.flow.shard.journal.keep_pace().await;
        let mut exchange = Exchange::begin(self.flow, &request);
        let route = match self.route(&mut request) {
            Ok(route) => route,
            Err(ruling) => return Ok(exchange.deny(Event::Request, &ruling)),
        };
        let request = match exchange.admit(Some(self.name), Protocol::Tls, request).await {
            Ok(request) => request,
            Err(refusal) => return Ok(*refusal),
        };
        let version = request.version();
        let wants_upgrade = version == Version::HTTP_11 && request.headers().contains_key(UPGRADE);
        let sent = match &self.origin {
            Ok(origin) => origin.send(&route, request, || exchange.depart(route.ruling())).await,
            Err(cause) => Err(Fault::Dial(Failure::Unreachable(cause.clone()))),
        };
        let mut response = match sent {
            Ok(response) => response,
            Err(Fault::Dial(Failure::Denied(ruling))) => {
                return Ok(exchange.deny(Event::Request, &ruling));
            }
            Err(Fault::Dial(Failure::Unreachable(cause))) => {
                self.retire.notify_one();
                exchange.depart(route.ruling());
                return Ok(exchange.fail(&cause));
            }
            Err(Fault::Http(error)) if error.is_parse() => {
                return Ok(exchange.fail(&error.to_string()));
            }
            Err(Fault::Http(error)) if !was_turned_away(&error) => return Err(error.into()),
            Err(Fault::Http(_) | Fault::Leaving) => {
                self.retire.notify_one();
                return Err(h2::Error::from(h2::Reason::REFUSED_STREAM).into());
            }
        };
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            if !wants_upgrade {
                return Ok(exchange.fail("the origin switched protocols unasked"));
            }
            self.upgraded.set(exchange.running());
        }
        if response.version() == Version::HTTP_2 {
            *response.version_mut() = version;
        }
        Ok(exchange.answer(response))
    }

    /// Judges a request's destination by the policy of this moment.
    fn route(&self, request: &mut Request<Incoming>) -> Result<Route, Ruling> {
        let flow = self.flow;
        match request::vet(request, "https", flow.destination.port()) {
            Named::Host(name) if name == *self.name => {}
            Named::Host(_) | Named::Address(_) => return Err(Reason::NameMismatch.into()),
            Named::Nobody => return Err(Reason::MissingName.into()),
            Named::Invalid(reason, _) => return Err(reason.into()),
        }
        if !flow.shard.journal.is_available() {
            return Err(Reason::JournalUnavailable.into());
        }
        Route::declared(flow, Some(self.name), Protocol::Tls)
    }
}

/// What either peer may send ahead in HTTP/2: on one stream, and on all together.
pub(super) fn windows(flow: &Flow) -> (u32, u32) {
    let stream = if flow.crowded { SMALL_WINDOW } else { WINDOW };
    (stream, stream * WINDOWS_PER_CONNECTION)
}

/// Whether the origin said GOAWAY before it took the request, which is then safe to send again.
fn was_turned_away(error: &hyper::Error) -> bool {
    let cause = error.source().and_then(|cause| cause.downcast_ref::<h2::Error>());
    cause.is_some_and(|it| it.is_go_away() && it.reason() == Some(h2::Reason::NO_ERROR))
}

/// `stream`, with bytes that were read from it too early put back.
fn rewound(
    early: Bytes,
    stream: impl AsyncRead + AsyncWrite,
) -> impl AsyncRead + AsyncWrite + Unpin {
    let (reader, writer) = split(stream);
    join(std::io::Cursor::new(early).chain(reader), writer)
}

/// At once on one connection: the least that RFC 9113 advises. As many may be reset unanswered.
const MAX_STREAMS: u32 = 100;
/// 20 MB/s for one stream from an origin 50 ms away.
const WINDOW: u32 = 1 << 20;
/// For a sandbox with many connections, as its socket buffers shrink.
const SMALL_WINDOW: u32 = 64 << 10;
/// So that a few streams which nobody reads do not stall the others.
const WINDOWS_PER_CONNECTION: u32 = 4;
/// For each stream, towards a peer that is slow to read.
pub(super) const MAX_SEND_BUFFER_BYTES: usize = 64 << 10;
