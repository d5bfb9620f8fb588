//! An answer that is a stream of messages.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, BoxStream, Stream, StreamExt, unfold};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::Rpc;
use crate::e2b::problem::Problem;
use crate::e2b::server::body::{END_OF_STREAM, envelope};

pub(super) const CONTENT_TYPE: &str = "application/connect+json";

/// It ends at its first error.
pub(super) type Messages = BoxStream<'static, Result<Value, Problem>>;

/// Its status is 200 whatever happens, and its last message tells of any error.
pub(super) fn respond(messages: Result<Messages, Problem>) -> Response {
    let messages = messages.unwrap_or_else(|problem| stream::iter([Err(problem)]).boxed());
    let frames = unfold(Some(messages), async |messages| {
        let mut messages = messages?;
        let (frame, rest) = match messages.next().await {
            Some(Ok(message)) => (envelope(0, &message), Some(messages)),
            Some(Err(problem)) => {
                (envelope(END_OF_STREAM, &json!({ "error": problem.to_rpc() })), None)
            }
            None => (envelope(END_OF_STREAM, &json!({})), None),
        };
        Some((Ok::<_, Infallible>(frame), rest))
    });
    ([("content-type", CONTENT_TYPE)], Body::from_stream(frames)).into_response()
}

/// Puts `keepalive` into each silence, as often as the caller asks.
pub(super) fn kept_alive(
    rpc: &Rpc,
    keepalive: Value,
    messages: impl Stream<Item = Result<Value, Problem>> + Send + 'static,
) -> Messages {
    let interval =
        Duration::from_secs(rpc.number("keepalive-ping-interval").map_or(50, |it| it.min(3600)));
    let next = move |(mut messages, keepalive): (Messages, Value)| async move {
        let message = timeout(interval, messages.next())
            .await
            .unwrap_or_else(|_| Some(Ok(keepalive.clone())));
        Some((message?, (messages, keepalive)))
    };
    unfold((messages.boxed(), keepalive), next).boxed()
}
