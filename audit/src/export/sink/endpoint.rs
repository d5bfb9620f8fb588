//! Any HTTP endpoint that takes one record a line.

use super::Outage;
use super::address::SinkUrl;
use super::http::HttpClient;
use super::split::{BatchProtocol, BatchResult};
use crate::format::{Format, RenderedEvent};

pub(super) struct HttpEndpoint {
    client: HttpClient,
    url: String,
    media: &'static str,
}

impl HttpEndpoint {
    pub(super) fn new(client: HttpClient, address: &SinkUrl, format: Format) -> Self {
        let media =
            if format.is_json() { "application/x-ndjson" } else { "text/plain; charset=utf-8" };
        Self { client, url: format!("{}{}", address.origin, address.path), media }
    }
}

impl BatchProtocol for HttpEndpoint {
    fn send(&mut self, events: &[RenderedEvent]) -> Result<BatchResult, Outage> {
        let body: String = events.iter().flat_map(|event| [&event.text, "\n"]).collect();
        let reply = self.client.post(&self.url, self.media, body.as_bytes())?;
        match reply.status {
            200..300 => Ok(BatchResult::delivered(events.len())),
            400 | 413 | 422 => Ok(BatchResult::Rejected(self.client.describe(&reply))),
            _ => Err(self.client.outage(&reply)),
        }
    }
}
