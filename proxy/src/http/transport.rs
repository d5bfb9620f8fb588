//! What an HTTP session needs from the connections beneath it, which are plain TCP or inspected TLS.

use std::pin::pin;

use outgate_policy::Decision;
use tokio::net::TcpStream;

use super::layer::Io;
use super::socket::SocketWatch;
use super::tunnel::{SessionEnd, Tunnel};
use crate::detect::RequestedHost;
use crate::route::Route;
use crate::socket;
use crate::upstream::DialError;

pub(crate) trait HttpTransport {
    type ClientStream: Io;
    type OriginStream: Io + 'static;

    /// With TLS, the connection was judged and recorded for one name before its first request, and
    /// its origin is verified for that name. Without it, each request chooses its own origin.
    const IS_TLS: bool;

    /// Judges the host that a request names, by the current policy.
    fn route(&self, host: &RequestedHost) -> Result<Route, Decision>;

    /// Opens a connection to the origin.
    async fn connect(&self, route: &Route) -> Result<Connected<Self::OriginStream>, DialError>;

    /// Called for each response of the origin.
    fn note_response(&self) {}

    /// Says why the origin closed without a response, if the transport knows.
    fn likely_cause_of_close(&self) -> Option<String> {
        None
    }

    /// Carries the protocol that both sides have switched to. `client` is the client's socket.
    async fn tunnel(
        &self,
        client: &TcpStream,
        tunnel: Tunnel<Self::ClientStream, Self::OriginStream>,
    ) -> SessionEnd {
        match socket::unless_reset(client, pin!(tunnel.copy(|| Ok(())))).await {
            Some(Ok(())) => SessionEnd::Closed,
            Some(Err(error)) => SessionEnd::Reset(Some(error.to_string())),
            None => SessionEnd::Reset(None),
        }
    }
}

/// A new connection to an origin, on which no HTTP has been sent yet.
pub(crate) struct Connected<S> {
    pub(crate) stream: S,
    pub(crate) socket: SocketWatch,
    pub(crate) is_h2: bool,
}
