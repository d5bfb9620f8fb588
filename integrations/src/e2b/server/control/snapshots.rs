//! Snapshots, which serve as the templates of their own key.

use axum::Json;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use outgate_common::random;
use serde::Deserialize;
use serde_json::{Value, json};

use super::list::{SortOrder, page, position};
use super::{ApiCall, Others, Outcome};
use crate::e2b::messages::KeyTask;
use crate::e2b::problem::{Kind, Problem};
use crate::e2b::server::sandbox::Sandbox;
use crate::e2b::server::state::Allocation;
use crate::e2b::snapshot_name::SnapshotName;

#[derive(Deserialize)]
struct NewSnapshot {
    name: Option<String>,
    memory: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Filter {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
    limit: Option<usize>,
    next_token: Option<String>,
}

pub(super) async fn take(call: &ApiCall<'_>, sandbox: &Sandbox) -> Outcome {
    let NewSnapshot { name, memory, others } = call.json()?;
    let ApiCall { server, key, .. } = *call;
    others.refuse()?;
    if memory == Some(true) {
        return Err(Problem::unsupported(
            "`memory: true`",
            "a snapshot keeps files, and no process",
        ));
    }
    let name = SnapshotName::parse(&name.unwrap_or_else(random::id::<10>))?;
    if server.has_template(name.stem()) {
        return Err(Kind::Conflict.because("one of the operator's templates has that name"));
    }
    let _turn = sandbox.changing.lock().await;
    let saved = server.broker.snapshots(key).await?;
    if saved.iter().filter(|it| it.name != name).count() >= MAX_SNAPSHOTS {
        return Err(Kind::OverLimit.because(format!("this key has {MAX_SNAPSHOTS} snapshots")));
    }
    let usage = sandbox.usage().await?;
    let allocation =
        Allocation { owner: key.owner.clone(), disk: usage.disk, ..Allocation::default() };
    let _reservation =
        server.reserve(&random::id::<8>(), allocation, saved.iter().map(|it| it.size).sum())?;
    server.broker.perform(key, KeyTask::Snapshot(sandbox.id.clone(), name.clone())).await?;
    Ok((StatusCode::CREATED, Json(describe(&name))).into_response())
}

pub(super) async fn list(call: &ApiCall<'_>) -> Outcome {
    let Filter { sandbox, name, limit, next_token } = call.query()?;
    let mut saved = call.server.broker.snapshots(call.key).await?;
    saved.retain(|it| sandbox.as_ref().is_none_or(|id| *id == it.sandbox));
    saved.retain(|it| {
        name.as_deref().is_none_or(|name| [it.name.as_str(), it.name.stem()].contains(&name))
    });
    let entries =
        saved.iter().map(|it| (position(it.created, it.name.as_str()), describe(&it.name)));
    page(entries.collect(), SortOrder::Desc, limit, next_token)
}

pub(super) async fn remove(call: &ApiCall<'_>, name: &str) -> Outcome {
    if call.server.has_template(name) {
        return Err(Kind::Forbidden.because("that template is the operator's"));
    }
    let name = SnapshotName::parse(name).map_err(|Problem(_, why)| Kind::NotFound.because(why))?;
    call.server.broker.perform(call.key, KeyTask::RemoveSnapshot(name)).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

/// Some frameworks build a template unless this finds one.
pub(super) async fn find_template(call: &ApiCall<'_>, name: &str) -> Outcome {
    let wanted = SnapshotName::parse(name).ok();
    let is_saved = call
        .server
        .broker
        .snapshots(call.key)
        .await?
        .iter()
        .any(|it| Some(&it.name) == wanted.as_ref());
    if !is_saved && !call.server.has_template(call.server.template(name)) {
        return Err(Kind::NotFound.because("there is no such template"));
    }
    Ok(Json(json!({ "templateID": name, "public": false })).into_response())
}

fn describe(name: &SnapshotName) -> Value {
    json!({ "snapshotID": name, "names": [name] })
}

/// For each key.
const MAX_SNAPSHOTS: usize = 256;
