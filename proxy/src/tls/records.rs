//! Finds a second ClientHello among the records that a client sends after its first.

use super::server_hello::{FixedBytes, HANDSHAKE, OriginReply};
use crate::detect::hello::CLIENT_HELLO;

/// Follows the records after the first hello, and the handshake messages in them.
#[derive(Default)]
pub(super) struct RecordScanner {
    has_retried: bool,
    message: FixedBytes<4>,
    /// How much of the message's body is still to come.
    message_left: usize,
}

/// What the unchecked bytes begin with.
#[derive(Debug, PartialEq)]
pub(super) enum NextRecord {
    /// A harmless record of this size.
    Record(usize),
    /// Less than a record.
    Partial,
    /// A record that can only be a second hello.
    Hello,
    /// A third hello, or one behind another message in its record.
    Malformed,
    /// Bytes that are not a TLS record.
    NotTls,
    /// The first encrypted record. Nothing after it is in clear.
    Encrypted,
}

impl RecordScanner {
    pub(super) fn next(&mut self, bytes: &[u8], reply: OriginReply) -> NextRecord {
        let (kind, size, rest) = match *bytes {
            [kind @ 20..=23, 3, _, high, low, ref rest @ ..] => {
                (kind, usize::from(u16::from_be_bytes([high, low])), rest)
            }
            [] | [20..=23] | [20..=23, 3, ..] => return NextRecord::Partial,
            _ => return NextRecord::NotTls,
        };
        let is_answered = reply != OriginReply::Awaited;
        if is_answered && matches!(kind, CHANGE_CIPHER_SPEC | APPLICATION_DATA) {
            return NextRecord::Encrypted;
        }
        if size > MAX_RECORD_BYTES {
            return NextRecord::NotTls;
        }
        let Some(content) = rest.get(..size) else { return NextRecord::Partial };
        if kind != HANDSHAKE {
            return NextRecord::Record(5 + size);
        }
        // Before the ServerHello a client has no other message to send.
        if !is_answered || content.first().is_some_and(|&byte| self.begins_hello(byte)) {
            let is_third = std::mem::replace(&mut self.has_retried, true);
            return if is_third { NextRecord::Malformed } else { NextRecord::Hello };
        }
        if self.hides_hello(content) { NextRecord::Malformed } else { NextRecord::Record(5 + size) }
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
/// No version of TLS allows a larger encrypted record.
const MAX_RECORD_BYTES: usize = (1 << 14) + 2048;

#[cfg(test)]
mod tests {
    use super::*;

    fn record(kind: u8, content: &[u8]) -> Vec<u8> {
        let size = u16::try_from(content.len()).unwrap().to_be_bytes();
        [&[kind, 3, 3][..], &size, content].concat()
    }

    /// The first thing in `stream` that is not a harmless record.
    fn walk(mut stream: &[u8], reply: OriginReply) -> NextRecord {
        let mut scanner = RecordScanner::default();
        loop {
            match scanner.next(stream, reply) {
                NextRecord::Record(size) => stream = &stream[size..],
                next => return next,
            }
        }
    }

    #[test]
    fn nothing_that_the_client_sends_ends_the_watch_before_the_origin_answers() {
        for kind in [20, 21, 23] {
            let stream = [record(kind, &[1]), record(kind, &[]), record(22, &[1])].concat();
            assert_eq!(walk(&stream, OriginReply::Awaited), NextRecord::Hello);
            for end in 0..stream.len() {
                assert_eq!(walk(&stream[..end], OriginReply::Awaited), NextRecord::Partial);
            }
        }
        for stream in [record(24, &[1]), record(23, &[0; MAX_RECORD_BYTES + 1]), vec![22, 2]] {
            assert_eq!(walk(&stream, OriginReply::Awaited), NextRecord::NotTls);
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
                walk(&records.concat(), OriginReply::ServerHello)
            };
            assert_eq!(sent(&flight), NextRecord::Encrypted);
            let found =
                if flight.len() % size == 0 { NextRecord::Hello } else { NextRecord::Malformed };
            assert_eq!(sent(&[&flight[..], &[1, 0, 0, 0]].concat()), found);
        }
    }
}
