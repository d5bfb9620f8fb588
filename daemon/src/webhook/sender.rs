//! One attempt to deliver one message.

use std::io::{self, Read};
use std::time::Duration;

use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use jiff::Timestamp;
use outgate_api::{backoff, https};
use outgate_common::text::escaped;
use ureq::{Agent, Proxy};

use super::answer::MAX_ANSWER_BYTES;
use super::signature::Keys;
use super::tls;
use crate::config::Webhook;

/// Clones share their connections.
#[derive(Clone)]
pub(super) struct Sender {
    pub(super) webhook: Webhook,
    agent: Agent,
}

/// The receiver's reply to a message that it took.
pub(super) struct Reply {
    pub(super) headers: HeaderMap,
    /// At most [`MAX_ANSWER_BYTES`] of it.
    pub(super) body: Vec<u8>,
    pub(super) retry_after: Option<Duration>,
}

pub(super) struct Failure {
    /// Safe to log.
    pub(super) cause: String,
    pub(super) retry_after: Option<Duration>,
}

impl Sender {
    pub(super) fn new(webhook: &Webhook) -> io::Result<Self> {
        let (is_tls, is_local) = webhook.transport();
        let config = Agent::config_builder()
            .proxy(Proxy::try_from_env().filter(|_| is_tls && !is_local))
            .http_status_as_error(false)
            // A redirect would take a signed message where the operator did not send it.
            .max_redirects(0)
            .user_agent(concat!("outgate/", env!("CARGO_PKG_VERSION")))
            .timeout_global(Some(PATIENCE));
        let tls = is_tls.then(|| tls::client(webhook.ca.as_deref())).transpose()?;
        Ok(Self { webhook: webhook.clone(), agent: https::agent(config.build(), tls) })
    }

    /// It blocks.
    pub(super) fn send(&self, id: &str, body: &[u8]) -> Result<Reply, Failure> {
        let mut request =
            self.agent.post(&self.webhook.url).header(CONTENT_TYPE, "application/json");
        for (name, value) in Keys::read(&self.webhook.secret_file)?.sign(id, Timestamp::now(), body)
        {
            request = request.header(name, value);
        }
        let response =
            request.send(body).map_err(|error| io::Error::other(https::describe(&error)));
        let (head, content) = response?.into_parts();
        let retry_after = backoff::retry_after(&head.headers, Timestamp::now());
        if !head.status.is_success() {
            let advice = if head.status.is_redirection() { "; give the final URL" } else { "" };
            let cause = format!("the receiver answered {}{advice}", head.status.as_u16());
            return Err(Failure { cause, retry_after });
        }
        let mut body = Vec::new();
        content.into_reader().take(MAX_ANSWER_BYTES as u64).read_to_end(&mut body)?;
        Ok(Reply { headers: head.headers, body, retry_after })
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self { cause: escaped(&error.to_string()), retry_after: None }
    }
}

/// For the whole exchange. The specification advises 15 to 30 seconds.
const PATIENCE: Duration = Duration::from_secs(15);
