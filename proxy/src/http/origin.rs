//! The origin's side of an HTTP session. It has one connection at a time, and dials again when the
//! origin has closed it or a plain request names another host.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::future::Either;
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::{TrySendError, http1, http2};
use hyper::header::UPGRADE;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use outgate_api::record::Ending;
use outgate_policy::Reason;
use tokio::sync::{Mutex, oneshot};
use tokio::time::timeout;

use super::h1::{self, OriginHandle, OriginStream};
use super::tasks::Spawner;
use super::transport::{Connected, HttpTransport};
use super::upload::HalfClose;
use super::{h2, translate};
use crate::detect::RequestedHost;
use crate::flow::Flow;
use crate::flow::sockets::UpstreamSocket;
use crate::message::Body;
use crate::route::Route;
use crate::socket;
use crate::upstream::DialError;

pub(super) struct OriginClient<'a, T: HttpTransport> {
    flow: &'a Flow,
    transport: &'a T,
    spawner: Spawner<'static>,
    /// Requests take turns at this lock: to be queued with HTTP/2, and to be answered with HTTP/1.
    connection: Mutex<Option<OriginConnection>>,
    /// Reads and writes an HTTP/1 connection until it ends. An HTTP/2 connection is a task instead.
    http1: RefCell<Option<Box<Http1Driver<T::OriginStream>>>>,
    socket: RefCell<Weak<UpstreamSocket>>,
    /// The latest request asked for an upgrade, so the stream is kept when HTTP ends on it.
    wants_upgrade: Cell<bool>,
    upgraded: Cell<Option<Box<Upgraded<T::OriginStream>>>>,
}

type Http1Driver<S> = http1::Connection<TokioIo<OriginStream<S>>, Body>;
/// A stream on which HTTP has ended, and what was read from it beyond the last response.
type Upgraded<S> = (S, Bytes);

/// The reason why a request got no response.
pub(super) enum SendError {
    Dial(DialError),
    /// The origin takes no more requests on this connection, but is still answering others.
    Draining,
    Http(hyper::Error),
}

struct OriginConnection {
    /// The host that it was dialled for. It carries requests for no other.
    host: RequestedHost,
    sender: RequestSender,
    /// Resolves when the socket has been closed.
    closed: oneshot::Receiver<()>,
}

enum RequestSender {
    Http1(http1::SendRequest<Body>, OriginHandle),
    Http2(http2::SendRequest<Body>),
}

impl<'a, T: HttpTransport> OriginClient<'a, T> {
    pub(super) fn new(flow: &'a Flow, transport: &'a T, spawner: Spawner<'static>) -> Self {
        let (connection, http1, socket, wants_upgrade, upgraded) = Default::default();
        Self { flow, transport, spawner, connection, http1, socket, wants_upgrade, upgraded }
    }

    /// Takes over a connection that was opened before the first request.
    pub(super) async fn adopt(
        &self,
        host: RequestedHost,
        connected: Connected<T::OriginStream>,
    ) -> Result<(), String> {
        let connection = self.start(host, connected).await.map_err(|error| error.to_string())?;
        *self.connection.lock().await = Some(connection);
        Ok(())
    }

    /// Polls `server`, and an HTTP/1 origin after it each time. Calls `on_close` when that origin's
    /// connection ends.
    pub(super) fn run_with<F: Future + Unpin>(
        &self,
        mut server: F,
        on_close: impl Fn(),
    ) -> impl Future<Output = F::Output> {
        poll_fn(move |cx| {
            loop {
                if let Poll::Ready(output) = Pin::new(&mut server).poll(cx) {
                    return Poll::Ready(output);
                }
                ready!(self.poll_http1(cx));
                on_close();
            }
        })
    }

    /// Sends a request. `on_send` is called each time that there is a connection for it, and
    /// may still refuse it.
    pub(super) async fn send(
        &self,
        host: &RequestedHost,
        route: &Route,
        mut request: Request<Body>,
        half_close: Option<HalfClose>,
        mut on_send: impl FnMut() -> Result<(), Reason>,
    ) -> Result<Response<Incoming>, SendError> {
        let mut is_last_try = false;
        loop {
            let mut slot = self.connection.lock().await;
            let is_ready = poll_fn(|cx| self.poll_ready(&mut slot, cx)).await;
            let connection = match &mut *slot {
                Some(connection) if is_ready && connection.host == *host => connection,
                // This is boxed, so that the future of every request does not have the size of a
                // dial.
                slot => Box::pin(self.reconnect(slot, host, route)).await?,
            };
            on_send().map_err(|reason| SendError::Dial(reason.into()))?;
            self.wants_upgrade.set(request.headers().contains_key(UPGRADE));
            let sent = connection.sender.send(request, half_close.clone())?;
            drop(slot);
            let mut error = match sent.await {
                Ok(response) => {
                    self.transport.note_response();
                    return Ok(response);
                }
                Err(error) => error,
            };
            if let Some(cause) = self.transport.likely_cause_of_close() {
                return Err(unreachable(cause));
            }
            // hyper returns the request if the connection closed before any of it was written.
            request = match error.take_message() {
                Some(unsent) if !is_last_try => unsent,
                Some(_) | None => return Err(SendError::Http(error.into_error())),
            };
            OriginHandle::restore(&mut request);
            is_last_try = true;
        }
    }

    /// Returns the stream after a 101, and what the origin has sent of the new protocol already.
    pub(super) async fn take_upgraded(&self) -> Option<Upgraded<T::OriginStream>> {
        if self.http1.borrow().is_some() {
            poll_fn(|cx| self.poll_http1(cx)).await;
        }
        self.upgraded.take().map(|upgraded| *upgraded)
    }

    pub(super) fn socket(&self) -> Option<Rc<UpstreamSocket>> {
        self.socket.borrow().upgrade()
    }

    /// Closes the connection without a reset, unless an HTTP/1 request is still under way on it.
    pub(super) fn close(&self) {
        if self
            .connection
            .try_lock()
            .is_ok_and(|it| it.as_ref().is_some_and(|it| !it.sender.is_busy()))
        {
            self.close_gently();
        }
        self.http1.take();
    }

    fn close_gently(&self) {
        self.socket().iter().for_each(|socket| socket::close_gently(socket));
    }

    /// Drives an HTTP/1 connection, and is ready once, when it ends. The connection's errors reach
    /// the request or the body under way.
    fn poll_http1(&self, cx: &mut Context) -> Poll<()> {
        let mut http1 = self.http1.borrow_mut();
        let Some(driver) = http1.as_mut() else { return Poll::Pending };
        let result = ready!(driver.poll_without_shutdown(cx));
        match (http1.take(), result) {
            (Some(ended), Ok(())) if self.wants_upgrade.get() => {
                let parts = ended.into_parts();
                self.upgraded.set(Some(Box::new((parts.io.into_inner().stream, parts.read_buf))));
            }
            (Some(_ended), Ok(())) => self.close_gently(),
            (None, _) | (_, Err(_)) => {}
        }
        Poll::Ready(())
    }

    /// Says whether the connection can take another request, once an earlier one is out of the way.
    fn poll_ready(
        &self,
        connection: &mut Option<OriginConnection>,
        cx: &mut Context,
    ) -> Poll<bool> {
        match connection.as_mut().map(|it| &mut it.sender) {
            None => Poll::Ready(false),
            Some(RequestSender::Http2(sender)) => Poll::Ready(!sender.is_closed()),
            // The connection is polled first, to notice a close that has only just arrived.
            Some(RequestSender::Http1(sender, _)) => match self.poll_http1(cx) {
                Poll::Ready(()) => Poll::Ready(false),
                Poll::Pending => sender.poll_ready(cx).map(|ready| ready.is_ok()),
            },
        }
    }

    async fn reconnect<'s>(
        &self,
        slot: &'s mut Option<OriginConnection>,
        host: &RequestedHost,
        route: &Route,
    ) -> Result<&'s mut OriginConnection, SendError> {
        if let Some(old) = slot {
            if let RequestSender::Http1(..) = old.sender {
                self.close_gently();
                self.http1.take();
                self.upgraded.take();
            }
            // A change of policy judges one destination for each flow, and would miss a second one.
            let _ =
                timeout(DRAIN_DEADLINE, &mut old.closed).await.map_err(|_| SendError::Draining)?;
            *slot = None;
        }
        self.flow.finish(Ending::Closed, None);
        let connected = self.transport.connect(route).await.map_err(SendError::Dial)?;
        Ok(slot.insert(self.start(host.clone(), connected).await.map_err(unreachable)?))
    }

    async fn start(
        &self,
        host: RequestedHost,
        connected: Connected<T::OriginStream>,
    ) -> hyper::Result<OriginConnection> {
        let Connected { stream, socket, is_h2 } = connected;
        self.socket.replace(socket.stream);
        self.wants_upgrade.set(false);
        let sender = if is_h2 {
            RequestSender::Http2(Box::pin(h2::connect(self.flow, stream, &self.spawner)).await?)
        } else {
            let (stream, handle) = h1::origin_stream(stream);
            let (sender, driver) = h1::client().handshake(TokioIo::new(stream)).await?;
            self.http1.replace(Some(Box::new(driver)));
            RequestSender::Http1(sender, handle)
        };
        Ok(OriginConnection { host, sender, closed: socket.dropped })
    }
}

type SendResult = Result<Response<Incoming>, TrySendError<Request<Body>>>;

impl RequestSender {
    fn is_busy(&self) -> bool {
        matches!(self, Self::Http1(sender, _) if !sender.is_ready() && !sender.is_closed())
    }

    fn send(
        &mut self,
        mut request: Request<Body>,
        half_close: Option<HalfClose>,
    ) -> Result<impl Future<Output = SendResult> + use<>, SendError> {
        Ok(match self {
            Self::Http1(sender, handle) => {
                translate::to_http1(&mut request).map_err(unreachable)?;
                handle.prepare(&mut request, half_close).map_err(unreachable)?;
                Either::Left(sender.try_send_request(request))
            }
            Self::Http2(sender) => {
                translate::to_http2(&mut request).map_err(unreachable)?;
                Either::Right(sender.try_send_request(request))
            }
        })
    }
}

fn unreachable(cause: impl ToString) -> SendError {
    SendError::Dial(DialError::Unreachable(cause.to_string()))
}

/// How long a request waits for the last responses on a connection that its origin is closing.
const DRAIN_DEADLINE: Duration = Duration::from_secs(1);
