//! A sandbox as the SDKs expect to see it.

use axum::Json;
use axum::http::header::HOST;
use axum::response::IntoResponse;
use outgate_common::sync::lock;
use outgate_runner::Status;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{ApiCall, Outcome};
use crate::e2b::server::envd;
use crate::e2b::server::sandbox::Sandbox;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Span {
    start: Option<i64>,
    end: Option<i64>,
}

pub(super) async fn info(call: &ApiCall<'_>, sandbox: &Sandbox) -> Outcome {
    let (note, status) = (sandbox.note(), sandbox.status().await?);
    let mut network = note.network.clone();
    merge(&mut network, json!({ "allowPublicTraffic": note.is_public }));
    note.host_mask.iter().for_each(|mask| merge(&mut network, json!({ "maskRequestHost": mask })));
    let mut info = listed(sandbox, &status);
    merge(&mut info, handle(call, sandbox));
    let on_timeout = if note.auto_pause { "pause" } else { "kill" };
    let lifecycle = json!({ "autoResume": note.auto_resume, "onTimeout": on_timeout });
    merge(
        &mut info,
        json!({ "network": network, "lifecycle": lifecycle, "allowInternetAccess": note.allow_internet_access }),
    );
    Ok(Json(info).into_response())
}

pub(super) async fn metrics(call: &ApiCall<'_>, sandbox: &Sandbox) -> Outcome {
    let Span { start, end } = call.query()?;
    sandbox.sample().await?;
    let span = start.unwrap_or(i64::MIN)..=end.unwrap_or(i64::MAX);
    Ok(Json(lock(&sandbox.history).show(span, sandbox.note().resources)).into_response())
}

/// What a client needs to use it.
pub(super) fn handle(call: &ApiCall, sandbox: &Sandbox) -> Value {
    let (note, mut handle) = (sandbox.note(), identity(sandbox));
    let tokens =
        json!({ "envdAccessToken": note.access_token, "trafficAccessToken": note.traffic_token });
    merge(&mut handle, tokens);
    // Without this, a client that knows only the API's URL would send its token to E2B's cloud.
    merge(&mut handle, json!({ "domain": domain(call) }));
    handle
}

/// Its entry in a list.
pub(super) fn listed(sandbox: &Sandbox, Status { paused, expires, .. }: &Status) -> Value {
    let (note, mut entry) = (sandbox.note(), identity(sandbox));
    let paused_at =
        expires.filter(|_| *paused).and_then(|it| it.checked_sub(note.paused_lifetime()).ok());
    let end = paused_at.filter(|it| *it > note.started).or(*expires).unwrap_or(note.started);
    let more = json!({
        "startedAt": format!("{:.6}", note.started),
        "endAt": format!("{end:.6}"),
        "cpuCount": note.resources.cpus,
        "memoryMB": note.resources.memory >> 20,
        "diskSizeMB": note.resources.disk >> 20,
        "state": if *paused { "paused" } else { "running" },
        "pausedRetentionSeconds": note.retention,
        "expiresAt": expires.filter(|_| *paused && note.retention.is_some()).map(|it| format!("{it:.6}")),
        "metadata": note.metadata,
    });
    merge(&mut entry, more);
    entry
}

fn identity(sandbox: &Sandbox) -> Value {
    let template = &sandbox.note().template;
    json!({ "sandboxID": sandbox.id, "templateID": template, "alias": template, "clientID": "outgate", "envdVersion": envd::VERSION })
}

/// What follows `PORT-ID.` in the names of sandboxes. Names below `localhost` need no DNS.
fn domain(ApiCall { server, head, .. }: &ApiCall) -> String {
    let name = server.domain.as_ref().map_or("localhost", |domain| domain.name.as_str());
    // Behind a proxy or a tunnel, the client's port is not ours.
    let host = head
        .headers
        .get(HOST)
        .and_then(|it| it.to_str().ok()?.parse::<axum::http::uri::Authority>().ok());
    let dialled = host.map_or(Some(server.port), |host| host.port_u16());
    match server.domain.as_ref().and_then(|domain| domain.port).or(dialled) {
        Some(443) | None => name.into(),
        Some(port) => format!("{name}:{port}"),
    }
}

fn merge(into: &mut Value, more: Value) {
    if let (Value::Object(into), Value::Object(more)) = (into, more) {
        into.extend(more);
    }
}
