//! Plain HTTP/1, judged request by request.
//!
//! hyper parses each message and frames it anew, so the origin cannot see a request that we did
//! not. Bodies stream, and headers keep their case and order.

pub(crate) mod body;
pub(crate) mod checkpoint;
pub(crate) mod filter;
pub(crate) mod h1;
pub(crate) mod h2;
mod origin;
mod refusal;
pub(crate) mod request;
pub(crate) mod target;
pub(crate) mod wire;

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use outgate_api::record::{Ending, Entry, Event};
use outgate_policy::{Protocol, Reason};
use tokio::io::Interest;
use tokio::net::TcpStream;

use self::body::{Body, BoxError, Upload};
use self::checkpoint::{Exchange, Tunnel};
use self::h1::Downstream;
use self::origin::Origin;
pub(crate) use self::refusal::refusal_bytes;
pub(crate) use self::request::named_by_head;
use self::wire::Wire;
use crate::dial::Failure;
use crate::flow::{Flow, Subject};
use crate::relay::{self, relay};
use crate::route::Route;
use crate::sandbox::Way;
use crate::secrets;
use crate::tcp::{self, sniff::Named};

/// Twice what common servers take.
pub(crate) const MAX_HEAD_BYTES: usize = 64 << 10;
/// For the `close` record.
pub(crate) const ORIGIN_CLOSED_EARLY: &str = "the origin closed before the end of its response";

/// Serves a client whose first bytes, `received`, have been read already.
pub(crate) async fn serve(flow: &Flow, client: &TcpStream, received: Vec<u8>) {
    flow.set_subject(Subject { protocol: Protocol::Http, host: None, ech: false });
    flow.handle().inspection().is_read = true;
    let session = Session {
        flow,
        origin: RefCell::default(),
        upgraded: Cell::new(false),
        upgrader: Cell::default(),
    };
    let (stream, handle) = Downstream::new(Wire::to_sandbox(flow, client, received));
    let mut server = h1::server().serve_connection(
        TokioIo::new(stream),
        service_fn(|request| Box::pin(handle.serve(request, |it| session.exchange(it)))),
    );
    let served = poll_fn(|context| {
        loop {
            // Not `poll_without_shutdown`, which drops what is still in hyper's write buffer.
            if let Poll::Ready(served) = Pin::new(&mut server).poll(context) {
                return Poll::Ready(served);
            }
            ready!(session.poll_origin(context));
            // The origin has closed. The client learns of it too, once its response is out.
            handle.close_when_idle();
        }
    });
    // hyper does not watch a client that may have half-closed, while it awaits the origin.
    let served = tokio::select! {
        biased;
        served = served => served,
        _ = client.ready(Interest::ERROR) => return flow.finish(Ending::Reset, None),
    };

    let parts = server.into_parts();
    let (wire, early) = parts.io.into_inner().into_parts();
    let early = [&parts.read_buf, &early, wire.into_unread().as_slice()].concat();
    match served {
        Ok(()) if session.upgraded.get() => session.tunnel(client, &early).await,
        Ok(()) => {
            session.hang_up();
            relay::drain(client).await;
            tcp::part_with(client, &[]).await;
        }
        Err(_) if handle.origin_closed_early() => {
            flow.finish(Ending::Reset, Some(ORIGIN_CLOSED_EARLY.into()));
            relay::drain(client).await;
            tcp::part_with(client, &[]).await;
        }
        // hyper has answered 400.
        Err(error) if error.is_parse() => {
            flow.set_subject(Subject { host: None, ..flow.subject() });
            let entry = flow.entry(session.denial_event(), &Reason::MalformedRequest.into());
            flow.shard
                .record_denial(&flow.sandbox, Entry { detail: Some(error.to_string()), ..entry });
            session.hang_up();
            tcp::part_with(client, &[]).await;
        }
        Err(error) => flow.finish(Ending::Reset, Some(error.to_string())),
    }
}

/// One client connection, and the origin of its latest request.
struct Session<'a> {
    flow: &'a Flow,
    origin: RefCell<Option<Origin>>,
    /// The origin agreed to switch protocols.
    upgraded: Cell<bool>,
    /// The request that asked it to, which a change judges for as long as the tunnel lasts.
    upgrader: Cell<Option<Tunnel>>,
}

impl Session<'_> {
    /// An error resets the client, as the origin's failure would have.
    async fn exchange(&self, mut request: Request<Upload>) -> Result<Response<Body>, BoxError> {
        let flow = self.flow;
        flow.shard.journal.keep_pace().await;
        let named = request::vet(&mut request, "http", flow.destination.port());
        flow.set_subject(Subject { host: named.spelling(), ..flow.subject() });
        let mut exchange = Exchange::begin(flow, &request);
        let route = match tcp::route_of(flow, &named, Protocol::Http) {
            Ok(route) => route,
            Err(decision) => return Ok(exchange.deny(self.denial_event(), &decision)),
        };
        let request = match exchange.admit(route.name(), Protocol::Http, request).await {
            Ok(request) => request,
            Err(refusal) => return Ok(*refusal),
        };
        match self.reach(&route, &named).await {
            Ok(()) => exchange.depart(route.decision()),
            Err(Failure::Denied(decision)) => {
                return Ok(exchange.deny(self.denial_event(), &decision));
            }
            Err(Failure::Unreachable(cause)) => return Ok(exchange.fail(&cause)),
        }

        let wants_upgrade = request.headers().contains_key(hyper::header::UPGRADE);
        let sent = self.origin.borrow_mut().as_mut().map(|origin| origin.send(request));
        match sent.unwrap_or(Err(io::ErrorKind::NotConnected.into()))?.await {
            Ok(response) if response.status() != StatusCode::SWITCHING_PROTOCOLS => {
                Ok(exchange.answer(response).await)
            }
            Ok(response) if wants_upgrade => {
                let (response, tunnel) = exchange.switch(response);
                self.upgraded.set(tunnel.is_some());
                self.upgrader.set(tunnel);
                Ok(response)
            }
            Ok(_) => Ok(exchange.fail("the origin switched protocols unasked")),
            Err(error) if error.is_parse() => Ok(exchange.fail(&error.to_string())),
            Err(error) => Err(error.into()),
        }
    }

    /// Has the origin of a request ready.
    async fn reach(&self, route: &Route, named: &Named) -> Result<(), Failure> {
        let flow = self.flow;
        if !flow.shard.journal.is_available() {
            return Err(Reason::JournalUnavailable.into());
        }
        if let Some(origin) = self.origin.take() {
            if let Some(origin) = origin.reuse_for(named).await {
                self.origin.replace(Some(origin));
                return Ok(());
            }
            flow.finish(Ending::Closed, None);
        }
        self.origin.replace(Some(Origin::connect(flow, route, named).await?));
        Ok(())
    }

    /// Drives the origin's connection. Ready once, when that ends.
    fn poll_origin(&self, context: &mut Context) -> Poll<()> {
        self.origin.borrow_mut().as_mut().map_or(Poll::Pending, |origin| origin.poll(context))
    }

    /// A denial is of the connection itself, until one of its requests has been let through.
    fn denial_event(&self) -> Event {
        if self.flow.has_upstream() { Event::Request } else { Event::Connect }
    }

    fn hang_up(&self) {
        if let Some(origin) = self.origin.take() {
            origin.close();
        }
        self.flow.finish(Ending::Closed, None);
    }

    /// Relays the protocol that both sides switched to. `early` is what the client sent of it already.
    async fn tunnel(&self, client: &TcpStream, early: &[u8]) {
        let flow = self.flow;
        let Some((origin, first_frames)) = self.origin.take().and_then(Origin::into_tunnel) else {
            return;
        };
        let mut tunnel = self.upgrader.take();
        if let Some(frames) = tunnel.as_mut().and_then(|tunnel| tunnel.frames.take()) {
            let relay =
                secrets::relay_plain(flow, (client, early), (&origin, &first_frames), frames);
            return Box::pin(relay).await;
        }
        if relay::forward(flow, Way::In, &first_frames, client).await.is_ok() {
            // These were paid for as they were read.
            relay(flow, client, &origin, relay::send(early, &origin), |_| false).await;
        }
    }
}
