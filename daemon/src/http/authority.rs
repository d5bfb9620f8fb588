//! The routes that give the CA's certificates.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use outgate_api::control::{Bundle, Problem};
use tokio::task::spawn_blocking;

use super::SupervisorState;
use super::problem::{Name, NoQuery, Rejection};
use crate::error::Refusal;
use crate::supervisor::Supervisor;

/// Show the certificates that an inspected sandbox must trust
///
/// Unless the operator supplies a CA, the first call generates one.
#[utoipa::path(get, path = "/v1/ca", responses((status = 200, body = Bundle)))]
pub(super) async fn bundle(
    State(supervisor): SupervisorState,
    _: NoQuery,
) -> Result<Json<Bundle>, Rejection> {
    Ok(Json(load(supervisor).await?))
}

/// Show the certificates that this sandbox must trust
///
/// The answer is `null` unless its policy, the ceiling or a secret has some host inspected.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/ca", params(("name" = String, Path)),
    responses((status = 200, body = Option<Bundle>), (status = 404, body = Problem)))]
pub(super) async fn bundle_for(
    State(supervisor): SupervisorState,
    Name(name): Name,
    _: NoQuery,
) -> Result<Json<Option<Bundle>>, Rejection> {
    let desired = supervisor.snapshot();
    let is_inspected = desired.is_inspected(desired.sandbox(&name)?);
    Ok(Json(if is_inspected { Some(load(supervisor).await?) } else { None }))
}

/// The first call may wait for the disk, which other requests must not.
async fn load(supervisor: Arc<Supervisor>) -> Result<Bundle, Refusal> {
    let bundle = spawn_blocking(move || supervisor.authority.bundle()).await;
    Ok(bundle.map_err(|_| Refusal::stopping())??)
}
