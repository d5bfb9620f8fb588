//! A TCP connection from a sandbox, from [`accept`] to its end.
//!
//! [`classify`] makes a [`Plan`] for the connection, and this module carries the plan out. Where the
//! server may speak first, the plan is to relay at once, and the client's first bytes are classified
//! in the same way when they come, before the origin gets them. A connection to a [`neighbour`], or to a
//! [`published`] port, is not classified.

mod accept;
mod classify;
mod idle;
mod neighbour;
pub(crate) mod published;
mod server_first;

use std::io;
use std::rc::Rc;

use outgate_api::record::{Ending, Event};
use outgate_policy::{Decision, Protocol};
use tokio::net::TcpStream;

pub(crate) use self::accept::listen;
use self::classify::{Plan, classify};
use crate::flow::Flow;
use crate::flow::sockets::UpstreamSocket;
use crate::relay::relay;
use crate::tls::{FirstBytes, ServerHelloObserver};
use crate::upstream::{self, DialError};
use crate::{agent_api, dns, http, socket, tls};

async fn serve(flow: &Flow, client: &mut TcpStream) {
    if flow.sockets.client.prepare(&*client).is_err() {
        return;
    }
    flow.sockets.client.connected(client);
    if agent_api::ADDRESSES.contains(&flow.destination.ip()) && flow.destination.port() != dns::PORT
    {
        return Box::pin(agent_api::serve(flow, client)).await;
    }
    if let Some(found) = neighbour::find(flow) {
        return Box::pin(neighbour::serve(flow, client, found)).await;
    }
    // The set-up is boxed, so that an open connection does not carry its size.
    let set_up = Box::pin(async {
        let plan = classify(flow, client, None).await.ok()?;
        carry_out(flow, client, plan).await
    });
    let Some((origin, first_bytes)) = set_up.await else { return };

    let observer = ServerHelloObserver::default();
    let prelude = Box::pin(send_first_bytes(flow, client, &origin, first_bytes, &observer));
    let observe = |bytes: &[u8]| observer.observe(bytes);
    if let Some(plan) = relay(flow, client, &origin, prelude, observe).await {
        drop(origin);
        Box::pin(change_plan(flow, client, *plan)).await;
    }
}

/// Carries out `plan`. For a relay it only dials, and returns the origin and the bytes to send first.
async fn carry_out(
    flow: &Flow,
    client: &mut TcpStream,
    plan: Plan,
) -> Option<(Rc<UpstreamSocket>, Option<FirstBytes>)> {
    match plan {
        Plan::Relay(route, first_bytes) => match upstream::connect(flow, &route).await {
            Ok(origin) => return Some((origin, first_bytes)),
            Err(DialError::Denied(decision)) => {
                let is_tls = first_bytes.is_some_and(|it| it.is_tls());
                refuse(flow, client, &decision, if is_tls { Protocol::Tls } else { Protocol::Tcp })
                    .await;
            }
            Err(DialError::Unreachable(_)) => {}
        },
        Plan::Http(received) => Box::pin(http::serve_plain(flow, client, received)).await,
        Plan::Inspect(names, hello) => {
            if let Err(decision) = Box::pin(tls::inspect(flow, client, hello, &names)).await {
                refuse(flow, client, &decision, Protocol::Tls).await;
            }
        }
        Plan::Dns => Box::pin(dns::serve(flow, client)).await,
        Plan::Refuse(decision, protocol) => refuse(flow, client, &decision, protocol).await,
        Plan::Close => socket::close_gently(client),
        // There is no relay to keep, so the client is reset.
        Plan::KeepRelaying(_) => {}
    }
    None
}

/// Sends the client's first bytes to the origin. If they had not come when the origin was dialled,
/// they are classified first, and a plan that ends the relay is returned.
async fn send_first_bytes(
    flow: &Flow,
    client: &TcpStream,
    origin: &TcpStream,
    first_bytes: Option<FirstBytes>,
    observer: &ServerHelloObserver,
) -> io::Result<Option<Box<Plan>>> {
    let first_bytes = match first_bytes {
        Some(first_bytes) => first_bytes,
        None => match Box::pin(classify(flow, client, Some(origin))).await? {
            Plan::KeepRelaying(first_bytes) => first_bytes,
            plan => return Ok(Some(Box::new(plan))),
        },
    };
    first_bytes.send(flow, client, origin, observer).await?;
    observer.close();
    Ok(None)
}

/// Carries out the plan that has ended a relay, and records why that relay's origin was dropped.
async fn change_plan(flow: &Flow, client: &mut TcpStream, plan: Plan) {
    if let Plan::Refuse(decision, protocol) = plan {
        refuse(flow, client, &decision, protocol).await;
        flow.revoke(decision);
    } else {
        flow.finish(Ending::Closed, Some("dialled again to be inspected".into()));
        carry_out(flow, client, plan).await;
    }
}

/// Records a denial, and tells the client in `protocol`. A client of raw TCP is only reset.
async fn refuse(flow: &Flow, client: &TcpStream, decision: &Decision, protocol: Protocol) {
    flow.deny(decision);
    let reply = match protocol {
        Protocol::Tls => tls::ACCESS_DENIED.to_vec(),
        Protocol::Http => http::refusal_bytes(&flow.advise(flow.entry(Event::Connect, decision))),
        Protocol::Tcp | Protocol::Udp => return,
    };
    socket::send_and_close(client, &reply).await;
}
