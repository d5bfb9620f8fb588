//! The routes that say how the gateway is.

use axum::Json;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use outgate_api::control::{self, Problem};
use outgate_api::worker::{Query, QueryReply};

use super::SupervisorState;
use super::problem::Rejection;
use crate::error::Refusal;

/// Show the gateway's options
#[utoipa::path(get, path = "/v1/gateway", responses((status = 200, body = control::Gateway)))]
pub(super) async fn gateway(State(supervisor): SupervisorState) -> Json<control::Gateway> {
    // A hash is reported only once its policies are in force.
    let desired = supervisor.snapshot();
    Json(control::Gateway {
        policies: supervisor.worker.snapshot_in_force().policies_hash(),
        ..desired.describe(&supervisor.config)
    })
}

/// Metrics, in Prometheus's text format
#[utoipa::path(get, path = "/metrics", responses((status = 200, body = String, content_type = "text/plain")))]
pub(super) async fn metrics(State(supervisor): SupervisorState) -> impl IntoResponse {
    let (journal, of_worker) =
        tokio::join!(supervisor.recorder.fresh_status(), supervisor.worker.ask(Query::Metrics));
    let metrics = &supervisor.metrics;
    metrics.show_desired(
        &supervisor.snapshot(),
        supervisor.worker.snapshot_in_force().policies_hash(),
    );
    metrics.show_journal(supervisor.recorder.problem().is_none(), journal.records, journal.bytes);
    supervisor.exporters.refresh_metrics();
    let mut text = metrics.render();
    if let Some(QueryReply::Metrics(more)) = of_worker {
        text.push_str(&more);
    }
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
    supervisor.problem().map_or(Ok("ok\n"), |problem| Err(Refusal::Unavailable(problem).into()))
}
