//! Asks the supervisor for the sockets by which the worker reaches into sandboxes.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use outgate_api::channel;
use outgate_api::gateway_sockets::{MAX_MESSAGE_BYTES, SocketReply, SocketRequest};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

/// The queue of requests to the latest supervisor.
#[derive(Default)]
pub(crate) struct SocketSource(ArcSwapOption<mpsc::Sender<Pending>>);

/// A request, and where its reply goes.
type Pending = (SocketRequest, oneshot::Sender<(SocketReply, Vec<OwnedFd>)>);

impl SocketSource {
    /// Spawns a task on the current runtime that sends all later requests over `socket`.
    pub(crate) fn connect(&self, socket: OwnedFd) -> io::Result<()> {
        let (mut requests, mut replies) = channel::open(socket, MAX_MESSAGE_BYTES)?;
        let (sender, mut queue) = mpsc::channel::<Pending>(MAX_QUEUED);
        tokio::spawn(async move {
            while let Some((request, asker)) = queue.recv().await {
                if asker.is_closed() {
                    continue;
                }
                let Ok(()) = requests.send(&request, &[]).await else { break };
                let reply = match replies.recv().await {
                    Ok(Some(reply)) => reply,
                    // The channel is still in step, and descriptors may be free again soon.
                    Err(error @ channel::Error::LostDescriptors { .. }) => {
                        (Err(error.to_string()), Vec::new())
                    }
                    Ok(None) | Err(_) => break,
                };
                let _ = asker.send(reply);
            }
        });
        self.0.store(Some(Arc::new(sender)));
        Ok(())
    }

    /// Returns a socket of the gateway namespace, from which a sandbox can be dialled.
    pub(crate) async fn bound_to(&self, source: Ipv4Addr) -> Result<OwnedFd, String> {
        self.ask(SocketRequest::From(source)).await.map(|[socket]| socket)
    }

    /// Returns two TCP sockets that are connected to each other.
    pub(crate) async fn pair(&self) -> Result<[OwnedFd; 2], String> {
        self.ask(SocketRequest::Pair).await
    }

    async fn ask<const N: usize>(&self, request: SocketRequest) -> Result<[OwnedFd; N], String> {
        let exchange = async || {
            let (asker, reply) = oneshot::channel();
            self.0.load_full()?.send((request, asker)).await.ok()?;
            reply.await.ok()
        };
        // A supervisor that was taken over may exit without answering. Its successor is known by then.
        let twice = async {
            match exchange().await {
                None => exchange().await,
                reply => reply,
            }
        };
        let reply = timeout(DEADLINE, twice).await.ok().flatten();
        let (reply, sockets) = reply.ok_or("the supervisor does not answer")?;
        reply?;
        sockets.try_into().map_err(|_| "the supervisor sent no socket".into())
    }
}

/// Further connections wait for room. Their sandboxes' limits bound them.
const MAX_QUEUED: usize = 64;
const DEADLINE: Duration = Duration::from_secs(10);
