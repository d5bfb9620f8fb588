//! Detects from a client's first bytes which protocol it speaks and which host it names.

pub(crate) mod hello;
mod host;

use std::io;
use std::time::Duration;

use outgate_policy::{Protocol, Reason};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::time::timeout;

use self::hello::HelloReader;
use self::host::host_of_head;
pub(crate) use self::host::{RequestedHost, host_of_request};
use crate::message::MAX_HEAD_BYTES;
use crate::sandbox::SandboxState;
use crate::socket;

#[derive(Debug, PartialEq)]
pub(crate) enum DetectedProtocol {
    Tls {
        name: RequestedHost,
        ech: bool,
    },
    /// The head of a request has arrived, or enough of it to be refused.
    Http(RequestedHost),
    Opaque,
}

impl DetectedProtocol {
    pub(crate) fn protocol(&self) -> Protocol {
        match self {
            Self::Tls { .. } => Protocol::Tls,
            Self::Http(_) => Protocol::Http,
            Self::Opaque => Protocol::Tcp,
        }
    }
}

/// Collects a client's first bytes. It examines each byte once, however the bytes arrive.
#[derive(Default)]
pub(crate) struct Sniffer {
    bytes: Vec<u8>,
    hello: HelloReader,
    /// How far the search for the end of an HTTP line has come.
    scanned: usize,
    /// How many line ends come before anything else.
    blank: usize,
    /// The first line is an HTTP request line.
    is_request: bool,
}

impl Sniffer {
    /// Returns a sniffer that has read `bytes` already.
    pub(crate) fn with_bytes(bytes: Vec<u8>) -> Self {
        Self { bytes, ..Self::default() }
    }

    pub(crate) async fn read(&mut self, client: &TcpStream) -> io::Result<usize> {
        client.async_io(Interest::READABLE, || self.try_read(client)).await
    }

    /// Reads what has come, whether or not tokio has heard of it yet.
    pub(crate) fn try_read(&mut self, client: &TcpStream) -> io::Result<usize> {
        self.bytes.reserve(READ_BYTES);
        Ok(rustix::io::read(client, rustix::buffer::spare_capacity(&mut self.bytes))?)
    }

    /// Reads on until the protocol is known, for a client that has begun a hello or a request.
    pub(crate) async fn read_until_detected(
        &mut self,
        sandbox: &SandboxState,
        client: &TcpStream,
    ) -> Result<DetectedProtocol, Reason> {
        let _slot = sandbox.unnamed.take().ok_or(Reason::ConnectionLimit)?;
        let read = async {
            loop {
                let detected = self.detect();
                match detected {
                    Some(DetectedProtocol::Tls { .. }) if self.had_room() => {
                        socket::note_emptied(client)
                    }
                    Some(_) | None => socket::enable_quick_acks(client),
                }
                if let Some(detected) = detected {
                    return Ok(detected);
                }
                if !self.read(client).await.is_ok_and(|size| size > 0) {
                    return Err(Reason::MissingName);
                }
            }
        };
        timeout(HELLO_DEADLINE, read).await.unwrap_or(Err(Reason::Timeout))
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

    /// Returns the offset at which the hello ends, once it is complete.
    pub(crate) fn hello_end(&self) -> usize {
        self.hello.end()
    }

    pub(crate) fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }

    /// Whether the bytes so far are the start of a hello or of a request, and nothing else.
    pub(crate) fn is_hello_or_request(&self) -> bool {
        self.is_request || self.bytes.starts_with(hello::START)
    }

    /// Whether the bytes begin with a hello's first byte, or with a word in capitals.
    pub(crate) fn may_be_hello_or_request(&self) -> bool {
        let method = self.bytes.split(|&byte| byte == b' ').next().unwrap_or_default();
        !method.is_empty()
            && (hello::START.starts_with(method) || method.iter().all(u8::is_ascii_uppercase))
    }

    /// Recognises HTTP/2 in clear, and TLS with a record before its hello, among opaque bytes.
    pub(crate) fn apparent_protocol(&self) -> Option<Protocol> {
        match self.bytes.as_slice() {
            [20..=23] | [20..=23, 3, ..] => Some(Protocol::Tls),
            bytes => bytes.starts_with(b"PRI * HTTP/2").then_some(Protocol::Http),
        }
    }

    /// Returns the protocol, or `None` if more bytes are needed to tell.
    pub(crate) fn detect(&mut self) -> Option<DetectedProtocol> {
        if hello::START.iter().zip(&self.bytes).all(|(expected, byte)| expected == byte) {
            return self.tls();
        }
        self.http()
    }

    fn tls(&mut self) -> Option<DetectedProtocol> {
        let malformed = RequestedHost::Invalid(Reason::MalformedHello, None);
        Some(match self.hello.read(&self.bytes) {
            Ok(None) => return None,
            Ok(Some(hello)) => DetectedProtocol::Tls {
                name: hello.name.map_or(RequestedHost::Missing, RequestedHost::parse),
                ech: hello.ech,
            },
            Err(hello::Malformed) => DetectedProtocol::Tls { name: malformed, ech: false },
        })
    }

    fn http(&mut self) -> Option<DetectedProtocol> {
        let Self { bytes, scanned, blank, is_request, .. } = self;
        for (index, &byte) in bytes.iter().enumerate().skip(*scanned) {
            let before = bytes.get(..index).unwrap_or_default();
            let line_is_empty = || before.ends_with(b"\n") || before.ends_with(b"\n\r");
            match (byte, *is_request) {
                (b'\n', true) if line_is_empty() => {
                    return Some(DetectedProtocol::Http(host_of_head(bytes)));
                }
                // Servers skip empty lines before a request.
                (b'\r' | b'\n', false) if index == *blank => *blank += 1,
                (b'\n', false) if is_request_line(before) => *is_request = true,
                (b'\n' | 0..=8 | 11 | 12 | 14..=31, false) => {
                    return Some(DetectedProtocol::Opaque);
                }
                (128.., false) if index == 0 => return Some(DetectedProtocol::Opaque),
                _ => {}
            }
        }
        *scanned = bytes.len();
        let too_long =
            DetectedProtocol::Http(RequestedHost::Invalid(Reason::MalformedRequest, None));
        (bytes.len() > MAX_HEAD_BYTES).then_some(if *is_request {
            too_long
        } else {
            DetectedProtocol::Opaque
        })
    }
}

/// This is lenient, because some origin may be lenient too.
fn is_request_line(line: &[u8]) -> bool {
    let last_word = line.trim_ascii().rsplit(u8::is_ascii_whitespace).next();
    last_word
        .and_then(|word| word.get(..7))
        .is_some_and(|word| word.eq_ignore_ascii_case(b"HTTP/1."))
}

/// An unfinished hello or head holds memory. Real clients send all of one within a round trip.
pub(crate) const HELLO_DEADLINE: Duration = Duration::from_secs(5);
/// One read of this size holds most hellos, including post-quantum ones.
const READ_BYTES: usize = 4096;

#[cfg(test)]
mod tests {
    use super::*;

    /// Feeds a byte at a time, and says how many it took.
    fn sniff(bytes: &[u8]) -> Option<(DetectedProtocol, usize)> {
        let mut sniffer = Sniffer::default();
        bytes.iter().zip(1..).find_map(|(&byte, count)| {
            sniffer.bytes.push(byte);
            Some((sniffer.detect()?, count))
        })
    }

    #[test]
    fn a_request_is_known_when_its_head_ends() {
        let named = || DetectedProtocol::Http(RequestedHost::Name("a.test".parse().unwrap()));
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
            assert_eq!(sniff(bytes), Some((DetectedProtocol::Opaque, needed)), "{bytes:?}");
        }
    }

    #[test]
    fn an_endless_head_is_refused() {
        let head = [b"GET / HTTP/1.1\r\nX: ".as_slice(), &[b'a'; 2 * MAX_HEAD_BYTES]].concat();
        let refused =
            DetectedProtocol::Http(RequestedHost::Invalid(Reason::MalformedRequest, None));
        assert_eq!(sniff(&head), Some((refused, MAX_HEAD_BYTES + 1)));
    }
}
