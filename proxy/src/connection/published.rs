//! A connection to a published port, which root has accepted on the host and hands to the worker.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use outgate_api::channel::{self, Sender};
use outgate_api::inbound::{InboundReply, InboundRequest, MAX_MESSAGE_BYTES};
use outgate_api::record::Ending;
use outgate_api::worker::Alias;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpStream, UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::timeout;

use crate::flow::Flow;
use crate::flow::sockets::UpstreamSocket;
use crate::host::{HostState, Members};
use crate::relay::relay_opaque;
use crate::sandbox::InwardRoute;
use crate::thread::ThreadState;
use crate::upstream::inward::{self, GATEWAY_SOURCE};

pub(crate) async fn listen(thread: Rc<ThreadState>, listener: UnixListener) {
    loop {
        if let Some((caller, _)) = outgate_api::http::accepted(listener.accept().await).await {
            spawn_local(admit(Rc::clone(&thread), caller, thread.shared.retired.subscribe()));
        }
    }
}

/// Whatever is dropped here resets the client. `listening` keeps a retired worker alive until the
/// connection counts as a flow.
async fn admit(
    thread: Rc<ThreadState>,
    caller: UnixStream,
    listening: watch::Receiver<bool>,
) -> Option<()> {
    caller.peer_cred().ok().filter(|it| it.uid() == 0)?;
    let (mut replies, mut requests) =
        channel::open(caller.into_std().ok()?.into(), MAX_MESSAGE_BYTES).ok()?;
    let (request, mut descriptors) =
        timeout(REQUEST_DEADLINE, requests.recv()).await.ok()?.ok()??;
    drop(requests);
    let InboundRequest { sandbox: name, id, port, is_direct } = request;
    let admitted = descriptors.pop().ok_or("no socket came".into()).and_then(|client| {
        let (client, ends) = open_client(client).map_err(|error| error.to_string())?;
        let found = thread.shared.sandbox_named(&name).filter(|(_, sandbox)| {
            id.as_deref().is_none_or(|id| *id == *sandbox.config.load().identity.id)
        });
        let (alias, sandbox) =
            found.ok_or_else(|| format!("there is no sandbox named {name:?}"))?;
        let route = route(&thread.shared, ends, port);
        let verdict = sandbox.judge(&thread.shared, |it| route.judge(it, &Members::default()));
        let flow = Flow::admit_client(&thread, sandbox, ends, port, verdict.is_err());
        Ok((flow.map_err(|it| it.message())?, client, route, alias))
    });
    drop(listening);
    match admitted {
        Ok((flow, client, route, alias)) => {
            let target = is_direct.then_some(alias);
            flow.run(pin!(serve(&flow, client, route, target, replies))).await;
        }
        Err(refusal) => replies.send(&Err(refusal), &[]).await.ok()?,
    }
    Some(())
}

/// Also returns the socket's local and remote address.
fn open_client(socket: OwnedFd) -> io::Result<(TcpStream, (SocketAddr, SocketAddr))> {
    let client = TcpStream::from_std(socket.into())?;
    let settings = SockRef::from(&client);
    settings.set_tcp_nodelay(true)?;
    settings.set_out_of_band_inline(true)?;
    settings.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    let plain = |it: SocketAddr| SocketAddr::new(it.ip().to_canonical(), it.port());
    let ends = (plain(client.local_addr()?), plain(client.peer_addr()?));
    Ok((client, ends))
}

fn route(
    host_state: &HostState,
    (local, remote): (SocketAddr, SocketAddr),
    port: u16,
) -> InwardRoute {
    let client = remote.ip();
    let is_local = client == local.ip()
        || host_state.host.load().guard.own_ranges().any(|range| range.contains(&client));
    InwardRoute::Published { client, is_local, port }
}

/// With a `target` it dials the sandbox. Otherwise the caller carries the connection there.
async fn serve(
    flow: &Flow,
    client: TcpStream,
    route: InwardRoute,
    target: Option<Alias>,
    mut replies: Sender<InboundReply>,
) {
    let port = flow.destination.port();
    if let Err(decision) = flow.commit_inward(route).await {
        flow.deny(&decision);
        drop(client);
        // A caller that has gone needs no answer.
        let _ = replies.send(&Err(decision.reason.message().into()), &[]).await;
        return;
    }
    let connect = async move {
        let buffers = flow.sockets.client.for_upstream();
        buffers.prepare(&client).map_err(|error| error.to_string())?;
        buffers.connected(&client);
        let client = UpstreamSocket::new(client, buffers, None).map_err(|it| it.to_string())?;
        let Some(target) = target else { return Ok((pair(flow, replies).await?, client)) };
        let _ = replies.send(&Ok(()), &[]).await;
        drop(replies);
        let inside = inward::dial(flow, GATEWAY_SOURCE, (target, port), &flow.sockets.client);
        Ok((inside.await?, client))
    };
    match Box::pin(connect).await {
        Ok((inside, client)) => {
            relay_opaque(flow, &inside, &flow.sockets.set_upstream(client)).await
        }
        Err(cause) => flow.finish(Ending::Unreachable, Some(cause)),
    }
}

/// Sends the caller one end of a new connection, and returns the other.
async fn pair(flow: &Flow, mut replies: Sender<InboundReply>) -> Result<TcpStream, String> {
    let [ours, theirs] = match flow.shared().supervisor.socket_pair().await {
        Ok(pair) => pair,
        Err(cause) => {
            let _ = replies.send(&Err(cause.clone()), &[]).await;
            return Err(cause);
        }
    };
    let ours = TcpStream::from_std(ours.into()).map_err(|error| error.to_string())?;
    flow.sockets.client.prepare(&ours).map_err(|error| error.to_string())?;
    flow.sockets.client.connected(&ours);
    let sent = replies.send(&Ok(()), &[theirs.as_fd()]).await;
    sent.map(|()| ours).map_err(|_| "whoever published the port has gone".into())
}

/// The caller sends its request as soon as it has connected.
const REQUEST_DEADLINE: Duration = Duration::from_secs(10);
/// A client that has vanished must not hold one of the sandbox's connections for ever.
const KEEPALIVE: Duration = Duration::from_secs(60);
