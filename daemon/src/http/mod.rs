//! The control API and the probes, over HTTP/1.

mod authority;
mod events;
mod kubernetes;
mod probes;
mod problem;
mod sandboxes;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::DefaultBodyLimit;
use axum::http::StatusCode;
use axum::routing::{get, post, put};
use axum::{Extension, Json, Router};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tracing::warn;
use utoipa::OpenApi;

use self::problem::Rejection;
use crate::handle::Handle;

/// The uid at the other end of the socket, as the kernel tells it.
#[derive(Clone, Copy)]
struct Caller(u32);

#[derive(OpenApi)]
#[openapi(
    info(
        title = "Outgate",
        description = "The control API, on `control.sock`. A change is in force when it is acknowledged, for open connections too.",
    ),
    paths(
        sandboxes::list,
        sandboxes::show,
        sandboxes::attach,
        sandboxes::detach,
        sandboxes::set_policy,
        sandboxes::grant,
        sandboxes::revoke,
        sandboxes::quarantine,
        sandboxes::release,
        sandboxes::quarantine_all,
        sandboxes::release_all,
        sandboxes::record_command,
        sandboxes::reload,
        authority::bundle,
        authority::bundle_for,
        events::follow,
        kubernetes::offer,
        describe,
        probes::gateway,
        probes::metrics,
        probes::health,
        probes::readiness,
    )
)]
struct Description;

pub(crate) fn api(handle: Handle) -> Router {
    let routes = Router::new()
        .route("/v1/openapi.json", get(describe))
        .route("/v1/gateway", get(probes::gateway))
        .route("/v1/sandboxes", get(sandboxes::list))
        .route(
            "/v1/sandboxes/{name}",
            get(sandboxes::show).put(sandboxes::attach).delete(sandboxes::detach),
        )
        .route("/v1/sandboxes/{name}/policy", put(sandboxes::set_policy))
        .route("/v1/sandboxes/{name}/grants", post(sandboxes::grant).delete(sandboxes::revoke))
        .route(
            "/v1/sandboxes/{name}/quarantine",
            put(sandboxes::quarantine).delete(sandboxes::release),
        )
        .route("/v1/sandboxes/{name}/commands", post(sandboxes::record_command))
        .route("/v1/sandboxes/{name}/ca", get(authority::bundle_for))
        .route("/v1/quarantine", put(sandboxes::quarantine_all).delete(sandboxes::release_all))
        .route("/v1/ca", get(authority::bundle))
        .route("/v1/kubernetes/namespaces/{name}", get(kubernetes::offer))
        .route("/v1/reload", post(sandboxes::reload))
        .route("/v1/events", get(events::follow));
    with_probes(routes, handle).layer(DefaultBodyLimit::max(problem::MAX_BODY_BYTES))
}

/// This description
#[utoipa::path(get, path = "/v1/openapi.json", responses((status = 200, body = Object)))]
async fn describe() -> Json<utoipa::openapi::OpenApi> {
    Json(Description::openapi())
}

pub(crate) async fn serve_api(handle: Handle, listener: UnixListener) {
    let api = api(handle);
    loop {
        if let Some((stream, _)) = accepted(listener.accept().await).await {
            tokio::spawn(serve_caller(api.clone(), stream));
        }
    }
}

pub(crate) async fn serve_caller(api: Router, stream: UnixStream) {
    if let Ok(credentials) = stream.peer_cred() {
        serve(api.layer(Extension(Caller(credentials.uid()))), stream).await;
    }
}

/// Anyone on the network may connect here, so they cannot take the descriptors that attaching needs.
pub(crate) async fn serve_probes(handle: Handle, listener: TcpListener) {
    let (probes, places) =
        (with_probes(Router::new(), handle), Arc::new(Semaphore::new(MAX_PROBERS)));
    while let Ok(place) = Arc::clone(&places).acquire_owned().await {
        if let Some((stream, _)) = accepted(listener.accept().await).await {
            let probes = probes.clone();
            tokio::spawn(async move {
                let _ = tokio::time::timeout(PROBER_LIFETIME, serve(probes, stream)).await;
                drop(place);
            });
        }
    }
}

fn with_probes(routes: Router<Handle>, handle: Handle) -> Router {
    routes
        .route("/metrics", get(probes::metrics))
        .route("/healthz", get(probes::health))
        .route("/readyz", get(probes::readiness))
        .fallback(async || Rejection::new(StatusCode::NOT_FOUND, "there is no such route"))
        .method_not_allowed_fallback(async || {
            Rejection::new(StatusCode::METHOD_NOT_ALLOWED, "the route has no such method")
        })
        .with_state(handle)
}

pub(crate) async fn serve(
    routes: Router,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) {
    let mut server = hyper::server::conn::http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(IDLE);
    // A client that goes away or talks nonsense concerns nobody else.
    let _ = server.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes)).await;
}

pub(crate) async fn accepted<T>(connection: io::Result<T>) -> Option<T> {
    if let Err(error) = &connection {
        warn!(%error, "cannot accept an API connection");
        tokio::time::sleep(ACCEPT_BACKOFF).await;
    }
    connection.ok()
}

const MAX_PROBERS: usize = 64;
const PROBER_LIFETIME: Duration = Duration::from_secs(600);
/// Between requests, and for a request's head. Longer than the usual scrape interval.
const IDLE: Duration = Duration::from_secs(90);
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);
