//! RFC 5424 messages over TLS, TCP or UDP.
//!
//! Syslog has no acknowledgement, and a write succeeds long before anybody reads it. So each batch
//! has a connection of its own, and counts as delivered only when the receiver closes in turn: one
//! that dies with unread bytes resets the connection instead.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream, ToSocketAddrs, UdpSocket};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use outgate_api::tls::{cause, describe};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, StreamOwned};

use super::address::SinkKind;
use super::{CONNECT_TIMEOUT, Delivery, EXCHANGE_TIMEOUT, Error, Outage, Sink, SinkConfig, tls};
use crate::format::RenderedEvent;

pub(super) struct Syslog {
    host: String,
    port: u16,
    transport: SyslogTransport,
    framing: Framing,
    max_size: usize,
}

enum SyslogTransport {
    Udp,
    Tcp,
    Tls(Arc<ClientConfig>, ServerName<'static>),
}

/// How messages are told apart in a stream (RFC 6587).
#[derive(Clone, Copy)]
enum Framing {
    Newline,
    OctetCounting,
}

impl Syslog {
    pub(super) fn new(destination: &SinkConfig) -> Result<Self, Error> {
        let address = &destination.address;
        let (transport, port, largest) = if address.tls {
            let name = ServerName::try_from(address.host.clone())
                .map_err(|_| Error::Url("has a host that no certificate can name".into()))?;
            (SyslogTransport::Tls(tls::config(destination)?, name), 6514, LARGEST_FRAME)
        } else if address.kind == SinkKind::SyslogUdp {
            (SyslogTransport::Udp, 514, LARGEST_DATAGRAM)
        } else {
            (SyslogTransport::Tcp, 514, LARGEST_FRAME)
        };
        let max_size = match address.options.get("max-size").map(|size| size.parse()) {
            None => DEFAULT_MAX_SIZE,
            Some(Ok(size)) if (SMALLEST_MAX_SIZE..=largest).contains(&size) => size,
            Some(_) => {
                let range = format!("{SMALLEST_MAX_SIZE} to {largest} bytes");
                return Err(Error::Url(format!("needs a `max-size` of {range}")));
            }
        };
        let framing = match address.options.get("framing").map(String::as_str) {
            None | Some("octet-counting") => Framing::OctetCounting,
            Some("newline") => Framing::Newline,
            Some(_) => {
                return Err(Error::Url("needs a `framing` of newline or octet-counting".into()));
            }
        };
        let (host, port) = (address.host.clone(), address.port.unwrap_or(port));
        Ok(Self { host, port, transport, framing, max_size })
    }

    fn send(&self, messages: &[String]) -> io::Result<()> {
        match &self.transport {
            SyslogTransport::Udp => self.each_address(|to| send_datagrams(to, messages)),
            SyslogTransport::Tcp => {
                let mut socket = self.each_address(connect)?;
                socket.write_all(self.framing.join(messages).as_bytes())?;
                socket.shutdown(Shutdown::Write)?;
                await_end(&mut socket)?;
                await_closed(&socket)
            }
            SyslogTransport::Tls(config, name) => {
                let session = ClientConnection::new(Arc::clone(config), name.clone());
                let session = session.map_err(io::Error::other)?;
                let mut stream = StreamOwned::new(session, self.each_address(connect)?);
                stream.write_all(self.framing.join(messages).as_bytes())?;
                stream.conn.send_close_notify();
                stream.flush()?;
                let shut = stream.sock.shutdown(Shutdown::Write);
                // An alert that waits to be read says more than a failure to shut down.
                await_end(&mut stream).and(shut)?;
                await_closed(&stream.sock)
            }
        }
    }

    /// Tries the receiver's addresses until one works. The name is resolved anew each time.
    fn each_address<T>(&self, attempt: impl Fn(SocketAddr) -> io::Result<T>) -> io::Result<T> {
        let mut outcome = Err(io::Error::other("the name has no address"));
        for address in (self.host.as_str(), self.port).to_socket_addrs()? {
            outcome = outcome.or_else(|_| attempt(address));
        }
        outcome
    }
}

impl Sink for Syslog {
    fn deliver(&mut self, batch: &[RenderedEvent]) -> Result<Vec<Delivery>, Outage> {
        let mut messages: Vec<_> = batch.iter().map(message).collect();
        // A receiver would cut such a message short, or read its tail as another one.
        // rsyslog counts the newline as part of it.
        let is_stream = !matches!(self.transport, SyslogTransport::Udp);
        let ending = usize::from(is_stream && matches!(self.framing, Framing::Newline));
        let fate = |message: &String| match message.len() + ending {
            size if size <= self.max_size => Delivery::Delivered,
            size => {
                Delivery::Refused(format!("{size} bytes, over the max-size of {}", self.max_size))
            }
        };
        let fates = messages.iter().map(fate).collect();
        messages.retain(|message| message.len() + ending <= self.max_size);
        self.send(&messages).map(|()| fates).map_err(|error| match cause(&error) {
            Some(refusal) => tls::outage(refusal),
            None => Outage::transient(format!(
                "cannot send to the syslog receiver: {}",
                describe(&error)
            )),
        })
    }
}

impl Framing {
    fn join(self, messages: &[String]) -> String {
        let frame = |message: &String| match self {
            Self::Newline => format!("{message}\n"),
            Self::OctetCounting => format!("{} {message}", message.len()),
        };
        messages.iter().map(frame).collect()
    }
}

/// One line of printable ASCII, as the event's text is, so that no part of it can begin another.
fn message(event: &RenderedEvent) -> String {
    let priority = FACILITY_AUDIT * 8 + if event.denied { WARNING } else { INFORMATIONAL };
    let (host, kind) = (header_field(&event.node, 255), header_field(&event.kind, 32));
    format!("<{priority}>1 {:.6} {host} outgate - {kind} - {}", event.time, event.text)
}

fn header_field(text: &str, longest: usize) -> String {
    let text = if text.is_empty() { "-" } else { text };
    text.chars().take(longest).map(|c| if c.is_ascii_graphic() { c } else { '_' }).collect()
}

fn connect(to: SocketAddr) -> io::Result<TcpStream> {
    let socket = TcpStream::connect_timeout(&to, CONNECT_TIMEOUT)?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(EXCHANGE_TIMEOUT))?;
    socket.set_write_timeout(Some(EXCHANGE_TIMEOUT))?;
    Ok(socket)
}

fn await_end(stream: &mut impl Read) -> io::Result<()> {
    match stream.read_exact(&mut [0]) {
        Ok(()) => Err(io::Error::other("it answered, which syslog never does; is the port right?")),
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(()),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Err(ErrorKind::TimedOut.into()),
        Err(error) => Err(error),
    }
}

/// A receiver may have closed before our bytes arrived, and then its reset is still on the way.
/// A socket has a peer until that comes, or until all that we sent is acknowledged.
fn await_closed(socket: &TcpStream) -> io::Result<()> {
    let deadline = Instant::now() + CONNECT_TIMEOUT;
    while socket.peer_addr().is_ok() {
        if Instant::now() > deadline {
            return Err(ErrorKind::TimedOut.into());
        }
        thread::sleep(PAUSE);
    }
    socket.take_error()?.map_or(Ok(()), Err)
}

fn send_datagrams(to: SocketAddr, messages: &[String]) -> io::Result<()> {
    let socket = match to {
        SocketAddr::V4(_) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?,
        SocketAddr::V6(_) => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))?,
    };
    // A connected socket hears of a closed port.
    socket.connect(to)?;
    for burst in messages.chunks(BURST) {
        burst.iter().try_for_each(|message| socket.send(message.as_bytes()).map(drop))?;
        thread::sleep(PAUSE);
    }
    socket.take_error()?.map_or(Ok(()), Err)
}

const FACILITY_AUDIT: u8 = 13;
const WARNING: u8 = 4;
const INFORMATIONAL: u8 = 6;
/// What rsyslog takes unless it is configured otherwise.
const DEFAULT_MAX_SIZE: usize = 8096;
/// What every receiver must take.
const SMALLEST_MAX_SIZE: usize = 480;
const LARGEST_DATAGRAM: usize = 65_507;
/// As large as a whole batch.
const LARGEST_FRAME: usize = 1_000_000;
/// UDP has no flow control, and a backlog sent at full speed would overflow the receiver's buffer.
const BURST: usize = 16;
const PAUSE: Duration = Duration::from_millis(1);
