//! The upstream half of an inspected session: one verified connection, dialled again when the
//! origin has closed it.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::ops::Deref;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::Either;
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::{TrySendError, http1, http2};
use hyper::header::UPGRADE;
use hyper::rt::Executor;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use outgate_api::record::Ending;
use outgate_policy::Hostname;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::sync::{Mutex, oneshot};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::http2::{MAX_SEND_BUFFER_BYTES, windows};
use super::tasks::Spawner;
use super::tls::{self, NoClientCertificate, Offer, Secured};
use super::{translate, within_deadline};
use crate::dial::{self, Failure};
use crate::flow::Flow;
use crate::http::body::Body;
use crate::http::h1::{self, Upstream, UpstreamHandle};
use crate::http::wire::Wire;
use crate::http::{MAX_HEAD_BYTES, h2};
use crate::relay;
use crate::route::Route;

pub(super) type Stream = Secured<TlsStream<Wire<'static, Lease>>>;
/// A connection that has switched protocols, and what the origin sent of the new one already.
type Switched = (Stream, Bytes);

pub(super) struct Origin<'a> {
    flow: &'a Flow,
    name: &'a Hostname,
    offer: Cell<Offer>,
    certificate: Arc<NoClientCertificate>,
    /// It has answered a request, so it does not insist on a certificate.
    has_answered: Cell<bool>,
    spawner: Spawner<'static>,
    began_with_h2: bool,
    /// Requests take turns here: to be queued with HTTP/2, and to be answered with HTTP/1.
    link: Mutex<Option<Link>>,
    socket: RefCell<Weak<TcpStream>>,
    /// While the latest request asks for an upgrade, the two ends of its connection's way back.
    switching: Rc<Cell<Option<oneshot::Sender<Switched>>>>,
    switched: Cell<Option<oneshot::Receiver<Switched>>>,
}

/// Why a request got no response.
pub(super) enum Fault {
    Dial(Failure),
    /// The origin takes no more requests on this connection, but is still answering others.
    Leaving,
    Http(hyper::Error),
}

/// The socket, as hyper holds it.
pub(super) struct Lease {
    socket: Rc<TcpStream>,
    _until_dropped: oneshot::Sender<()>,
}

struct Link {
    sender: Sender,
    /// Resolves when its [`Lease`] is dropped.
    closed: oneshot::Receiver<()>,
}

enum Sender {
    Http1(http1::SendRequest<Body>, UpstreamHandle),
    Http2(http2::SendRequest<Body>),
}

impl<'a> Origin<'a> {
    pub(super) async fn connect(
        flow: &'a Flow,
        name: &'a Hostname,
        route: &Route,
        offer: Offer,
        spawner: Spawner<'static>,
    ) -> Result<Self, Failure> {
        let origin = Self {
            flow,
            name,
            offer: Cell::new(offer),
            certificate: Arc::default(),
            has_answered: Cell::default(),
            spawner,
            began_with_h2: false,
            link: Mutex::default(),
            socket: RefCell::default(),
            switching: Rc::default(),
            switched: Cell::default(),
        };
        let link = origin.dial(route).await?;
        let began_with_h2 = matches!(link.sender, Sender::Http2(_));
        Ok(Self { began_with_h2, link: Mutex::new(Some(link)), ..origin })
    }

    pub(super) fn began_with_h2(&self) -> bool {
        self.began_with_h2
    }

    /// Sends a request. `departing` is called once there is a connection for it.
    pub(super) async fn send(
        &self,
        route: &Route,
        mut request: Request<Body>,
        mut departing: impl FnMut(),
    ) -> Result<Response<Incoming>, Fault> {
        let mut is_last_try = false;
        loop {
            let mut slot = self.link.lock().await;
            let link = self.ready(&mut slot, route).await?;
            departing();
            let way_back = request.headers().contains_key(UPGRADE).then(oneshot::channel);
            let (switching, switched) = way_back.unzip();
            self.switching.set(switching);
            self.switched.set(switched);
            let sent = link.sender.send(request)?;
            drop(slot);
            let mut error = match sent.await {
                Ok(response) => {
                    self.has_answered.set(true);
                    return Ok(response);
                }
                Err(error) => error,
            };
            // In TLS 1.3 a server refuses its client after the handshake.
            if let Some(cause) = self.missing_certificate() {
                return Err(Fault::Dial(Failure::Unreachable(cause)));
            }
            // It comes back if the connection closed before any of it was written.
            request = match error.take_message() {
                Some(unsent) if !is_last_try => unsent,
                Some(_) | None => return Err(Fault::Http(error.into_error())),
            };
            UpstreamHandle::restore(&mut request);
            is_last_try = true;
        }
    }

    /// For after a 101.
    pub(super) async fn tunnel(&self) -> Option<Switched> {
        self.switched.take()?.await.ok()
    }

    /// Has the socket close without a reset.
    pub(super) fn hang_up(&self) {
        if let Some(socket) = self.socket.borrow().upgrade() {
            relay::close_gently(&socket);
        }
    }

    fn missing_certificate(&self) -> Option<String> {
        self.certificate.blame(self.name).filter(|_| !self.has_answered.get())
    }

    async fn ready<'s>(
        &self,
        slot: &'s mut Option<Link>,
        route: &Route,
    ) -> Result<&'s mut Link, Fault> {
        if let Some(link) = slot
            && !link.sender.is_usable().await
        {
            self.switched.take();
            // A flow has one claim, so a second connection beside the first would escape a change.
            let _dropped = timeout(DRAIN, &mut link.closed).await.map_err(|_| Fault::Leaving)?;
            *slot = None;
        }
        match slot {
            Some(link) => Ok(link),
            None => {
                self.flow.finish(Ending::Closed, None);
                Ok(slot.insert(Box::pin(self.dial(route)).await.map_err(Fault::Dial)?))
            }
        }
    }

    async fn dial(&self, route: &Route) -> Result<Link, Failure> {
        loop {
            let socket = Rc::new(dial::connect(self.flow, route).await?);
            self.socket.replace(Rc::downgrade(&socket));
            let error = match within_deadline(self.greet(socket)).await {
                Ok(link) => return Ok(link),
                Err(error) => error,
            };
            let cause = self.missing_certificate().filter(|_| tls::is_refusal(&error));
            let cause = cause.unwrap_or_else(|| tls::blame_origin(self.name, &error));
            self.flow.finish(Ending::Unreachable, Some(cause.clone()));
            // An origin of gRPC may speak nothing but HTTP/2.
            if !tls::wants_another_protocol(&error)
                || self.offer.replace(Offer::Both) == Offer::Both
            {
                return Err(Failure::Unreachable(cause));
            }
        }
    }

    async fn greet(&self, socket: Rc<TcpStream>) -> io::Result<Link> {
        let (_until_dropped, closed) = oneshot::channel();
        let wire = Wire::to_origin(Lease { socket, _until_dropped });
        let roots = self.flow.shared().origin_roots().await.map_err(io::Error::other)?;
        let config = tls::towards_origin(roots, self.offer.get(), Arc::clone(&self.certificate));
        let name = ServerName::try_from(self.name.to_string()).map_err(io::Error::other)?;
        let stream = TlsConnector::from(config).connect(name, wire).await?;
        let is_h2 = stream.get_ref().1.alpn_protocol() == Some(tls::H2);
        let io = Secured(stream);
        let sender = if is_h2 { self.http2(io).await } else { self.http1(io).await };
        Ok(Link { sender: sender.map_err(io::Error::other)?, closed })
    }

    /// The errors of either kind of connection reach the requests and bodies under way.
    async fn http1(&self, stream: Stream) -> hyper::Result<Sender> {
        let (stream, handle) = Upstream::new(stream);
        let (sender, mut connection) = h1::client().handshake(TokioIo::new(stream)).await?;
        let switching = Rc::clone(&self.switching);
        let socket = self.socket.borrow().clone();
        self.spawner.execute(async move {
            if poll_fn(|context| connection.poll_without_shutdown(context)).await.is_ok() {
                match (switching.take(), socket.upgrade()) {
                    (Some(way_back), _) => {
                        let parts = connection.into_parts();
                        let _ = way_back.send((parts.io.into_inner().into_inner(), parts.read_buf));
                    }
                    (None, Some(socket)) => relay::close_gently(&socket),
                    (None, None) => {}
                }
            }
        });
        Ok(Sender::Http1(sender, handle))
    }

    async fn http2(&self, stream: Stream) -> hyper::Result<Sender> {
        let (stream_window, connection_window) = windows(self.flow);
        let (sender, connection) = http2::Builder::new(self.spawner.clone())
            .initial_stream_window_size(stream_window)
            .initial_connection_window_size(connection_window)
            .max_send_buf_size(MAX_SEND_BUFFER_BYTES)
            .max_header_list_size(u32::try_from(MAX_HEAD_BYTES).unwrap_or(u32::MAX))
            .handshake(TokioIo::new(h2::upstream(stream)))
            .await?;
        self.spawner.execute(async move { drop(connection.await) });
        Ok(Sender::Http2(sender))
    }
}

type Sent = Result<Response<Incoming>, TrySendError<Request<Body>>>;

impl Sender {
    async fn is_usable(&mut self) -> bool {
        match self {
            Self::Http1(sender, _) => sender.ready().await.is_ok(),
            Self::Http2(sender) => !sender.is_closed(),
        }
    }

    fn send(
        &mut self,
        mut request: Request<Body>,
    ) -> Result<impl Future<Output = Sent> + use<>, Fault> {
        fn unfit(error: impl ToString) -> Fault {
            Fault::Dial(Failure::Unreachable(error.to_string()))
        }
        Ok(match self {
            Self::Http1(sender, handle) => {
                translate::to_http1(&mut request).map_err(unfit)?;
                handle.prepare(&mut request).map_err(unfit)?;
                Either::Left(sender.try_send_request(request))
            }
            Self::Http2(sender) => {
                translate::to_http2(&mut request).map_err(unfit)?;
                Either::Right(sender.try_send_request(request))
            }
        })
    }
}

impl Deref for Lease {
    type Target = TcpStream;

    fn deref(&self) -> &TcpStream {
        &self.socket
    }
}

/// How long a request waits for the last answers on a connection that its origin is closing.
const DRAIN: Duration = Duration::from_secs(1);
