//! Docker's remote network driver: the socket and the protocol.

mod admission;
mod container;
mod disk;
mod dns;
mod driver;
mod engine;
mod networks;
mod resolv_conf;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::body::Bytes;
use axum::extract::State;
use axum::http::{StatusCode, Uri};
use axum::{Json, Router};
use hyper_util::service::TowerToHyperService;
use outgate_api::client::Client;
use outgate_api::http;
use outgate_common::{lock, socket};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::net::UnixListener;
use tracing::warn;

use self::driver::NetworkDriver;
use self::engine::DockerApi;
use self::networks::Networks;

/// The driver's socket, and the lock that keeps another daemon from replacing it.
pub struct Plugin {
    listener: UnixListener,
    _lock: File,
}

impl Plugin {
    /// Listens in the folder where Docker looks for plugins.
    pub fn listen(folder: &Path) -> Result<Self> {
        let (place, path) = (folder.display(), folder.join(format!("{NAME}.sock")));
        fs::create_dir_all(folder).with_context(|| format!("cannot create {place}"))?;
        let _lock = lock::try_lock_for_daemon(folder)?;
        let listener = socket::listen(&path, None);
        Ok(Self {
            listener: listener.with_context(|| format!("cannot listen on {}", path.display()))?,
            _lock,
        })
    }

    /// Answers Docker, whose own API is at `docker_socket`. It never returns.
    pub async fn serve(self, gateway: Client, docker_socket: PathBuf, state_dir: PathBuf) {
        let driver = Arc::new(NetworkDriver::new(
            gateway,
            DockerApi(docker_socket),
            Networks::new(&state_dir),
        ));
        tokio::spawn(Arc::clone(&driver).watch_for_other_networks());
        let routes = Router::new().fallback(answer).with_state(driver);
        loop {
            if let Some((stream, _)) = http::accepted(self.listener.accept().await).await {
                tokio::spawn(http::serve(TowerToHyperService::new(routes.clone()), stream));
            }
        }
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

async fn call(driver: &NetworkDriver, method: &str, body: &[u8]) -> Result<Option<Value>> {
    match method {
        "/Plugin.Activate" => return Ok(Some(json!({ "Implements": ["NetworkDriver"] }))),
        "GetCapabilities" => return Ok(Some(json!({ "Scope": "local" }))),
        "Join" => return driver.join(parse(body)?).await.map(Some),
        "CreateNetwork" => driver.create_network(parse(body)?).await?,
        "DeleteNetwork" => driver.delete_network(&parse(body)?)?,
        "CreateEndpoint" => driver.create_endpoint(parse(body)?).await,
        "Leave" => driver.leave(&parse(body)?).await?,
        "DeleteEndpoint" => driver.delete_endpoint(parse(body)?).await?,
        "EndpointOperInfo" | "DiscoverNew" | "DiscoverDelete" => {}
        // Published ports were refused at the join.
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
