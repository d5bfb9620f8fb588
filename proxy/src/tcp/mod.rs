//! TCP from sandboxes. A connection is either dialled at once, because a `tcp` rule covers where it
//! aimed, or must first name its destination in TLS or HTTP.

mod answer;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod hello;
mod idle;
mod screen;
mod sequel;
pub(crate) mod sniff;

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use outgate_api::record::Ending;
use outgate_policy::{Decision, Hostname, Judge, Protocol, Reason};
use rustix::net::Shutdown;
use socket2::SockRef;
use tokio::io::Interest;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};
use tracing::warn;

use self::answer::ServerHelloObserver;
use self::idle::Start;
use self::screen::Screened;
use self::sequel::Unsent;
use self::sniff::{Greeting, Named, Sniffer};
use crate::dial::{self, Failure};
use crate::flow::{Flow, Subject};
use crate::relay::{self, relay};
use crate::route::{self, Route};
use crate::shard::Shard;
use crate::{dns, http, inspect, inspection};

pub(crate) async fn listen(shard: Rc<Shard>, listener: TcpListener) {
    loop {
        let (client, source) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
            Err(error) => {
                warn!(%error, "cannot accept a connection");
                sleep(ACCEPT_BACKOFF).await;
                continue;
            }
        };
        // Whatever is not admitted is dropped, which resets it.
        let (Some(sandbox), Ok(aimed)) = (shard.shared.sandbox(source.ip()), client.local_addr())
        else {
            continue;
        };
        let destination = SocketAddr::new(aimed.ip(), aimed.port());
        if let Some(flow) = Flow::admit(&shard, sandbox, destination, Protocol::Tcp) {
            spawn_local(async move { flow.run(pin!(serve(&flow, client))).await });
        }
    }
}

/// An upstream connection, ready to relay.
struct Opened {
    origin: TcpStream,
    /// What the client has sent so far; or nothing, if its greeting is still to be screened.
    judged: Option<Unsent>,
}

async fn serve(flow: &Flow, mut client: TcpStream) {
    if flow.crowded && dial::shrink(SockRef::from(&client)).is_err() {
        return;
    }
    // Boxed, so that an open connection does not carry the size of its set-up.
    let Some(Opened { origin, judged }) = Box::pin(open(flow, &mut client)).await else { return };
    let (hand_over, handed_over) = oneshot::channel();
    let observer = ServerHelloObserver::default();
    let opening = Box::pin(async {
        let screened = match judged {
            Some(unsent) => Screened::Allowed(unsent),
            None => Box::pin(screen::screen(flow, &client, &origin)).await?,
        };
        match screened {
            Screened::Allowed(unsent) => unsent.send(flow, &client, &origin, &observer).await?,
            Screened::Inspected(greeting, bytes) => {
                let _ = hand_over.send(Box::new((greeting, bytes)));
                std::future::pending::<()>().await;
            }
        }
        observer.close();
        Ok(())
    });
    let held = tokio::select! {
        biased;
        () = relay(flow, &client, &origin, opening, |bytes| observer.hear(bytes)) => return,
        Ok(held) = handed_over => held,
    };
    // Inspection starts afresh, on a connection of its own.
    drop(origin);
    flow.finish(Ending::Closed, Some("dialled again to be inspected".into()));
    let (greeting, bytes) = *held;
    Box::pin(read_requests(flow, &client, greeting, bytes)).await;
}

/// Returns nothing once the connection has been dealt with, whether refused or served.
async fn open(flow: &Flow, client: &mut TcpStream) -> Option<Opened> {
    let port = flow.destination.port();
    if port == dns::PORT {
        hasten_acks(client);
        Box::pin(dns::serve(flow, client)).await;
        return None;
    }
    let pinned = route::names_of_destination(flow);
    let bars = |judge: &Judge| Ok(pinned.iter().any(|it| inspection::bars_opaque(judge, it, port)));
    let is_restricted = flow.judge(bars).unwrap_or(false);
    let reads_names =
        is_restricted || flow.judge(|judge| Ok(judge.reads_names(port))).unwrap_or(false);
    let inferred = if reads_names && !pinned.is_empty() {
        Route::inferred(flow, &pinned, Protocol::Tcp)
    } else {
        Route::recovered(flow, Protocol::Tcp).await
    };
    let host = inferred.as_ref().map_or_else(|(_, name)| name.as_ref(), Route::name);
    flow.set_subject(Subject { host: host.map(Hostname::to_string), ..flow.subject() });
    let inferred = inferred.map_err(|(decision, _)| decision);
    if !reads_names || (!is_restricted && inferred.as_ref().is_ok_and(Route::is_allowed)) {
        hasten_acks(client);
        return Some(Opened { origin: connect(flow, inferred).await.ok()?, judged: None });
    }

    let mut sniffer = Sniffer::default();
    match idle::await_first_bytes(flow, client, &mut sniffer).await {
        Start::Spoke => {}
        Start::Unused => {
            relay::close_gently(client);
            return None;
        }
        Start::Silent => {
            let origin = connect(flow, idle::route_of_silence(flow, inferred)).await.ok()?;
            return Some(Opened { origin, judged: None });
        }
    }
    let greeting = match await_greeting(flow, client, &mut sniffer).await {
        Ok(greeting) => greeting,
        Err(reason) => {
            flow.deny(&reason.into());
            return None;
        }
    };
    if matches!(greeting, Greeting::Http(_)) || names_inspected_host(flow, &greeting) {
        Box::pin(read_requests(flow, client, greeting, sniffer.into_bytes())).await;
        return None;
    }
    let origin = match greeting {
        Greeting::Tls { ref name, ech } => {
            flow.set_subject(Subject { protocol: Protocol::Tls, host: name.spelling(), ech });
            let origin = connect(flow, route_of(flow, name, Protocol::Tls)).await;
            if matches!(origin, Err(Failure::Denied(_))) {
                part_with(client, ACCESS_DENIED).await;
            }
            origin
        }
        Greeting::Http(_) | Greeting::Opaque => connect(flow, inferred).await,
    };
    Some(Opened { origin: origin.ok()?, judged: Some(Unsent::new(greeting, sniffer, 0)) })
}

fn names_inspected_host(flow: &Flow, greeting: &Greeting) -> bool {
    matches!(greeting, Greeting::Tls { name: Named::Host(name), .. } | Greeting::Http(Named::Host(name))
        if inspection::is_inspected(flow, name))
}

/// Serves plain HTTP, or the TLS of an inspected host. `received` holds the greeting.
async fn read_requests(flow: &Flow, client: &TcpStream, greeting: Greeting, received: Vec<u8>) {
    let Greeting::Tls { name: Named::Host(name), ech } = greeting else {
        return Box::pin(http::serve(flow, client, received)).await;
    };
    flow.set_subject(Subject { protocol: Protocol::Tls, host: Some(name.to_string()), ech });
    match Route::declared(flow, Some(&name), Protocol::Tls) {
        Ok(route) => Box::pin(inspect::serve(flow, client, received, &name, &route)).await,
        Err(decision) => {
            flow.deny(&decision);
            part_with(client, ACCESS_DENIED).await;
        }
    }
}

/// The route for the name in a hello or a request.
pub(crate) fn route_of(flow: &Flow, named: &Named, spoken: Protocol) -> Result<Route, Decision> {
    match named {
        Named::Host(name) => Route::declared(flow, Some(name), spoken),
        Named::Address(address) if *address == flow.destination.ip() => {
            Route::declared(flow, None, spoken)
        }
        Named::Address(_) => Err(Reason::NameMismatch.into()),
        Named::Nobody => {
            Route::declared(flow, None, spoken).map_err(|decision| match decision.reason {
                Reason::NoRule => Reason::MissingName.into(),
                _ => decision,
            })
        }
        Named::Invalid(reason, _) => Err((*reason).into()),
    }
}

async fn connect(flow: &Flow, route: Result<Route, Decision>) -> Result<TcpStream, Failure> {
    let origin = match route {
        Ok(route) => dial::connect(flow, &route).await,
        Err(decision) => Err(Failure::Denied(decision)),
    };
    if let Err(Failure::Denied(decision)) = &origin {
        flow.deny(decision);
    }
    origin
}

/// Reads the rest of a greeting whose first bytes the sniffer has.
async fn await_greeting(
    flow: &Flow,
    client: &TcpStream,
    sniffer: &mut Sniffer,
) -> Result<Greeting, Reason> {
    let _share = flow.sandbox.unnamed.take().ok_or(Reason::ConnectionLimit)?;
    let read = async {
        loop {
            let greeting = sniffer.greeting();
            match greeting {
                Some(Greeting::Tls { .. }) if sniffer.had_room() => relay::note_emptied(client),
                Some(_) | None => hasten_acks(client),
            }
            if let Some(greeting) = greeting {
                return Ok(greeting);
            }
            if !sniffer.read(client).await.is_ok_and(|size| size > 0) {
                return Err(Reason::MissingName);
            }
        }
    };
    timeout(HELLO_DEADLINE, read).await.unwrap_or(Err(Reason::Timeout))
}

/// A new socket holds its ACKs back for a reply to carry, which suits a whole ClientHello. Any other
/// client may have more to send, and wait for one under Nagle's algorithm.
fn hasten_acks(client: &TcpStream) {
    // A failure costs that client 40 ms.
    let _ = SockRef::from(client).set_tcp_quickack(true);
}

/// Sends `last_words` and closes so that they arrive. Closing over unread bytes would reset the
/// connection, and the client might never see why it was refused.
pub(crate) async fn part_with(client: &TcpStream, last_words: &[u8]) {
    let part = async {
        relay::send(last_words, client).await?;
        rustix::net::shutdown(client, Shutdown::Write)?;
        relay::close_gently(client);
        let discard = || Ok(rustix::io::read(client, &mut [0; 16 << 10])?);
        while client.async_io(Interest::READABLE, discard).await? > 0 {}
        io::Result::Ok(())
    };
    let _ = timeout(PARTING, part).await;
}

/// A fatal TLS alert, in a record that every version accepts before the handshake.
pub(crate) const ACCESS_DENIED: &[u8] = &[21, 3, 3, 0, 2, 2, 49];
/// An unfinished greeting holds memory; real clients send the whole of one within a round trip.
const HELLO_DEADLINE: Duration = Duration::from_secs(5);
/// How long a refused client may go on sending.
const PARTING: Duration = Duration::from_secs(1);
/// When descriptors run out, the listener stays readable and would spin.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);
