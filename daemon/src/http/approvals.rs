//! The routes that show and answer questions. Their comments are the API's description.

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use outgate_api::actor::Actor;
use outgate_api::approval::{self, Answer, Approval, Question};
use outgate_api::control::Problem;
use outgate_api::roles::Role;
use outgate_common::text;

use super::SupervisorState;
use super::caller::Requester;
use super::problem::{Body, Name, NoBody, NoQuery, Rejection};
use crate::error::Refusal;
use crate::rights::Rights;
use crate::supervisor::Supervisor;

type Reply<T> = Result<Json<T>, Rejection>;

/// List the pending questions, the oldest first
#[utoipa::path(get, path = "/v1/approvals", operation_id = "list_questions", responses((status = 200, body = Vec<Question>)))]
pub(super) async fn list(
    State(supervisor): SupervisorState,
    Extension(rights): Extension<Rights>,
    _: NoQuery,
) -> Json<Vec<Question>> {
    let desired = supervisor.snapshot();
    let sandboxes = desired.sandboxes.values().filter(|it| rights.sees(it));
    let mut all = Vec::from_iter(sandboxes.flat_map(|it| it.state.pending().map(|q| it.show(q))));
    all.sort_by_key(|question| question.asked);
    Json(all)
}

/// Show a question
///
/// Each sandbox keeps the latest 64 that are no longer pending.
#[utoipa::path(get, path = "/v1/approvals/{id}", operation_id = "show_question", params(("id" = String, Path)),
    responses((status = 200, body = Question), (status = 404, body = Problem)))]
pub(super) async fn show(
    State(supervisor): SupervisorState,
    Extension(rights): Extension<Rights>,
    Name(id): Name,
) -> Reply<Question> {
    let desired = supervisor.snapshot();
    let (sandbox, question) = desired.question(&id)?;
    if !rights.sees(sandbox) {
        return Err(Refusal::no_question(&id).into());
    }
    Ok(Json(sandbox.show(question)))
}

/// Grant the rule of a question
///
/// The connections that wait for it go on. Approving again changes nothing. The answer is 409 for a
/// question that was rejected, and 404 for one that was withdrawn. Only an admin can grant for longer
/// than `approvals.longest`.
#[utoipa::path(post, path = "/v1/approvals/{id}/approve", params(("id" = String, Path)), request_body = Option<Approval>,
    responses((status = 200, body = Question), (status = "4XX", body = Problem)))]
pub(super) async fn approve(
    State(supervisor): SupervisorState,
    requester: Requester,
    Extension(rights): Extension<Rights>,
    Name(id): Name,
    _: NoQuery,
    body: Body,
) -> Reply<Question> {
    let Approval { seconds, reason } = body.parse_or_default()?;
    let longest = supervisor.snapshot().global.config.approvals.longest;
    if seconds.is_some_and(|seconds| seconds > longest.as_secs_f64()) && !rights.has(Role::Admin) {
        let longest = text::duration(longest.as_millis().try_into().unwrap_or(u64::MAX));
        let problem = format!(
            "an approver can grant for {longest}, which is `approvals.longest`; longer needs the \
             role `admin`"
        );
        return Err(Refusal::Forbidden("seconds", problem).into());
    }
    answer(&supervisor, id, Answer::Approve(seconds), requester.because(reason)?).await
}

/// Refuse a question
///
/// The sandbox is told the reason, and cannot ask for the same rule for an hour. Rejecting again changes
/// nothing. The answer is 409 for a question that was approved, and 404 for one that was withdrawn.
#[utoipa::path(post, path = "/v1/approvals/{id}/reject", params(("id" = String, Path)), request_body = Option<approval::Rejection>,
    responses((status = 200, body = Question), (status = "4XX", body = Problem)))]
pub(super) async fn reject(
    State(supervisor): SupervisorState,
    requester: Requester,
    Name(id): Name,
    _: NoQuery,
    body: Body,
) -> Reply<Question> {
    let approval::Rejection { reason } = body.parse_or_default()?;
    answer(&supervisor, id, Answer::Reject, requester.because(reason)?).await
}

/// Say that a person is still deciding
///
/// None of the connections that wait in the question's sandbox is refused in the next 10 seconds.
#[utoipa::path(post, path = "/v1/approvals/{id}/hold", params(("id" = String, Path)),
    responses((status = 204), (status = "4XX", body = Problem)))]
pub(super) async fn hold(
    State(supervisor): SupervisorState,
    Name(id): Name,
    _: NoQuery,
    _: NoBody,
) -> Result<StatusCode, Rejection> {
    supervisor.change(move |state| state.prolong_holds(&id)).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn answer(
    supervisor: &Supervisor,
    id: String,
    answer: Answer,
    actor: Actor,
) -> Reply<Question> {
    Ok(Json(supervisor.change(move |state| state.answer(&id, answer, &actor)).await?))
}
