//! The route by which the CNI plugin learns what a pod may have.

use axum::Json;
use axum::extract::State;
use outgate_api::kubernetes::Offer;

use super::SupervisorState;
use super::problem::{Name, NoQuery, Rejection};

/// Show the policies that a Kubernetes namespace is offered
///
/// A namespace that the config does not match is offered none, and its pods get an empty policy.
#[utoipa::path(get, path = "/v1/kubernetes/namespaces/{name}", params(("name" = String, Path)),
    responses((status = 200, body = Offer)))]
pub(super) async fn offer(
    State(supervisor): SupervisorState,
    Name(namespace): Name,
    _: NoQuery,
) -> Result<Json<Offer>, Rejection> {
    Ok(Json(supervisor.snapshot().global.kubernetes.offer(&namespace)))
}
