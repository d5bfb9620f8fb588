//! Published ports. The gateway judges, records and relays each connection, and the shim carries it
//! on to `/dev/init connect`. So it reaches a server on the sandbox's loopback, under every runtime.

use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{io, thread};

use futures_util::stream::{FuturesUnordered, StreamExt};
use outgate_api::client::Client;
use outgate_api::http::accepted;
use outgate_api::inbound;
use outgate_guest::protocol::{CLOSED, Order};
use rustix::event::{PollFd, PollFlags, poll};

use crate::error::{During, Error};
use crate::process::{Init, Process};
use crate::spec::Publish;

/// A socket on the host, and the sandbox's port that it leads to.
pub(super) struct Listener {
    socket: tokio::net::TcpListener,
    pub(super) route: Publish,
}

impl Listener {
    /// Has the gateway check and record the route, and takes `socket` into use.
    pub(super) async fn open(
        socket: TcpListener,
        port: u16,
        gateway: &Client,
        name: &str,
    ) -> Result<Self, Error> {
        let adopt = || {
            socket.set_nonblocking(true)?;
            io::Result::Ok((socket.local_addr()?, tokio::net::TcpListener::from_std(socket)?))
        };
        let (listen, socket) = adopt().during("use the listening socket")?;
        gateway.publish(name, listen, port).await?;
        Ok(Self { socket, route: Publish { listen, port } })
    }

    /// Serves connections until it is dropped, which ends them.
    pub(super) async fn serve(&self, init: &Init, gateway: &Client, name: &str) {
        let port = self.route.port;
        let relay = async |client: tokio::net::TcpStream| {
            // The gateway has recorded a refusal, and the client is reset.
            let stream = gateway.inbound(name, port, client.into_std().ok()?.into()).await.ok()?;
            carry(stream, init, port).await.ok()
        };
        let mut open = FuturesUnordered::new();
        loop {
            tokio::select! {
                Some(_) = open.next() => {}
                connection = self.socket.accept(), if open.len() < MAX_CONNECTIONS => {
                    open.extend(accepted(connection).await.map(|(client, _)| relay(client)));
                }
            }
        }
    }
}

/// Joins the gateway's `stream` to the server at `port`. A reset on either side reaches the other.
pub(super) async fn carry(stream: TcpStream, init: &Init, port: u16) -> io::Result<()> {
    stream.set_nonblocking(false)?;
    let launch = init.launch(["/dev/init", "connect", &port.to_string()]);
    let Process { mut stdin, mut stdout, mut stderr, mut control } = init.spawn(&launch);
    let (stream, has_closed, order) =
        (Arc::new(stream), Arc::new(AtomicBool::new(false)), control.orders());

    let (from, server_has_closed) = (Arc::clone(&stream), Arc::clone(&has_closed));
    thread::Builder::new().name("port-in".into()).spawn(move || {
        let copied = io::copy(&mut &*from, &mut stdin);
        // A server that has stopped reading may still be answering.
        if copied.is_ok() || !stdin.is_wanted() {
            drop(stdin);
            // Until a reset, or until both sides have closed.
            let _ = rustix::io::retry_on_intr(|| {
                poll(&mut [PollFd::new(&from, PollFlags::empty())], None)
            });
            if server_has_closed.load(Ordering::Relaxed) {
                return;
            }
        }
        order(Order::KILL);
    })?;
    thread::Builder::new().name("port-out".into()).spawn(move || {
        let copied = io::copy(&mut stdout, &mut &*stream);
        if copied.is_ok() && stderr.next(Duration::MAX).is_some_and(|it| it == [CLOSED]) {
            has_closed.store(true, Ordering::Relaxed);
            let _ = inbound::finish(&stream);
        } else {
            // This resets the connection, and wakes the other thread.
            let _ = rustix::net::connect_unspec(&stream);
        }
    })?;
    control.wait().await;
    Ok(())
}

/// For each port. Each connection has two threads here and two in the sandbox. More wait their turn.
const MAX_CONNECTIONS: usize = 256;
