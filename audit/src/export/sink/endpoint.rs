//! Any HTTP endpoint that takes one record a line.

use super::Outage;
use super::address::Address;
use super::http::Client;
use super::split::{Answer, Receiver};
use crate::format::{Event, Format};

pub(super) struct Endpoint {
    client: Client,
    url: String,
    media: &'static str,
}

impl Endpoint {
    pub(super) fn new(client: Client, address: &Address, format: Format) -> Self {
        let media =
            if format.is_json() { "application/x-ndjson" } else { "text/plain; charset=utf-8" };
        Self { client, url: format!("{}{}", address.origin, address.path), media }
    }
}

impl Receiver for Endpoint {
    fn send(&mut self, events: &[Event]) -> Result<Answer, Outage> {
        let body: String = events.iter().flat_map(|event| [&event.text, "\n"]).collect();
        let reply = self.client.post(&self.url, self.media, body.as_bytes())?;
        match reply.status {
            200..300 => Ok(Answer::delivered(events.len())),
            400 | 413 | 422 => Ok(Answer::Rejected(self.client.describe(&reply))),
            _ => Err(self.client.outage(&reply)),
        }
    }
}
