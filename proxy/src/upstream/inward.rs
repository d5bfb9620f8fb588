//! Dials a sandbox at its alias, from the gateway namespace. No packet reaches the host's network.

use std::io;
use std::net::Ipv4Addr;
use std::sync::atomic::Ordering;
use std::time::Duration;

use outgate_api::worker::Alias;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::timeout;

use super::DIAL_DEADLINE;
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
    let open = async || {
        let socket = flow.shared().supervisor.socket_bound_to(source).await?;
        Ok::<_, String>(TcpSocket::from_std_stream(socket.into()))
    };
    // If a sandbox has never sent a packet, the datapath spends the first SYN on asking for its MAC,
    // and the kernel waits a second before it sends another. So the first goes where nothing listens.
    let sandbox = flow.shared().sandbox(target.address().into());
    if let Some(sandbox) = sandbox.filter(|it| !it.was_dialled.load(Ordering::Relaxed)) {
        let _ = timeout(ARP_PATIENCE, open().await?.connect((target.address(), 0).into())).await;
        sandbox.was_dialled.store(true, Ordering::Relaxed);
    }
    let socket = open().await?;
    let connect = async {
        SockRef::from(&socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
        buffers.prepare(&socket)?;
        let stream = socket.connect((target.address(), port).into()).await?;
        buffers.connected(&stream);
        io::Result::Ok(stream)
    };
    timeout(DIAL_DEADLINE, connect).await.map_err(|_| "timed out")?.map_err(cause)
}

/// A slower answer only delays the first connection, until its SYN is sent again.
const ARP_PATIENCE: Duration = Duration::from_millis(25);
/// As for the connections that a sandbox opens: it finds those that a rebooted guest forgot.
const KEEPALIVE: Duration = Duration::from_secs(30 * 60);
