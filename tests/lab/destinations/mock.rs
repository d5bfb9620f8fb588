//! An HTTP receiver whose answers a test decides.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};
use std::thread;

use flate2::read::GzDecoder;
use outgate_lab::{Request, Response};
use rustls::{ServerConnection, StreamOwned};
use serde_json::Value;

use super::rig::Rig;
use crate::support::Result;

pub(super) struct Mock {
    pub(super) address: SocketAddr,
    listener: TcpListener,
    seen: Arc<Mutex<Seen>>,
}

#[derive(Clone, Default)]
pub(super) struct Seen {
    /// With their bodies unpacked.
    pub(super) requests: Vec<Request>,
    pub(super) stored: Vec<Value>,
}

impl Mock {
    /// `answer` gets each request and the store. TLS is spoken if the rig has certificates.
    pub(super) fn start(
        rig: &Rig,
        mut answer: impl FnMut(&Request, &mut Vec<Value>) -> Response + Send + 'static,
    ) -> Result<Self> {
        let tls = rig.path("ca.pem").exists().then(|| rig.tls_server()).transpose()?;
        let listener = rig.network.enter(|| TcpListener::bind("127.0.0.1:0"))??;
        let seen = Arc::<Mutex<Seen>>::default();
        let (incoming, shared) = (listener.try_clone()?, Arc::clone(&seen));
        let mut note = move |request: Request| {
            let mut seen = shared.lock().expect("no answer panicked");
            let response = answer(&request, &mut seen.stored);
            seen.requests.push(request);
            response
        };
        thread::spawn(move || {
            while let Ok((socket, _)) = incoming.accept() {
                // Failed handshakes are what some tests are about.
                let _ = match tls.clone().map(ServerConnection::new) {
                    Some(session) => session
                        .map_err(Into::into)
                        .and_then(|session| serve(StreamOwned::new(session, socket), &mut note)),
                    None => serve(socket, &mut note),
                };
            }
        });
        Ok(Self { address: listener.local_addr()?, listener, seen })
    }

    pub(super) fn seen(&self) -> Seen {
        self.seen.lock().expect("no answer panicked").clone()
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
    }
}

pub(super) fn text(request: &Request) -> &str {
    str::from_utf8(&request.body).expect("a body is UTF-8")
}

pub(super) fn reply(status: u16, body: Value) -> Response {
    Response::new(status, body.to_string())
}

fn serve(stream: impl Read + Write, mut answer: impl FnMut(Request) -> Response) -> Result<()> {
    let mut stream = BufReader::new(stream);
    let mut request = Request { head: String::new(), body: Vec::new() };
    while stream.read_line(&mut request.head)? > 2 {}
    let length = request.header("content-length").unwrap_or_default().parse()?;
    let packed = request.header("content-encoding") == Some("gzip");
    let mut body = vec![0; length];
    stream.read_exact(&mut body)?;
    if packed {
        GzDecoder::new(&*body).read_to_end(&mut request.body)?;
    } else {
        request.body = body;
    }
    stream.get_mut().write_all(&answer(request).with("Connection", "close").to_bytes())?;
    Ok(stream.get_mut().flush()?)
}
