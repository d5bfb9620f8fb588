//! The port on which a receiver answers. Anyone on the network may connect, so it serves one route, and
//! each connection has a limit of size and of time.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::body::to_bytes;
use axum::extract::{Request, State};
use axum::http::header::CONNECTION;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use hyper_util::service::TowerToHyperService;
use outgate_api::approval::Question;
use outgate_api::server::Server;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;
use tracing::warn;

use super::answer::{self, MAX_ANSWER_BYTES, NotTaken};
use super::metrics::Metrics;
use super::tls;
use crate::config::AnswerListener;
use crate::desired::Desired;

type Shared = (watch::Receiver<Desired>, Metrics);

pub(super) async fn serve(
    socket: std::net::TcpListener,
    AnswerListener { tls: files, .. }: AnswerListener,
    server: Server,
    in_force: watch::Receiver<Desired>,
    metrics: Metrics,
) -> io::Result<()> {
    let listener = TcpListener::from_std(socket)?;
    let router = Router::new().fallback(respond).with_state((in_force, metrics));
    let read_files = || files.as_ref().map(|(cert, key)| tls::acceptor(cert, key)).transpose();
    let (mut acceptor, mut read_at) = (read_files()?, std::time::Instant::now());
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = Arc::clone(&places).acquire_owned().await {
        let ((stream, _), blocker) = server.accept(|| listener.accept()).await;
        if read_at.elapsed() > CERTIFICATE_CACHE {
            read_at = std::time::Instant::now();
            match read_files() {
                Ok(renewed) => acceptor = renewed,
                Err(error) => warn!(%error, "the webhook's listener keeps its old certificate"),
            }
        }
        let (server, acceptor) = (server.clone(), acceptor.clone());
        let service = TowerToHyperService::new(router.clone());
        let connection = async move {
            let Some(acceptor) = acceptor else {
                return server.serve(service, stream, blocker).await;
            };
            if let Ok(stream) = acceptor.accept(stream).await {
                server.serve(service, stream, blocker).await;
            }
        };
        tokio::spawn(async move { drop((timeout(CONNECTION_LIFETIME, connection).await, place)) });
    }
    Ok(())
}

/// A connection serves one request, so that its lifetime cannot end in the middle of a later one.
async fn respond(State(shared): State<Shared>, request: Request) -> Response {
    let closing = [(CONNECTION, "close")];
    match take(shared, request).await {
        Ok(question) => (closing, Json(question)).into_response(),
        Err(NotTaken(status, problem)) => (status, closing, Json(problem)).into_response(),
    }
}

async fn take((in_force, metrics): Shared, request: Request) -> Result<Question, NotTaken> {
    let (head, body) = request.into_parts();
    if head.uri.path() != AnswerListener::PATH {
        return Err(NotTaken::new(StatusCode::NOT_FOUND, "there is no such route"));
    } else if head.method != Method::POST {
        return Err(NotTaken::new(StatusCode::METHOD_NOT_ALLOWED, "the route has no such method"));
    }
    let body = to_bytes(body, MAX_ANSWER_BYTES).await.map_err(|_| {
        let error = format!("the body is cut short, or larger than {MAX_ANSWER_BYTES} bytes");
        NotTaken::new(StatusCode::PAYLOAD_TOO_LARGE, error)
    })?;
    let config = Arc::clone(&in_force.borrow().global.config);
    answer::take(&config, &metrics, &head.headers, &body).await
}

/// More wait in the socket's queue, and cannot take the descriptors that attaching needs.
const MAX_CONNECTIONS: usize = 64;
/// An answer takes milliseconds, or a second or two if it meets a take-over.
const CONNECTION_LIFETIME: Duration = Duration::from_secs(10);
/// After this the files are read again, so that a renewed certificate needs no take-over.
const CERTIFICATE_CACHE: Duration = Duration::from_secs(10);
