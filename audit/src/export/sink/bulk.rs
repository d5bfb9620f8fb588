//! The Bulk API of Elasticsearch and OpenSearch.

use std::fmt::Write;

use serde::Deserialize;
use serde_json::{Value, json};

use super::address::SinkUrl;
use super::http::HttpClient;
use super::split::{BatchProtocol, BatchResult};
use super::{Delivery, Outage};
use crate::format::{Format, RenderedEvent};

pub(super) struct Bulk {
    client: HttpClient,
    url: String,
    /// As a JSON string.
    index: String,
    format: Format,
}

#[derive(Deserialize)]
struct Results {
    errors: bool,
    #[serde(default)]
    items: Vec<BulkItem>,
}

#[derive(Deserialize)]
struct BulkItem {
    create: ItemResult,
}

#[derive(Deserialize)]
struct ItemResult {
    status: u16,
    #[serde(default)]
    error: Value,
}

impl Bulk {
    /// The path's last segment is the index or data stream, and what precedes it a proxy's prefix.
    pub(super) fn new(client: HttpClient, address: &SinkUrl, format: Format) -> Self {
        let path = address.path.trim_end_matches('/').trim_end_matches("/_bulk");
        let (prefix, index) = path.rsplit_once('/').unwrap_or(("", DEFAULT_INDEX));
        let mut url = format!("{}{prefix}/_bulk", address.origin);
        if let Some(pipeline) = address.options.get("pipeline") {
            url += "?pipeline=";
            url.extend(form_urlencoded::byte_serialize(pipeline.as_bytes()));
        }
        Self { client, url, index: json!(index).to_string(), format }
    }

    /// `create` is the one action that data streams take, and with our id it stores nothing twice.
    fn actions(&self, events: &[RenderedEvent]) -> String {
        let mut body = String::new();
        for RenderedEvent { id, time, text, .. } in events {
            let (index, id) = (&self.index, json!(id));
            writeln!(body, r#"{{"create":{{"_index":{index},"_id":{id}}}}}"#)
                .and_then(|()| match text.strip_prefix('{') {
                    // Data streams require this field, which only ECS has.
                    Some(members) if !matches!(self.format, Format::Ecs) => {
                        writeln!(body, r#"{{"@timestamp":"{time}",{members}"#)
                    }
                    _ => writeln!(body, "{text}"),
                })
                .expect("a string takes any text");
        }
        body
    }

    fn settle(&self, items: &[BulkItem]) -> Result<BatchResult, Outage> {
        let fates: Vec<_> = items.iter().map(|item| self.fate(&item.create)).collect();
        match items.first() {
            Some(BulkItem { create }) if fates.iter().all(|fate| *fate == Delivery::Retry) => {
                Err(Outage {
                    cause: format!("the index stored nothing ({})", self.describe(create)),
                    retry_after: None,
                    is_permanent: !matches!(create.status, 408 | 429 | 500..),
                })
            }
            _ => Ok(BatchResult::Settled(fates)),
        }
    }

    fn fate(&self, outcome: &ItemResult) -> Delivery {
        let kind = outcome.error["type"].as_str().unwrap_or_default();
        match outcome.status {
            // A conflict is our own earlier attempt, whose answer we missed.
            200..300 | 409 => Delivery::Delivered,
            // No permission, no index, or no room: the record is not at fault.
            401 | 403 | 404 | 408 | 429 => Delivery::Retry,
            400..500 if !FAULTS_OF_THE_INDEX.contains(&kind) => {
                Delivery::Refused(self.describe(outcome))
            }
            _ => Delivery::Retry,
        }
    }

    fn describe(&self, ItemResult { status, error }: &ItemResult) -> String {
        let words = match (error["type"].as_str(), error["reason"].as_str()) {
            (Some(kind), Some(reason)) => format!("{kind}: {reason}"),
            _ => error.to_string(),
        };
        format!("status {status}: {}", self.client.quote(&words))
    }
}

impl BatchProtocol for Bulk {
    fn send(&mut self, events: &[RenderedEvent]) -> Result<BatchResult, Outage> {
        let body = self.actions(events);
        let reply = self.client.post(&self.url, "application/x-ndjson", body.as_bytes())?;
        match (reply.status, reply.json()) {
            (200, Some(Results { errors: false, .. })) => Ok(BatchResult::delivered(events.len())),
            (200, Some(Results { items, .. })) if items.len() == events.len() => {
                self.settle(&items)
            }
            (400 | 413, _) => Ok(BatchResult::Rejected(self.client.describe(&reply))),
            _ => Err(self.client.outage(&reply)),
        }
    }
}

/// Elasticsearch's own template makes a data stream of any `logs-*-*`.
const DEFAULT_INDEX: &str = "logs-outgate-default";
/// These come with status 400, and would meet every record alike.
const FAULTS_OF_THE_INDEX: [&str; 4] = [
    "cluster_block_exception",
    "index_closed_exception",
    "invalid_index_name_exception",
    "validation_exception",
];
