//! Observes how an origin replies to a ClientHello. Until it has sent a ServerHello that is not a
//! HelloRetryRequest, it may still take its name from another hello.

use std::cell::{Cell, RefCell};

use tokio::sync::Notify;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum OriginReply {
    /// The origin has sent nothing yet, or only alerts and a HelloRetryRequest.
    #[default]
    Awaited,
    /// The origin has accepted a hello.
    ServerHello,
    /// The origin is not a TLS server.
    NotTls,
}

/// Both directions of one relay share this.
#[derive(Default)]
pub(crate) struct ServerHelloObserver {
    reader: RefCell<ReplyReader>,
    reply: Cell<OriginReply>,
    answered: Notify,
}

impl ServerHelloObserver {
    /// Takes the origin's next bytes before the client gets them. Returns whether it needs more.
    pub(crate) fn observe(&self, bytes: &[u8]) -> bool {
        if self.reply() == OriginReply::Awaited
            && let Some(reply) = bytes.iter().find_map(|&byte| self.reader.borrow_mut().take(byte))
        {
            self.reply.set(reply);
            self.answered.notify_one();
        }
        self.reply() == OriginReply::Awaited
    }

    pub(super) fn reply(&self) -> OriginReply {
        self.reply.get()
    }

    pub(super) async fn await_reply(&self) -> OriginReply {
        if self.reply() == OriginReply::Awaited {
            self.answered.notified().await;
        }
        self.reply()
    }

    /// Stops observing, once nothing depends on the reply.
    pub(crate) fn close(&self) {
        self.reply.set(OriginReply::NotTls);
    }
}

/// Reads one byte at a time, so that it does not matter how they arrive. It usually needs 43.
#[derive(Default)]
struct ReplyReader {
    record: FixedBytes<5>,
    is_handshake: bool,
    /// How much of the record is still to come.
    record_left: u16,
    /// A ServerHello's type, length, version and random.
    message: FixedBytes<38>,
    /// How much of a HelloRetryRequest is still to come.
    retry_left: u32,
}

impl ReplyReader {
    fn take(&mut self, byte: u8) -> Option<OriginReply> {
        if self.record_left == 0 {
            match *self.record.push(byte) {
                [20..=24] | [_, 3] | [_, _, _] | [_, _, _, _] => {}
                [kind, _, _, high, low] => {
                    self.is_handshake = kind == HANDSHAKE;
                    self.record_left = u16::from_be_bytes([high, low]);
                }
                _ => return Some(OriginReply::NotTls),
            }
            return None;
        }
        self.record_left -= 1;
        if self.is_handshake { self.take_handshake(byte) } else { None }
    }

    fn take_handshake(&mut self, byte: u8) -> Option<OriginReply> {
        if self.retry_left > 0 {
            self.retry_left -= 1;
            return None;
        }
        match *self.message.push(byte) {
            [kind] if kind != SERVER_HELLO => Some(OriginReply::NotTls),
            [_, a, b, c, _, _, ref random @ ..] if *random == RETRY => {
                self.retry_left = u32::from_be_bytes([0, a, b, c]).saturating_sub(2 + 32);
                None
            }
            ref head => (head.len() == 38).then_some(OriginReply::ServerHello),
        }
    }
}

/// Gathers `SIZE` bytes, and then starts again.
pub(super) struct FixedBytes<const SIZE: usize> {
    bytes: [u8; SIZE],
    filled: usize,
}

impl<const SIZE: usize> FixedBytes<SIZE> {
    /// Adds a byte, and returns the bytes gathered so far.
    pub(super) fn push(&mut self, byte: u8) -> &[u8] {
        let filled = self.filled + 1;
        if let Some(slot) = self.bytes.get_mut(self.filled) {
            *slot = byte;
        }
        self.filled = filled % SIZE;
        self.bytes.get(..filled).unwrap_or_default()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.filled == 0
    }
}

impl<const SIZE: usize> Default for FixedBytes<SIZE> {
    fn default() -> Self {
        Self { bytes: [0; SIZE], filled: 0 }
    }
}

pub(super) const HANDSHAKE: u8 = 22;
const SERVER_HELLO: u8 = 2;
/// The random that makes a ServerHello a HelloRetryRequest (RFC 8446, section 4.1.3).
const RETRY: [u8; 32] = [
    0xcf, 0x21, 0xad, 0x74, 0xe5, 0x9a, 0x61, 0x11, 0xbe, 0x1d, 0x8c, 0x02, 0x1e, 0x65, 0xb8, 0x91,
    0xc2, 0xa2, 0x11, 0x16, 0x7a, 0xbb, 0x8c, 0x5e, 0x07, 0x9e, 0x09, 0xe2, 0xc8, 0xa8, 0x33, 0x9c,
];

#[cfg(test)]
mod tests {
    use super::*;

    /// A ServerHello in records of `size` bytes.
    fn server_hello(random: [u8; 32], size: u8) -> Vec<u8> {
        let message = [&[SERVER_HELLO, 0, 0, 38, 3, 3][..], &random, &[0, 0x13, 1, 0]].concat();
        let record = |part: &[u8]| [&[22, 3, 3, 0, part.len().try_into().unwrap()], part].concat();
        message.chunks(size.into()).flat_map(record).collect()
    }

    #[test]
    fn only_a_real_server_hello_is_the_answer_however_it_is_cut() {
        let (warning, change) = (vec![21, 3, 3, 0, 2, 1, 112], vec![20, 3, 3, 0, 1, 1]);
        for size in 1..=42 {
            let (observer, retry) = (ServerHelloObserver::default(), server_hello(RETRY, size));
            let preamble = [&warning[..], &retry, &change, &retry].concat();
            assert!(preamble.chunks(size.into()).all(|segment| observer.observe(segment)));
            assert!(!observer.observe(&server_hello([7; 32], size)));
            assert_eq!(observer.reply(), OriginReply::ServerHello);
        }
    }

    #[test]
    fn another_protocol_is_known_by_its_first_wrong_byte() {
        for bytes in [&b"H"[..], &[22, 0], &[22, 3, 1, 0, 9, 1]] {
            let observer = ServerHelloObserver::default();
            assert!(!observer.observe(bytes));
            assert_eq!(observer.reply(), OriginReply::NotTls);
        }
    }
}
