//! The first bytes of a connection that was dialled at once, so that its server could speak first.
//! If they turn out to be a TLS hello or an HTTP request, their name is judged before they are sent.

use std::io;
use std::time::Duration;

use outgate_policy::{Decision, Reason};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::detect::{DetectedProtocol, RequestedHost, Sniffer};
use crate::flow::{ClientInfo, Flow};
use crate::route::{Destination, Route};
use crate::sandbox::DataDirection;
use crate::{decide, relay};

/// Reads until the protocol is known, and also returns how many bytes the origin was sent meanwhile.
pub(super) async fn detect(
    flow: &Flow,
    client: &TcpStream,
    origin: &TcpStream,
    sniffer: &mut Sniffer,
) -> io::Result<(Result<DetectedProtocol, Reason>, usize)> {
    let mut sent = 0;
    while !sniffer.is_hello_or_request() {
        // Bytes that only might become a request line are not held for long. They may be another
        // protocol's whole command, and no origin acts on a request before its head ends.
        if sent > 0
            || !sniffer.may_be_hello_or_request()
            || timeout(HOLD, client.peek(&mut [0])).await.is_err()
        {
            let unsent = sniffer.bytes().get(sent..).unwrap_or_default();
            relay::forward(flow, DataDirection::Out, unsent, origin).await?;
            sent = sniffer.bytes().len();
        }
        if sniffer.read(client).await? == 0 {
            return Ok((Ok(DetectedProtocol::Opaque), sent));
        }
        if let Some(detected) = sniffer.detect() {
            return Ok((Ok(detected), sent));
        }
    }
    Ok((sniffer.read_until_detected(&flow.sandbox, client).await, sent))
}

/// Judges the open connection by what the client has turned out to speak. A name must be allowed
/// on this port, and the address that is already connected must be one of its own.
pub(super) async fn check(
    flow: &Flow,
    detected: &DetectedProtocol,
    sniffer: &Sniffer,
) -> Result<(), Decision> {
    let (host, ech, spoken) = match detected {
        DetectedProtocol::Tls { name, ech } => (name, *ech, detected.protocol()),
        DetectedProtocol::Http(host) => (host, false, detected.protocol()),
        DetectedProtocol::Opaque => {
            return sniffer.apparent_protocol().map_or(Ok(()), |it| flow.check_protocol(it));
        }
    };
    if matches!(host, RequestedHost::Missing | RequestedHost::Address(_)) {
        return flow.check_protocol(spoken);
    }
    let dialled_for = flow.client_info().host;
    flow.set_client_info(ClientInfo { protocol: spoken, host: host.for_record(), ech });
    let mut route = decide::by_requested_host(flow, host, spoken)?;
    if dialled_for.as_deref() == host.as_str() {
        return flow.check_protocol(spoken);
    }
    let address = flow.remote();
    if let Route::Name { name, .. } | Route::Service { name, .. } = &route {
        let is_pinned = address == flow.destination && decide::is_pinned(flow, name);
        if !is_pinned && !decide::resolves_to(flow, name, address.ip()).await {
            route =
                decide::by_address(flow, spoken, Some(name)).map_err(|_| Reason::NameMismatch)?;
        }
    }
    // The first record named another host or none, so the connection gets a second one.
    let permit = flow.permit(Destination { route, address })?;
    Ok(flow.commit(&permit).await?)
}

/// How long the first piece of a hello or a request line waits for the next.
const HOLD: Duration = Duration::from_millis(200);
