//! The routes that say how the gateway is.

use axum::Json;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use outgate_api::control::{self, Problem};

use super::SupervisorState;
use super::problem::Rejection;
use crate::error::Refusal;

/// Show the gateway's options
#[utoipa::path(get, path = "/v1/gateway", responses((status = 200, body = control::Gateway)))]
pub(super) async fn gateway(State(supervisor): SupervisorState) -> Json<control::Gateway> {
    // A hash is reported only once its policies are in force.
    let desired = supervisor.snapshot();
    Json(control::Gateway {
        policies: supervisor.workers.snapshot_in_force().policies_hash(),
        metrics: supervisor.metrics_address,
        ..desired.describe()
    })
}

/// Metrics, in Prometheus's text format
#[utoipa::path(get, path = "/metrics", responses((status = 200, body = String, content_type = "text/plain")))]
pub(super) async fn metrics(State(supervisor): SupervisorState) -> impl IntoResponse {
    let (journal, of_worker) =
        tokio::join!(supervisor.recorder.fresh_status(), supervisor.workers.metrics());
    let metrics = &supervisor.metrics;
    metrics.show_desired(
        &supervisor.snapshot(),
        supervisor.workers.snapshot_in_force().policies_hash(),
    );
    metrics.show_journal(supervisor.recorder.problem().is_none(), journal.records, journal.bytes);
    supervisor.exporters.refresh_metrics();
    metrics.old_workers.set(supervisor.workers.count_old().try_into().unwrap_or(i64::MAX));
    let text = metrics.render() + &of_worker.unwrap_or_default();
    ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text)
}

/// Whether the supervisor is running
#[utoipa::path(get, path = "/healthz", responses((status = 200, body = String, content_type = "text/plain")))]
pub(super) async fn health() -> &'static str {
    "ok\n"
}

/// Whether allowed traffic can pass
#[utoipa::path(get, path = "/readyz",
    responses((status = 200, body = String, content_type = "text/plain"), (status = 503, body = Problem)))]
pub(super) async fn readiness(
    State(supervisor): SupervisorState,
) -> Result<&'static str, Rejection> {
    let _ = supervisor.workers.started().await;
    supervisor.problem().map_or(Ok("ok\n"), |problem| Err(Refusal::Unavailable(problem).into()))
}
