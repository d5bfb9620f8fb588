//! Records as server-sent events.

use std::convert::Infallible;

use axum::extract::State;
use axum::response::sse::{Event, KeepAlive, Sse};
use futures_util::stream::{self, Stream};
use outgate_api::control::Problem;
use outgate_api::recorder::Topics;
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::UnixStream;
use utoipa::IntoParams;

use super::SupervisorState;
use super::problem::{Parameters, Rejection};
use crate::error::{Refusal, Step};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct Filter {
    /// Only this sandbox's records. The stream ends when it is detached.
    sandbox: Option<String>,
    /// Only `deny` and `would-deny` verdicts, with `gap` and `sandbox` records, and `secret`
    /// records other than echoes.
    #[serde(default)]
    denied: bool,
    /// Only `approval` records. With `denied`, both kinds.
    #[serde(default)]
    approvals: bool,
}

/// Follow the journal
///
/// Each event's data is one record. The stream ends if its reader falls behind or the recorder
/// restarts; the journal has everything.
#[utoipa::path(get, path = "/v1/events", params(Filter),
    responses((status = 200, body = String, content_type = "text/event-stream"), (status = "4XX", body = Problem)))]
pub(super) async fn follow(
    State(supervisor): SupervisorState,
    Parameters(Filter { sandbox, denied, approvals }): Parameters<Filter>,
) -> Result<Sse<impl Stream<Item = Result<Event, Infallible>>>, Rejection> {
    let desired = supervisor.snapshot();
    let id =
        sandbox.map(|name| desired.sandbox(&name).map(|it| it.state.id.clone())).transpose()?;
    let unavailable =
        |error| Refusal::Unavailable(format!("the recorder cannot be followed: {error}"));
    let socket = supervisor
        .recorder
        .follower(id, Topics { denials: denied, approvals })
        .await
        .map_err(unavailable)?;
    let socket = socket.set_nonblocking(true).and_then(|()| UnixStream::from_std(socket));
    let lines = BufReader::new(socket.step("follow the recorder").map_err(Refusal::from)?);
    // Lines are copied, never parsed. One that was cut short has no newline, and is left out.
    let events = stream::unfold(lines, async |mut lines| {
        let mut line = String::new();
        lines.read_line(&mut line).await.ok()?;
        Some((Ok(Event::default().data(line.strip_suffix('\n')?)), lines))
    });
    Ok(Sse::new(events).keep_alive(KeepAlive::default()))
}
