//! The routes that give the CA's certificates.

use axum::Json;
use axum::extract::State;
use outgate_api::control::{Bundle, Problem};

use super::problem::{Name, NoQuery, Rejection};
use crate::handle::Handle;

/// Show the certificates that an inspected sandbox must trust
///
/// Unless the operator supplies a CA, the first call generates one.
#[utoipa::path(get, path = "/v1/ca", responses((status = 200, body = Bundle)))]
pub(super) async fn bundle(
    State(handle): State<Handle>,
    _: NoQuery,
) -> Result<Json<Bundle>, Rejection> {
    Ok(Json(handle.run(|s| async move { s.bundle() }).await?))
}

/// Show the certificates that this sandbox must trust
///
/// The answer is `null` unless its policy, the ceiling or a secret has some host inspected.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/ca", params(("name" = String, Path)),
    responses((status = 200, body = Option<Bundle>), (status = 404, body = Problem)))]
pub(super) async fn bundle_for(
    State(handle): State<Handle>,
    Name(name): Name,
    _: NoQuery,
) -> Result<Json<Option<Bundle>>, Rejection> {
    Ok(Json(handle.run(|s| async move { s.bundle_for(&name) }).await?))
}
