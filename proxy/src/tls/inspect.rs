//! Terminates TLS for the hosts that have request rules or a secret.
//!
//! A client connection has one origin connection at a time, and shares it with no other client. The
//! handshake with the origin comes first, so that the client can be offered the version of HTTP
//! that the origin chose.

use std::cell::Cell;
use std::io;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Context;
use std::time::Duration;

use futures_util::future::OptionFuture;
use jiff::Timestamp;
use outgate_api::record::{Ending, Entry, Event};
use outgate_api::tls::{cause, describe};
use outgate_policy::{Decision, Hostname, Protocol, Reason};
use rustls::pki_types::ServerName;
use rustls::server::Acceptor;
use tokio::io::ReadBuf;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::{LazyConfigAcceptor, TlsConnector, client, server};

use super::ACCESS_DENIED;
use super::config::{self, AlpnOffer, H2, NoClientCertificate};
use crate::detect::RequestedHost;
use crate::flow::Flow;
use crate::flow::sockets::UpstreamSocket;
use crate::http::HttpSession;
use crate::http::layer::{Io, Layered, PollIo, StreamLayer};
use crate::http::socket::{OriginSocket, SocketIo};
use crate::http::transport::{Connected, HttpTransport};
use crate::route::Route;
use crate::upstream::{self, DialError};
use crate::{decide, hold, socket};

/// The name in a hello, and the one that it is judged by. They differ if a pod has sent a short name.
pub(crate) struct ServerNames {
    pub(crate) sent: Hostname,
    pub(crate) judged: Hostname,
}

/// Serves a client whose `hello` has been read already. If the connection is
/// denied, the caller must record that and tell the client.
pub(crate) async fn inspect(
    flow: &Flow,
    client: &TcpStream,
    hello: Vec<u8>,
    ServerNames { sent, judged: name }: &ServerNames,
) -> Result<(), Decision> {
    let decide = || decide::by_requested_name(flow, name, Protocol::Tls);
    let names = (std::slice::from_ref(name), Protocol::Tls);
    let route = match hold::connection(flow, Some(client), names, decide(), decide).await {
        Ok(route) => Some(route),
        // The origin hears nothing until a request has been approved.
        Err(_) if hold::is_by_request(flow, name, Protocol::Tls) => {
            flow.record_denial(Entry {
                verdict: None,
                ..flow.entry(Event::Connect, &Reason::Ask.into())
            });
            None
        }
        Err(denial) => return Err(denial),
    };
    flow.begin_reading_requests();
    let transport = InspectedTls {
        flow,
        name,
        sent,
        offer: Cell::new(AlpnOffer::Both),
        certificate: Arc::default(),
    };
    let handshakes =
        socket::unless_reset(client, pin!(transport.shake_hands(client, hello, route.as_ref())))
            .await;
    let Some(handshakes) = handshakes else {
        flow.finish(Ending::Reset, None);
        return Ok(());
    };
    if let Some((stream, origin)) = handshakes? {
        let is_h2 = stream.get_ref().1.alpn_protocol() == Some(H2);
        let session = HttpSession::new(flow, client, &transport);
        if origin.is_none() && !is_h2 {
            transport.offer.set(AlpnOffer::Http1);
        }
        let origin = origin.map(|origin| (RequestedHost::Name(name.clone()), origin));
        let served = pin!(session.serve(Layered::new(stream, LenientClose), is_h2, origin));
        flow.sockets.shrinking_idle_buffers(client, served).await;
    }
    Ok(())
}

/// The transport of an inspected connection.
struct InspectedTls<'a> {
    flow: &'a Flow,
    /// The host that the hello means. Requests may name no other.
    name: &'a Hostname,
    /// The name in the hello, which the client expects in our certificate.
    sent: &'a Hostname,
    offer: Cell<AlpnOffer>,
    certificate: Arc<NoClientCertificate>,
}

type ClientTls<'a> = server::TlsStream<SocketIo<'a, &'a TcpStream>>;
type OriginTls = Layered<client::TlsStream<SocketIo<'static, OriginSocket>>, LenientClose>;
/// The origin's stream, or the reason why there is none.
type Origin = Result<Connected<OriginTls>, String>;

impl<'a> InspectedTls<'a> {
    /// Returns the client's stream, and the origin's if there is a `route` to dial. Returns `None`
    /// if the client's handshake has failed, which is then recorded.
    async fn shake_hands(
        &self,
        client: &'a TcpStream,
        hello: Vec<u8>,
        route: Option<&Route>,
    ) -> Result<Option<(ClientTls<'a>, Option<Origin>)>, Decision> {
        let flow = self.flow;
        let io = SocketIo::to_sandbox(flow, client, hello);
        let start = match within_deadline(LazyConfigAcceptor::new(Acceptor::default(), io)).await {
            Ok(start) => start,
            // The hello names its host well enough, but rustls cannot answer it.
            Err(error) => {
                let entry = flow.entry(Event::Connect, &Reason::MalformedHello.into());
                flow.record_denial(Entry { detail: Some(describe(&error)), ..entry });
                socket::send_and_close(client, ACCESS_DENIED).await;
                return Ok(None);
            }
        };
        self.offer.set(AlpnOffer::of(&start.client_hello()));
        let dial = OptionFuture::from(route.map(|route| Box::pin(self.connect(route))));
        let origin = match dial.await {
            None => None,
            Some(Ok(origin)) => Some(Ok(origin)),
            // The client learns the cause from the response to its first request.
            Some(Err(DialError::Unreachable(cause))) => Some(Err(cause)),
            Some(Err(DialError::Denied(decision))) => return Err(decision),
        };
        let prefers_h2 = matches!(&origin, Some(Ok(origin)) if origin.is_h2);
        let handshake = async {
            let authority = flow.shared().authority().map_err(io::Error::other)?;
            let key = flow.sandbox.leaves.get(&authority, self.sent, Timestamp::now()).await;
            let key = key.map_err(io::Error::other)?;
            let config = config::for_client(&start.client_hello(), key, prefers_h2)?;
            start.into_stream(config).await
        };
        match within_deadline(handshake).await {
            Ok(stream) => Ok(Some((stream, origin))),
            Err(error) => {
                flow.finish(Ending::Reset, Some(config::describe_client_error(&error)));
                socket::send_and_close(client, &[]).await;
                Ok(None)
            }
        }
    }

    /// The name that the origin must prove: the one that the client would have checked. But `tools`
    /// could be in any namespace's certificate, so it does not show who may be given a secret.
    fn origin_name(&self) -> &Hostname {
        let is_unique = self.sent.as_str().ends_with(".svc")
            && self.name.as_str().split('.').filter(|label| *label == "svc").count() == 1;
        if is_unique || self.sent == self.name {
            return self.sent;
        } else if self.flow.sandbox.has_secret_for(self.name) {
            return self.name;
        }
        self.flow.accept_short_proof();
        self.sent
    }

    async fn shake_hands_with_origin(
        &self,
        stream: Rc<UpstreamSocket>,
    ) -> io::Result<Connected<OriginTls>> {
        let (io, socket) = SocketIo::to_origin(stream);
        let roots = self.flow.shared().origin_roots().await.map_err(io::Error::other)?;
        let config = config::for_origin(roots, self.offer.get(), Arc::clone(&self.certificate));
        let name =
            ServerName::try_from(self.origin_name().to_string()).map_err(io::Error::other)?;
        let stream = TlsConnector::from(config).connect(name, io).await?;
        let is_h2 = stream.get_ref().1.alpn_protocol() == Some(H2);
        Ok(Connected { stream: Layered::new(stream, LenientClose), socket, is_h2 })
    }
}

impl<'a> HttpTransport for InspectedTls<'a> {
    type ClientStream = Layered<ClientTls<'a>, LenientClose>;
    type OriginStream = OriginTls;
    const IS_TLS: bool = true;

    fn route(&self, host: &RequestedHost) -> Result<Route, Decision> {
        match host {
            RequestedHost::Name(name) if name == self.name => {
                decide::by_requested_name(self.flow, name, Protocol::Tls)
            }
            RequestedHost::Name(_) | RequestedHost::Address(_) => Err(Reason::NameMismatch.into()),
            RequestedHost::Missing => Err(Reason::MissingName.into()),
            RequestedHost::Invalid(reason, _) => Err((*reason).into()),
        }
    }

    async fn connect(&self, route: &Route) -> Result<Connected<OriginTls>, DialError> {
        loop {
            let stream = upstream::connect(self.flow, route).await?;
            let error = match within_deadline(self.shake_hands_with_origin(stream)).await {
                Ok(connected) => return Ok(connected),
                Err(error) => error,
            };
            let cause = self.likely_cause_of_close().filter(|_| config::is_refusal(&error));
            let cause =
                cause.unwrap_or_else(|| config::describe_origin_error(self.origin_name(), &error));
            self.flow.finish(Ending::Unreachable, Some(cause.clone()));
            // A gRPC origin may speak nothing but HTTP/2, so it gets a second try with that offered.
            if !config::wants_another_protocol(&error)
                || self.offer.replace(AlpnOffer::Both) == AlpnOffer::Both
            {
                return Err(DialError::Unreachable(cause));
            }
        }
    }

    fn note_response(&self) {
        self.certificate.note_accepted();
    }

    /// In TLS 1.3, a server that wants a certificate refuses its client only after the handshake.
    fn likely_cause_of_close(&self) -> Option<String> {
        self.certificate.likely_cause(self.name)
    }
}

/// Lets a TLS stream end without `close_notify`, as those of many clients and servers do. HTTP's own
/// framing still shows a message that was cut short, and a reset is still an error.
struct LenientClose;

impl StreamLayer for LenientClose {
    fn poll_read(&mut self, io: &mut impl Io, cx: &mut Context, buf: &mut ReadBuf) -> PollIo {
        Pin::new(io).poll_read(cx, buf).map(|read| match read {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
            Err(error) if cause(&error).is_some() => {
                Err(io::Error::new(error.kind(), describe(&error)))
            }
            read => read,
        })
    }

    /// It is no error if the peer has gone before it could be sent `close_notify`.
    fn poll_shutdown(&mut self, io: &mut impl Io, cx: &mut Context) -> PollIo {
        Pin::new(io).poll_shutdown(cx).map(|_| Ok(()))
    }
}

async fn within_deadline<T>(step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(HANDSHAKE_DEADLINE, step).await.unwrap_or(Err(io::ErrorKind::TimedOut.into()))
}

/// The time for each side's handshake, which takes two round trips at most.
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
