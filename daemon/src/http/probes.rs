//! The routes that say how the gateway is.

use axum::Json;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use outgate_api::control::{Gateway, Problem};

use super::problem::Rejection;
use crate::error::Refusal;
use crate::handle::Handle;

/// Show the gateway's options
#[utoipa::path(get, path = "/v1/gateway", responses((status = 200, body = Gateway)))]
pub(super) async fn gateway(State(handle): State<Handle>) -> Result<Json<Gateway>, Rejection> {
    Ok(Json(handle.run(|s| async move { Ok(s.describe()) }).await?))
}

/// Metrics, in Prometheus's text format
#[utoipa::path(get, path = "/metrics", responses((status = 200, body = String, content_type = "text/plain")))]
pub(super) async fn metrics(State(handle): State<Handle>) -> Result<impl IntoResponse, Rejection> {
    let text = handle.run(|mut s| async move { Ok(s.render_metrics().await) }).await?;
    Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}

/// Whether the supervisor is running
#[utoipa::path(get, path = "/healthz", responses((status = 200, body = String, content_type = "text/plain")))]
pub(super) async fn health() -> &'static str {
    "ok\n"
}

/// Whether allowed traffic can pass
#[utoipa::path(get, path = "/readyz",
    responses((status = 200, body = String, content_type = "text/plain"), (status = 503, body = Problem)))]
pub(super) async fn readiness(State(handle): State<Handle>) -> Result<&'static str, Rejection> {
    let check = |s: crate::handle::Locked| async move {
        s.problem().map(Refusal::Unavailable).map_or(Ok("ok\n"), Err)
    };
    Ok(handle.run(check).await?)
}
