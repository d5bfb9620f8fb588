//! The other workers of this gateway, which exist after a take-over.
//!
//! A sandbox may then have connections in several workers, so each tells the others what it learns.
//! Workers of different builds exchange these messages, as they do those of the supervisor.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arc_swap::ArcSwap;
use outgate_api::channel;
use outgate_api::worker::Alias;
use outgate_policy::Hostname;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use crate::datagrams::AddressPair;
use crate::initiator::Initiator;
use crate::lock;
use crate::secrets::IssuedToken;

/// The peers, with the latest last.
#[derive(Default)]
pub(crate) struct Peers(ArcSwap<Vec<mpsc::Sender<Outgoing>>>);

/// Something that a worker has learnt about a sandbox.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Fact {
    Pin(Hostname, IpAddr),
    /// The digest of a name that counts under a wildcard.
    Name(u64),
    Token(IssuedToken),
}

/// A UDP flow that goes on in another worker, with the same socket to its origin.
#[derive(Serialize, Deserialize)]
pub(crate) struct UdpFlow {
    /// The inode of the socket on which the sandbox's datagrams arrive.
    pub(crate) listener: u64,
    pub(crate) ends: AddressPair,
    pub(crate) initiator: Initiator,
}

/// What a peer has said.
pub(crate) enum PeerUpdate {
    Fact(Alias, Fact),
    UdpFlow(UdpFlow, OwnedFd),
}

#[derive(Serialize, Deserialize)]
enum Message {
    Fact(Alias, Fact),
    /// With the socket to the origin.
    UdpFlow(UdpFlow),
    /// Answered by `Synced`, once all that came before it has been taken in.
    Sync,
    Synced,
}

enum Outgoing {
    Message(Message, Option<OwnedFd>),
    Sync(oneshot::Sender<()>),
}

impl Peers {
    /// Adds a peer, whose updates go to `on_update`, and which is first told the `backlog`. It waits for
    /// nothing, since the peer may not have its end yet. Only the main thread may call this.
    pub(crate) fn connect(
        &self,
        socket: OwnedFd,
        backlog: impl FnOnce() -> Vec<(Alias, Fact)>,
        on_update: impl Fn(PeerUpdate) + Send + Sync + 'static,
    ) -> io::Result<()> {
        let (mut sender, mut receiver) = channel::open(socket, MAX_MESSAGE_BYTES)?;
        let (peer, mut queue) = mpsc::channel(MAX_QUEUED);
        let alive = self.0.load().iter().filter(|it| !it.is_closed()).cloned().collect();
        self.0.store(Arc::new([alive, vec![peer.clone()]].concat()));
        // Only now, so that what it lacks is announced.
        let backlog = backlog();
        tokio::spawn(async move {
            let syncs = Mutex::new(VecDeque::new());
            let write = async {
                for (alias, fact) in backlog {
                    let Ok(()) = sender.send(&Message::Fact(alias, fact), &[]).await else {
                        return;
                    };
                }
                while let Some(outgoing) = queue.recv().await {
                    let (message, descriptor) = match outgoing {
                        Outgoing::Message(message, descriptor) => (message, descriptor),
                        Outgoing::Sync(done) => {
                            lock(&syncs).push_back(done);
                            (Message::Sync, None)
                        }
                    };
                    let descriptors = Vec::from_iter(descriptor.iter().map(AsFd::as_fd));
                    let Ok(()) = sender.send(&message, &descriptors).await else { break };
                }
            };
            let read = async {
                while let Ok(Some((message, mut descriptors))) = receiver.recv().await {
                    match (message, descriptors.pop()) {
                        (Message::Fact(alias, fact), _) => on_update(PeerUpdate::Fact(alias, fact)),
                        (Message::UdpFlow(flow), Some(origin)) => {
                            on_update(PeerUpdate::UdpFlow(flow, origin))
                        }
                        (Message::UdpFlow(_), None) => break,
                        (Message::Sync, _) => {
                            drop(peer.try_send(Outgoing::Message(Message::Synced, None)))
                        }
                        (Message::Synced, _) => drop(lock(&syncs).pop_front()),
                    }
                }
            };
            tokio::select! { () = write => {}, () = read => {} }
        });
        Ok(())
    }

    /// Tells every peer. One that is stuck misses it, and the supervisor soon ends that one.
    pub(crate) fn announce(&self, alias: Alias, fact: impl Fn() -> Fact) {
        for peer in self.0.load().iter().filter(|peer| !peer.is_closed()) {
            let _ = peer.try_send(Outgoing::Message(Message::Fact(alias, fact()), None));
        }
    }

    /// Gives a flow to the latest peer, and waits for room to do so.
    pub(crate) async fn pass_on(&self, flow: UdpFlow, origin: OwnedFd) {
        let message = Outgoing::Message(Message::UdpFlow(flow), Some(origin));
        if let Some(latest) = self.latest() {
            let _ = latest.send(message).await;
        }
    }

    /// Waits a short while for the latest peer to take in all that it has been told.
    pub(crate) async fn sync(&self) {
        let (done, is_done) = oneshot::channel();
        if self.latest().is_some_and(|latest| latest.try_send(Outgoing::Sync(done)).is_ok()) {
            let _ = timeout(SYNC_PATIENCE, is_done).await;
        }
    }

    fn latest(&self) -> Option<mpsc::Sender<Outgoing>> {
        self.0.load().last().cloned()
    }
}

/// Two tokens of the largest size, as lists of numbers.
const MAX_MESSAGE_BYTES: usize = 256 << 10;
/// Some seconds of the busiest sandbox's pins.
const MAX_QUEUED: usize = 16 << 10;
/// A peer answers within a millisecond, unless it is stuck.
const SYNC_PATIENCE: Duration = Duration::from_millis(500);

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    #[tokio::test]
    async fn a_backlog_of_any_length_waits_for_a_peer_that_comes_later() {
        let (count, alias) = (2 * MAX_QUEUED as u64, Alias::of([10, 0, 0, 0].into()));
        let backlog = (0..count).map(|digest| (alias, Fact::Name(digest))).collect();
        let ((ours, theirs), (old, new)) =
            (UnixStream::pair().unwrap(), <(Peers, Peers)>::default());
        old.connect(ours.into(), || backlog, drop).unwrap();
        tokio::task::yield_now().await;

        let (received, mut updates) = mpsc::unbounded_channel();
        new.connect(theirs.into(), Vec::new, move |it| drop(received.send(it))).unwrap();
        for digest in 0..count {
            assert!(
                matches!(updates.recv().await, Some(PeerUpdate::Fact(_, Fact::Name(it))) if it == digest)
            );
        }
    }
}
