//! The process that speaks HTTP. It can open no file and no connection, and has only the broker to ask.

mod body;
mod broker;
mod control;
mod envd;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod interpreter;
mod note;
mod preview;
mod route;
mod sandbox;
mod state;
mod tool;
mod usage;

use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::body::Body;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use outgate_api::channel;
use outgate_api::http::accepted;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use self::body::Drained;
use self::broker::BrokerClient;
use self::state::Server;
use super::messages::{Done, MAX_MESSAGE_BYTES, Setup, Task};

/// Serves on this many threads, until the broker at the other end of `control` has ended.
pub fn run_server(control: OwnedFd, threads: usize) -> anyhow::Result<()> {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(threads.min(MAX_THREADS)).enable_all().build()?;
    let outcome = runtime.block_on(async {
        let (tasks, mut from_broker) = channel::open::<_, Setup>(control, MAX_MESSAGE_BYTES)?;
        let Some((setup, mut sockets)) = from_broker.recv().await? else { return Ok(()) };
        let listener =
            TcpListener::from_std(sockets.pop().context("there is no listener")?.into())?;
        let server = Server::new(setup, BrokerClient::new(tasks));
        let serve = async {
            server.adopt_sandboxes().await.map_err(|problem| anyhow::anyhow!(problem.1))?;
            tokio::join!(accept(listener, &server), follow_credentials(&server));
            Ok(())
        };
        tokio::select! { _ = from_broker.recv() => Ok(()), served = serve => served }
    });
    runtime.shutdown_background();
    outcome
}

async fn accept(listener: TcpListener, server: &Arc<Server>) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = Arc::clone(&places).acquire_owned().await {
        let Some((stream, _)) = accepted(listener.accept().await).await else { continue };
        let server = Arc::clone(server);
        tokio::spawn(async move {
            match server.acceptor() {
                None => serve_connection(stream, server).await,
                Some(acceptor) => {
                    if let Ok(Ok(stream)) = timeout(HANDSHAKE, acceptor.accept(stream)).await {
                        serve_connection(stream, server).await;
                    }
                }
            }
            drop(place);
        });
    }
}

async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    server: Arc<Server>,
) {
    let service = service_fn(|request: hyper::Request<_>| {
        let server = Arc::clone(&server);
        async move {
            Ok::<_, Infallible>(
                route::respond(&server, request.map(|body| Body::new(Drained(Some(body))))).await,
            )
        }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(IDLE).max_buf_size(MAX_BUFFER_BYTES);
    // A client that goes away or talks nonsense concerns nobody else.
    let _ = builder.serve_connection(TokioIo::new(stream), service).with_upgrades().await;
}

async fn follow_credentials(server: &Server) {
    loop {
        sleep(CREDENTIALS_INTERVAL).await;
        if let Ok((Done::Credentials(credentials), _)) = server.broker.ask(&Task::Credentials).await
        {
            server.use_credentials(credentials);
        }
    }
}

/// More wait in the listener's queue.
const MAX_CONNECTIONS: usize = 8192;
/// For each connection. It bounds a request's head too.
const MAX_BUFFER_BYTES: usize = 128 << 10;
const MAX_THREADS: usize = 8;
const HANDSHAKE: Duration = Duration::from_secs(10);
/// Between requests, and for a request's head.
const IDLE: Duration = Duration::from_secs(90);
const CREDENTIALS_INTERVAL: Duration = Duration::from_secs(1);
