//! OpenTelemetry logs over HTTP, in the protocol's JSON encoding.

use std::fmt::{self, Write};

use serde_json::{Value, json};

use super::address::SinkUrl;
use super::http::{HttpClient, HttpReply};
use super::split::{BatchProtocol, BatchResult};
use super::{Delivery, Outage};
use crate::format::RenderedEvent;

pub(super) struct Otlp {
    client: HttpClient,
    url: String,
}

impl Otlp {
    pub(super) fn new(client: HttpClient, address: &SinkUrl) -> Self {
        Self { client, url: address.api("/v1/logs") }
    }

    /// A partial success must not be sent again, and does not say which records failed. So that
    /// none vanishes, all become dead letters.
    fn read_success(&self, reply: &HttpReply, sent: usize) -> Result<BatchResult, Outage> {
        if reply.body.is_empty() {
            return Ok(BatchResult::delivered(sent));
        }
        let answer: Value = reply.json().ok_or_else(|| self.client.outage(reply))?;
        let partial = member(&answer, "partialSuccess", "partial_success");
        let rejected = member(partial, "rejectedLogRecords", "rejected_log_records");
        let rejected = rejected.as_u64().or_else(|| rejected.as_str()?.parse().ok());
        let words = member(partial, "errorMessage", "error_message").as_str().unwrap_or_default();
        let words = self.client.quote(words);
        if let Some(count @ 1..) = rejected {
            let why = format!("among {sent} of which the receiver rejected {count}: {words}");
            return Ok(BatchResult::Settled(vec![Delivery::Refused(why); sent]));
        }
        if !words.is_empty() {
            tracing::warn!(warning = words, "the OTLP receiver took a batch with a warning");
        }
        Ok(BatchResult::delivered(sent))
    }
}

impl BatchProtocol for Otlp {
    fn send(&mut self, events: &[RenderedEvent]) -> Result<BatchResult, Outage> {
        let body = request(events).expect("a string takes any text");
        let reply = self.client.post(&self.url, "application/json", body.as_bytes())?;
        match reply.status {
            200..300 => self.read_success(&reply, events.len()),
            400 | 413 => Ok(BatchResult::Rejected(self.client.describe(&reply))),
            // Of the server's errors, the protocol lets us retry 502, 503 and 504 only.
            500 | 501 | 505.. => {
                Ok(BatchResult::Settled(vec![
                    Delivery::Refused(self.client.describe(&reply));
                    events.len()
                ]))
            }
            _ => Err(self.client.outage(&reply)),
        }
    }
}

/// Written as text: a tree of values would cost dozens of allocations for each record.
fn request(events: &[RenderedEvent]) -> Result<String, fmt::Error> {
    let scope = json!({ "name": "outgate", "version": env!("CARGO_PKG_VERSION") });
    let mut body = String::from(r#"{"resourceLogs":["#);
    for group in events.chunk_by(|one, other| one.node == other.node) {
        let service = attribute("service.name", "outgate");
        let host = attribute("host.name", &group[0].node);
        write!(body, r#"{{"resource":{{"attributes":[{service},{host}]}},"#)?;
        write!(body, r#""scopeLogs":[{{"scope":{scope},"logRecords":["#)?;
        for event in group {
            let (number, severity) = if event.denied { (13, "WARN") } else { (9, "INFO") };
            let name = json!(format!("outgate.{}", event.kind));
            write!(body, r#"{{"timeUnixNano":"{}","#, event.time.as_nanosecond().max(0))?;
            write!(body, r#""severityNumber":{number},"severityText":"{severity}","#)?;
            write!(body, r#""eventName":{name},"body":{{"stringValue":{}}},"#, json!(event.text))?;
            write!(body, r#""attributes":[{}]}},"#, attribute("log.record.uid", &event.id))?;
        }
        body.pop();
        body += "]}]},";
    }
    Ok(format!("{}]}}", body.trim_end_matches(',')))
}

fn attribute(key: &str, value: &str) -> String {
    format!(r#"{{"key":"{key}","value":{{"stringValue":{}}}}}"#, json!(value))
}

/// The protocol asks for camel case, but protobuf's JSON writers can be set to either.
fn member<'a>(object: &'a Value, camel: &str, snake: &str) -> &'a Value {
    object.get(camel).unwrap_or(&object[snake])
}
