//! What a client sends between its ClientHello and its first encrypted record. A second hello there
//! must name what the first did, or the origin might serve a name that was never judged.
//!
//! The client's records alone do not show where that stretch ends: a ChangeCipherSpec and early data
//! may come before a second hello. It ends with the first such record after the origin's ServerHello.

use std::io;

use outgate_policy::{Protocol, Reason};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::answer::{Answer, HANDSHAKE, Header, ServerHelloObserver};
use super::hello::CLIENT_HELLO;
use super::sniff::{Greeting, Named, Sniffer};
use super::{HELLO_DEADLINE, await_greeting};
use crate::flow::{Flow, Subject};
use crate::relay;
use crate::sandbox::Way;

/// What has been read from a client whose greeting was allowed, and is still to be sent.
pub(super) struct Unsent {
    bytes: Vec<u8>,
    /// If they begin with a hello: its name, and where it ends.
    hello: Option<(Named, usize)>,
}

impl Unsent {
    /// The origin has had the first `sent` bytes, which are less than a hello.
    pub(super) fn new(greeting: Greeting, sniffer: Sniffer, sent: usize) -> Self {
        let hello = match greeting {
            Greeting::Tls { name, .. } => Some((name, sniffer.hello_end().saturating_sub(sent))),
            Greeting::Http(_) | Greeting::Opaque => None,
        };
        let mut bytes = sniffer.into_bytes();
        bytes.drain(..sent.min(bytes.len()));
        Self { bytes, hello }
    }

    /// Returns when the rest of the client's stream can be relayed unread.
    pub(super) async fn send(
        self,
        flow: &Flow,
        client: &TcpStream,
        origin: &TcpStream,
        observer: &ServerHelloObserver,
    ) -> io::Result<()> {
        let Some((name, mut vetted)) = self.hello else {
            return relay::forward(flow, Way::Out, &self.bytes, origin).await;
        };
        let (mut held, mut sequel) = (Sniffer::holding(self.bytes), RecordScanner::default());
        loop {
            let (passed, rest) = held.bytes().split_at_checked(vetted).unwrap_or_default();
            match sequel.next(rest, observer.answer()) {
                Next::Record(size) => vetted += size,
                Next::Partial => {
                    if vetted > 0 {
                        relay::forward(flow, Way::Out, passed, origin).await?;
                        (held, vetted) = (Sniffer::holding(rest.to_vec()), 0);
                    }
                    if held.read(client).await? == 0 {
                        if !held.bytes().is_empty() {
                            Box::pin(excuse(flow, observer)).await?;
                        }
                        break;
                    }
                    if held.had_room() {
                        relay::note_emptied(client);
                    }
                }
                Next::Hello => {
                    relay::forward(flow, Way::Out, passed, origin).await?;
                    held = Sniffer::holding(rest.to_vec());
                    Box::pin(compare(flow, client, &mut held, &name)).await?;
                    vetted = held.hello_end();
                }
                Next::Foreign => {
                    relay::forward(flow, Way::Out, passed, origin).await?;
                    held = Sniffer::holding(rest.to_vec());
                    Box::pin(excuse(flow, observer)).await?;
                    break;
                }
                Next::Malformed => return Err(refuse(flow, Reason::MalformedHello)),
                Next::Encrypted => break,
            }
        }
        relay::forward(flow, Way::Out, held.bytes(), origin).await
    }
}

/// Reads the hello that `held` begins with, which must name `first`.
async fn compare(
    flow: &Flow,
    client: &TcpStream,
    held: &mut Sniffer,
    first: &Named,
) -> io::Result<()> {
    let greeting = match held.greeting() {
        Some(greeting) => Ok(greeting),
        None => await_greeting(flow, client, held).await,
    };
    let reason = match greeting {
        Ok(Greeting::Tls { name, .. }) if name == *first => return Ok(()),
        Ok(Greeting::Tls { name: Named::Invalid(reason, None), .. }) | Err(reason) => reason,
        Ok(Greeting::Tls { name, ech }) => {
            flow.set_subject(Subject { protocol: Protocol::Tls, host: name.spelling(), ech });
            Reason::NameMismatch
        }
        Ok(Greeting::Http(_) | Greeting::Opaque) => Reason::MalformedHello,
    };
    Err(refuse(flow, reason))
}

/// What is not a record may go only to an origin that is no TLS server. One that is might skip it,
/// and find a hello behind.
async fn excuse(flow: &Flow, observer: &ServerHelloObserver) -> io::Result<()> {
    match timeout(HELLO_DEADLINE, observer.await_answer()).await {
        Ok(Answer::Foreign) => Ok(()),
        Ok(Answer::Awaited | Answer::ServerHello) | Err(_) => {
            Err(refuse(flow, Reason::MalformedHello))
        }
    }
}

/// Records the denial, and has both sides reset.
fn refuse(flow: &Flow, reason: Reason) -> io::Error {
    flow.deny(&reason.into());
    flow.revoke(reason.into())
}

/// Follows the records after the first hello, and the handshake messages in them.
#[derive(Default)]
pub(super) struct RecordScanner {
    has_retried: bool,
    message: Header<4>,
    /// How much of the message's body is still to come.
    message_left: usize,
}

/// What the unvetted bytes begin with.
#[derive(Debug, PartialEq)]
pub(super) enum Next {
    /// A harmless record of this size.
    Record(usize),
    /// Less than a record.
    Partial,
    /// What can only be a second hello.
    Hello,
    /// A third hello, or one behind another message in its record.
    Malformed,
    /// No TLS record.
    Foreign,
    /// The record from which on nothing is in clear.
    Encrypted,
}

impl RecordScanner {
    pub(super) fn next(&mut self, bytes: &[u8], answer: Answer) -> Next {
        let (kind, size, rest) = match *bytes {
            [kind @ 20..=23, 3, _, high, low, ref rest @ ..] => {
                (kind, usize::from(u16::from_be_bytes([high, low])), rest)
            }
            [] | [20..=23] | [20..=23, 3, ..] => return Next::Partial,
            _ => return Next::Foreign,
        };
        let is_answered = answer != Answer::Awaited;
        if is_answered && matches!(kind, CHANGE_CIPHER_SPEC | APPLICATION_DATA) {
            return Next::Encrypted;
        }
        if size > MAX_RECORD_BYTES {
            return Next::Foreign;
        }
        let Some(content) = rest.get(..size) else { return Next::Partial };
        if kind != HANDSHAKE {
            return Next::Record(5 + size);
        }
        // Before the ServerHello a client has no other message to send.
        if !is_answered || content.first().is_some_and(|&byte| self.begins_hello(byte)) {
            let is_third = std::mem::replace(&mut self.has_retried, true);
            return if is_third { Next::Malformed } else { Next::Hello };
        }
        if self.hides_hello(content) { Next::Malformed } else { Next::Record(5 + size) }
    }

    /// Steps over the messages of TLS 1.2's second flight, which may share and span records.
    fn hides_hello(&mut self, mut content: &[u8]) -> bool {
        loop {
            let skipped = self.message_left.min(content.len());
            self.message_left -= skipped;
            let Some([byte, rest @ ..]) = content.get(skipped..) else { return false };
            if self.begins_hello(*byte) {
                return true;
            }
            if let [_, size @ ..] = self.message.push(*byte)
                && size.len() == 3
            {
                self.message_left = size.iter().fold(0, |sum, &byte| sum << 8 | usize::from(byte));
            }
            content = rest;
        }
    }

    fn begins_hello(&self, byte: u8) -> bool {
        self.message_left == 0 && self.message.is_empty() && usize::from(byte) == CLIENT_HELLO
    }
}

const CHANGE_CIPHER_SPEC: u8 = 20;
const APPLICATION_DATA: u8 = 23;
/// The largest that any version allows, encrypted.
const MAX_RECORD_BYTES: usize = (1 << 14) + 2048;

#[cfg(test)]
mod tests {
    use super::*;

    fn record(kind: u8, content: &[u8]) -> Vec<u8> {
        let size = u16::try_from(content.len()).unwrap().to_be_bytes();
        [&[kind, 3, 3][..], &size, content].concat()
    }

    /// The first thing in `stream` that is not a harmless record.
    fn walk(mut stream: &[u8], answer: Answer) -> Next {
        let mut sequel = RecordScanner::default();
        loop {
            match sequel.next(stream, answer) {
                Next::Record(size) => stream = &stream[size..],
                next => return next,
            }
        }
    }

    #[test]
    fn nothing_that_the_client_sends_ends_the_watch_before_the_origin_answers() {
        for kind in [20, 21, 23] {
            let stream = [record(kind, &[1]), record(kind, &[]), record(22, &[1])].concat();
            assert_eq!(walk(&stream, Answer::Awaited), Next::Hello);
            for end in 0..stream.len() {
                assert_eq!(walk(&stream[..end], Answer::Awaited), Next::Partial);
            }
        }
        for stream in [record(24, &[1]), record(23, &[0; MAX_RECORD_BYTES + 1]), vec![22, 2]] {
            assert_eq!(walk(&stream, Answer::Awaited), Next::Foreign);
        }
    }

    #[test]
    fn a_hello_is_found_among_the_messages_of_tls_1_2_however_they_are_cut() {
        let flight = [&[11, 0, 1, 1][..], &[1; 257], &[16, 0, 0, 1, 1], &[15, 0, 0, 0]].concat();
        for size in 1..=flight.len() + 1 {
            let sent = |messages: &[u8]| {
                let mut records: Vec<_> = messages.chunks(size).map(|it| record(22, it)).collect();
                // The encrypted Finished may begin with any byte.
                records.extend([record(20, &[1]), record(22, &[1; 40])]);
                walk(&records.concat(), Answer::ServerHello)
            };
            assert_eq!(sent(&flight), Next::Encrypted);
            let found = if flight.len() % size == 0 { Next::Hello } else { Next::Malformed };
            assert_eq!(sent(&[&flight[..], &[1, 0, 0, 0]].concat()), found);
        }
    }
}
