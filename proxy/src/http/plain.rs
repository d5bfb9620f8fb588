//! The transport for HTTP without TLS.

use std::pin::pin;

use futures_util::TryFutureExt;
use outgate_policy::{Decision, Protocol};
use tokio::net::TcpStream;

use super::session::HttpSession;
use super::socket::{OriginSocket, SocketIo};
use super::transport::{Connected, HttpTransport};
use super::tunnel::{SessionEnd, Tunnel};
use crate::detect::RequestedHost;
use crate::flow::{ClientInfo, Flow};
use crate::relay::{self, relay};
use crate::route::Route;
use crate::sandbox::DataDirection;
use crate::upstream::{self, DialError};
use crate::{decide, socket};

/// Serves a client whose first bytes, `received`, have been read already.
pub(crate) async fn serve_plain(flow: &Flow, client: &TcpStream, received: Vec<u8>) {
    flow.set_client_info(ClientInfo { protocol: Protocol::Http, host: None, ech: false });
    flow.begin_reading_requests();
    let stream = SocketIo::to_sandbox(flow, client, received);
    let transport = PlainTcp(flow);
    let session = HttpSession::new(flow, client, &transport);
    flow.sockets.shrinking_idle_buffers(client, pin!(session.serve(stream, false, None))).await;
}

struct PlainTcp<'a>(&'a Flow);

impl<'a> HttpTransport for PlainTcp<'a> {
    type ClientStream = SocketIo<'a, &'a TcpStream>;
    type OriginStream = SocketIo<'static, OriginSocket>;
    const IS_TLS: bool = false;

    fn route(&self, host: &RequestedHost) -> Result<Route, Decision> {
        self.0.set_host(host.as_str());
        decide::by_requested_host(self.0, host, Protocol::Http)
    }

    async fn connect(&self, route: &Route) -> Result<Connected<Self::OriginStream>, DialError> {
        let (stream, socket) = SocketIo::to_origin(upstream::connect(self.0, route).await?);
        Ok(Connected { stream, socket, is_h2: false })
    }

    /// Splices the tunnel, unless it must be searched for secrets.
    async fn tunnel(
        &self,
        client: &TcpStream,
        tunnel: Tunnel<Self::ClientStream, Self::OriginStream>,
    ) -> SessionEnd {
        if tunnel.masker.is_some() {
            return match tunnel.copy(|| socket::shut_down(client)).await {
                Ok(()) => SessionEnd::Closed,
                Err(error) => SessionEnd::Reset(Some(error.kind().to_string())),
            };
        }
        let (origin, _) = tunnel.origin.0.into_parts();
        let from_client = [&tunnel.client.1, tunnel.client.0.into_parts().1.as_slice()].concat();
        if relay::forward(self.0, DataDirection::In, &tunnel.origin.1, client).await.is_ok() {
            // The client's bytes were charged to the sandbox as they were read.
            let prelude = socket::send(&from_client, &origin).map_ok(|()| None::<()>);
            relay(self.0, client, &origin, prelude, |_| false).await;
        }
        SessionEnd::Relayed
    }
}
