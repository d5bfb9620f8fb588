//! Hosts whose TLS the gateway terminates.

mod bodies;
mod bypass;
mod changes;
mod handshakes;
mod http2;
mod refusals;
mod requests;
mod streams;

use std::fs;
use std::io::{self, BufReader, Write};
use std::net::TcpStream;
use std::sync::Arc;

use outgate_lab::{Command, Connection, Daemon, Namespace, Origin};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, StreamOwned};

use crate::support::live::{guarded, outgate, write_policy};
use crate::support::*;

/// Anything below `/open`, and nothing else.
const OPEN: &str = "allow: [{host: good.example.test, http: [{path: /open/**}]}]\n";

type Tls = BufReader<StreamOwned<ClientConnection, TcpStream>>;

/// A sandbox under a daemon that trusts the lab's origins. Its clients trust the daemon's CA alone.
struct Rig {
    guest: Namespace,
    _daemon: Daemon,
    lab: Lab,
}

impl Rig {
    fn new(policy: &str) -> Result<Self> {
        let lab = lab()?;
        let _daemon =
            lab.daemon(&["--upstream-ca", &lab.path("shared/ca.pem").to_string_lossy()])?;
        let guest = guarded(&lab, "box", 1, policy)?;
        fs::write(lab.path("gateway.pem"), outgate(&lab, &["ca"])?)?;
        Ok(Self { guest, _daemon, lab })
    }

    fn set_policy(&self, yaml: &str) -> Result<()> {
        let file = self.lab.path("set.yaml");
        write_policy(&self.lab, &file, yaml)?;
        outgate(&self.lab, &["policy", "set", "box", &file.to_string_lossy()]).map(drop)
    }

    /// An HTTP/1 origin for [`GOOD`], given each connection once its handshake is done.
    fn serve(
        &self,
        port: u16,
        handle: impl Fn(Connection) -> io::Result<()> + Send + Sync + 'static,
    ) -> Result<Origin> {
        let (config, address) = (self.origin_config()?, (self.lab.name(GOOD), port));
        Ok(self.lab.serve(address, move |client| handle(client.tls(config.clone())?))?)
    }

    fn origin_config(&self) -> Result<Arc<ServerConfig>> {
        Ok(self.lab.authority().server(rustls::crypto::ring::ALL_KX_GROUPS)?)
    }

    /// curl, for a path of [`GOOD`]. It prints the body, the status and the version of HTTP.
    fn curl(&self, flags: &[&str], path: &str) -> Result<Command> {
        let resolve = format!("{GOOD}:443:{}", self.guest.resolve(GOOD)?);
        let curl = self.guest.command("curl").args(["-qsS", "--noproxy", "*", "--path-as-is"]);
        let curl = curl.args(["--resolve", &resolve, "-w", "%{http_code} %{http_version}"]);
        let curl = curl.arg("--cacert").arg(self.lab.path("gateway.pem"));
        Ok(curl.args(flags).arg(format!("https://{GOOD}{path}")))
    }

    fn client_config(&self) -> Result<ClientConfig> {
        trusting(&self.lab, std::fs::read(self.lab.path("gateway.pem"))?)
    }

    /// An HTTP/1 connection to [`GOOD`].
    fn connect(&self, port: u16) -> Result<Tls> {
        self.connect_offering(port, &[])
    }

    fn connect_offering(&self, port: u16, protocols: &[&[u8]]) -> Result<Tls> {
        let mut config = self.client_config()?;
        config.alpn_protocols = protocols.iter().map(|it| it.to_vec()).collect();
        self.connect_with(port, config)
    }

    fn connect_with(&self, port: u16, config: ClientConfig) -> Result<Tls> {
        let session = ClientConnection::new(config.into(), GOOD.try_into()?)?;
        let socket = self.guest.connect((self.guest.resolve(GOOD)?, port))?;
        socket.set_read_timeout(Some(outgate_lab::PATIENCE))?;
        Ok(BufReader::new(StreamOwned::new(session, socket)))
    }
}

fn send(stream: &mut Tls, bytes: impl AsRef<[u8]>) -> Result<()> {
    stream.get_mut().write_all(bytes.as_ref())?;
    Ok(stream.get_mut().flush()?)
}

fn ask(stream: &mut Tls, request: impl AsRef<[u8]>) -> Result<Response> {
    send(stream, request)?;
    Ok(Response::read(stream)?)
}

fn targets(origin: &Origin) -> Vec<String> {
    origin.requests().iter().map(|request| request.target().to_owned()).collect()
}

/// The request that opens a WebSocket on `path`.
fn upgrade(path: &str, protocol: &str) -> String {
    let headers = format!("Host: {GOOD}\r\nConnection: Upgrade\r\nUpgrade: {protocol}\r\n");
    format!("GET {path} HTTP/1.1\r\n{headers}\r\n")
}

/// Grants any upgrade, with a first frame in the same write, and then echoes. It answers anything
/// else with the start of a stream of events, which it never ends.
fn stream_or_switch(mut client: Connection) -> io::Result<()> {
    let reply = match client.request()?.as_ref().and_then(|request| request.header("upgrade")) {
        Some(protocol) => {
            format!("HTTP/1.1 101 Go\r\nConnection: Upgrade\r\nUpgrade: {protocol}\r\n\r\nfirst\n")
        }
        None => "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n6\r\nfirst\n\r\n".into(),
    };
    client.write_all(reply.as_bytes())?;
    client.echo()
}

/// Reads lines up to and including this one.
fn read_until(stream: &mut impl io::BufRead, wanted: &str) -> Result<String> {
    let mut text = String::new();
    while !text.ends_with(wanted) {
        anyhow::ensure!(stream.read_line(&mut text)? > 0, "no {wanted:?} in {text:?}");
    }
    Ok(text)
}
