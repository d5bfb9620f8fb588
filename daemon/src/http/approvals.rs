//! The routes that show and answer questions. Their comments are the API's description.

use axum::Json;
use axum::extract::State;
use outgate_api::actor::Actor;
use outgate_api::approval::{self, Answer, Approval, Question};
use outgate_api::control::Problem;

use super::SupervisorState;
use super::caller::Requester;
use super::problem::{Body, Name, NoQuery, Rejection};
use crate::supervisor::Supervisor;

type Reply<T> = Result<Json<T>, Rejection>;

/// List the pending questions, the oldest first
#[utoipa::path(get, path = "/v1/approvals", operation_id = "list_questions", responses((status = 200, body = Vec<Question>)))]
pub(super) async fn list(State(supervisor): SupervisorState, _: NoQuery) -> Json<Vec<Question>> {
    let desired = supervisor.snapshot();
    let sandboxes = desired.sandboxes.values();
    let mut all = Vec::from_iter(sandboxes.flat_map(|it| it.state.pending().map(|q| it.show(q))));
    all.sort_by_key(|question| question.asked);
    Json(all)
}

/// Show a question
///
/// Each sandbox keeps the latest 64 that are no longer pending.
#[utoipa::path(get, path = "/v1/approvals/{id}", operation_id = "show_question", params(("id" = String, Path)),
    responses((status = 200, body = Question), (status = 404, body = Problem)))]
pub(super) async fn show(State(supervisor): SupervisorState, Name(id): Name) -> Reply<Question> {
    let desired = supervisor.snapshot();
    let (sandbox, question) = desired.question(&id)?;
    Ok(Json(sandbox.show(question)))
}

/// Grant the rule of a question
///
/// The connections that wait for it go on. Approving again changes nothing. The answer is 409 for a
/// question that was rejected, and 404 for one that was withdrawn.
#[utoipa::path(post, path = "/v1/approvals/{id}/approve", params(("id" = String, Path)), request_body = Option<Approval>,
    responses((status = 200, body = Question), (status = "4XX", body = Problem)))]
pub(super) async fn approve(
    State(supervisor): SupervisorState,
    requester: Requester,
    Name(id): Name,
    _: NoQuery,
    body: Body,
) -> Reply<Question> {
    let Approval { seconds, reason } = body.parse_or_default()?;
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

async fn answer(
    supervisor: &Supervisor,
    id: String,
    answer: Answer,
    actor: Actor,
) -> Reply<Question> {
    Ok(Json(supervisor.change(move |state| state.answer(&id, answer, &actor)).await?))
}
