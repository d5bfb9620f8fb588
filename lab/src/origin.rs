//! Servers that remember who came and what they said.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use rustls::{ServerConfig, ServerConnection, StreamOwned};
use socket2::SockRef;

use crate::http::{Request, Response};
use crate::wait::Shared;

/// The record of a server. The server itself lasts as long as its lab.
#[derive(Clone)]
pub struct Origin {
    address: IpAddr,
    visits: Shared<Vec<Shared<Visit>>>,
}

/// One connection to an [`Origin`].
#[derive(Clone, Debug, Default)]
pub struct Visit {
    /// The bytes read so far, as they were on the wire, up to the first 64 KiB.
    pub received: Vec<u8>,
    /// How many bytes have been read in all.
    pub length: u64,
    /// The SNI of a finished TLS handshake.
    pub server_name: Option<String>,
    /// The HTTP requests read so far.
    pub requests: Vec<Request>,
}

impl Origin {
    pub(crate) fn new(address: IpAddr) -> Self {
        Self { address, visits: Shared::default() }
    }

    /// Where it listens.
    pub fn address(&self) -> IpAddr {
        self.address
    }

    /// Every connection so far, in order of arrival.
    pub fn visits(&self) -> Vec<Visit> {
        self.visits.lock().iter().map(|visit| visit.lock().clone()).collect()
    }

    /// Every HTTP request so far.
    pub fn requests(&self) -> Vec<Request> {
        self.visits().into_iter().flat_map(|visit| visit.requests).collect()
    }

    pub(crate) fn admit(&self, socket: Arc<TcpStream>) -> Connection {
        let wire = Wire { socket, visit: Shared::default() };
        self.visits.lock().push(wire.visit.clone());
        Connection { stream: BufReader::new(Box::new(wire.clone())), wire }
    }
}

/// An origin's end of a connection. What is read from it goes into the [`Visit`].
pub struct Connection {
    wire: Wire,
    stream: BufReader<Box<dyn Duplex>>,
}

impl Connection {
    /// The socket underneath. Reading from it bypasses the record.
    pub fn socket(&self) -> &TcpStream {
        &self.wire.socket
    }

    /// Completes a TLS handshake. Call it before reading anything.
    pub fn tls(mut self, config: Arc<ServerConfig>) -> io::Result<Self> {
        let mut session = ServerConnection::new(config).map_err(io::Error::other)?;
        session.complete_io(&mut self.wire)?;
        self.wire.visit.lock().server_name = session.server_name().map(str::to_owned);
        self.stream = BufReader::new(Box::new(StreamOwned::new(session, self.wire.clone())));
        Ok(self)
    }

    /// Reads the next HTTP request; `None` when the client has finished.
    pub fn request(&mut self) -> io::Result<Option<Request>> {
        let request = Request::read(self)?;
        self.wire.visit.lock().requests.extend(request.clone());
        Ok(request)
    }

    /// Answers HTTP requests until the client has finished.
    pub fn answer(mut self, respond: impl Fn(&Request) -> Response) -> io::Result<()> {
        while let Some(request) = self.request()? {
            self.write_all(&respond(&request).to_bytes())?;
            self.flush()?;
            if request.is_last() {
                break;
            }
        }
        Ok(())
    }

    /// Sends back what it receives, until the client has finished.
    pub fn echo(mut self) -> io::Result<()> {
        loop {
            let received = self.fill_buf()?.to_vec();
            if received.is_empty() {
                return Ok(());
            }
            self.consume(received.len());
            self.write_all(&received)?;
        }
    }

    /// Ends the connection with a reset.
    pub fn reset(self) -> io::Result<()> {
        SockRef::from(self.socket()).set_linger(Some(Duration::ZERO))
    }
}

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.read(buffer)
    }
}

impl BufRead for Connection {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.stream.fill_buf()
    }

    fn consume(&mut self, amount: usize) {
        self.stream.consume(amount);
    }
}

impl Write for Connection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.get_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.get_mut().flush()
    }
}

trait Duplex: Read + Write + Send {}

impl<T: Read + Write + Send> Duplex for T {}

/// The socket, with what is read from it copied into the visit.
#[derive(Clone)]
struct Wire {
    socket: Arc<TcpStream>,
    visit: Shared<Visit>,
}

impl Read for Wire {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = (&*self.socket).read(buffer)?;
        let visit = &mut *self.visit.lock();
        visit.received.extend_from_slice(&buffer[..length.min(BYTES_KEPT - visit.received.len())]);
        visit.length += length as u64;
        Ok(length)
    }
}

impl Write for Wire {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self.socket).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Enough for any hello or request head, while a benchmark's gigabytes cost nothing.
const BYTES_KEPT: usize = 64 << 10;
