//! Clients that connect and then say nothing. Browsers and pools open connections ahead of need,
//! and use them later or never; other clients wait for the server to speak first.

use std::pin::pin;
use std::time::Duration;

use outgate_api::record::{Entry, Event};
use outgate_policy::{Decision, Protocol, Reason};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::detect::{HELLO_DEADLINE, Sniffer};
use crate::flow::{ClientInfo, Flow};
use crate::route::Route;
use crate::{decide, hold};

/// How a connection began on a port where names are read.
pub(super) enum FirstRead {
    /// The sniffer has the first bytes.
    Spoke,
    /// The client sent nothing where TLS or HTTP is allowed. That has been recorded.
    Unused,
    /// The client sent nothing, and no rule allows TLS or HTTP at its destination.
    Silent,
}

pub(super) async fn await_first_bytes(
    flow: &Flow,
    client: &TcpStream,
    sniffer: &mut Sniffer,
) -> FirstRead {
    // A hello follows the handshake at once, so it is usually there by now.
    if sniffer.try_read(client).is_ok_and(|size| size > 0) {
        return FirstRead::Spoke;
    }
    let mut unused = UnusedRecord(Some(flow));
    let mut read = pin!(async { sniffer.read(client).await.is_ok_and(|size| size > 0) });
    let start = match timeout(HELLO_DEADLINE, &mut read).await {
        Ok(true) => FirstRead::Spoke,
        Ok(false) | Err(_) if !may_name_a_host(flow) => FirstRead::Silent,
        Ok(false) => FirstRead::Unused,
        Err(_) => match timeout(IDLE_DEADLINE - HELLO_DEADLINE, read).await {
            Ok(true) => FirstRead::Spoke,
            Ok(false) | Err(_) => FirstRead::Unused,
        },
    };
    unused.0.take_if(|_| !matches!(start, FirstRead::Unused));
    start
}

/// Returns the route of a [`FirstRead::Silent`] client, given the route for opaque bytes.
pub(super) fn route_for_silent_client(
    flow: &Flow,
    opaque: Result<Route, Decision>,
) -> Result<Route, Decision> {
    // On a web port the client is a browser, so the advice must not be to allow raw TCP.
    if opaque.as_ref().is_err_and(|refusal| refusal.reason == Reason::NoRule) {
        let protocol = Protocol::usual_on(flow.destination.port());
        flow.set_client_info(ClientInfo { protocol, ..flow.client_info() });
    }
    opaque
}

/// Whether a hello or a request could be allowed, or asked about, at the client's destination.
fn may_name_a_host(flow: &Flow) -> bool {
    let pinned = decide::names_of_destination(flow);
    // Audit mode lets anything pass, which says nothing about who speaks first.
    let is_web = Protocol::usual_on(flow.destination.port()) != Protocol::Tcp;
    [Protocol::Tls, Protocol::Http].into_iter().any(|spoken| {
        decide::by_pins(flow, &pinned, spoken).is_ok_and(|route| is_web || route.is_allowed())
            || (hold::asked(flow, &pinned, spoken).is_some()
                && hold::asked(flow, &pinned, Protocol::Tcp).is_none())
    })
}

/// Writes its record when dropped, so that a connection that is terminated while idle has one too.
struct UnusedRecord<'a>(Option<&'a Flow>);

impl Drop for UnusedRecord<'_> {
    fn drop(&mut self) {
        if let Some(flow) = self.0 {
            let entry =
                Entry { verdict: None, ..flow.entry(Event::Connect, &Reason::Unused.into()) };
            flow.record_denial(entry);
        }
    }
}

/// An idle connection holds a task, a descriptor and one of the sandbox's `connections`. Browsers
/// and servers give up on theirs sooner.
const IDLE_DEADLINE: Duration = Duration::from_secs(300);
