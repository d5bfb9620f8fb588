//! The routes that say how the gateway is.

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use outgate_api::control::{self, Problem};
use outgate_api::roles::Role;

use super::SupervisorState;
use super::problem::Rejection;
use crate::error::Refusal;
use crate::rights::Rights;

/// Show the gateway's options
#[utoipa::path(get, path = "/v1/gateway", responses((status = 200, body = control::Gateway)))]
pub(super) async fn gateway(
    State(supervisor): SupervisorState,
    Extension(rights): Extension<Rights>,
) -> Json<control::Gateway> {
    // A hash is reported only once its policies are in force.
    let desired = supervisor.snapshot();
    let mut gateway = control::Gateway {
        policies: supervisor.workers.snapshot_in_force().policies_hash(),
        metrics: supervisor.metrics_address,
        roles: rights.roles.clone(),
        ..desired.describe()
    };
    if !rights.has(Role::Admin) {
        // They quote files that may be root's alone.
        let errors = gateway.ceiling_error.iter_mut().chain(gateway.policy_errors.values_mut());
        errors.for_each(|error| *error = "the role `admin` can see why".into());
    }
    if !rights.sees_all() {
        gateway.quarantines.retain(|it| it.labels.is_empty() || rights.owns(&it.labels));
    }
    Json(gateway)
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
