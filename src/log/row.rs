//! What the table says about one record.
//!
//! It reads plain JSON rather than a typed record, so that a later release's events still show.

use jiff::Timestamp;
use outgate_common::text::{duration, escaped, size};
use serde_json::Value;

/// The cells of a row, in printable ASCII.
pub(super) struct Row {
    pub(super) sandbox: String,
    pub(super) verdict: String,
    pub(super) event: String,
    /// What the record is about.
    pub(super) subject: String,
    /// The rest, with what matters most first, since a narrow terminal cuts the end.
    pub(super) detail: String,
}

impl Row {
    pub(super) fn of(line: &str) -> Self {
        let record = Fields(serde_json::from_str(line).unwrap_or_default());
        let cell = |key| record.text(key).unwrap_or_else(|| "-".into());
        let subject = record.destination().or_else(|| record.text("action"));
        Self {
            sandbox: cell("sandbox"),
            verdict: cell("verdict"),
            event: cell("event"),
            subject: subject.unwrap_or_else(|| "-".into()),
            detail: record.remarks().into_iter().flatten().collect::<Vec<_>>().join(", "),
        }
    }
}

struct Fields(Value);

impl Fields {
    fn destination(&self) -> Option<String> {
        let is_lookup = self.0["event"] == "dns"
            || self.0["event"] == "response" && self.0["protocol"] == "dns";
        let Some(port) = self.text("port").filter(|_| !is_lookup) else {
            return self.text("host").or_else(|| self.text("address"));
        };
        match self.text("host") {
            Some(host) => Some(format!("{host}:{port}")),
            None => self.text("address").map(|address| {
                if address.contains(':') {
                    format!("[{address}]:{port}")
                } else {
                    format!("{address}:{port}")
                }
            }),
        }
    }

    fn remarks(&self) -> impl IntoIterator<Item = Option<String>> {
        let labelled = |label, key| self.text(key).map(|text| format!("{label} {text}"));
        let size = |key, way| self.0[key].as_u64().map(|bytes| format!("{} {way}", size(bytes)));
        let is_open = self.0["event"] == "progress";
        let is_allowed = self.0["verdict"] == "allow" || is_open;
        let is_unanswered = (self.0["event"] == "request" || self.0["event"] == "dns")
            && self.has("request_id")
            && !self.has("status")
            && !self.has("rcode");
        let is_judgement = self.0["event"] == "connect" || self.0["event"] == "packet";
        // A refusal opens with its cause; for what was allowed, the rule is the least news.
        let cause = labelled("rule", "rule");
        let (refusal, permission) = if is_allowed { (None, cause) } else { (cause, None) };
        let reason = self.text("reason").filter(|reason| reason != "rule" || !self.has("rule"));
        [
            reason.clone(),
            refusal,
            self.text("count").map(|count| format!("x{count}")),
            self.occurred(),
            self.text("protocol")
                .filter(|protocol| is_judgement && Some(protocol) != reason.as_ref()),
            self.text("address").filter(|_| is_judgement && self.has("host")),
            self.words(["query_type", "answers"]),
            self.text("rcode").filter(|rcode| !rcode.eq_ignore_ascii_case("NOERROR")),
            labelled("withheld", "withheld"),
            self.words(["method", "path", "status"]).filter(|_| self.0["event"] != "push"),
            is_unanswered.then(|| "no answer yet".into()),
            (self.0["truncated"] == true).then(|| "cut short".into()),
            self.ref_updates(),
            labelled("refs", "refs"),
            labelled("sent as", "raw_path"),
            self.text("ended").filter(|ended| ended != "closed"),
            size("bytes_out", "out"),
            size("bytes_in", if is_open { "in so far" } else { "in" }),
            labelled("step", "step"),
            self.text("command"),
            labelled("status", "exit_status"),
            self.0["duration_ms"].as_u64().map(duration),
            self.text("interface"),
            self.text("detail"),
            labelled("uid", "uid"),
            permission,
        ]
    }

    /// When a gap began and how long it lasted, or when a late record's event happened.
    fn occurred(&self) -> Option<String> {
        let time = |key: &str| self.0[key].as_str()?.parse::<Timestamp>().ok();
        let (occurred, recorded) = (time("occurred")?, time("time")?);
        let day = |time: Timestamp| time.strftime("%F").to_string();
        let when = occurred.strftime(if day(occurred) == day(recorded) { "%T" } else { "%F %T" });
        let span = recorded.duration_since(occurred).as_millis().try_into().unwrap_or_default();
        Some(match self.0["event"] == "gap" {
            true => format!("since {when} ({})", duration(span)),
            false => format!("happened at {when}"),
        })
    }

    fn ref_updates(&self) -> Option<String> {
        let describe = |update: &Value| {
            let [name, old, new] = ["ref", "old", "new"].map(|key| escaped(&plain(&update[key])));
            let is_none = |commit: &str| commit.bytes().all(|digit| digit == b'0');
            match (is_none(&old), is_none(&new)) {
                (_, true) => format!("{name} deleted from {old:.COMMIT_DIGITS$}"),
                (true, false) => format!("{name} created at {new:.COMMIT_DIGITS$}"),
                (false, false) => format!("{name} {old:.COMMIT_DIGITS$}..{new:.COMMIT_DIGITS$}"),
            }
        };
        self.0["ref_updates"].as_array()?.iter().map(describe).reduce(|all, one| all + ", " + &one)
    }

    fn words<const N: usize>(&self, keys: [&str; N]) -> Option<String> {
        keys.into_iter().filter_map(|key| self.text(key)).reduce(|all, word| all + " " + &word)
    }

    fn has(&self, key: &str) -> bool {
        !self.0[key].is_null()
    }

    /// The only way from a record's text to a cell.
    fn text(&self, key: &str) -> Option<String> {
        Some(escaped(&plain(&self.0[key]))).filter(|text| !text.is_empty())
    }
}

fn plain(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join(" "),
        other => other.to_string(),
    }
}

/// Enough for git to find a commit by; `--json` has them all.
const COMMIT_DIGITS: usize = 10;
