//! Ending, pausing and resuming a sandbox, and moving its time limits.

use axum::Json;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use outgate_runner::requests::Request;
use serde::Deserialize;

use super::{Answer, Call, Others, show};
use crate::e2b::messages::KeyTask;
use crate::e2b::problem::{Kind, Problem};
use crate::e2b::server::note::{MAX_RETENTION, Note};
use crate::e2b::server::sandbox::{Sandbox, USUAL_TIMEOUT};

/// The body of any of these requests.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Change {
    timeout: Option<u64>,
    memory: Option<bool>,
    paused_retention_seconds: Option<u64>,
    /// No daemon runs in the sandbox, so none can be unwell.
    #[serde(rename = "requireHealthyGuest")]
    _require_healthy_guest: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

pub(super) async fn kill(call: &Call<'_>, sandbox: &Sandbox) -> Answer {
    let removed = call.server.broker.perform(call.key, KeyTask::Remove(sandbox.id.clone())).await;
    if removed.is_err() && sandbox.status().await.is_ok() {
        removed?;
    }
    call.server.forget(&sandbox.id);
    Ok(StatusCode::NO_CONTENT.into_response())
}

pub(super) async fn connect(call: &Call<'_>, sandbox: &Sandbox) -> Answer {
    let timeout = check_timeout(read(call)?.timeout.filter(|it| *it > 0))?;
    let status = if sandbox.resume(timeout).await? { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, Json(show::handle(call, sandbox))).into_response())
}

pub(super) async fn set_timeout(call: &Call<'_>, sandbox: &Sandbox) -> Answer {
    let timeout =
        read(call)?.timeout.ok_or_else(|| Kind::Invalid.because("`timeout` is missing"))?;
    let _turn = sandbox.changing.lock().await;
    require_running(sandbox).await?;
    sandbox.set_timeout(check_timeout(Some(timeout))?).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

pub(super) async fn pause(call: &Call<'_>, sandbox: &Sandbox) -> Answer {
    read(call)?;
    let _turn = sandbox.changing.lock().await;
    require_running(sandbox).await?;
    sandbox.ask(&Request::Pause).await?;
    sandbox.retain().await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

pub(super) async fn set_retention(call: &Call<'_>, sandbox: &Sandbox) -> Answer {
    let retention = check_retention(read(call)?.paused_retention_seconds)?;
    let _turn = sandbox.changing.lock().await;
    sandbox.set_note(Note { retention, ..Note::clone(&sandbox.note()) }).await?;
    let status = sandbox.status().await?;
    match status.expires.filter(|_| !status.paused) {
        Some(end) => {
            sandbox
                .set_timeout(
                    end.duration_since(jiff::Timestamp::now()).as_secs().try_into().unwrap_or(0),
                )
                .await?
        }
        None => sandbox.retain().await?,
    }
    Ok(StatusCode::NO_CONTENT.into_response())
}

/// In seconds.
pub(super) fn check_timeout(timeout: Option<u64>) -> Result<u64, Problem> {
    let too_long = || Kind::Invalid.because(format!("`timeout` is above {MAX_TIMEOUT} seconds"));
    Some(timeout.unwrap_or(USUAL_TIMEOUT)).filter(|it| *it <= MAX_TIMEOUT).ok_or_else(too_long)
}

pub(super) fn check_retention(seconds: Option<u64>) -> Result<Option<u64>, Problem> {
    match seconds {
        None | Some(1..=MAX_RETENTION) => Ok(seconds),
        Some(_) => {
            Err(Kind::Invalid.because("`pausedRetentionSeconds` is 0, or above a hundred years"))
        }
    }
}

pub(super) fn check_memory_is_kept(key: &str, is_kept: Option<bool>) -> Result<(), Problem> {
    let why = "a paused sandbox keeps its memory; take a snapshot to keep only its files";
    if is_kept == Some(false) {
        Err(Problem::unsupported(&format!("`{key}: false`"), why))
    } else {
        Ok(())
    }
}

fn read(call: &Call<'_>) -> Result<Change, Problem> {
    let change: Change = call.json()?;
    change.others.refuse()?;
    check_memory_is_kept("memory", change.memory).map(|()| change)
}

async fn require_running(sandbox: &Sandbox) -> Result<(), Problem> {
    if sandbox.status().await?.paused {
        Err(Kind::Conflict.because("the sandbox is paused"))
    } else {
        Ok(())
    }
}

/// Thirty days.
const MAX_TIMEOUT: u64 = 30 * 86_400;
