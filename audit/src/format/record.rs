//! A stored record, split into fields whose values stay JSON text.
//!
//! Values are copied rather than decoded and encoded again. That is fast, and a sandbox's text never
//! exists here without its escapes.

use std::cell::Cell;
use std::fmt;
use std::net::IpAddr;

use jiff::Timestamp;
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::NotARecord;

/// Remembers which fields a format has taken. A field of an unexpected type cannot be taken, so it
/// ends up in [`Self::rest`] instead of breaking a schema.
pub(super) struct RawRecord<'a> {
    pub(super) id: String,
    pub(super) time: Timestamp,
    fields: RawFields<'a>,
}

/// One valid JSON value.
#[derive(Clone, Copy)]
pub(super) struct RawJson<'a>(&'a str);

/// The parts of a record's `process`.
#[derive(Clone, Copy)]
pub(super) struct RawProcess<'a> {
    pub(super) pid: i64,
    pub(super) exe: Option<RawJson<'a>>,
}

/// How much a record should worry its reader.
#[derive(Clone, Copy)]
pub(super) enum Severity {
    Informational,
    Low,
    Medium,
    High,
}

impl<'a> RawRecord<'a> {
    pub(super) fn parse(line: &'a str) -> Result<Self, NotARecord> {
        let fields = serde_json::from_str(line).map_err(|error| NotARecord(error.to_string()))?;
        let mut record = Self { id: String::new(), time: Timestamp::MIN, fields };
        let lacks = |name| NotARecord(format!("it has no valid `{name}`"));
        record.time = record.word("time").parse().map_err(|_| lacks("time"))?;
        let seq = record.get("seq").filter(|seq| seq.number().is_some());
        let seq = seq.ok_or_else(|| lacks("seq"))?;
        // The id goes into headers and keys as it is.
        let stream = record.word("stream");
        if stream.is_empty() || !is_plain(stream) {
            return Err(lacks("stream"));
        }
        record.id = [stream, "-", seq.0].concat();
        Ok(record)
    }

    /// Looks at a field without taking it.
    pub(super) fn get(&self, name: &str) -> Option<RawJson<'a>> {
        self.field(name).map(|field| field.value)
    }

    /// Looks at a string, escapes and all. It is empty if there is none.
    pub(super) fn word(&self, name: &str) -> &'a str {
        self.get(name).and_then(RawJson::string).unwrap_or_default()
    }

    /// Takes a field if `convert` accepts it.
    pub(super) fn take<T>(
        &self,
        name: &str,
        convert: impl FnOnce(RawJson<'a>) -> Option<T>,
    ) -> Option<T> {
        let field = self.field(name)?;
        convert(field.value).inspect(|_| field.taken.set(true))
    }

    pub(super) fn text(&self, name: &str) -> Option<RawJson<'a>> {
        self.take(name, RawJson::text)
    }

    pub(super) fn number(&self, name: &str) -> Option<i64> {
        self.take(name, RawJson::number)
    }

    pub(super) fn address(&self) -> Option<RawJson<'a>> {
        self.take("address", |value| value.ip().map(|_| value))
    }

    pub(super) fn port(&self) -> Option<i64> {
        self.take("port", |value| value.0.parse::<u16>().ok().map(i64::from))
    }

    /// Takes a list of strings.
    pub(super) fn texts(&self, name: &str) -> Option<Vec<RawJson<'a>>> {
        self.take(name, |value| {
            let items: Vec<&RawValue> = serde_json::from_str(value.0).ok()?;
            items.into_iter().map(|item| RawJson(item.get()).text()).collect()
        })
    }

    /// Takes `process`, unless it has a member that would then be lost.
    pub(super) fn process(&self) -> Option<RawProcess<'a>> {
        self.take("process", |value| {
            let RawFields(members) = serde_json::from_str(value.0).ok()?;
            let member = |name| members.iter().find(|it| it.name == name).map(|it| it.value);
            let (pid, exe) = (member("pid")?.number()?, member("exe").and_then(RawJson::text));
            (members.len() == 1 + usize::from(exe.is_some())).then_some(RawProcess { pid, exe })
        })
    }

    /// Takes the person's uid, and that of the caller if it acted for them, as sudo and a webhook do.
    pub(super) fn user_ids(&self) -> (Option<&'a str>, Option<&'a str>) {
        let id = |name| self.take(name, |uid| uid.number().map(|_| uid.0));
        if self.is_on_behalf() { (id("login_uid"), id("uid")) } else { (id("uid"), None) }
    }

    /// Whether `uid` is not the person's own.
    pub(super) fn is_on_behalf(&self) -> bool {
        self.get("login_uid").or_else(|| self.get("via")).is_some()
    }

    /// The id that a question, the grant of its approval and that grant's traffic share.
    pub(super) fn grant_or_question(&self) -> Option<RawJson<'a>> {
        self.get("grant").or_else(|| self.get("question")).and_then(RawJson::text)
    }

    /// Takes the reason's code, or else the reason that a person gave.
    pub(super) fn reason(&self) -> Option<RawJson<'a>> {
        self.text("reason").or_else(|| (!self.is_question()).then(|| self.text("justification"))?)
    }

    /// Takes the sentence for people. What a sandbox says for itself goes there, and never where it
    /// could pass for a reason of ours.
    pub(super) fn message(&self) -> Option<RawJson<'a>> {
        self.text("detail").or_else(|| self.is_question().then(|| self.text("justification"))?)
    }

    /// Takes a whole flow's bytes. Those of a `progress` stay out of the fields that a consumer adds
    /// up, since its `close` has them again.
    pub(super) fn bytes(&self) -> (Option<i64>, Option<i64>) {
        if self.is_progress() { (None, None) } else { self.bytes_so_far() }
    }

    /// Takes the duration, unless it is a `progress`'s, for the same reason.
    pub(super) fn duration(&self, units_a_millisecond: i64) -> Option<i64> {
        let scaled = |ms: RawJson| ms.number()?.checked_mul(units_a_millisecond);
        self.take("duration_ms", |ms| scaled(ms).filter(|_| !self.is_progress()))
    }

    /// When a gap began and ended, if the record says.
    pub(super) fn gap_span(&self) -> Option<(Timestamp, Timestamp)> {
        let began = (self.word("event") == "gap").then(|| self.word("occurred").parse().ok())??;
        Some((began, self.time))
    }

    /// Takes the bytes from the side that opened the flow, and those to it.
    pub(super) fn bytes_so_far(&self) -> (Option<i64>, Option<i64>) {
        let (from_sandbox, to_sandbox) = (self.number("bytes_out"), self.number("bytes_in"));
        if self.is_inbound() { (to_sandbox, from_sandbox) } else { (from_sandbox, to_sandbox) }
    }

    /// The names and values that were not taken, in their order.
    pub(super) fn rest(&self) -> impl Iterator<Item = (RawJson<'a>, RawJson<'a>)> {
        self.fields.0.iter().filter(|field| !field.taken.get()).map(|f| (f.key, f.value))
    }

    /// Whether it has a destination. An approval has that of its question.
    pub(super) fn is_traffic(&self) -> bool {
        matches!(self.word("event"), "dns" | "connect" | "close" | "request" | "packet" | "secret")
            || self.is_progress()
            || self.continues_request()
            || self.is_approval()
    }

    pub(super) fn is_progress(&self) -> bool {
        self.word("event") == "progress"
    }

    pub(super) fn is_approval(&self) -> bool {
        self.word("event") == "approval"
    }

    /// Whether it speaks of a request or a lookup that has a record of its own. What was asked then
    /// stays out of the fields by which a consumer counts requests and lookups.
    pub(super) fn repeats_request(&self) -> bool {
        self.continues_request() || self.is_approval()
    }

    fn is_question(&self) -> bool {
        self.is_approval() && matches!(self.word("action"), "ask" | "update")
    }

    fn continues_request(&self) -> bool {
        matches!(self.word("event"), "response" | "push")
    }

    pub(super) fn is_lookup(&self) -> bool {
        self.word("event") == "dns" || self.continues_request() && self.word("protocol") == "dns"
    }

    pub(super) fn is_inbound(&self) -> bool {
        self.word("direction") == "in"
    }

    /// A `dns` record does not say whether the query came over UDP or TCP.
    pub(super) fn transport(&self) -> Option<&'static str> {
        match self.word("protocol") {
            "tls" | "http" | "tcp" => Some("tcp"),
            "udp" => Some("udp"),
            "icmp" => Some("icmp"),
            _ => None,
        }
    }

    /// The scheme of a request's URL. An inspected request has its connection's protocol, `tls`.
    pub(super) fn scheme(&self) -> Option<&'static str> {
        match self.word("protocol") {
            "tls" => Some("https"),
            "http" => Some("http"),
            _ => None,
        }
    }

    pub(super) fn severity(&self) -> Severity {
        match (self.word("event"), self.word("action"), self.word("verdict")) {
            (_, "tamper", _) => Severity::High,
            ("gap", ..) | (_, "quarantine" | "reject", _) | (.., "deny") => Severity::Medium,
            ("secret", "echo", _) => Severity::Medium,
            (.., "would-deny") | ("secret", ..) | ("approval", "ask", _) => Severity::Low,
            _ => Severity::Informational,
        }
    }

    fn field(&self, name: &str) -> Option<&Field<'a>> {
        self.fields.0.iter().find(|field| field.name == name)
    }
}

impl<'a> RawJson<'a> {
    pub(super) fn json(self) -> &'a str {
        self.0
    }

    /// What stands between a string's quotes.
    pub(super) fn string(self) -> Option<&'a str> {
        self.0.strip_prefix('"')?.strip_suffix('"')
    }

    /// Itself, if it is a string that any schema takes.
    pub(super) fn text(self) -> Option<Self> {
        self.string().filter(|text| (1..=MAX_TEXT_BYTES).contains(&text.len())).map(|_| self)
    }

    /// The schemas' integers are signed, and none of ours is negative.
    pub(super) fn number(self) -> Option<i64> {
        self.0.parse().ok().filter(|number| *number >= 0)
    }

    pub(super) fn ip(self) -> Option<IpAddr> {
        self.string()?.parse().ok()
    }

    pub(super) fn decoded(self) -> Option<String> {
        serde_json::from_str(self.0).ok()
    }
}

/// Whether it needs no escape in any format.
pub(super) fn is_plain(word: &str) -> bool {
    word.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_'))
}

struct RawFields<'a>(Vec<Field<'a>>);

struct Field<'a> {
    key: RawJson<'a>,
    /// The key without its quotes.
    name: &'a str,
    value: RawJson<'a>,
    taken: Cell<bool>,
}

impl<'de> Deserialize<'de> for RawFields<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::with_capacity(USUAL_FIELDS)))
    }
}

impl<'de> Visitor<'de> for RawFields<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = map.next_entry::<&RawValue, &RawValue>()? {
            let (key, value) = (RawJson(key.get()), RawJson(value.get()));
            let name = key.string().unwrap_or_default();
            self.0.push(Field { key, name, value, taken: Cell::new(false) });
        }
        Ok(self)
    }
}

/// OCSF 1.1 allows no longer string.
const MAX_TEXT_BYTES: usize = 65_535;

/// Few records have more, so the list is allocated once.
const USUAL_FIELDS: usize = 32;
