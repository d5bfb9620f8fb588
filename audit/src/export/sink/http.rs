//! The HTTP client that four kinds of receiver share.

use std::io::{Read, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use jiff::Timestamp;
use outgate_api::{backoff, https};
use serde::de::DeserializeOwned;
use ureq::http::HeaderMap;
use ureq::http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use ureq::{Agent, Proxy};

use super::credential::Credential;
use super::{CONNECT_TIMEOUT, EXCHANGE_TIMEOUT, Error, Outage, SinkConfig, tls};

pub(super) struct HttpClient {
    agent: Agent,
    credential: Credential,
    gzip: bool,
    /// Sent with every request.
    pub(super) headers: HeaderMap,
}

pub(super) struct HttpReply {
    pub(super) status: u16,
    pub(super) headers: HeaderMap,
    /// At most [`REPLY_LIMIT`] bytes of it.
    pub(super) body: Vec<u8>,
}

impl HttpClient {
    pub(super) fn new(destination: &SinkConfig) -> Result<Self, Error> {
        let address = &destination.address;
        let token = destination.token.as_deref();
        let credential = token.map(|file| Credential::parse(file, address.kind)).transpose()?;
        let credential = credential.unwrap_or_default();
        let config = Agent::config_builder()
            // Without TLS a proxy would read the token.
            .proxy(Proxy::try_from_env().filter(|_| address.tls && !address.is_loopback()))
            .http_status_as_error(false)
            // A redirect would take the token and the records where the operator did not send them.
            .max_redirects(0)
            .user_agent(concat!("outgate/", env!("CARGO_PKG_VERSION")))
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_global(Some(EXCHANGE_TIMEOUT));
        let tls = address.tls.then(|| tls::config(destination)).transpose()?;
        Ok(Self {
            agent: https::agent(config.build(), tls),
            headers: credential.header.iter().cloned().collect(),
            credential,
            gzip: destination.gzip,
        })
    }

    pub(super) fn post(
        &mut self,
        url: &str,
        media: &str,
        body: &[u8],
    ) -> Result<HttpReply, Outage> {
        let reply = self.exchange(url, media, body).map_err(|error| self.failure(&error))?;
        if reply.status == 415 && self.gzip {
            self.gzip = false;
            return self.post(url, media, body);
        }
        Ok(reply)
    }

    /// A receiver's words, safe to print.
    pub(super) fn quote(&self, words: &str) -> String {
        self.credential.quote(words)
    }

    /// The status and the start of the body, safe to print.
    pub(super) fn describe(&self, reply: &HttpReply) -> String {
        match self.quote(&String::from_utf8_lossy(&reply.body)) {
            words if words.is_empty() => format!("HTTP {}", reply.status),
            words => format!("HTTP {}: {words}", reply.status),
        }
    }

    /// What a reply means when it says nothing about the records.
    pub(super) fn outage(&self, reply: &HttpReply) -> Outage {
        let (meaning, is_permanent) = match reply.status {
            200..=299 => ("the reply is not of this protocol; is the URL right?", true),
            300..=399 => ("redirects are not followed; give the final URL", true),
            401 | 403 => ("the receiver does not accept the token", true),
            408 | 425 | 429 | 500.. => ("the receiver is busy or failing", false),
            _ => ("the receiver does not accept the request", true),
        };
        let cause = format!("{meaning} ({})", self.describe(reply));
        let asked = backoff::retry_after(&reply.headers, Timestamp::now());
        Outage { cause, retry_after: asked, is_permanent }
    }

    fn exchange(&self, url: &str, media: &str, body: &[u8]) -> Result<HttpReply, ureq::Error> {
        let mut request = self.agent.post(url).header(CONTENT_TYPE, media);
        for (name, value) in &self.headers {
            request = request.header(name, value);
        }
        let response = if !self.gzip {
            request.send(body)?
        } else {
            let mut packer = GzEncoder::new(Vec::new(), Compression::fast());
            packer.write_all(body)?;
            request.header(CONTENT_ENCODING, "gzip").send(packer.finish()?)?
        };
        let (head, content) = response.into_parts();
        let mut body = Vec::new();
        content.into_reader().take(REPLY_LIMIT).read_to_end(&mut body)?;
        Ok(HttpReply { status: head.status.as_u16(), headers: head.headers, body })
    }

    fn failure(&self, error: &ureq::Error) -> Outage {
        match (https::tls_cause(error), self.quote(&https::describe(error))) {
            (Some(refusal), _) => tls::outage(refusal),
            (None, words) if matches!(error, ureq::Error::Tls(_)) => Outage::permanent(words),
            (None, words) => Outage::transient(format!("no answer from the receiver: {words}")),
        }
    }
}

impl HttpReply {
    pub(super) fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    pub(super) fn json<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_slice(&self.body).ok()
    }
}

/// OTLP's suggested cap. A Bulk reply that explains 1,000 failures fits.
const REPLY_LIMIT: u64 = 4 << 20;
