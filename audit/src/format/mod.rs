//! Turns stored records into what a SIEM reads. `docs/formats.md` has the mappings.
//!
//! A format takes the fields that its schema has a place for and carries the rest under their own
//! names, so nothing is lost, whichever release wrote the record.

mod cef;
mod ecs;
mod json;
mod ocsf;
mod record;

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;

use self::record::RawRecord;

/// A schema for exported events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// The record as it is stored.
    Json,
    /// The Open Cybersecurity Schema Framework, 1.8.
    Ocsf,
    /// The same at 1.1, for older consumers.
    Ocsf11,
    /// The Elastic Common Schema.
    Ecs,
    /// The Common Event Format.
    Cef,
}

/// A record in some format, and what a transport needs to know about it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RenderedEvent {
    /// `STREAM-SEQ`: the same each time that the record is rendered.
    pub id: String,
    /// When it was recorded.
    pub time: Timestamp,
    /// The machine.
    pub node: String,
    /// The record's `event`.
    pub kind: String,
    /// The verdict is `deny` or `would-deny`.
    pub denied: bool,
    /// One line of printable ASCII: a JSON object, or CEF.
    pub text: String,
}

/// A line is not a JSON object with `time`, `stream` and `seq`.
#[derive(Debug, thiserror::Error)]
#[error("the line is not a record: {0}")]
pub struct NotARecord(String);

/// A word names no [`Format`].
#[derive(Debug, thiserror::Error)]
#[error("unknown format {0:?}; the formats are json, ocsf, ocsf-1.1, ecs and cef")]
pub struct UnknownFormat(String);

impl Format {
    const ALL: [Self; 5] = [Self::Json, Self::Ocsf, Self::Ocsf11, Self::Ecs, Self::Cef];

    /// Renders one line of the journal, given without its newline.
    pub fn render(self, line: &str) -> Result<RenderedEvent, NotARecord> {
        let record = RawRecord::parse(line)?;
        let text = match self {
            Self::Json => line.to_owned(),
            Self::Ocsf => ocsf::render(&record, ocsf::OcsfVersion::V1_8),
            Self::Ocsf11 => ocsf::render(&record, ocsf::OcsfVersion::V1_1),
            Self::Ecs => ecs::render(&record),
            Self::Cef => cef::render(&record),
        };
        Ok(RenderedEvent {
            time: record.time,
            node: record.get("node").and_then(|node| node.decoded()).unwrap_or_default(),
            kind: record.word("event").to_owned(),
            denied: matches!(record.word("verdict"), "deny" | "would-deny"),
            text: crate::printable::escape(text.as_bytes()).unwrap_or(text),
            id: record.id,
        })
    }

    /// Whether [`RenderedEvent::text`] is a JSON object.
    pub fn is_json(self) -> bool {
        self != Self::Cef
    }

    fn name(self) -> &'static str {
        match self {
            Self::Json => "json",
            Self::Ocsf => "ocsf",
            Self::Ocsf11 => "ocsf-1.1",
            Self::Ecs => "ecs",
            Self::Cef => "cef",
        }
    }
}

impl FromStr for Format {
    type Err = UnknownFormat;

    fn from_str(word: &str) -> Result<Self, UnknownFormat> {
        let named = Self::ALL.into_iter().find(|format| format.name() == word);
        named.ok_or_else(|| UnknownFormat(word.into()))
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

const PRODUCT: &str = "Outgate";
const PRODUCT_VERSION: &str = env!("CARGO_PKG_VERSION");
