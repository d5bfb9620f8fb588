//! The first bytes of a connection that was dialled at once. If they turn out to be a TLS hello or
//! an HTTP request, the name in them is judged before they are sent.

use std::io;
use std::time::Duration;

use outgate_api::record::Event;
use outgate_policy::{Decision, Protocol, Reason};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::sequel::Unsent;
use super::sniff::{Greeting, Named, Sniffer};
use super::{ACCESS_DENIED, route_of};
use crate::flow::{Flow, Subject};
use crate::route::{self, Destination, Route};
use crate::sandbox::Way;
use crate::{http, relay};

/// How a connection that was not refused goes on.
pub(super) enum Screened {
    Allowed(Unsent),
    /// The greeting names an inspected host. It comes with all that the client has sent.
    Inspected(Greeting, Vec<u8>),
}

pub(super) async fn screen(
    flow: &Flow,
    client: &TcpStream,
    origin: &TcpStream,
) -> io::Result<Screened> {
    let mut sniffer = Sniffer::default();
    let mut sent = 0;
    let greeting = loop {
        if sniffer.is_committed() {
            break super::await_greeting(flow, client, &mut sniffer).await;
        }
        // What merely might become a request line is not held for long: it may as well be a whole
        // command that awaits its answer, and no origin acts on a request before its head ends.
        if sent > 0
            || !sniffer.is_suggestive()
            || timeout(HOLD, client.peek(&mut [0])).await.is_err()
        {
            let unsent = sniffer.bytes().get(sent..).unwrap_or_default();
            relay::forward(flow, Way::Out, unsent, origin).await?;
            sent = sniffer.bytes().len();
        }
        if sniffer.read(client).await? == 0 {
            break Ok(Greeting::Opaque);
        }
        if let Some(greeting) = sniffer.greeting() {
            break Ok(greeting);
        }
    };

    let (protocol, decision) = match greeting {
        Ok(greeting) if super::names_inspected_host(flow, &greeting) => {
            return Ok(Screened::Inspected(greeting, sniffer.into_bytes()));
        }
        Ok(greeting) => match verdict_on(flow, &greeting, &sniffer).await {
            (_, Ok(())) => return Ok(Screened::Allowed(Unsent::new(greeting, sniffer, sent))),
            (protocol, Err(decision)) => (protocol, decision),
        },
        Err(reason) => (Protocol::Tcp, reason.into()),
    };
    flow.deny(&decision);
    let last_words = match protocol {
        Protocol::Tls => ACCESS_DENIED.to_vec(),
        Protocol::Http => http::refusal_bytes(
            &flow.sandbox.advise(flow.shared(), flow.entry(Event::Connect, &decision)),
        ),
        Protocol::Tcp | Protocol::Udp => Vec::new(),
    };
    if !last_words.is_empty() {
        super::part_with(client, &last_words).await;
    }
    Err(flow.revoke(decision))
}

/// With the protocol in which to refuse.
async fn verdict_on(
    flow: &Flow,
    greeting: &Greeting,
    sniffer: &Sniffer,
) -> (Protocol, Result<(), Decision>) {
    match greeting {
        Greeting::Opaque => {
            (Protocol::Tcp, sniffer.resemblance().map_or(Ok(()), |spoken| flow.speaks(spoken)))
        }
        Greeting::Tls { name, ech } => {
            (Protocol::Tls, judge(flow, name, Protocol::Tls, *ech).await)
        }
        Greeting::Http(name) => (Protocol::Http, judge(flow, name, Protocol::Http, false).await),
    }
}

/// The name must be allowed here, and the address that is already connected must be one of its own.
async fn judge(flow: &Flow, named: &Named, spoken: Protocol, ech: bool) -> Result<(), Decision> {
    if matches!(named, Named::Nobody | Named::Address(_)) {
        return flow.speaks(spoken);
    }
    let dialled_for = flow.subject().host;
    flow.set_subject(Subject { protocol: spoken, host: named.spelling(), ech });
    let mut route = route_of(flow, named, spoken)?;
    if dialled_for == named.spelling() {
        return flow.speaks(spoken);
    }
    let address = flow.remote();
    if let Route::Name { name, .. } | Route::Service { name, .. } = &route {
        let is_pinned = address == flow.destination && route::is_pinned(flow, name);
        if !is_pinned && !route::is_owner(flow, name, address.ip()).await {
            route =
                Route::by_address(flow, spoken, Some(name)).map_err(|_| Reason::NameMismatch)?;
        }
    }
    // The first record named no host, or another.
    let permit = flow.permit(Destination { route, address })?;
    Ok(flow.commit(&permit).await?)
}

/// How long the first piece of a hello or a request line waits for the next.
const HOLD: Duration = Duration::from_millis(200);
