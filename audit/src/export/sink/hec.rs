//! Splunk's HTTP Event Collector.

use std::collections::HashMap;
use std::fmt::Write;
use std::thread;
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::json;
use ureq::http::HeaderValue;
use ureq::http::header::{COOKIE, SET_COOKIE};

use super::Outage;
use super::address::SinkUrl;
use super::http::{HttpClient, HttpReply};
use super::split::{BatchProtocol, BatchResult};
use crate::format::{Format, RenderedEvent};

pub(super) struct Hec {
    client: HttpClient,
    url: String,
    /// Where to ask for acknowledgements, if they are wanted.
    ack_url: Option<String>,
    /// The envelope's members that every event shares, each followed by a comma.
    shared: String,
    format: Format,
}

#[derive(Deserialize)]
struct HecStatus {
    code: u32,
    #[serde(rename = "invalid-event-number")]
    invalid_event: Option<usize>,
    #[serde(rename = "ackId", alias = "ackID")]
    ack_id: Option<u64>,
}

#[derive(Deserialize)]
struct Acks {
    acks: HashMap<u64, bool>,
}

impl Hec {
    pub(super) fn new(
        mut client: HttpClient,
        address: &SinkUrl,
        format: Format,
        ack: bool,
    ) -> Self {
        let mut members = address.options.clone();
        members.entry("source".into()).or_insert_with(|| "outgate".into());
        members.entry("sourcetype".into()).or_insert_with(|| format!("outgate:{format}"));
        let shared = members.iter().map(|(key, value)| format!("\"{key}\":{},", json!(value)));

        let url = address.api("/services/collector/event");
        let ack_url = ack.then(|| format!("{}ack", url.trim_end_matches("event")));
        if ack {
            client.headers.insert(CHANNEL, new_channel());
        }
        Self { client, url, ack_url, shared: shared.collect(), format }
    }

    /// Only documented keys go here: Splunk drops the rest of a batch, under HTTP 200, at any other.
    fn envelopes(&self, events: &[RenderedEvent]) -> String {
        let mut body = String::new();
        for event in events {
            let quoted = (!self.format.is_json()).then(|| json!(event.text).to_string());
            writeln!(
                body,
                r#"{{"time":{}.{:06},"host":{},{}"fields":{{"event_id":{}}},"event":{}}}"#,
                event.time.as_second(),
                event.time.subsec_microsecond().unsigned_abs(),
                json!(event.node),
                self.shared,
                json!(event.id),
                quoted.as_ref().unwrap_or(&event.text),
            )
            .expect("a string takes any text");
        }
        body
    }

    /// Waits, if we were asked to, until the indexers have the request that `reply` answers.
    fn confirm(&mut self, reply: &HttpReply, id: Option<u64>) -> Result<(), Outage> {
        let Some(url) = self.ack_url.clone() else { return Ok(()) };
        let id = id.ok_or_else(|| Outage::permanent(ACK_IS_OFF))?;
        self.keep_cookies(reply);
        let question = json!({ "acks": [id] }).to_string();
        let deadline = Instant::now() + ACK_TIMEOUT;
        let mut pause = FIRST_PAUSE;
        while Instant::now() < deadline {
            let reply = self.client.post(&url, JSON, question.as_bytes())?;
            match reply.json::<Acks>().filter(|_| reply.is_success()) {
                Some(answer) if answer.acks.get(&id) == Some(&true) => return Ok(()),
                Some(_) => thread::sleep(pause),
                None => return Err(self.client.outage(&reply)),
            }
            pause = LONGEST_PAUSE.min(pause * 2);
        }
        Err(Outage::transient(format!("Splunk did not acknowledge a batch in {ACK_TIMEOUT:?}")))
    }

    /// An id means something only to the indexer that gave it. Load balancers find it by cookie.
    fn keep_cookies(&mut self, reply: &HttpReply) {
        let cookies = reply.headers.get_all(SET_COOKIE).iter();
        let pairs: Vec<_> =
            cookies.filter_map(|set| set.to_str().ok()?.split(';').next()).collect();
        if let (false, Ok(value)) = (pairs.is_empty(), pairs.join("; ").parse()) {
            self.client.headers.insert(COOKIE, value);
        }
    }
}

impl BatchProtocol for Hec {
    fn send(&mut self, events: &[RenderedEvent]) -> Result<BatchResult, Outage> {
        let body = self.envelopes(events);
        let reply = self.client.post(&self.url, JSON, body.as_bytes())?;
        match (reply.status, reply.json()) {
            (200, Some(HecStatus { code: 0 | 17 | 24 | 25, ack_id, .. })) => {
                self.confirm(&reply, ack_id).map(|()| BatchResult::delivered(events.len()))
            }
            // What precedes a bad event is indexed, though never acknowledged. The event itself is
            // blamed only once it fails alone, since Splunk Cloud gives code 6 for size as well.
            (400, Some(HecStatus { code: 6 | 12 | 13 | 15, invalid_event, .. })) => {
                let indexed = invalid_event.filter(|count| (1..events.len()).contains(count));
                Ok(match indexed {
                    Some(count) if self.ack_url.is_none() => BatchResult::delivered(count),
                    _ => BatchResult::Rejected(self.client.describe(&reply)),
                })
            }
            (413, _) => Ok(BatchResult::Rejected(self.client.describe(&reply))),
            (400, Some(HecStatus { code: 10 | 28, .. })) => Err(Outage::permanent(ACK_IS_ON)),
            (400, Some(HecStatus { code: 14, .. })) => Err(Outage::permanent(ACK_IS_OFF)),
            _ => Err(self.client.outage(&reply)),
        }
    }
}

/// A GUID. Acknowledgements are numbered by channel, so no two exporters may share one.
fn new_channel() -> HeaderValue {
    let bytes = outgate_common::random::bytes::<16>();
    let groups = [0..4, 4..6, 6..8, 8..10, 10..16].map(|group| hex::encode(&bytes[group]));
    groups.join("-").parse().expect("a GUID is ASCII")
}

const JSON: &str = "application/json";
const CHANNEL: &str = "x-splunk-request-channel";
const ACK_IS_ON: &str = "this token requires indexer acknowledgement; turn `ack` on";
const ACK_IS_OFF: &str = "this token has no indexer acknowledgement; enable it, or turn `ack` off";
/// Splunk never says that a batch is lost, so after this long we send it again.
const ACK_TIMEOUT: Duration = Duration::from_secs(120);
/// The next batch waits for this one, so we ask soon, and then less often.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
