//! Ending, pausing and resuming a sandbox, and moving its time limits.

use axum::Json;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use outgate_runner::requests::Request;

use super::{ApiCall, Others, Outcome, show};
use crate::e2b::messages::KeyTask;
use crate::e2b::problem::{Kind, Problem};
use crate::e2b::server::note::{MAX_RETENTION, Note};
use crate::e2b::server::sandbox::{Sandbox, USUAL_TIMEOUT};

pub(super) async fn kill(call: &ApiCall<'_>, sandbox: &Sandbox) -> Outcome {
    let removed = call.server.broker.perform(call.key, KeyTask::Remove(sandbox.id.clone())).await;
    if removed.is_err() && sandbox.status().await.is_ok() {
        removed?;
    }
    call.server.forget(&sandbox.id);
    Ok(StatusCode::NO_CONTENT.into_response())
}

pub(super) async fn connect(call: &ApiCall<'_>, sandbox: &Sandbox) -> Outcome {
    let timeout = check_timeout(read(call, Some("timeout"))?.filter(|it| *it > 0))?;
    let status = if sandbox.resume(timeout).await? { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, Json(show::handle(call, sandbox))).into_response())
}

pub(super) async fn set_timeout(call: &ApiCall<'_>, sandbox: &Sandbox) -> Outcome {
    let timeout = read(call, Some("timeout"))?
        .ok_or_else(|| Kind::Invalid.because("`timeout` is missing"))?;
    let _turn = sandbox.changing.lock().await;
    require_running(sandbox).await?;
    sandbox.set_timeout(check_timeout(Some(timeout))?).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

pub(super) async fn pause(call: &ApiCall<'_>, sandbox: &Sandbox) -> Outcome {
    read(call, None)?;
    let _turn = sandbox.changing.lock().await;
    require_running(sandbox).await?;
    sandbox.ask(&Request::PauseFor(sandbox.note().paused_lifetime())).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

pub(super) async fn set_retention(call: &ApiCall<'_>, sandbox: &Sandbox) -> Outcome {
    let retention = check_retention(read(call, Some("pausedRetentionSeconds"))?)?;
    let _turn = sandbox.changing.lock().await;
    sandbox.set_note(Note { retention, ..Note::clone(&sandbox.note()) }).await?;
    let status = sandbox.status().await?;
    match status.expires.filter(|_| !status.paused) {
        None if status.paused_by_command => {}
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

/// The number that the body has as `key`. Whatever else it asks for is refused.
fn read(call: &ApiCall<'_>, key: Option<&str>) -> Result<Option<u64>, Problem> {
    let mut body: Others = call.json()?;
    check_memory_is_kept("memory", body.take("memory")?)?;
    // No daemon runs in the sandbox, so none can be unwell.
    body.take::<bool>("requireHealthyGuest")?;
    let number = key.map_or(Ok(None), |key| body.take(key))?;
    body.refuse().map(|()| number)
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
