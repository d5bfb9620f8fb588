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
        // A question's rule only repeats its subject, so the answer and the person come first.
        let is_approval = self.0["event"] == "approval";
        let (refusal, permission) =
            if is_allowed || is_approval { (None, cause) } else { (cause, None) };
        let is_about_grant = self.0["event"] == "policy" && self.has("grant");
        let reason = self.text("reason").filter(|reason| reason != "rule" || !self.has("rule"));
        [
            self.text("action").filter(|_| is_approval && self.destination().is_some()),
            reason.clone(),
            refusal,
            self.person(),
            self.time("expires").map(|when| format!("until {when}")),
            labelled("secrets in reach:", "secret").filter(|_| is_approval),
            self.text("count").map(|count| format!("x{count}")),
            self.occurred(),
            self.text("protocol")
                .filter(|protocol| is_judgement && Some(protocol) != reason.as_ref()),
            self.text("address").filter(|_| is_judgement && self.has("host")),
            self.words(["query_type", "answers"]),
            self.text("rcode").filter(|rcode| !rcode.eq_ignore_ascii_case("NOERROR")),
            labelled("withheld", "withheld"),
            self.words(["method", "path", "status"]).filter(|_| self.0["event"] != "push"),
            self.text("calls"),
            labelled("at", "pointer"),
            is_unanswered.then(|| "no answer yet".into()),
            (self.0["truncated"] == true).then(|| "cut short".into()),
            self.ref_updates(),
            labelled("refs", "refs"),
            labelled("sent as", "raw_path"),
            self.text("ended").filter(|ended| ended != "closed"),
            size("bytes_out", "out"),
            size("bytes_in", if is_open { "in so far" } else { "in" }),
            self.process(),
            labelled("step", "step"),
            self.text("command"),
            labelled("status", "exit_status"),
            self.0["duration_ms"].as_u64().map(duration),
            self.text("interface"),
            self.text("detail").filter(|_| !is_about_grant || !self.has("rule")),
            self.justification(),
            labelled("uid", "uid"),
            permission,
            labelled("question", "question"),
            labelled("grant", "grant").filter(|_| self.0["grant"] != self.0["question"]),
        ]
    }

    /// Who asked for a change, if the record knows more than the caller's `uid`.
    fn person(&self) -> Option<String> {
        let name = self.text("user").or_else(|| Some(format!("uid {}", self.text("login_uid")?)));
        let parts = [("by", name), ("via", self.text("via"))].into_iter();
        let parts = parts.filter_map(|(word, text)| Some(format!("{word} {}", text?)));
        parts.reduce(|all, part| all + " " + &part)
    }

    /// In quotes that the text cannot end, so that it cannot pass for another remark.
    fn justification(&self) -> Option<String> {
        let is_from_sandbox = self.0["event"] == "approval"
            && (self.0["action"] == "ask" || self.0["action"] == "update");
        let label = if is_from_sandbox { "the sandbox says" } else { "reason" };
        Some(format!("{label} {}", quoted(self.0["justification"].as_str()?)))
    }

    fn process(&self) -> Option<String> {
        let process = &self.0["process"];
        let pid = process["pid"].as_u64()?;
        let is_plain = |exe: &str| exe.bytes().all(|byte| byte.is_ascii_graphic() && byte != b',');
        Some(match process["exe"].as_str().filter(|exe| !exe.is_empty()) {
            Some(exe) if is_plain(exe) => format!("pid {pid} {exe}"),
            Some(exe) => format!("pid {pid} {}", quoted(exe)),
            None => format!("pid {pid}"),
        })
    }

    /// The time of day, with the date if it is not the record's own.
    fn time(&self, key: &str) -> Option<String> {
        let (time, recorded) = (self.timestamp(key)?, self.timestamp("time")?);
        let day = |time: Timestamp| time.strftime("%F").to_string();
        Some(time.strftime(if day(time) == day(recorded) { "%T" } else { "%F %T" }).to_string())
    }

    fn timestamp(&self, key: &str) -> Option<Timestamp> {
        self.0[key].as_str()?.parse().ok()
    }

    /// When a gap began and how long it lasted, or when a late record's event happened.
    fn occurred(&self) -> Option<String> {
        let (occurred, recorded) = (self.timestamp("occurred")?, self.timestamp("time")?);
        let when = self.time("occurred")?;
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

fn quoted(text: &str) -> String {
    format!("\"{}\"", escaped(&text.replace('\\', r"\\").replace('"', r#"\""#)))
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
