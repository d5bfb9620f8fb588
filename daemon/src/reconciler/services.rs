//! What workers ask of the supervisor: sockets by which to reach into sandboxes, and to put questions.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use outgate_api::approval::{self, Raise, RaiseReply};
use outgate_api::channel;
use outgate_api::gateway_sockets::{MAX_MESSAGE_BYTES, SocketReply, SocketRequest};
use outgate_common::text::error_chain;
use outgate_ebpf::GatewaySockets;
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_blocking;

pub(crate) struct Services {
    pub(crate) sockets: Arc<GatewaySockets>,
    /// The kernel's table of processes, which cannot be changed through this.
    pub(crate) process_table: OwnedFd,
    /// It leads to the state's thread.
    pub(crate) raised: mpsc::Sender<Raised>,
}

/// A question from a worker, and where its reply goes.
pub(crate) type Raised = (Raise, oneshot::Sender<RaiseReply>);

impl Services {
    /// Starts to answer one worker, and returns that worker's ends of the channels.
    pub(super) fn serve(&self) -> io::Result<[OwnedFd; 2]> {
        Ok([take_questions(self.raised.clone())?, give_sockets(&self.sockets)?])
    }
}

fn take_questions(raised: mpsc::Sender<Raised>) -> io::Result<OwnedFd> {
    let (ours, theirs) = UnixStream::pair()?;
    let (mut replies, mut requests) = channel::open(ours.into(), approval::MAX_MESSAGE_BYTES)?;
    tokio::spawn(async move {
        while let Ok(Some((raise, _))) = requests.recv().await {
            let (asker, reply) = oneshot::channel();
            // During a take-over there is no reply. The worker then asks our successor.
            let Ok(()) = raised.send((raise, asker)).await else { break };
            let Ok(reply) = reply.await else { break };
            let Ok(()) = replies.send(&reply, &[]).await else { break };
        }
    });
    Ok(theirs.into())
}

fn give_sockets(sockets: &Arc<GatewaySockets>) -> io::Result<OwnedFd> {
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
