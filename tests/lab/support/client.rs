//! Hand-made clients that speak from a sandbox's network.

use std::io::{BufReader, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::sync::Arc;

use hickory_proto::op::Message;
use hickory_proto::rr::RecordType;
use outgate_lab::Namespace;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use super::{Context, GATEWAY, Lab, Response, Result, Sandbox, assert_fails, dns};

type TlsStream = StreamOwned<ClientConnection, TcpStream>;

pub(crate) trait Client {
    fn namespace(&self) -> &Namespace;

    fn connect(&self, to: impl Into<SocketAddr>) -> Result<TcpStream> {
        let to = to.into();
        self.namespace().connect(to).with_context(|| format!("cannot connect to {to}"))
    }

    /// Sends a query to any server over UDP.
    fn ask_at(&self, server: impl Into<IpAddr>, query: &Message) -> Result<Message> {
        let socket = self.namespace().udp((server.into(), 53))?;
        socket.send(&query.to_vec()?)?;
        dns::receive(&socket)
    }

    /// Sends a query to any server over TCP.
    fn ask_over_tcp(&self, server: impl Into<IpAddr>, query: &Message) -> Result<Message> {
        let mut stream = self.connect((server.into(), 53))?;
        stream.write_all(&dns::framed(query)?)?;
        dns::read(&mut stream)
    }

    fn ask(&self, name: &str, kind: RecordType) -> Result<Message> {
        self.ask_at(GATEWAY, &dns::query(name, kind)?)
    }

    /// The name's first IPv4 address, which is then pinned.
    fn resolve(&self, name: &str) -> Result<IpAddr> {
        let reply = self.ask(name, RecordType::A)?;
        dns::addresses(&reply).first().copied().with_context(|| format!("no address in {reply}"))
    }

    /// Sends bytes, and returns all that comes back before the connection ends or is reset.
    fn offer(&self, to: impl Into<SocketAddr>, bytes: impl AsRef<[u8]>) -> Result<Vec<u8>> {
        let mut stream = match self.namespace().connect(to) {
            // The reset can overtake the return of connect(2).
            Err(error) if is_reset(&error) => return Ok(Vec::new()),
            stream => stream?,
        };
        match stream.write_all(bytes.as_ref()) {
            Err(error) if !is_reset(&error) => Err(error.into()),
            _ => read_rest(&mut stream),
        }
    }

    /// Sends a request to port 80, and reads one response.
    fn send_http(&self, to: IpAddr, request: impl AsRef<[u8]>) -> Result<Response> {
        let mut stream = self.connect((to, 80))?;
        stream.write_all(request.as_ref())?;
        Ok(Response::read(&mut BufReader::new(stream))?)
    }

    fn http(&self, host: &str, to: IpAddr) -> Result<Response> {
        self.send_http(to, get(host, "/"))
    }

    /// Fetches `/` over TLS, and returns the page and the finished session.
    fn fetch(
        &self,
        config: Arc<ClientConfig>,
        name: &str,
        to: IpAddr,
    ) -> Result<(String, TlsStream)> {
        let session = ClientConnection::new(config, name.to_owned().try_into()?)?;
        let mut stream = StreamOwned::new(session, self.connect((to, 443))?);
        stream.write_all(get(name, "/").as_bytes())?;
        Ok((Response::read(&mut BufReader::new(&mut stream))?.text(), stream))
    }

    fn https(&self, lab: &Lab, name: &str, to: IpAddr) -> Result<String> {
        Ok(self.fetch(lab.authority().client(rustls::ALL_VERSIONS)?.into(), name, to)?.0)
    }

    /// The allowed twin of a denial: the name resolves, and its site answers.
    fn assert_reaches(&self, lab: &Lab, name: &str) -> Result<()> {
        assert_eq!(self.https(lab, name, self.resolve(name)?)?, greeting(name));
        Ok(())
    }

    /// The resolver refuses the name.
    fn assert_unresolved(&self, name: &str) -> Result<()> {
        dns::assert_blocked(&self.ask(name, RecordType::A)?);
        Ok(())
    }

    /// A handshake for `name` ends with the gateway's alert.
    #[track_caller]
    fn assert_tls_denied(&self, lab: &Lab, name: &str, to: IpAddr) {
        assert_fails(self.https(lab, name, to), "AccessDenied");
    }

    /// A connection is cut without a byte in reply, though it would be echoed if it got through.
    fn assert_cut(&self, to: impl Into<SocketAddr>) -> Result<()> {
        let to = to.into();
        let reply =
            self.offer(to, "anyone there?\n").with_context(|| format!("{to} stayed open"))?;
        assert_eq!(reply, b"", "{to} answered");
        Ok(())
    }
}

impl Client for Namespace {
    fn namespace(&self) -> &Namespace {
        self
    }
}

impl Client for Sandbox {
    fn namespace(&self) -> &Namespace {
        self.network()
    }
}

pub(crate) fn get(host: &str, target: &str) -> String {
    format!("GET {target} HTTP/1.1\r\nHost: {host}\r\n\r\n")
}

/// What [`Lab::site`] serves.
pub(crate) fn greeting(name: &str) -> String {
    format!("hello from {name}\n")
}

/// Reads until the connection ends or is reset. One that stays open is an error.
pub(crate) fn read_rest(stream: &mut impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match stream.read_to_end(&mut bytes) {
        Err(error) if !is_reset(&error) => {
            Err(error).context(format!("no end after \"{}\"", bytes.escape_ascii()))
        }
        _ => Ok(bytes),
    }
}

pub(crate) fn assert_echoes(mut stream: &TcpStream, bytes: impl AsRef<[u8]>) -> Result<()> {
    let bytes = bytes.as_ref();
    stream.write_all(bytes)?;
    let mut echo = vec![0; bytes.len()];
    stream.read_exact(&mut echo).context("no echo")?;
    assert!(echo == bytes, "the echo differs");
    Ok(())
}

/// `outcome` failed because its connection was reset, which shows at a write or at a read.
#[track_caller]
pub(crate) fn assert_is_reset<T>(outcome: Result<T>) {
    let Err(error) = outcome else { panic!("the connection stayed open") };
    assert!(error.chain().filter_map(|it| it.downcast_ref()).any(is_reset), "{error:#}");
}

fn is_reset(error: &std::io::Error) -> bool {
    matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe)
}

/// A client that trusts only the CAs in `pem`.
pub(crate) fn trusting(lab: &Lab, pem: impl AsRef<[u8]>) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(pem.as_ref()) {
        roots.add(certificate?)?;
    }
    let provider = Arc::clone(lab.authority().client(rustls::ALL_VERSIONS)?.crypto_provider());
    let builder = ClientConfig::builder_with_provider(provider);
    let builder = builder.with_safe_default_protocol_versions()?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}
