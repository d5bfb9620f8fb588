//! Dials a sandbox at its alias, from the gateway namespace. No packet reaches the host's network.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use outgate_api::worker::Alias;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::timeout;

use super::open::cause;
use crate::flow::Flow;
use crate::socket::SocketBuffers;

/// The address that a sandbox sees a connection come from, unless its caller's own can be shown.
pub(crate) const GATEWAY_SOURCE: Ipv4Addr = Ipv4Addr::new(192, 88, 99, 254);

/// Connects a flow that is recorded already. An error is its cause, as records give it.
pub(crate) async fn dial(
    flow: &Flow,
    source: Ipv4Addr,
    (target, port): (Alias, u16),
    buffers: &SocketBuffers,
) -> Result<TcpStream, String> {
    for patience in PATIENCE {
        let socket = flow.shared().gateway_sockets.bound_to(source).await?;
        let socket = TcpSocket::from_std_stream(socket.into());
        let connect = async {
            SockRef::from(&socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
            buffers.prepare(&socket)?;
            let stream = socket.connect(SocketAddr::from((target.address(), port))).await?;
            buffers.connected(&stream);
            io::Result::Ok(stream)
        };
        if let Ok(connected) = timeout(patience, connect).await {
            return connected.map_err(cause);
        }
    }
    Err("timed out".into())
}

/// How long each attempt may take. If the sandbox has never sent a packet, the datapath spends the
/// first SYN on asking for its MAC, and the kernel would wait a second before it sent another.
const PATIENCE: [Duration; 3] =
    [Duration::from_millis(50), Duration::from_millis(450), Duration::from_secs(15)];
/// As for the connections that a sandbox opens: it finds those that a rebooted guest forgot.
const KEEPALIVE: Duration = Duration::from_secs(30 * 60);
