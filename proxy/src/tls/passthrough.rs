//! Checks what a client sends between its ClientHello and its first encrypted record. A second hello
//! there must have the same name, or the origin might serve a name that was never judged.
//!
//! The client's records alone do not show where that stretch ends: a ChangeCipherSpec and early data
//! may come before a second hello. It ends with the first such record after the origin's ServerHello.

use std::io;

use outgate_policy::{Protocol, Reason};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::records::{NextRecord, RecordScanner};
use super::server_hello::{OriginReply, ServerHelloObserver};
use crate::detect::{DetectedProtocol, HELLO_DEADLINE, RequestedHost, Sniffer};
use crate::flow::{ClientInfo, Flow};
use crate::sandbox::DataDirection;
use crate::{relay, socket};

/// The client's first bytes, which have been allowed and are still to be sent.
pub(crate) struct FirstBytes {
    bytes: Vec<u8>,
    /// The name in the hello and the offset of its end, if the bytes begin with one.
    hello: Option<(RequestedHost, usize)>,
}

impl FirstBytes {
    /// The origin has been sent the first `sent` bytes already, which are less than a hello.
    pub(crate) fn new(detected: DetectedProtocol, sniffer: Sniffer, sent: usize) -> Self {
        let hello = match detected {
            DetectedProtocol::Tls { name, .. } => {
                Some((name, sniffer.hello_end().saturating_sub(sent)))
            }
            DetectedProtocol::Http(_) | DetectedProtocol::Opaque => None,
        };
        let mut bytes = sniffer.into_bytes();
        bytes.drain(..sent.min(bytes.len()));
        Self { bytes, hello }
    }

    pub(crate) fn is_tls(&self) -> bool {
        self.hello.is_some()
    }

    /// Sends the bytes, and returns when the rest of the client's stream can be relayed unread.
    pub(crate) async fn send(
        self,
        flow: &Flow,
        client: &TcpStream,
        origin: &TcpStream,
        observer: &ServerHelloObserver,
    ) -> io::Result<()> {
        let Some((name, mut checked)) = self.hello else {
            return relay::forward(flow, DataDirection::Out, &self.bytes, origin).await;
        };
        let (mut held, mut scanner) = (Sniffer::with_bytes(self.bytes), RecordScanner::default());
        loop {
            let (passed, rest) = held.bytes().split_at_checked(checked).unwrap_or_default();
            match scanner.next(rest, observer.reply()) {
                NextRecord::Record(size) => checked += size,
                NextRecord::Partial => {
                    if checked > 0 {
                        relay::forward(flow, DataDirection::Out, passed, origin).await?;
                        (held, checked) = (Sniffer::with_bytes(rest.to_vec()), 0);
                    }
                    if held.read(client).await? == 0 {
                        if !held.bytes().is_empty() {
                            Box::pin(require_other_protocol(flow, observer)).await?;
                        }
                        break;
                    }
                    if held.had_room() {
                        socket::note_emptied(client);
                    }
                }
                NextRecord::Hello => {
                    relay::forward(flow, DataDirection::Out, passed, origin).await?;
                    held = Sniffer::with_bytes(rest.to_vec());
                    Box::pin(check_second_hello(flow, client, &mut held, &name)).await?;
                    checked = held.hello_end();
                }
                NextRecord::NotTls => {
                    relay::forward(flow, DataDirection::Out, passed, origin).await?;
                    held = Sniffer::with_bytes(rest.to_vec());
                    Box::pin(require_other_protocol(flow, observer)).await?;
                    break;
                }
                NextRecord::Malformed => return Err(refuse(flow, Reason::MalformedHello)),
                NextRecord::Encrypted => break,
            }
        }
        relay::forward(flow, DataDirection::Out, held.bytes(), origin).await
    }
}

/// Reads the hello that `held` begins with, which must name `first`.
async fn check_second_hello(
    flow: &Flow,
    client: &TcpStream,
    held: &mut Sniffer,
    first: &RequestedHost,
) -> io::Result<()> {
    let detected = match held.detect() {
        Some(detected) => Ok(detected),
        None => held.read_until_detected(&flow.sandbox, client).await,
    };
    let reason = match detected {
        Ok(DetectedProtocol::Tls { name, .. }) if name == *first => return Ok(()),
        Ok(DetectedProtocol::Tls { name: RequestedHost::Invalid(reason, None), .. })
        | Err(reason) => reason,
        Ok(DetectedProtocol::Tls { name, ech }) => {
            flow.set_client_info(ClientInfo {
                protocol: Protocol::Tls,
                host: name.for_record(),
                ech,
            });
            Reason::NameMismatch
        }
        Ok(DetectedProtocol::Http(_) | DetectedProtocol::Opaque) => Reason::MalformedHello,
    };
    Err(refuse(flow, reason))
}

/// Fails unless the origin turns out not to speak TLS. A TLS server might skip bytes that are not a
/// record, and find a hello behind them.
async fn require_other_protocol(flow: &Flow, observer: &ServerHelloObserver) -> io::Result<()> {
    match timeout(HELLO_DEADLINE, observer.await_reply()).await {
        Ok(OriginReply::NotTls) => Ok(()),
        Ok(OriginReply::Awaited | OriginReply::ServerHello) | Err(_) => {
            Err(refuse(flow, Reason::MalformedHello))
        }
    }
}

/// Records the denial, and has both sides reset.
fn refuse(flow: &Flow, reason: Reason) -> io::Error {
    flow.deny(&reason.into());
    flow.revoke(reason.into())
}
