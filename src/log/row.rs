//! What the table says about one record.
//!
//! It reads plain JSON rather than a typed record, so that a later release's events still show.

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
        let Some(port) = self.text("port").filter(|_| self.0["event"] != "dns") else {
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
        let is_allowed = self.0["verdict"] == "allow";
        let is_judgement = self.0["event"] == "connect" || self.0["event"] == "packet";
        // A refusal opens with its cause; for what was allowed, the rule is the least news.
        let cause = labelled("rule", "rule");
        let (refusal, permission) = if is_allowed { (None, cause) } else { (cause, None) };
        let reason = self.text("reason").filter(|reason| reason != "rule" || !self.has("rule"));
        [
            reason.clone(),
            refusal,
            self.text("count").map(|count| format!("x{count}")),
            self.text("protocol")
                .filter(|protocol| is_judgement && Some(protocol) != reason.as_ref()),
            self.text("address").filter(|_| is_judgement && self.has("host")),
            self.words(["query_type", "answers"]),
            self.text("rcode").filter(|rcode| !rcode.eq_ignore_ascii_case("NOERROR")),
            labelled("withheld", "withheld"),
            self.words(["method", "path", "status"]),
            self.text("ended").filter(|ended| ended != "closed"),
            size("bytes_out", "out"),
            size("bytes_in", "in"),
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
