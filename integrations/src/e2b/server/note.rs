//! What is known of a sandbox beyond what its shim knows. The shim keeps it as its note, and so it
//! outlives this process and its upgrades.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::e2b::keys::Key;
use crate::e2b::messages::Resources;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Note {
    pub(super) version: u32,
    pub(super) key: Key,
    pub(super) template: String,
    pub(super) started: Timestamp,
    pub(super) resources: Resources,
    pub(super) metadata: BTreeMap<String, String>,
    /// It opens the sandbox's commands and files.
    pub(super) access_token: String,
    /// It opens its ports, if they are not public.
    pub(super) traffic_token: String,
    pub(super) is_public: bool,
    /// The `Host` that its ports are sent.
    pub(super) host_mask: Option<String>,
    pub(super) idempotency_key: Option<String>,
    /// The timeout that it was made with, in seconds.
    pub(super) timeout: u64,
    pub(super) auto_pause: bool,
    pub(super) auto_resume: bool,
    /// How many seconds it is kept once it is paused.
    pub(super) retention: Option<u64>,
    /// Its caller's choices, as they are shown.
    pub(super) network: Value,
    pub(super) allow_internet_access: Option<bool>,
}

impl Note {
    pub(super) const VERSION: u32 = 1;

    pub(super) fn read(text: &str) -> Option<Self> {
        serde_json::from_str(text).ok().filter(|note: &Self| note.version == Self::VERSION)
    }

    pub(super) fn write(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// How long it is kept once it is paused.
    pub(super) fn paused_lifetime(&self) -> Duration {
        Duration::from_secs(self.retention.unwrap_or(MAX_RETENTION))
    }
}

/// A hundred years, in seconds.
pub(super) const MAX_RETENTION: u64 = 100 * 365 * 86_400;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_read_whole() {
        let text = include_str!("../../../fixtures/e2b-note-v1.json");
        let parse = |text: &str| serde_json::from_str::<Value>(text).unwrap();
        assert_eq!(parse(&Note::read(text).unwrap().write()), parse(text));
    }
}
