//! Docker's remote network driver: the protocol.

mod admission;
mod container;
mod disk;
mod dns;
mod driver;
mod endpoints;
mod engine;
mod networks;
mod ports;
mod publisher;
mod resolv_conf;
mod routes;
mod watch;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::body::Bytes;
use axum::extract::State;
use axum::http::{StatusCode, Uri};
use axum::{Json, Router};
use hyper_util::service::TowerToHyperService;
use outgate_api::client::Client;
use outgate_api::server::Server;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::net::UnixListener;
use tracing::warn;

use self::driver::NetworkDriver;
use self::endpoints::Endpoints;
use self::engine::DockerApi;
use self::networks::Networks;
use self::publisher::Publisher;

/// Answers Docker, whose own API is at `docker_socket`. It never returns.
pub async fn serve(
    listener: UnixListener,
    server: Server,
    gateway: Client,
    docker_socket: PathBuf,
    [state_dir, runtime_dir]: [PathBuf; 2],
) {
    let (networks, endpoints) = (Networks::new(&state_dir), Endpoints::new(&runtime_dir));
    let (engine, publisher) =
        (DockerApi(docker_socket), Publisher::restore(gateway.clone(), &runtime_dir));
    tokio::spawn(watch::for_other_networks(gateway.clone(), engine.clone(), networks.clone()));
    let driver = Arc::new(NetworkDriver::new(gateway, engine, networks, endpoints, publisher));
    let routes = Router::new().fallback(answer).with_state(driver);
    loop {
        let ((stream, _), blocker) = server.accept(|| listener.accept()).await;
        tokio::spawn(server.serve(TowerToHyperService::new(routes.clone()), stream, blocker));
    }
}

async fn answer(
    State(driver): State<Arc<NetworkDriver>>,
    uri: Uri,
    body: Bytes,
) -> Result<Json<Value>, StatusCode> {
    let method = uri.path().trim_start_matches("/NetworkDriver.");
    match call(&driver, method, &body).await {
        Ok(reply) => reply.map(Json).ok_or(StatusCode::NOT_FOUND),
        Err(refusal) => {
            warn!(method, refusal = format!("{refusal:#}"), "refused a request of Docker's");
            Ok(Json(json!({ "Err": format!("{NAME}: {refusal:#}") })))
        }
    }
}

async fn call(driver: &Arc<NetworkDriver>, method: &str, body: &[u8]) -> Result<Option<Value>> {
    match method {
        "/Plugin.Activate" => return Ok(Some(json!({ "Implements": ["NetworkDriver"] }))),
        "GetCapabilities" => return Ok(Some(json!({ "Scope": "local" }))),
        "Join" => return driver.join(parse(body)?).await.map(Some),
        "CreateNetwork" => driver.create_network(parse(body)?).await?,
        "DeleteNetwork" => driver.delete_network(&parse(body)?)?,
        "CreateEndpoint" => driver.create_endpoint(&parse(body)?)?,
        "Leave" => driver.leave(&parse(body)?).await?,
        "DeleteEndpoint" => driver.delete_endpoint(parse(body)?).await?,
        "EndpointOperInfo" | "DiscoverNew" | "DiscoverDelete" => {}
        // Ports are published at the join: Docker sends these only for an endpoint with a gateway.
        "ProgramExternalConnectivity" | "RevokeExternalConnectivity" => {}
        _ => return Ok(None),
    }
    Ok(Some(json!({})))
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body).context("request")
}

/// What follows `docker network create -d`.
const NAME: &str = "outgate";
