//! The client's half of an inspected connection, and each request's way through it.

use std::cell::Cell;
use std::error::Error;

use hyper::body::Bytes;
use hyper::header::UPGRADE;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode, Version};
use hyper_util::rt::TokioIo;
use outgate_api::record::{Ending, Entry, Event};
use outgate_policy::{Decision, Hostname, Protocol, Reason};
use tokio::io::{
    AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy_bidirectional, join, split,
};
use tokio::sync::Notify;

use super::http2;
use super::origin::{Fault, Origin};
use crate::dial::Failure;
use crate::flow::Flow;
use crate::http::body::{Body, BoxError, Upload};
use crate::http::checkpoint::{Exchange, Tunnel};
use crate::http::h1::{self, Downstream};
use crate::http::{ORIGIN_CLOSED_EARLY, request};
use crate::route::Route;
use crate::secrets::Masked;
use crate::tcp::sniff::Named;

pub(super) struct Session<'a> {
    flow: &'a Flow,
    /// From the hello. The origin has proved to be this host, and requests may name no other.
    name: &'a Hostname,
    /// Or why there is none.
    origin: Result<Origin<'a>, String>,
    /// Once the origin has agreed to switch protocols.
    upgraded: Cell<Option<Tunnel>>,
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
        if is_h2 {
            return http2::serve(self.flow, client, &self.retire, |it| self.exchange(it)).await;
        }
        self.serve_http1(client).await
    }

    pub(super) fn hang_up(&self) {
        self.origin.iter().for_each(Origin::hang_up);
    }

    async fn serve_http1(
        &self,
        client: impl AsyncRead + AsyncWrite + Unpin,
    ) -> Result<(), BoxError> {
        let (client, handle) = Downstream::new(client);
        let service = service_fn(|request| Box::pin(handle.serve(request, |it| self.exchange(it))));
        let mut server = h1::server().serve_connection(TokioIo::new(client), service);
        match (&mut server).await {
            Ok(()) => {}
            // hyper has answered 400.
            Err(error) if error.is_parse() => {
                let entry = self.flow.entry(Event::Request, &Reason::MalformedRequest.into());
                let entry = Entry { detail: Some(error.to_string()), ..entry };
                self.flow.shard.record_denial(&self.flow.sandbox, entry);
                return Ok(());
            }
            Err(_) if handle.origin_closed_early() => {
                self.flow.finish(Ending::Reset, Some(ORIGIN_CLOSED_EARLY.into()));
                return Ok(server.into_parts().io.into_inner().shutdown().await?);
            }
            Err(error) => return Err(error.into()),
        }
        let (Some(mut tunnel), Ok(origin)) = (self.upgraded.take(), &self.origin) else {
            return Ok(());
        };
        let (origin, first_frames) = origin.tunnel().await.ok_or("the origin did not switch")?;
        let parts = server.into_parts();
        let (client, early) = parts.io.into_inner().into_parts();
        let mut client = rewound([parts.read_buf, early].concat().into(), client);
        let mut origin = Masked::new(rewound(first_frames, origin), tunnel.frames.take());
        copy_bidirectional(&mut client, &mut origin).await?;
        Ok(())
    }

    /// An error resets the client's stream or connection, as the origin's failure would have.
    async fn exchange(&self, mut request: Request<Upload>) -> Result<Response<Body>, BoxError> {
        self.flow.shard.journal.keep_pace().await;
        let mut exchange = Exchange::begin(self.flow, &request);
        let route = match self.route(&mut request) {
            Ok(route) => route,
            Err(decision) => return Ok(exchange.deny(Event::Request, &decision)),
        };
        let request = match exchange.admit(Some(self.name), Protocol::Tls, request).await {
            Ok(request) => request,
            Err(refusal) => return Ok(*refusal),
        };
        let version = request.version();
        let wants_upgrade = version == Version::HTTP_11 && request.headers().contains_key(UPGRADE);
        let sent = match &self.origin {
            Ok(origin) => origin.send(&route, request, || exchange.depart(route.decision())).await,
            Err(cause) => Err(Fault::Dial(Failure::Unreachable(cause.clone()))),
        };
        let mut response = match sent {
            Ok(response) => response,
            Err(Fault::Dial(Failure::Denied(decision))) => {
                return Ok(exchange.deny(Event::Request, &decision));
            }
            Err(Fault::Dial(Failure::Unreachable(cause))) => {
                self.retire.notify_one();
                exchange.depart(route.decision());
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
            let (response, tunnel) = exchange.switch(response);
            self.upgraded.set(tunnel);
            return Ok(response);
        }
        if response.version() == Version::HTTP_2 {
            *response.version_mut() = version;
        }
        Ok(exchange.answer(response).await)
    }

    /// Judges a request's destination by the policy of this moment.
    fn route(&self, request: &mut Request<Upload>) -> Result<Route, Decision> {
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
