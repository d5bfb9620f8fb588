//! A receiver's answer: checked, and then passed to the control API in the person's name.

use axum::http::{HeaderMap, Method, StatusCode};
use jiff::Timestamp;
use outgate_api::actor::{Claim, check_text};
use outgate_api::approval::{Approval, Question};
use outgate_api::control::{Problem, SOCKET};
use outgate_api::http::{self, BoxError};
use outgate_common::socket;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::metrics::Metrics;
use super::signature::Keys;
use crate::config::Config;

/// Why an answer was not taken.
pub(super) struct NotTaken(pub(super) StatusCode, pub(super) Problem);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Message {
    #[serde(rename = "type")]
    kind: Kind,
    /// The specification's payloads have one. The header's is the one that counts.
    #[serde(default, rename = "timestamp")]
    _timestamp: IgnoredAny,
    data: Data,
}

/// No message of ours has one of these types, so none can be sent back as an answer.
#[derive(Clone, Copy, PartialEq, Deserialize)]
enum Kind {
    #[serde(rename = "answer.approve")]
    Approve,
    #[serde(rename = "answer.reject")]
    Reject,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Data {
    id: String,
    user: String,
    seconds: Option<f64>,
    reason: Option<String>,
}

/// Returns the question as the answer left it.
pub(super) async fn take(
    config: &Config,
    metrics: &Metrics,
    headers: &HeaderMap,
    body: &[u8],
) -> Result<Question, NotTaken> {
    let outcome = async { submit(config, read(config, headers, body)?).await }.await;
    if outcome.is_ok() { &metrics.answers } else { &metrics.refused_answers }.inc();
    outcome
}

/// Nothing of the body is parsed before its signature has passed.
fn read(config: &Config, headers: &HeaderMap, body: &[u8]) -> Result<Message, NotTaken> {
    let webhook = config.approvals.webhook.as_ref();
    let keys = webhook.and_then(|webhook| Keys::read(&webhook.secret_file).ok());
    let keys = keys.ok_or_else(|| NotTaken::unavailable("the daemon has no webhook secret"))?;
    let verified = keys.verify(headers, Timestamp::now(), body);
    verified.map_err(|why| NotTaken::new(StatusCode::UNAUTHORIZED, why.to_string()))?;

    let message: Message = serde_json::from_slice(body)
        .map_err(|error| NotTaken::invalid("body", error.to_string()))?;
    let Data { id, user, seconds, .. } = &message.data;
    if id.is_empty() || !id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
        return Err(NotTaken::invalid("id", "it is not the id of a question"));
    }
    if user.trim().is_empty() {
        return Err(NotTaken::invalid("user", "name the person who answered"));
    }
    check_text(user).map_err(|why| NotTaken::invalid("user", why))?;
    let longest = config.approvals.longest.as_secs_f64();
    match seconds {
        Some(_) if message.kind == Kind::Reject => {
            Err(NotTaken::invalid("seconds", "a rejection has none"))
        }
        // The control API would let root exceed it.
        Some(seconds) if *seconds > longest => {
            let refusal =
                NotTaken::invalid("seconds", format!("`approvals.longest` allows {longest}"));
            Err(NotTaken(StatusCode::FORBIDDEN, refusal.1))
        }
        Some(_) | None => Ok(message),
    }
}

async fn submit(
    config: &Config,
    Message { kind, data, .. }: Message,
) -> Result<Question, NotTaken> {
    let Data { id, user, seconds, reason } = data;
    let path =
        format!("/v1/approvals/{id}/{}", if kind == Kind::Approve { "approve" } else { "reject" });
    let claim = Claim { user: Some(user), via: Some("webhook".into()), ..Claim::default() };
    let exchange = async {
        let (stream, body) =
            (socket::connect(&config.runtime_dir, SOCKET)?, Approval { seconds, reason });
        let response = http::request(stream, Method::POST, &path, claim.to_headers(), Some(&body));
        let (head, body) = response.await?.into_parts();
        Ok::<_, BoxError>(match head.status.is_success() {
            true => Ok(http::read_json(body).await?),
            false => Err(NotTaken(head.status, http::read_json(body).await?)),
        })
    };
    exchange.await.map_err(|_| NotTaken::unavailable("the daemon is stopping or restarting"))?
}

impl NotTaken {
    pub(super) fn new(status: StatusCode, error: impl Into<String>) -> Self {
        Self(status, Problem { error: error.into(), field: None })
    }

    fn invalid(field: &str, why: impl std::fmt::Display) -> Self {
        let problem = Problem { error: format!("{field}: {why}"), field: Some(field.into()) };
        Self(StatusCode::BAD_REQUEST, problem)
    }

    fn unavailable(why: &str) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, why)
    }
}

/// An id, a name and a reason, with every character escaped.
pub(super) const MAX_ANSWER_BYTES: usize = 16 << 10;
