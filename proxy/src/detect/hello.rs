//! Reads the name from a TLS ClientHello, however it is cut into records.
//!
//! A TLS library would refuse versions, suites and extensions that it does not know but the origin
//! may. This reads only the framing, and is strict only where two readers could see two names.

/// A handshake record of any version begins with these bytes.
pub(super) const START: &[u8] = &[22, 3];

#[derive(Debug, PartialEq)]
pub(super) struct ClientHello<'a> {
    pub(super) name: Option<&'a [u8]>,
    /// The hello has an ECH extension, real or GREASE, so `name` is the outer name.
    pub(super) ech: bool,
}

#[derive(Debug, PartialEq)]
pub(super) struct Malformed;

#[derive(Default)]
pub(super) struct HelloReader {
    /// How much of the stream has been unwrapped.
    consumed: usize,
    /// The records' contents, joined.
    message: Vec<u8>,
}

impl HelloReader {
    /// Reads on in `stream`, which is all that the client has sent. Returns `None` until the hello
    /// is complete.
    pub(super) fn read(&mut self, stream: &[u8]) -> Result<Option<ClientHello<'_>>, Malformed> {
        while !self.is_whole()? {
            let rest = stream.get(self.consumed..).unwrap_or_default();
            let Some((&[kind, major, _, high, low], rest)) = rest.split_first_chunk() else {
                return Ok(None);
            };
            let size = usize::from(u16::from_be_bytes([high, low]));
            if [kind, major] != START
                || !(1..=MAX_RECORD_BYTES).contains(&size)
                || self.consumed > MAX_STREAM_BYTES
            {
                return Err(Malformed);
            }
            let Some(content) = rest.get(..size) else { return Ok(None) };
            self.message.extend_from_slice(content);
            self.consumed += 5 + size;
        }
        parse(ByteReader(&self.message)).map(Some).ok_or(Malformed)
    }

    /// Returns how many bytes of the stream the complete hello took.
    pub(super) fn end(&self) -> usize {
        self.consumed
    }

    fn is_whole(&self) -> Result<bool, Malformed> {
        let mut header = ByteReader(&self.message);
        match (header.number(1), header.number(3)) {
            (Some(CLIENT_HELLO), Some(size @ ..=MAX_HELLO_BYTES)) => Ok(header.0.len() >= size),
            (Some(CLIENT_HELLO) | None, None) => Ok(false),
            (Some(_) | None, Some(_) | None) => Err(Malformed),
        }
    }
}

fn parse(mut message: ByteReader) -> Option<ClientHello> {
    message.take(1)?;
    // Nothing may follow in the same record: it could be another hello.
    let mut body = message.last_vector(3)?;
    body.take(2 + 32)?; // version and random
    body.vector(1)?; // session id
    body.vector(2)?; // cipher suites
    body.vector(1)?; // compression methods

    let mut hello = ClientHello { name: None, ech: false };
    let mut extensions = if body.0.is_empty() { body } else { body.last_vector(2)? };
    while !extensions.0.is_empty() {
        let (kind, content) = (extensions.number(2)?, extensions.vector(2)?);
        match kind {
            SERVER_NAME if hello.name.is_some() => return None,
            SERVER_NAME => {
                let mut names = content.last_vector(2)?;
                names.number(1).filter(|&kind| kind == HOST_NAME)?;
                hello.name = Some(names.last_vector(2)?.0);
            }
            ENCRYPTED_CLIENT_HELLO => hello.ech = true,
            _ => {}
        }
    }
    Some(hello)
}

/// The unread part of a structure.
struct ByteReader<'a>(&'a [u8]);

impl<'a> ByteReader<'a> {
    fn take(&mut self, size: usize) -> Option<&'a [u8]> {
        self.0.split_off(..size)
    }

    fn number(&mut self, width: usize) -> Option<usize> {
        Some(self.take(width)?.iter().fold(0, |number, &byte| number << 8 | usize::from(byte)))
    }

    /// Takes a field that is prefixed with its length.
    fn vector(&mut self, width: usize) -> Option<Self> {
        let size = self.number(width)?;
        self.take(size).map(Self)
    }

    /// Takes such a field, and fails if anything follows it.
    fn last_vector(mut self, width: usize) -> Option<Self> {
        self.vector(width).filter(|_| self.0.is_empty())
    }
}

pub(crate) const CLIENT_HELLO: usize = 1;
const SERVER_NAME: usize = 0;
const HOST_NAME: usize = 0;
const ENCRYPTED_CLIENT_HELLO: usize = 0xfe0d;
const MAX_RECORD_BYTES: usize = 1 << 14;
/// No common TLS server takes a larger hello.
const MAX_HELLO_BYTES: usize = 1 << 16;
/// This leaves room for a hello of 20 KB in records of one byte.
const MAX_STREAM_BYTES: usize = 1 << 17;

#[cfg(test)]
mod tests;
