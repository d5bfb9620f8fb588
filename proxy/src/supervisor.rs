//! Asks the supervisor for what the worker cannot do: to make the sockets by which it reaches into
//! sandboxes, and to put questions.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use outgate_api::approval::{Raise, RaiseReply};
use outgate_api::channel;
use outgate_api::gateway_sockets::{MAX_MESSAGE_BYTES, SocketReply, SocketRequest};
use outgate_policy::Reason;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

/// The client of the latest supervisor.
pub(crate) struct SupervisorClient {
    sockets: RequestQueue<SocketRequest, SocketReply>,
    questions: RequestQueue<Raise, RaiseReply>,
}

/// Requests that go over one channel, one at a time.
struct RequestQueue<Q, R>(ArcSwapOption<mpsc::Sender<Pending<Q, R>>>);

/// A request, and where its reply goes.
type Pending<Q, R> = (Q, oneshot::Sender<(R, Vec<OwnedFd>)>);

impl SupervisorClient {
    pub(crate) fn new() -> Self {
        Self {
            sockets: RequestQueue(ArcSwapOption::empty()),
            questions: RequestQueue(ArcSwapOption::empty()),
        }
    }

    /// Spawns tasks on the current runtime that send all later requests over these channels.
    pub(crate) fn connect(&self, questions: OwnedFd, sockets: OwnedFd) -> io::Result<()> {
        self.questions.connect(questions)?;
        self.sockets.connect(sockets)
    }

    /// Returns a socket of the gateway namespace, from which a sandbox can be dialled.
    pub(crate) async fn socket_bound_to(&self, source: Ipv4Addr) -> Result<OwnedFd, String> {
        self.sockets(SocketRequest::From(source)).await.map(|[socket]| socket)
    }

    /// Returns two TCP sockets that are connected to each other.
    pub(crate) async fn socket_pair(&self) -> Result<[OwnedFd; 2], String> {
        self.sockets(SocketRequest::Pair).await
    }

    pub(crate) async fn raise(&self, question: Raise) -> RaiseReply {
        self.questions.ask(question).await.ok_or(Reason::Stopping)?.0
    }

    async fn sockets<const N: usize>(
        &self,
        request: SocketRequest,
    ) -> Result<[OwnedFd; N], String> {
        let none = "the supervisor sent no socket";
        let (reply, sockets) = self.sockets.ask(request).await.ok_or(none)?;
        reply?;
        sockets.try_into().map_err(|_| none.into())
    }
}

impl<Q, R> RequestQueue<Q, R>
where
    Q: Clone + Serialize + Send + Sync + 'static,
    R: DeserializeOwned + Send + 'static,
{
    fn connect(&self, socket: OwnedFd) -> io::Result<()> {
        let (mut requests, mut replies) = channel::open(socket, MAX_MESSAGE_BYTES)?;
        let (sender, mut queue) = mpsc::channel::<Pending<Q, R>>(MAX_QUEUED);
        tokio::spawn(async move {
            while let Some((request, asker)) = queue.recv().await {
                if asker.is_closed() {
                    continue;
                }
                let Ok(()) = requests.send(&request, &[]).await else { break };
                match replies.recv().await {
                    Ok(Some(reply)) => drop(asker.send(reply)),
                    // The channel is still in step, and descriptors may be free again soon.
                    Err(channel::Error::LostDescriptors { .. }) => {}
                    Ok(None) | Err(_) => break,
                }
            }
        });
        self.0.store(Some(Arc::new(sender)));
        Ok(())
    }

    async fn ask(&self, request: Q) -> Option<(R, Vec<OwnedFd>)> {
        let exchange = async || {
            let (asker, reply) = oneshot::channel();
            self.0.load_full()?.send((request.clone(), asker)).await.ok()?;
            reply.await.ok()
        };
        // A supervisor that was taken over may exit without answering. Its successor is known by then.
        let twice = async {
            match exchange().await {
                None => exchange().await,
                reply => reply,
            }
        };
        timeout(DEADLINE, twice).await.ok().flatten()
    }
}

/// Further connections wait for room. Their sandboxes' limits bound them.
const MAX_QUEUED: usize = 64;
const DEADLINE: Duration = Duration::from_secs(10);
