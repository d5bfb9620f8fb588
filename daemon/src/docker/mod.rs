//! Docker's remote network driver: the socket and the protocol.

mod admission;
mod disk;
mod dns;
mod driver;
mod engine;
mod networks;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::State;
use axum::http::{StatusCode, Uri};
use axum::{Json, Router};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::net::UnixListener;
use tracing::warn;

use self::driver::Driver;
use crate::error::{Error, Refusal, Step};
use crate::handle::Handle;
use crate::http;

/// Where the driver and Docker meet.
#[derive(Clone, Debug)]
pub struct Docker {
    /// The folder in which Docker looks for plugins.
    pub plugin_dir: PathBuf,
    /// Docker's API.
    pub socket: PathBuf,
    /// Otherwise the daemon runs without the driver if it cannot listen.
    pub required: bool,
}

/// The driver's socket, and the lock that keeps another daemon from replacing it.
pub(crate) struct Plugin {
    listener: UnixListener,
    engine: engine::Engine,
    _lock: File,
}

impl Plugin {
    pub(crate) fn listen(docker: Docker) -> Result<Option<Self>, Error> {
        let folder = &docker.plugin_dir;
        let listen = || {
            fs::create_dir_all(folder).step(format!("create {}", folder.display()))?;
            let _lock = crate::store::lock(folder)?;
            let socket = folder.join(format!("{NAME}.sock"));
            let step = format!("listen on {}", socket.display());
            let listener = crate::serve::bind(&socket, None).step(step)?;
            Ok(Self { listener, engine: engine::Engine(docker.socket.clone()), _lock })
        };
        match listen() {
            Err(error) if !docker.required => {
                warn!(error = crate::error::chain(&error), "running without the Docker driver");
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    pub(crate) fn serve(self, handle: Handle, state_dir: &Path) {
        let networks = networks::Networks::new(state_dir);
        let driver = Arc::new(Driver::new(handle, self.engine.clone(), networks));
        tokio::spawn(Arc::clone(&driver).patrol());
        let routes = Router::new().fallback(answer).with_state(driver);
        tokio::spawn(async move {
            let plugin = self;
            loop {
                if let Some((stream, _)) = http::accepted(plugin.listener.accept().await).await {
                    tokio::spawn(http::serve(routes.clone(), stream));
                }
            }
        });
    }
}

async fn answer(
    State(driver): State<Arc<Driver>>,
    uri: Uri,
    body: Bytes,
) -> Result<Json<Value>, StatusCode> {
    let method = uri.path().trim_start_matches("/NetworkDriver.");
    match call(&driver, method, &body).await {
        Ok(reply) => reply.map(Json).ok_or(StatusCode::NOT_FOUND),
        Err(refusal) => {
            warn!(method, refusal = refusal.to_string(), "refused a request of Docker's");
            Ok(Json(json!({ "Err": format!("{NAME}: {refusal}") })))
        }
    }
}

async fn call(driver: &Driver, method: &str, body: &[u8]) -> Result<Option<Value>, Refusal> {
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

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Refusal> {
    serde_json::from_slice(body).map_err(|error| Refusal::invalid("request", error))
}

/// What follows `docker network create -d`.
const NAME: &str = "outgate";
