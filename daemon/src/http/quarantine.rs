//! The routes that begin and end quarantines. Their comments are the API's description.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use outgate_api::actor::Actor;
use outgate_api::control::{Problem, Sandbox};
use outgate_api::record::Labels;

use super::SupervisorState;
use super::caller::Requester;
use super::problem::{Name, NoBody, NoQuery, Parameters, Rejection};
use crate::error::Refusal;
use crate::state::{Selection, check_labels};
use crate::supervisor::Supervisor;

type Reply<T> = Result<Json<T>, Rejection>;

/// Cut a sandbox off, in the kernel
///
/// A container or a pod stays cut off when its runtime starts it again. The answer is `null` if it
/// has stopped meanwhile.
#[utoipa::path(put, path = "/v1/sandboxes/{name}/quarantine", operation_id = "quarantine", tag = "sandboxes",
    params(("name" = String, Path)), responses((status = 200, body = Option<Sandbox>), (status = 404, body = Problem)))]
pub(super) async fn begin(
    State(supervisor): SupervisorState,
    Requester(actor): Requester,
    Name(name): Name,
    _: NoQuery,
    _: NoBody,
) -> Reply<Option<Sandbox>> {
    Ok(Json(quarantine(supervisor, Selection::Name(name), actor).await?.pop()))
}

/// End a sandbox's quarantine
///
/// A standing quarantine goes on for the others. The answer is `null` for a container that is stopped.
#[utoipa::path(delete, path = "/v1/sandboxes/{name}/quarantine", operation_id = "release", tag = "sandboxes",
    params(("name" = String, Path)), responses((status = 200, body = Option<Sandbox>), (status = 404, body = Problem)))]
pub(super) async fn end(
    State(supervisor): SupervisorState,
    Requester(actor): Requester,
    Name(name): Name,
    _: NoQuery,
    _: NoBody,
) -> Reply<Option<Sandbox>> {
    let selection = Selection::Name(name);
    Ok(Json(supervisor.change(move |state| state.release(&selection, &actor)).await?.pop()))
}

/// Cut off every sandbox, or those with some labels
///
/// The quarantine stands: it covers sandboxes that come later, and outlasts a restart and a reboot.
#[utoipa::path(put, path = "/v1/quarantine", operation_id = "quarantine_all", tag = "sandboxes",
    params(("label" = Option<Vec<String>>, Query, description = "KEY=VALUE. A sandbox must have all that are given.")),
    responses((status = 200, body = Vec<Sandbox>), (status = "4XX", body = Problem)))]
pub(super) async fn begin_standing(
    State(supervisor): SupervisorState,
    Requester(actor): Requester,
    Parameters(query): Parameters<Vec<(String, String)>>,
    _: NoBody,
) -> Reply<Vec<Sandbox>> {
    Ok(Json(quarantine(supervisor, select(query)?, actor).await?))
}

/// End every quarantine, or the standing one of some labels
#[utoipa::path(delete, path = "/v1/quarantine", operation_id = "release_all", tag = "sandboxes",
    params(("label" = Option<Vec<String>>, Query, description = "KEY=VALUE, as the quarantine was given it.")),
    responses((status = 200, body = Vec<Sandbox>), (status = "4XX", body = Problem)))]
pub(super) async fn end_standing(
    State(supervisor): SupervisorState,
    Requester(actor): Requester,
    Parameters(query): Parameters<Vec<(String, String)>>,
    _: NoBody,
) -> Reply<Vec<Sandbox>> {
    let selection = select(query)?;
    Ok(Json(supervisor.change(move |state| state.release(&selection, &actor)).await?))
}

async fn quarantine(
    supervisor: Arc<Supervisor>,
    selection: Selection,
    actor: Actor,
) -> Result<Vec<Sandbox>, Refusal> {
    // It runs to its end even if the caller goes away.
    let quarantine = tokio::spawn(async move { supervisor.quarantine(selection, actor).await });
    quarantine.await.map_err(|_| Refusal::stopping())?
}

fn select(query: Vec<(String, String)>) -> Result<Selection, Refusal> {
    let mut labels = Labels::new();
    for (parameter, label) in query {
        let Some((key, value)) = label.split_once('=').filter(|_| parameter == "label") else {
            return Err(Refusal::invalid("query", "this route takes only `label=KEY=VALUE`"));
        };
        if labels.insert(key.into(), value.into()).is_some_and(|other| other != value) {
            return Err(Refusal::invalid(
                "label",
                format!("no sandbox has two values for {key:?}"),
            ));
        }
    }
    check_labels(&labels).map(|()| Selection::Labels(labels))
}
