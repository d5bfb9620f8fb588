//! Which records `outgate log`, its summary, its report and `outgate top` take.

use std::net::IpAddr;

use anyhow::ensure;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use ipnet::IpNet;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use jiff::{Span, SpanRelativeTo, Timestamp};
use outgate_api::record::Verdict;
use outgate_audit::{Line, Reader};
use outgate_policy::NamePattern;
use serde::Deserialize;
use serde_json::Value;

use super::advise;
use super::seen::Seen;
use crate::options::{Options, parse_label};

/// A record must pass every flag. A repeated `--host` or `--verdict` offers a choice.
#[derive(clap::Args)]
pub(crate) struct Filter {
    /// Only what was denied, or would be outside audit mode
    #[arg(long, conflicts_with = "verdict")]
    denied: bool,
    /// Only records with this verdict; repeat for any of several
    #[arg(long, value_parser = verdicts())]
    verdict: Vec<Verdict>,
    /// Only the sandbox with this name or id
    #[arg(long, value_name = "NAME")]
    sandbox: Option<String>,
    /// Only sandboxes with this label; repeat for all of several
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_label)]
    label: Vec<(String, String)>,
    /// Only this name, pattern (*.example.com), address or CIDR; repeat for any of several
    #[arg(long, value_parser = parse_host)]
    host: Vec<Host>,
    /// Start this long ago (10m, 2h, 7d), at a date (2026-12-25, UTC) or at an RFC 3339 time
    #[arg(long, value_name = "TIME", value_parser = |text: &str| parse_since(text, Timestamp::now()))]
    pub(crate) since: Option<Timestamp>,
    /// Stop just before this time, written as for --since
    #[arg(long, value_name = "TIME", value_parser = |text: &str| parse_since(text, Timestamp::now()))]
    pub(crate) until: Option<Timestamp>,
}

impl Filter {
    /// The journal from `since` on.
    pub(crate) fn open(&self, options: &Options) -> anyhow::Result<Reader> {
        if let Some((since, until)) = self.since.zip(self.until) {
            ensure!(since < until, "--since ({since:.0}) must be before --until ({until:.0})");
        }
        Reader::open(&options.audit_dir(), self.since).map_err(advise)
    }

    /// Like [`select`](Self::select), but parses the line only if it must.
    pub(super) fn admits(&self, line: Line<'_>) -> bool {
        if self.is_only_time() { self.is_in_time(line) } else { self.select(line).is_some() }
    }

    /// Applies all but `since`, which the reader does.
    pub(crate) fn select<'a>(&self, line: Line<'a>) -> Option<Seen<'a>> {
        let seen = self.is_in_time(line).then(|| Seen::of(line.text))?;
        let is_named = |name: &String| seen.sandbox == *name || seen.sandbox_id == *name;
        // A gap may stand for denials, and hiding it would make the list look complete.
        let passes = (!self.denied || seen.is_denial() || seen.event == "gap")
            && (self.verdict.is_empty() || self.verdict.iter().any(|&verdict| seen.is(verdict)))
            && self.sandbox.as_ref().is_none_or(is_named)
            && (self.host.is_empty() || self.host.iter().any(|host| host.matches(&seen)))
            && (self.label.is_empty() || self.has_labels(line.text));
        passes.then_some(seen)
    }

    pub(crate) fn is_only_time(&self) -> bool {
        !self.denied
            && self.verdict.is_empty()
            && self.sandbox.is_none()
            && self.label.is_empty()
            && self.host.is_empty()
    }

    /// The flags that would choose the same records again.
    pub(crate) fn flags(&self) -> Vec<String> {
        let mut flags = Vec::from_iter(self.denied.then(|| "--denied".to_owned()));
        flags.extend(self.verdict.iter().map(|verdict| format!("--verdict {verdict}")));
        flags.extend(self.sandbox.iter().map(|name| format!("--sandbox {name}")));
        flags.extend(self.label.iter().map(|(key, value)| format!("--label {key}={value}")));
        flags.extend(self.host.iter().map(|host| format!("--host {}", host.text)));
        flags.extend(self.since.map(|time| format!("--since {time:.0}")));
        flags.extend(self.until.map(|time| format!("--until {time:.0}")));
        flags
    }

    /// A late record does not end the reading: the clock may have been set back since.
    fn is_in_time(&self, line: Line<'_>) -> bool {
        self.until.is_none_or(|until| line.time < until)
    }

    fn has_labels(&self, line: &str) -> bool {
        #[derive(Deserialize)]
        struct Labelled {
            labels: Value,
        }
        serde_json::from_str(line).is_ok_and(|Labelled { labels }| {
            self.label.iter().all(|(key, value)| labels[key] == *value)
        })
    }
}

#[derive(Clone)]
struct Host {
    text: String,
    place: Place,
}

#[derive(Clone)]
enum Place {
    Names(NamePattern),
    Addresses(IpNet),
}

impl Host {
    fn matches(&self, seen: &Seen<'_>) -> bool {
        match &self.place {
            Place::Names(pattern) => pattern.matches(&seen.host),
            Place::Addresses(net) => seen.address.parse().is_ok_and(|ip: IpAddr| net.contains(&ip)),
        }
    }
}

fn parse_host(text: &str) -> Result<Host, String> {
    let place = match text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)) {
        Ok(net) => Place::Addresses(net),
        Err(_) => Place::Names(text.parse()?),
    };
    Ok(Host { text: text.into(), place })
}

fn verdicts() -> impl TypedValueParser<Value = Verdict> {
    PossibleValuesParser::new(Verdict::ALL.iter().map(|verdict| verdict.as_str()))
        .try_map(|text| serde_json::from_value::<Verdict>(text.into()))
}

pub(crate) fn parse_since(text: &str, now: Timestamp) -> Result<Timestamp, &'static str> {
    let in_utc = || Offset::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
    let ago = || {
        let span = text.parse::<Span>().ok()?.abs();
        now.checked_sub(span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?).ok()
    };
    text.parse().ok().or_else(in_utc).or_else(ago).ok_or(
        "expected a duration such as 10m or 7d, a date such as 2026-12-25, or a time such as \
         2026-12-25T10:00:00Z",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn since_takes_durations_dates_and_times() {
        let now = "2026-12-25T10:00:00Z".parse().unwrap();
        for (text, expected) in [
            ("90s", "2026-12-25T09:58:30Z"),
            ("10m", "2026-12-25T09:50:00Z"),
            ("2h30m", "2026-12-25T07:30:00Z"),
            ("7d", "2026-12-18T10:00:00Z"),
            ("1 hour ago", "2026-12-25T09:00:00Z"),
            ("2026-12-01", "2026-12-01T00:00:00Z"),
            ("2026-12-01 08:15", "2026-12-01T08:15:00Z"),
            ("2026-12-01T08:15:00+02:00", "2026-12-01T06:15:00Z"),
        ] {
            assert_eq!(parse_since(text, now), Ok(expected.parse().unwrap()), "{text}");
        }
        for text in ["", "10", "soon", "2026-13-01", "7000000d"] {
            assert!(parse_since(text, now).is_err(), "{text}");
        }
    }
}
