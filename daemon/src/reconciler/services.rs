//! Gives workers the sockets by which they reach into sandboxes.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use outgate_api::channel;
use outgate_api::gateway_sockets::{MAX_MESSAGE_BYTES, SocketReply, SocketRequest};
use outgate_common::text::error_chain;
use outgate_ebpf::GatewaySockets;
use tokio::task::spawn_blocking;

/// Starts to answer one worker, and returns that worker's end of the channel.
pub(crate) fn serve(sockets: &Arc<GatewaySockets>) -> io::Result<OwnedFd> {
    let (ours, theirs) = UnixStream::pair()?;
    let (mut replies, mut requests) = channel::open(ours.into(), MAX_MESSAGE_BYTES)?;
    let sockets = Arc::clone(sockets);
    tokio::spawn(async move {
        // One at a time, so that even a worker gone bad takes one core at most.
        while let Ok(Some((request, _))) = requests.recv().await {
            let sockets = Arc::clone(&sockets);
            let made = spawn_blocking(move || match request {
                SocketRequest::From(source) => sockets.bound_to(source).map(|it| vec![it]),
                SocketRequest::Pair => sockets.pair().map(Vec::from),
            });
            let Ok(made) = made.await else { break };
            let reply: SocketReply = made.as_ref().map(drop).map_err(|error| error_chain(error));
            let descriptors = Vec::from_iter(made.iter().flatten().map(AsFd::as_fd));
            let Ok(()) = replies.send(&reply, &descriptors).await else { break };
        }
    });
    Ok(theirs.into())
}
