//! Reaches an origin through the operator's HTTP proxy, with `CONNECT`.

use std::cell::Cell;
use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use hyper::StatusCode;
use outgate_api::chain::{ProxyHost, UpstreamProxy};
use outgate_policy::Reason;
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};
use tracing::warn;

use super::{DialError, is_log_due, open};
use crate::flow::Flow;
use crate::flow::sockets::UpstreamSocket;
use crate::host::{PortLease, PortPool};
use crate::route::Route;
use crate::socket;

/// Whether a connection to `address` goes through `proxy`. The host's own services never do.
pub(super) fn applies_to(proxy: &UpstreamProxy, route: &Route, address: IpAddr) -> bool {
    !matches!(route, Route::Service { .. }) && !proxy.bypass.iter().any(|it| it.contains(&address))
}

/// Where the proxy is, and a port for the first of those addresses.
pub(super) struct ProxyAddresses {
    /// A failed lookup is reported by the dial, which has a record for it.
    addresses: Result<Vec<IpAddr>, String>,
    first_port: Option<PortLease>,
}

/// Does what comes before the flow's record. It fails if the sandbox may have no further port.
pub(super) async fn prepare(flow: &Flow, proxy: &UpstreamProxy) -> Result<ProxyAddresses, Reason> {
    let addresses = match &proxy.host {
        ProxyHost::Address(address) => Ok(vec![*address]),
        ProxyHost::Name(name) => flow.shared().upstream.load_full().addresses_of(name).await,
    };
    let first = addresses.iter().flatten().next();
    let first_port = first.map(|&ip| open::lease(flow, PortPool::Tcp((ip, proxy.port).into())));
    Ok(ProxyAddresses { first_port: first_port.transpose()?, addresses })
}

/// Opens a tunnel to `checked`, or to the route's name if the operator chose that. The first byte
/// to be read from it is the origin's.
pub(super) async fn tunnel(
    flow: &Flow,
    proxy: &UpstreamProxy,
    addresses: ProxyAddresses,
    route: &Route,
    checked: SocketAddr,
) -> Result<UpstreamSocket, DialError> {
    if is_local(checked) {
        return Err(Reason::HostAddress.into());
    }
    let target = match route {
        Route::Name { name, .. } if proxy.by_name => format!("{name}:{}", checked.port()),
        // No rule has checked the name that a client sends to an allowed address.
        Route::Name { .. } | Route::Service { .. } | Route::Address { .. } => checked.to_string(),
    };
    let stream = connect_to_proxy(flow, proxy, addresses).await?;
    match send_connect(&stream, proxy, &target).await {
        Ok(status) if status.is_success() => Ok(stream),
        Ok(status) => Err(failure(&explain(proxy, status, &target))),
        Err(error) => Err(failure(&format!("did not answer in HTTP: {}", error.kind()))),
    }
}

/// Whether a local route leads `address` to the host itself, which the guard cannot know. Connecting
/// a UDP socket shows that, and sends nothing.
fn is_local(address: SocketAddr) -> bool {
    let source = UdpSocket::bind(socket::any_local(address))
        .and_then(|it| it.connect(address).and(it.local_addr()));
    match source {
        Ok(source) => source.ip() == address.ip(),
        // The worker's connect filter has refused it as one of the host's addresses.
        Err(error) => error.kind() == io::ErrorKind::PermissionDenied,
    }
}

/// Connects to the first of the proxy's addresses that answers. The guard does not judge them.
async fn connect_to_proxy(
    flow: &Flow,
    proxy: &UpstreamProxy,
    ProxyAddresses { addresses, mut first_port }: ProxyAddresses,
) -> Result<UpstreamSocket, DialError> {
    let unreachable = |cause| failure(&format!("cannot be reached: {cause}"));
    let mut cause = "its name has no address".to_owned();
    for address in addresses.map_err(unreachable)? {
        let peer = SocketAddr::new(address, proxy.port);
        let port = first_port.take().map_or_else(|| open::lease_again(flow, peer), Ok);
        match timeout(PROXY_DEADLINE, async { open::tcp(flow, peer, port?).await }).await {
            Ok(Ok(stream)) => return Ok(stream),
            Ok(Err(failed)) => cause = failed,
            Err(_) => cause = "timed out".into(),
        }
    }
    Err(unreachable(cause))
}

async fn send_connect(
    stream: &TcpStream,
    proxy: &UpstreamProxy,
    target: &str,
) -> io::Result<StatusCode> {
    let credentials = proxy.credentials.as_ref();
    let login = credentials.map(|it| format!("Proxy-Authorization: {}\r\n", it.expose()));
    let login = login.unwrap_or_default();
    let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{login}\r\n");
    socket::send(request.as_bytes(), stream).await?;
    loop {
        let status = read_head(stream).await?;
        if !status.is_informational() {
            return Ok(status);
        }
    }
}

/// Reads a response's head and not a byte more: a server that speaks first may be right behind it.
async fn read_head(stream: &TcpStream) -> io::Result<StatusCode> {
    let (mut head, mut chunk) = (Vec::new(), [0; 1024]);
    while head.len() < MAX_HEAD_BYTES {
        let (before, seen) = (head.len(), stream.peek(&mut chunk).await?);
        if seen == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        head.extend(chunk.iter().take(seen));
        let (length, status) = parse(&head).ok_or(io::ErrorKind::InvalidData)?;
        let peeked = chunk.get_mut(..length - before).unwrap_or_default();
        let read = || Ok(rustix::io::read(stream, &mut *peeked)?);
        // A read stops short of what was peeked only at an urgent byte.
        if stream.async_io(Interest::READABLE, read).await? != length - before {
            return Err(io::ErrorKind::InvalidData.into());
        }
        if let Some(status) = status {
            return Ok(status);
        }
    }
    Err(io::ErrorKind::InvalidData.into())
}

/// Returns how many of `bytes` belong to the head, and its status once it is complete.
fn parse(bytes: &[u8]) -> Option<(usize, Option<StatusCode>)> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut response = httparse::Response::new(&mut headers);
    Some(match response.parse(bytes).ok()? {
        httparse::Status::Complete(end) => (end, Some(StatusCode::from_u16(response.code?).ok()?)),
        httparse::Status::Partial => (bytes.len(), None),
    })
}

/// Explains a refusal without quoting the proxy, whose text might hold the credentials.
fn explain(proxy: &UpstreamProxy, status: StatusCode, target: &str) -> String {
    let advice = match status.as_u16() {
        407 if proxy.credentials.is_some() => "; it does not accept the credentials",
        407 => "; it wants credentials, as from --upstream-proxy-credentials",
        403 if !proxy.by_name => "; if its rules go by name, use --upstream-proxy-by name",
        500..600 => "; it could not reach the origin",
        _ => "",
    };
    format!("answered {status} for {target}{advice}")
}

/// Logs the cause, since a client that is reset learns nothing.
fn failure(cause: &str) -> DialError {
    let cause = format!("the upstream proxy {cause}");
    thread_local!(static LATEST: Cell<Option<Instant>> = const { Cell::new(None) });
    if LATEST.with(is_log_due) {
        warn!(cause, "an allowed connection failed");
    }
    DialError::Unreachable(cause)
}

/// The time for one of the proxy's addresses. It is short, so that the next is tried within the dial.
const PROXY_DEADLINE: Duration = Duration::from_secs(5);
const MAX_HEAD_BYTES: usize = 16 << 10;
const MAX_HEADERS: usize = 64;
