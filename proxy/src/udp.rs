//! UDP flows. Each pair of addresses is judged once, like a connection, and lasts while it is used.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use outgate_api::record::Ending;
use outgate_policy::{Hostname, Protocol};
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio::time::{sleep_until, timeout};

use crate::datagrams::{AddressPair, Datagram, DatagramSocket};
use crate::flow::Flow;
use crate::initiator::Initiator;
use crate::peers::UdpFlow;
use crate::route::Route;
use crate::sandbox::DataDirection;
use crate::thread::ThreadState;
use crate::upstream::{self, DialError};
use crate::{decide, hold, lock};

/// Each flow's queue of datagrams from its sandbox.
type Queues = RefCell<HashMap<AddressPair, mpsc::Sender<Box<[u8]>>>>;

/// Dropping the future closes the queues, and each flow then moves to the next worker.
pub(crate) async fn listen(thread: Rc<ThreadState>, sandboxes: DatagramSocket) {
    let (sandboxes, queues) = (Rc::new(sandboxes), Rc::<Queues>::default());
    let is_ours = |(flow, _): &mut (UdpFlow, _)| Some(flow.listener) == sandboxes.inode();
    for (flow, origin) in lock(&thread.shared.inherited).extract_if(.., is_ours) {
        begin(&thread, &sandboxes, &queues, flow.ends, flow.initiator, Some(origin));
    }
    let mut buffer = vec![0; MAX_DATAGRAM_BYTES];
    loop {
        let Datagram { ends, mark, payload } = sandboxes.receive(&mut buffer).await;
        if !queues.borrow().contains_key(&ends) {
            let initiator = thread.initiator(ends.source.ip(), mark);
            begin(&thread, &sandboxes, &queues, ends, initiator, None);
        }
        let crowded = queues.borrow().get(&ends).is_some_and(|queue| {
            // A full queue drops the datagram, as a full link would.
            queue.try_send(payload.into()).is_ok() && queue.capacity() == 0
        });
        if crowded {
            tokio::task::yield_now().await;
        }
    }
}

/// Starts a flow and gives it a queue, or refuses it. It may have `inherited` its origin's socket.
fn begin(
    thread: &Rc<ThreadState>,
    sandboxes: &Rc<DatagramSocket>,
    queues: &Rc<Queues>,
    ends: AddressPair,
    initiator: Initiator,
    inherited: Option<OwnedFd>,
) {
    let sandbox = thread.shared.sandbox(ends.source.ip());
    let flow = sandbox.and_then(|it| {
        Flow::admit(thread, it, initiator, ends.destination, Protocol::Udp, inherited.is_some())
    });
    let Some(flow) = flow else { return sandboxes.refuse(ends) };
    let (queue, queued) = mpsc::channel(MAX_QUEUED);
    queues.borrow_mut().insert(ends, queue);
    let (sandboxes, queues) = (Rc::clone(sandboxes), Rc::downgrade(queues));
    let listening = thread.shared.retired.subscribe();
    spawn_local(async move {
        flow.run(pin!(serve(&flow, &sandboxes, ends, queued, inherited))).await;
        queues.upgrade().map(|queues| queues.borrow_mut().remove(&ends));
        drop(listening);
    });
}

async fn serve(
    flow: &Flow,
    sandboxes: &DatagramSocket,
    ends: AddressPair,
    mut queued: mpsc::Receiver<Box<[u8]>>,
    inherited: Option<OwnedFd>,
) {
    let route = decide::by_pins_or_lookup(flow, Protocol::Udp).await;
    let host = route.as_ref().map_or_else(|(_, name)| name.as_ref(), Route::name);
    flow.set_host(host.map(Hostname::as_str));
    let held = hold::by_pins(flow, None, Protocol::Udp, route.map_err(|(decision, _)| decision));
    let mut retired = flow.shared().retired.subscribe();
    let route = tokio::select! {
        biased;
        route = held => route,
        // The client's next datagram waits in the new worker.
        _ = retired.wait_for(|&is_retired| is_retired) => return,
    };
    drop(retired);
    let origin = match route {
        Ok(route) => upstream::associate(flow, &route, inherited).await,
        Err(decision) => Err(DialError::Denied(decision)),
    };
    match origin {
        Ok((origin, _port)) => match exchange(flow, sandboxes, ends, &origin, &mut queued).await {
            Ok(()) if queued.is_closed() => return hand_over(flow, sandboxes, ends, origin).await,
            Ok(()) => return flow.finish(Ending::Closed, None),
            Err(error) => flow.finish(Ending::Reset, Some(error.kind().to_string())),
        },
        Err(DialError::Denied(decision)) => flow.deny(&decision),
        Err(DialError::Unreachable(_)) => {}
    }
    sandboxes.refuse(ends);
}

/// The next worker judges and records the flow anew, and the origin sees no change.
async fn hand_over(flow: &Flow, sandboxes: &DatagramSocket, ends: AddressPair, origin: UdpSocket) {
    flow.finish(Ending::Closed, Some("it goes on in a new worker".into()));
    if let (Some(listener), Ok(origin)) = (sandboxes.inode(), origin.into_std()) {
        let initiator = flow.initiator.clone();
        flow.shared().peers.pass_on(UdpFlow { listener, ends, initiator }, origin.into()).await;
    }
}

/// Passes datagrams both ways until the flow falls idle, or its queue is closed and empty.
async fn exchange(
    flow: &Flow,
    sandboxes: &DatagramSocket,
    ends: AddressPair,
    origin: &UdpSocket,
    queued: &mut mpsc::Receiver<Box<[u8]>>,
) -> io::Result<()> {
    let receive = || {
        let mut payload = Vec::with_capacity(MAX_DATAGRAM_BYTES + 1);
        rustix::io::read(origin, rustix::buffer::spare_capacity(&mut payload))?;
        Ok(payload)
    };
    loop {
        let next = async {
            tokio::select! {
                payload = queued.recv() => {
                    let Some(payload) = payload else { return Ok(None) };
                    let resume = flow.spend(DataDirection::Out, payload.len())?;
                    origin.send(&payload).await.map(|_| resume)
                }
                payload = origin.async_io(Interest::READABLE | Interest::ERROR, receive) => {
                    let payload = payload?;
                    let resume = flow.spend(DataDirection::In, payload.len())?;
                    if payload.len() <= MAX_DATAGRAM_BYTES {
                        sandboxes.reply(ends, &payload);
                    }
                    Ok(resume)
                }
            }
        };
        let Ok(resume) = timeout(IDLE, next).await else { return Ok(()) };
        if let Some(time) = resume? {
            sleep_until(time).await;
        }
        if queued.is_closed() && queued.is_empty() {
            return Ok(());
        }
    }
}

/// This is a jumbo frame. A sandbox cannot send more, since the datapath refuses its fragments.
const MAX_DATAGRAM_BYTES: usize = 9216;
/// This many datagrams of one flow may wait for its verdict or for bandwidth.
const MAX_QUEUED: usize = 16;
/// This is longer than the keepalive intervals of QUIC and WireGuard.
const IDLE: Duration = Duration::from_secs(60);
