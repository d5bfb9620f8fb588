//! Accepts the sandboxes' TCP connections, and gives each that is admitted a flow and a task.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use outgate_policy::Protocol;
use rustix::event::PollFlags;
use rustix::net::{SocketFlags, acceptfrom_with};
use socket2::SockRef;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::TcpStream;
use tokio::task::spawn_local;
use tokio::time::sleep;
use tracing::warn;

use super::serve;
use crate::flow::Flow;
use crate::thread::ThreadState;
use crate::{socket, upstream};

pub(crate) async fn listen(thread: Rc<ThreadState>, listener: AsyncFd<OwnedFd>) {
    loop {
        let (client, source) = match accept(&listener).await {
            Ok(accepted) => accepted,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
            Err(error) => {
                warn!(%error, "cannot accept a connection");
                sleep(ACCEPT_BACKOFF).await;
                continue;
            }
        };
        // Whatever is not admitted is dropped, which resets it.
        let Some(flow) = admit(&thread, &client, source) else { continue };
        spawn_local(async move {
            // The client is closed before the flow is dropped.
            let mut client = client;
            let origin = {
                let work = pin!(serve(&flow, &mut client));
                flow.run(work).await;
                flow.sockets.upstream()
            };
            match origin {
                Some(origin) => flow.await_turn_to_close(&client, &origin).await,
                None => upstream::spare::replenish(),
            }
        });
    }
}

async fn accept(listener: &AsyncFd<OwnedFd>) -> io::Result<(TcpStream, SocketAddr)> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let accept = |listener: &_| Ok(acceptfrom_with(listener, flags)?);
    let (client, source) = listener.async_io(Interest::READABLE, accept).await?;
    // An `accept` that finds nobody still makes a socket, so asking first is cheaper.
    let _ = listener.try_io(Interest::READABLE, |it| socket::check_ready(it, PollFlags::IN));
    let source = source.ok_or(io::ErrorKind::ConnectionAborted)?.try_into()?;
    Ok((TcpStream::from_std(client.into())?, source))
}

fn admit(thread: &Rc<ThreadState>, client: &TcpStream, source: SocketAddr) -> Option<Flow> {
    let (sandbox, chosen) = (thread.shared.sandbox(source.ip())?, client.local_addr().ok()?);
    let destination = SocketAddr::new(chosen.ip(), chosen.port());
    let initiator = thread.initiator(source.ip(), SockRef::from(client).mark().unwrap_or(0));
    Flow::admit(thread, sandbox, initiator, destination, Protocol::Tcp, false)
}

/// When descriptors run out the listener stays readable, and the loop would spin without a pause.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);
