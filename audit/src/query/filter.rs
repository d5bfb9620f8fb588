//! Which records `log`, its summary, its report, `top`, `policy learn` and `policy replay` take.

use std::net::IpAddr;
use std::path::Path;
use std::str::FromStr;

use ipnet::IpNet;
use jiff::Timestamp;
use outgate_api::record::Verdict;
use outgate_policy::{NamePattern, Policy, Source};
use serde::Deserialize;
use serde_json::Value;

use super::fields::Fields;
use super::policy_filter::PolicyFilter;
use crate::reader::{Line, ReadError, Reader};

/// A record must pass every part. Several hosts or verdicts offer a choice.
#[derive(Default)]
pub struct Filter {
    /// Only what was denied, or would be outside audit mode.
    pub denied: bool,
    /// Only records with one of these verdicts.
    pub verdict: Vec<Verdict>,
    /// Only the sandbox with this name or id.
    pub sandbox: Option<String>,
    /// Only sandboxes with all of these labels.
    pub label: Vec<(String, String)>,
    /// Only this machine's records.
    pub node: Option<String>,
    /// Only what happened under this policy.
    pub policy: Option<PolicyFilter>,
    /// Only records about one of these destinations, or about a grant or a question that covers one.
    pub host: Vec<HostFilter>,
    /// The first moment that counts.
    pub since: Option<Timestamp>,
    /// The first moment that no longer counts.
    pub until: Option<Timestamp>,
}

impl Filter {
    /// The journal from `since` on. The filter is ready for its lines only after this.
    pub fn open(&self, journal: &Path) -> Result<Reader, ReadError> {
        self.policy.iter().try_for_each(|policy| policy.prepare(journal))?;
        Reader::open(journal, self.since)
    }

    /// Hands each matching record to `take`, until the journal's present end.
    pub(super) fn scan(
        &self,
        reader: &mut Reader,
        mut take: impl FnMut(Line<'_>, &Fields<'_>),
    ) -> Result<(), ReadError> {
        while let Some(line) = reader.next_line()? {
            self.select(line).inspect(|fields| take(line, fields));
        }
        Ok(())
    }

    /// Whether a line passes. It is parsed only if need be, and `since` is left to the reader.
    pub fn admits(&self, line: Line<'_>) -> bool {
        if self.is_only_time() { self.is_in_time(line) } else { self.select(line).is_some() }
    }

    /// Applies all but `since`, which the reader does.
    pub(crate) fn select<'a>(&self, line: Line<'a>) -> Option<Fields<'a>> {
        let fields = self.is_in_time(line).then(|| Fields::of(line.text))?;
        let is_named = |name: &String| fields.sandbox == *name || fields.sandbox_id == *name;
        // A gap may stand for denials, and hiding it would make the list look complete.
        let is_gap = fields.event == "gap";
        let is_under = |policy: &PolicyFilter| {
            policy.matches(line, &fields) || is_gap && fields.policy.is_empty()
        };
        // The policy comes first, as it learns from records that the other parts leave out.
        let passes = self.policy.as_ref().is_none_or(is_under)
            && (!self.denied || fields.is_denial() || is_gap)
            && self.node.as_ref().is_none_or(|node| fields.node == *node)
            && (self.verdict.is_empty() || self.verdict.iter().any(|&verdict| fields.is(verdict)))
            && self.sandbox.as_ref().is_none_or(is_named)
            && (self.host.is_empty() || self.host.iter().any(|host| host.matches(&fields)))
            && (self.label.is_empty() || self.has_labels(line.text));
        passes.then_some(fields)
    }

    /// Whether it chooses by time alone.
    pub fn is_only_time(&self) -> bool {
        !self.denied
            && self.verdict.is_empty()
            && self.sandbox.is_none()
            && self.label.is_empty()
            && self.node.is_none()
            && self.policy.is_none()
            && self.host.is_empty()
    }

    /// The flags that would choose the same records again.
    pub fn flags(&self) -> Vec<String> {
        let mut flags = Vec::from_iter(self.denied.then(|| "--denied".to_owned()));
        flags.extend(self.verdict.iter().map(|verdict| format!("--verdict {verdict}")));
        flags.extend(self.sandbox.iter().map(|name| format!("--sandbox {name}")));
        flags.extend(self.label.iter().map(|(key, value)| format!("--label {key}={value}")));
        flags.extend(self.node.iter().map(|node| format!("--node {node}")));
        flags.extend(self.policy.iter().map(|policy| format!("--policy {}", policy.text)));
        flags.extend(self.host.iter().map(|host| format!("--host {}", host.text)));
        flags.extend(self.since.map(|time| format!("--since {time:.0}")));
        flags.extend(self.until.map(|time| format!("--until {time:.0}")));
        flags
    }

    /// A late record does not end the reading: the clock may have been set back since. It counts
    /// if it tells of what happened, or of a gap that began, in time.
    fn is_in_time(&self, line: Line<'_>) -> bool {
        let occurred =
            || line.text.contains("\"occurred\"").then(|| Fields::of(line.text).occurred)?;
        self.until.is_none_or(|until| line.time < until || occurred().is_some_and(|it| it < until))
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

/// A name, a pattern, an address or a range.
#[derive(Clone)]
pub struct HostFilter {
    text: String,
    place: HostMatcher,
}

#[derive(Clone)]
enum HostMatcher {
    Names(NamePattern),
    Addresses(IpNet),
}

impl HostFilter {
    fn matches(&self, fields: &Fields<'_>) -> bool {
        let added = || Policy::compile(&[Source::allow(fields.added_rule()?)]).ok();
        match &self.place {
            HostMatcher::Names(pattern) => {
                pattern.matches(&fields.host)
                    || added().is_some_and(|it| it.mentions_names(pattern))
            }
            HostMatcher::Addresses(net) => {
                fields.address.parse().is_ok_and(|ip: IpAddr| net.contains(&ip))
                    || added().is_some_and(|it| it.mentions_addresses(*net))
            }
        }
    }
}

impl FromStr for HostFilter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let place = match text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)) {
            Ok(net) => HostMatcher::Addresses(net),
            Err(_) => HostMatcher::Names(text.parse()?),
        };
        Ok(Self { text: text.into(), place })
    }
}
