//! Relays a request, or a WebSocket, to a port of a sandbox. The gateway judges and records each one.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{CONNECTION, HOST, UPGRADE};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, Version};
use axum::response::Response;
use hyper::client::conn::http1;
use hyper::upgrade;
use hyper_util::rt::TokioIo;
use tokio::io::copy_bidirectional;
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::sandbox::{MAX_PREVIEWS, Sandbox, is_same};
use crate::e2b::problem::{Kind, Problem};

pub(super) const ACCESS_TOKEN: &str = "x-access-token";
pub(super) const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";

pub(super) async fn relay(
    sandbox: &Sandbox,
    port: u16,
    is_tls: bool,
    mut request: Request,
) -> Result<Response, Problem> {
    if request.method() == Method::CONNECT {
        return Err(Problem::unsupported("CONNECT", "a port is reached by HTTP or WebSocket"));
    }
    let full = || {
        Kind::Busy.because(format!("the sandbox's ports have {MAX_PREVIEWS} requests under way"))
    };
    let place = timeout(QUEUE_PATIENCE, Arc::clone(&sandbox.previews).acquire_owned()).await;
    let place = place.ok().and_then(Result::ok).ok_or_else(full)?;
    let socket = sandbox.dial(port).await?;
    rustix::io::ioctl_fionbio(&socket, true).map_err(std::io::Error::from)?;
    let stream = TokioIo::new(TcpStream::from_std(socket.into())?);

    // The SDKs know this case by its words.
    let closed = |_| {
        Kind::Unreachable.because(format!(
            "the sandbox is running, but its port is not open, or {port} does not speak HTTP"
        ))
    };
    let (mut sender, connection) = http1::handshake(stream).await.map_err(closed)?;
    let (client, (switched, tunnel)) =
        (upgrade::on(&mut request), oneshot::channel::<upgrade::OnUpgrade>());
    tokio::spawn(async move {
        let _ = connection.with_upgrades().await;
        if let Ok(server) = tunnel.await
            && let Ok((client, server)) = tokio::try_join!(client, server)
        {
            let _ = copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server)).await;
        }
        drop(place);
    });
    prepare(&mut request, sandbox, port, is_tls);
    let mut response = sender.send_request(request).await.map_err(closed)?;
    let is_switch = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    if is_switch {
        let _ = switched.send(upgrade::on(&mut response));
    }
    drop_hop_headers(response.headers_mut(), is_switch);
    // Whatever the sandbox speaks, our client's connection can be kept.
    *response.version_mut() = Version::HTTP_11;
    Ok(response.map(Body::new))
}

/// The sandbox must not learn its tokens, nor take the request for one that a proxy is to pass on.
fn prepare(request: &mut Request, sandbox: &Sandbox, port: u16, is_tls: bool) {
    *request.uri_mut() =
        request.uri().path_and_query().cloned().map_or_else(Uri::default, Uri::from);
    let (note, headers) = (sandbox.note(), request.headers_mut());
    headers.remove(TRAFFIC_TOKEN);
    if headers.get_all(ACCESS_TOKEN).iter().any(|it| is_same(it.as_bytes(), &note.access_token)) {
        headers.remove(ACCESS_TOKEN);
    }
    drop_hop_headers(headers, headers.contains_key(UPGRADE));
    let scheme = HeaderValue::from_static(if is_tls { "https" } else { "http" });
    headers.entry("x-forwarded-proto").or_insert(scheme);
    let mask = note.host_mask.as_ref().map(|mask| mask.replace("${PORT}", &port.to_string()));
    if let Some(host) =
        mask.and_then(|it| it.try_into().ok()).and_then(|it| headers.insert(HOST, it))
    {
        headers.insert("x-forwarded-host", host);
    }
}

fn drop_hop_headers(headers: &mut HeaderMap, keeps_upgrade: bool) {
    for name in ["connection", "keep-alive", "proxy-connection", "proxy-authorization", "te"] {
        headers.remove(name);
    }
    if keeps_upgrade {
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    } else {
        headers.remove(UPGRADE);
    }
}

/// A page may ask for hundreds of files at once.
const QUEUE_PATIENCE: Duration = Duration::from_secs(5);
