//! A worker's part in a take-over. The old worker is linked to the new one, which then reads the
//! sandboxes' state files. The old one retires, and the new one starts its threads.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use outgate_api::worker::{QueryReply, Usage};
use tokio::time::timeout;

use crate::lock;
use crate::peers::{Fact, PeerUpdate};
use crate::shared::SharedState;

/// Links this worker to another, and tells it what no state file holds.
pub(crate) fn add_peer(shared: &Arc<SharedState>, socket: OwnedFd) -> io::Result<()> {
    let (listener, is_retired) = (Arc::clone(shared), *shared.retired.borrow());
    // A new worker has no tokens, and a retired one has none that its successor lacks.
    let tokens = || {
        let (sandboxes, mut all) = (shared.sandboxes.load(), Vec::new());
        for (&alias, sandbox) in sandboxes.iter().filter(|_| !is_retired) {
            all.extend(sandbox.issued.all().into_iter().map(|token| (alias, Fact::Token(token))));
        }
        all
    };
    shared.peers.connect(socket, tokens, move |update| on_update(&listener, update))
}

/// Returns once no thread reads the listeners, and the latest peer has the UDP flows.
pub(crate) async fn retire(shared: &SharedState) {
    if !shared.retired.send_replace(true) {
        shared.sandboxes.load().values().for_each(|sandbox| sandbox.retire());
        // Only what is relayed from now on is added to the new worker's metrics.
        shared.metrics.take_bytes();
        let _ = timeout(UDP_PATIENCE, shared.retired.closed()).await;
        shared.peers.sync().await;
    }
}

pub(crate) fn activity(shared: &SharedState) -> QueryReply {
    // In this order, since a listener that has not stopped may still add to the counts.
    let has_stopped = *shared.retired.borrow() && shared.retired.is_closed();
    let connections = shared.open_flows.load(Ordering::SeqCst) as u64;
    let is_done =
        has_stopped && connections == 0 && shared.open_queries.load(Ordering::SeqCst) == 0;
    let [bytes_out, bytes_in] = if has_stopped { shared.metrics.take_bytes() } else { [0; 2] };
    QueryReply::Activity { usage: Usage { connections, bytes_out, bytes_in }, is_done }
}

fn on_update(shared: &SharedState, update: PeerUpdate) {
    match update {
        PeerUpdate::Fact(alias, fact) => {
            if let Some(sandbox) = shared.sandboxes.load().get(&alias) {
                sandbox.learn(fact);
            }
        }
        // Once the threads have started, the flow's next datagram has begun a new one.
        PeerUpdate::UdpFlow(..) if !shared.retired.is_closed() => {}
        PeerUpdate::UdpFlow(flow, origin) => lock(&shared.inherited).push((flow, origin)),
    }
}

/// New connections queue meanwhile. Only a flow that waits for a lookup or for bandwidth takes so long.
const UDP_PATIENCE: Duration = Duration::from_millis(100);
