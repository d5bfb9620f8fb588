//! UDP flows. Each pair of addresses is judged once, like a connection, and lasts while it is used.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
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

use crate::datagrams::{AddressPair, DatagramSocket};
use crate::decide;
use crate::flow::Flow;
use crate::route::Route;
use crate::sandbox::DataDirection;
use crate::thread::ThreadState;
use crate::upstream::{self, DialError};

pub(crate) async fn listen(thread: Rc<ThreadState>, sandboxes: DatagramSocket) {
    let sandboxes = Rc::new(sandboxes);
    let queues = Rc::new(RefCell::new(HashMap::<AddressPair, mpsc::Sender<Box<[u8]>>>::new()));
    let mut buffer = vec![0; MAX_DATAGRAM_BYTES];
    loop {
        let (ends, payload) = sandboxes.receive(&mut buffer).await;
        if !queues.borrow().contains_key(&ends) {
            let sandbox = thread.shared.sandbox(ends.source.ip());
            let flow = sandbox
                .and_then(|sandbox| Flow::admit(&thread, sandbox, ends.destination, Protocol::Udp));
            let Some(flow) = flow else {
                sandboxes.refuse(ends);
                continue;
            };
            let (queue, queued) = mpsc::channel(MAX_QUEUED);
            queues.borrow_mut().insert(ends, queue);
            let (sandboxes, queues) = (Rc::clone(&sandboxes), Rc::clone(&queues));
            spawn_local(async move {
                flow.run(pin!(serve(&flow, &sandboxes, ends, queued))).await;
                queues.borrow_mut().remove(&ends);
            });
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

async fn serve(
    flow: &Flow,
    sandboxes: &DatagramSocket,
    ends: AddressPair,
    queued: mpsc::Receiver<Box<[u8]>>,
) {
    let route = decide::by_pins_or_lookup(flow, Protocol::Udp).await;
    let host = route.as_ref().map_or_else(|(_, name)| name.as_ref(), Route::name);
    flow.set_host(host.map(Hostname::as_str));
    let origin = match route {
        Ok(route) => upstream::associate(flow, &route).await,
        Err((decision, _)) => Err(DialError::Denied(decision)),
    };
    match origin {
        Ok((origin, _port)) => match exchange(flow, sandboxes, ends, &origin, queued).await {
            Ok(()) => return flow.finish(Ending::Closed, None),
            Err(error) => flow.finish(Ending::Reset, Some(error.kind().to_string())),
        },
        Err(DialError::Denied(decision)) => flow.deny(&decision),
        Err(DialError::Unreachable(_)) => {}
    }
    sandboxes.refuse(ends);
}

/// Passes datagrams both ways until the flow falls idle.
async fn exchange(
    flow: &Flow,
    sandboxes: &DatagramSocket,
    ends: AddressPair,
    origin: &UdpSocket,
    mut queued: mpsc::Receiver<Box<[u8]>>,
) -> io::Result<()> {
    let receive = || {
        let mut payload = Vec::with_capacity(MAX_DATAGRAM_BYTES + 1);
        rustix::io::read(origin, rustix::buffer::spare_capacity(&mut payload))?;
        Ok(payload)
    };
    loop {
        let next = async {
            tokio::select! {
                Some(payload) = queued.recv() => {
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
    }
}

/// This is a jumbo frame. A sandbox cannot send more, since the datapath refuses its fragments.
const MAX_DATAGRAM_BYTES: usize = 9216;
/// This many datagrams of one flow may wait for its verdict or for bandwidth.
const MAX_QUEUED: usize = 16;
/// This is longer than the keepalive intervals of QUIC and WireGuard.
const IDLE: Duration = Duration::from_secs(60);
