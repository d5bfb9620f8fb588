//! The Common Event Format: a header of our own words, then `key=value` pairs.
//!
//! A value keeps its JSON escapes under CEF's, so it holds no line break even once it is parsed.

use std::fmt::Write;

use jiff::Timestamp;

use super::json::{IN_MEMORY, USUAL_EVENT_BYTES};
use super::record::{RawJson, RawRecord, Severity, is_plain};
use super::{PRODUCT, PRODUCT_VERSION};
use crate::printable;

pub(super) fn render(record: &RawRecord) -> String {
    let mut line = CefLine(String::with_capacity(USUAL_EVENT_BYTES));
    line.header(record);
    line.text("cat", record.text("event"));
    line.text("act", record.text("verdict").or_else(|| record.text("action")));
    line.text("reason", record.reason());
    line.text("dvchost", record.text("node"));
    line.number("cnt", record.number("count"));
    let (person, caller) = record.user_ids();
    line.number("suid", person.and_then(|id| id.parse().ok()));
    line.number("duid", caller.and_then(|id| id.parse().ok()));
    line.text("suser", record.text("user"));
    line.text("sourceServiceName", record.text("via"));
    // A command's own name has `sproc`.
    let process = record.get("command").is_none().then(|| record.process()).flatten();
    line.number("spid", process.map(|it| it.pid));
    line.text("cs6Label=grant cs6", record.grant_or_question());
    let expires = record.word("expires").parse::<Timestamp>().ok();
    line.number(
        "deviceCustomDate1Label=expires deviceCustomDate1",
        expires.map(Timestamp::as_millisecond),
    );
    for (key, label, name) in CUSTOM_STRINGS {
        if let Some(value) = record.text(name) {
            line.0.extend([" ", label, "=", name]);
            line.text(key, Some(value));
        }
    }
    if record.is_traffic() {
        line.traffic(record);
    }

    if let Some((began, ended)) = record.gap_span() {
        line.number("start", Some(began.as_millisecond()));
        line.number("end", Some(ended.as_millisecond()));
    }

    // What a sandbox can make long comes last: a receiver that cuts lines loses nothing else.
    let asked = |name| (!record.repeats_request()).then(|| record.text(name))?;
    let chosen = [
        ("dhost", record.text("host")),
        ("sproc", record.text("command").or(process.and_then(|it| it.exe))),
        ("msg", record.message()),
        ("requestMethod", asked("method")),
        ("request", asked("path")),
    ];
    let is_long = |name: RawJson| name.string().is_some_and(|name| OWN_TEXTS.contains(&name));
    for (name, value) in record.rest().filter(|&(name, _)| !is_long(name)) {
        line.own(name, value);
    }
    for (key, value) in chosen {
        line.text(key, value);
    }
    for (name, value) in record.rest().filter(|&(name, _)| is_long(name)) {
        line.own(name, value);
    }
    line.0
}

struct CefLine(String);

impl CefLine {
    fn header(&mut self, record: &RawRecord) {
        let plain = |name| Some(record.word(name)).filter(|w| !w.is_empty() && is_plain(w));
        let kind = plain("event").unwrap_or("unknown");
        let outcome = plain("verdict").or_else(|| plain("action"));
        let severity = match record.severity() {
            Severity::Informational => 1,
            Severity::Low => 3,
            Severity::Medium => 5,
            Severity::High => 8,
        };
        self.0.extend(["CEF:0|", PRODUCT, "|", PRODUCT, "|", PRODUCT_VERSION, "|"]);
        // The class, then the name.
        for separator in [":", " "] {
            self.0.push_str(kind);
            self.0.extend(outcome.into_iter().flat_map(|outcome| [separator, outcome]));
            self.0.push('|');
        }
        let time = record.time.as_millisecond();
        write!(self.0, "{severity}|rt={time} externalId={}", record.id).expect(IN_MEMORY);
    }

    fn traffic(&mut self, record: &RawRecord) {
        let inbound = record.is_inbound();
        self.number("deviceDirection", Some(i64::from(!inbound)));
        if let Some(transport) = record.transport() {
            self.0.extend([" proto=", transport]);
        }
        self.text("app", record.text("protocol"));

        // Older readers take only IPv4 in `src` and `dst`.
        let address = record.address();
        match (address.and_then(RawJson::ip).is_some_and(|ip| ip.is_ipv6()), inbound) {
            (false, true) => self.text("src", address),
            (false, false) => self.text("dst", address),
            (true, true) => self.text("c6a2Label=source c6a2", address),
            (true, false) => self.text("c6a3Label=destination c6a3", address),
        }
        self.number("dpt", record.port());
        // CEF's `in` runs from the source to the destination.
        let (sent, received) = record.bytes();
        self.number("in", sent);
        self.number("out", received);
    }

    fn number(&mut self, key: &str, number: Option<i64>) {
        if let Some(number) = number {
            write!(self.0, " {key}={number}").expect(IN_MEMORY);
        }
    }

    fn text(&mut self, key: &str, value: Option<RawJson>) {
        if let Some(value) = value {
            self.0.extend([" ", key]);
            self.value(value);
        }
    }

    /// Keys are letters and digits: `query_type` becomes `outgateQueryType`.
    fn own(&mut self, name: RawJson, value: RawJson) {
        self.0.push_str(" outgate");
        let name = name.string().unwrap_or_default();
        for word in name.split(|letter: char| !letter.is_ascii_alphanumeric()) {
            if let Some((first, others)) = word.split_at_checked(1) {
                self.0.extend(first.chars().map(|letter| letter.to_ascii_uppercase()));
                self.0.push_str(others);
            }
        }
        self.value(value);
    }

    fn value(&mut self, value: RawJson) {
        self.0.push('=');
        let text = value.string().unwrap_or(value.json());
        let is_safe = |byte| matches!(byte, b' '..=b'~') && !matches!(byte, b'\\' | b'=' | b'|');
        if text.bytes().all(is_safe) && text.trim_matches(' ') == text {
            return self.0.push_str(text);
        }
        let text = printable::escape(text.as_bytes()).unwrap_or_else(|| text.into());
        for (index, letter) in text.char_indices() {
            match letter {
                '\\' => self.0.push_str(r"\\"),
                '=' => self.0.push_str(r"\="),
                // Legal, but a reader that searches for a header would find a second one.
                '|' => self.0.push_str(r"\\u007c"),
                // Readers trim values.
                ' ' if index == 0 || index + 1 == text.len() => self.0.push_str(r"\\u0020"),
                _ => self.0.push(letter),
            }
        }
    }
}

/// The key, the key of its label, and the record's field.
const CUSTOM_STRINGS: [(&str, &str, &str); 5] = [
    ("cs1", "cs1Label", "sandbox"),
    ("cs2", "cs2Label", "sandbox_id"),
    ("cs3", "cs3Label", "rule"),
    ("cs4", "cs4Label", "policy"),
    ("cs5", "cs5Label", "flow"),
];

/// The fields that a sandbox can make long, and that may be left with a key of our own.
const OWN_TEXTS: [&str; 8] =
    ["method", "path", "raw_path", "calls", "refs", "ref_updates", "process", "justification"];
