//! Records as server-sent events.

use std::convert::Infallible;

use axum::Extension;
use axum::extract::State;
use axum::response::sse::{Event, KeepAlive, Sse};
use futures_util::stream::{self, Stream};
use outgate_api::control::Problem;
use outgate_api::recorder::Topics;
use outgate_api::roles::{OwnRecords, Role};
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::UnixStream;
use utoipa::IntoParams;

use super::SupervisorState;
use super::problem::{Parameters, Rejection};
use crate::error::{Refusal, Step};
use crate::rights::Rights;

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
/// restarts; the journal has everything. An approver may follow only `approvals`. A user may follow one
/// of their own sandboxes, or the `approvals` of all of those.
#[utoipa::path(get, path = "/v1/events", params(Filter),
    responses((status = 200, body = String, content_type = "text/event-stream"), (status = "4XX", body = Problem)))]
pub(super) async fn follow(
    State(supervisor): SupervisorState,
    Extension(rights): Extension<Rights>,
    Parameters(Filter { sandbox, denied, approvals }): Parameters<Filter>,
) -> Result<Sse<impl Stream<Item = Result<Event, Infallible>>>, Rejection> {
    let desired = supervisor.snapshot();
    let sandbox = sandbox.map(|name| rights.sandbox(&desired, &name)).transpose()?;
    let id = sandbox.map(|it| it.state.id.clone());
    let is_only_approvals = approvals && !denied;
    let shows_all = rights.has(Role::Auditor) || (is_only_approvals && rights.has(Role::Approver));
    let is_own = sandbox.map_or(is_only_approvals, |it| rights.owns(&it.state.attachment.labels));
    if !shows_all && !is_own {
        rights.require(&[Role::Auditor], "following the records of all kinds and all owners")?;
    }
    let own = (!shows_all).then(|| OwnRecords::of(rights.uid));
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
    let events = stream::unfold((lines, own), async |(mut lines, own)| {
        loop {
            let mut line = String::new();
            lines.read_line(&mut line).await.ok()?;
            let line = line.strip_suffix('\n')?;
            if own.as_ref().is_none_or(|own| own.include(line)) {
                return Some((Ok(Event::default().data(line)), (lines, own)));
            }
        }
    });
    Ok(Sse::new(events).keep_alive(KeepAlive::default()))
}
