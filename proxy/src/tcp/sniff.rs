//! Tells from a client's first bytes what it speaks and whom it names.

use std::io;
use std::net::IpAddr;

use outgate_policy::{Hostname, Protocol, Reason, escape};
use tokio::io::Interest;
use tokio::net::TcpStream;

use super::hello::{self, HelloReader};
use crate::http;

#[derive(Debug, PartialEq)]
pub(crate) enum Greeting {
    Tls {
        name: Named,
        ech: bool,
    },
    /// The head of a request has arrived, or enough of it to be refused.
    Http(Named),
    Opaque,
}

/// The destination that a hello or a request names.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Named {
    Host(Hostname),
    Address(IpAddr),
    Nobody,
    /// With the text, escaped, if there was one.
    Invalid(Reason, Option<String>),
}

impl Named {
    /// Reads an SNI, or a Host without its port and brackets.
    pub(crate) fn parse(bytes: &[u8]) -> Self {
        if let Some(address) = str::from_utf8(bytes).ok().and_then(|text| text.parse().ok()) {
            return Self::Address(address);
        }
        Hostname::from_wire(bytes).map_or_else(|_| Self::malformed(bytes), Self::Host)
    }

    pub(crate) fn malformed(bytes: &[u8]) -> Self {
        Self::Invalid(Reason::MalformedName, Some(escape(bytes)))
    }

    /// For the `host` of a record.
    pub(crate) fn spelling(&self) -> Option<String> {
        match self {
            Self::Host(name) => Some(name.to_string()),
            Self::Invalid(_, text) => text.clone(),
            Self::Address(_) | Self::Nobody => None,
        }
    }
}

/// Holds what has been read. No byte is examined twice, however it is cut up.
#[derive(Default)]
pub(crate) struct Sniffer {
    bytes: Vec<u8>,
    hello: HelloReader,
    /// How far the search for the end of an HTTP line has come.
    scanned: usize,
    /// How many line ends come before anything else.
    blank: usize,
    /// The first line is a request's.
    is_request: bool,
}

impl Sniffer {
    /// As if it had read `bytes`.
    pub(super) fn holding(bytes: Vec<u8>) -> Self {
        Self { bytes, ..Self::default() }
    }

    pub(crate) async fn read(&mut self, client: &TcpStream) -> io::Result<usize> {
        let read = || {
            self.bytes.reserve(READ_BYTES);
            Ok(rustix::io::read(client, rustix::buffer::spare_capacity(&mut self.bytes))?)
        };
        client.async_io(Interest::READABLE, read).await
    }

    /// Whether the last read could have taken more.
    pub(crate) fn had_room(&self) -> bool {
        self.bytes.len() < self.bytes.capacity()
    }

    #[cfg(feature = "fuzz")]
    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend(bytes);
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Where the hello ends, once it is whole.
    pub(super) fn hello_end(&self) -> usize {
        self.hello.end()
    }

    pub(crate) fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }

    /// Whether the bytes so far are the start of a hello or of a request, and nothing else.
    pub(crate) fn is_committed(&self) -> bool {
        self.is_request || self.bytes.starts_with(hello::START)
    }

    /// Whether they begin as a hello or a request would: with its first byte, or a word in capitals.
    pub(crate) fn is_suggestive(&self) -> bool {
        let method = self.bytes.split(|&byte| byte == b' ').next().unwrap_or_default();
        !method.is_empty()
            && (hello::START.starts_with(method) || method.iter().all(u8::is_ascii_uppercase))
    }

    /// What opaque bytes are all the same: HTTP/2 in clear, or TLS with a record before its hello.
    pub(crate) fn resemblance(&self) -> Option<Protocol> {
        match self.bytes.as_slice() {
            [20..=23] | [20..=23, 3, ..] => Some(Protocol::Tls),
            bytes => bytes.starts_with(b"PRI * HTTP/2").then_some(Protocol::Http),
        }
    }

    /// `None` until more bytes have come.
    pub(crate) fn greeting(&mut self) -> Option<Greeting> {
        if hello::START.iter().zip(&self.bytes).all(|(expected, byte)| expected == byte) {
            return self.tls();
        }
        self.http()
    }

    fn tls(&mut self) -> Option<Greeting> {
        let malformed = Named::Invalid(Reason::MalformedHello, None);
        Some(match self.hello.read(&self.bytes) {
            Ok(None) => return None,
            Ok(Some(hello)) => Greeting::Tls {
                name: hello.name.map_or(Named::Nobody, Named::parse),
                ech: hello.ech,
            },
            Err(hello::Malformed) => Greeting::Tls { name: malformed, ech: false },
        })
    }

    fn http(&mut self) -> Option<Greeting> {
        let Self { bytes, scanned, blank, is_request, .. } = self;
        for (index, &byte) in bytes.iter().enumerate().skip(*scanned) {
            let before = bytes.get(..index).unwrap_or_default();
            let line_is_empty = || before.ends_with(b"\n") || before.ends_with(b"\n\r");
            match (byte, *is_request) {
                (b'\n', true) if line_is_empty() => {
                    return Some(Greeting::Http(http::named_by_head(bytes)));
                }
                // Servers skip empty lines before a request.
                (b'\r' | b'\n', false) if index == *blank => *blank += 1,
                (b'\n', false) if is_request_line(before) => *is_request = true,
                (b'\n' | 0..=8 | 11 | 12 | 14..=31, false) => return Some(Greeting::Opaque),
                (128.., false) if index == 0 => return Some(Greeting::Opaque),
                _ => {}
            }
        }
        *scanned = bytes.len();
        let too_long = Greeting::Http(Named::Invalid(Reason::MalformedRequest, None));
        (bytes.len() > http::MAX_HEAD_BYTES).then_some(if *is_request {
            too_long
        } else {
            Greeting::Opaque
        })
    }
}

/// Lenient, since some origin may be.
fn is_request_line(line: &[u8]) -> bool {
    let last_word = line.trim_ascii().rsplit(u8::is_ascii_whitespace).next();
    last_word
        .and_then(|word| word.get(..7))
        .is_some_and(|word| word.eq_ignore_ascii_case(b"HTTP/1."))
}

/// Holds most hellos, post-quantum ones included.
const READ_BYTES: usize = 4096;

#[cfg(test)]
mod tests {
    use super::*;

    /// Feeds a byte at a time, and says how many it took.
    fn sniff(bytes: &[u8]) -> Option<(Greeting, usize)> {
        let mut sniffer = Sniffer::default();
        bytes.iter().zip(1..).find_map(|(&byte, count)| {
            sniffer.bytes.push(byte);
            Some((sniffer.greeting()?, count))
        })
    }

    #[test]
    fn a_request_is_known_when_its_head_ends() {
        let named = || Greeting::Http(Named::Host("a.test".parse().unwrap()));
        for head in [
            "GET / HTTP/1.1\r\nHost: A.test.\r\n\r\n",
            "\r\nPOST /x HTTP/1.0\nhost: a.test:8080\n\n",
            "GET http://a.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n",
            &format!("{}GET / HTTP/1.1\r\nHost: a.test\r\n\r\n", "\r\n".repeat(100)),
        ] {
            assert_eq!(sniff(head.as_bytes()), Some((named(), head.len())), "{head:?}");
        }
    }

    #[test]
    fn other_protocols_are_known_by_their_first_line_or_control_byte() {
        for (bytes, needed) in [
            (&b"SSH-2.0-client\r\nmore"[..], 16),
            (b"GET key\r\n", 9),
            (b"\0\0\0\x08\x04\xd2\x16\x2f", 1),
            (b"\x16\x00rest", 2),
            (b"PRI * HTTP/2.0\r\n\r\n", 16),
        ] {
            assert_eq!(sniff(bytes), Some((Greeting::Opaque, needed)), "{bytes:?}");
        }
    }

    #[test]
    fn an_endless_head_is_refused() {
        let head =
            [b"GET / HTTP/1.1\r\nX: ".as_slice(), &[b'a'; 2 * http::MAX_HEAD_BYTES]].concat();
        let refused = Greeting::Http(Named::Invalid(Reason::MalformedRequest, None));
        assert_eq!(sniff(&head), Some((refused, http::MAX_HEAD_BYTES + 1)));
    }
}
