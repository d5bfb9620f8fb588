//! The narrowest policy that covers what the journal says was used.

mod approvals;
mod requests;
mod tally;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::Path;

use outgate_audit::query::Filter;
use outgate_common::text::counted;
use outgate_policy::{Guard, Hostname, Place, Protocol, Question, peer_rule, risk};
use serde::Serialize;
use serde_json::{Map, Value, json};

pub use self::approvals::from_approvals;
use self::tally::{AddressCheck, MAX_KEYS, Observations, Use};
use super::draft::{Draft, DraftRule};
use super::history::{self, PastPolicies};

/// The rules that cover some records, and what was left out of them.
#[derive(Serialize)]
pub struct LearnedPolicy {
    #[serde(skip)]
    source: String,
    rules: Vec<Learned>,
    looked_up: Vec<Noted>,
    denied: Vec<Noted>,
    left_out: Vec<Noted>,
    /// Why the policy may not cover all that was used.
    pub warnings: Vec<String>,
}

#[derive(Serialize)]
struct Learned {
    rule: String,
    connections: u64,
    /// For a rule that allows only lookups, how many there were.
    #[serde(skip_serializing_if = "Option::is_none")]
    lookups: Option<u64>,
    risk: Option<&'static str>,
    /// The name led to a private address, which the rule does not open.
    private: bool,
    /// Its `mcp`, `graphql` and `http`, if calls were made there.
    #[serde(skip_serializing_if = "Option::is_none")]
    requests: Option<Map<String, Value>>,
}

#[derive(Serialize)]
struct Noted {
    what: String,
    count: u64,
}

impl LearnedPolicy {
    /// Reads the records that `filter` chooses.
    pub fn from_journal(filter: &Filter, journal: &Path, guard: Guard) -> anyhow::Result<Self> {
        let (address_check, mut past) =
            (AddressCheck::new(guard.clone())?, PastPolicies::new(journal, guard));
        let mut tally = Observations::default();
        let unreadable =
            history::read(filter, journal, |record| tally.add(record, &address_check, &mut past))?;

        let uses: Vec<_> = tally.used.counts.iter().map(|(used, &count)| (used, count)).collect();
        let places = uses.chunk_by(|(a, _), (b, _)| a.place == b.place);
        let mut rules: Vec<_> = places.flat_map(|uses| rules_for(uses, &tally)).collect();
        let connected = uses.iter().filter_map(|(used, _)| match &used.place {
            Place::Name(name) | Place::Peer(name) => Some(name),
            Place::Address(_) => None,
        });
        let connected: BTreeSet<_> = connected.collect();
        let is_named =
            |name: &Hostname| connected.contains(name) || tally.queried.counts.contains_key(name);
        // A rule for a host covers its well-known services.
        let needs_rule = |name: &Hostname| {
            !connected.contains(name) && !name.service_host().is_some_and(|host| is_named(&host))
        };
        let queried = tally.queried.counts.iter().filter(|(name, _)| needs_rule(name));
        rules.extend(queried.map(|(name, &count)| lookup_rule(name, count)));
        tally.looked_up.counts.retain(|name, _| !is_named(name));
        let warnings = [
            (tally.used.overflow > 0).then(|| {
                format!(
                    "no rule covers {} past the first {MAX_KEYS} destinations",
                    counted(tally.used.overflow, "connection")
                )
            }),
            (tally.queried.overflow > 0).then(|| {
                format!(
                    "no rule covers {} past the first {MAX_KEYS} names",
                    counted(tally.queried.overflow, "lookup")
                )
            }),
            Some(tally.requests.unlisted()).filter(|&count| count > 0).map(|count| {
                format!(
                    "{} to hosts with request rules cannot be listed in full",
                    counted(count, "request")
                )
            }),
            (unreadable > 0).then(|| {
                format!("{} of the journal could not be read", counted(unreadable, "line"))
            }),
            (tally.gaps > 0).then(|| format!("the journal has {}", counted(tally.gaps, "gap"))),
            (filter.sandbox.is_some() && !tally.saw_attach)
                .then(|| "these records do not go back to the sandbox's start".to_owned()),
            (!tally.private.is_empty() || !tally.left_out.counts.is_empty())
                .then(|| "some of what was used is not opened; the comments say why".to_owned()),
        ];
        Ok(Self {
            source: describe(filter),
            rules,
            looked_up: notes(tally.looked_up),
            denied: notes(tally.denied),
            left_out: notes(tally.left_out),
            warnings: warnings.into_iter().flatten().collect(),
        })
    }

    /// Such as `3 rules, 1 marked as risky`.
    pub fn summary(&self) -> String {
        let rules = counted(self.rules.len() as u64, "rule");
        match self.rules.iter().filter(|rule| rule.risk.is_some()).count() {
            0 => rules,
            risky => format!("{rules}, {risky} marked as risky"),
        }
    }

    /// The policy, with its comments.
    pub fn draft(&self) -> Draft {
        let mut draft = Draft { report: json!(self), ..Draft::default() };
        draft.header.push(format!("Learned from {}.", self.source));
        draft.header.push("The code that ran chose these destinations: review each one.".into());
        draft.header.extend(self.warnings.iter().map(|warning| format!("Incomplete: {warning}.")));
        draft.allow.extend(self.rules.iter().map(Learned::entry));
        for (title, noun, notes) in [
            ("Looked up, but never connected to:", "lookup", &self.looked_up),
            ("Denied:", "attempt", &self.denied),
            ("Used, but left out:", "connection", &self.left_out),
        ] {
            let line = |note: &Noted| format!("  {} ({})", note.what, counted(note.count, noun));
            draft.footer.extend((!notes.is_empty()).then(|| title.to_owned()));
            draft.footer.extend(notes.iter().map(line));
        }
        draft
    }
}

impl Learned {
    fn entry(&self) -> DraftRule {
        let remarks = [
            Some(match self.lookups {
                Some(lookups) => {
                    format!("{}; this port allows only DNS", counted(lookups, "lookup"))
                }
                None => counted(self.connections, "connection"),
            }),
            self.risk.map(|risk| format!("RISKY: it {risk}")),
            self.requests
                .as_ref()
                .map(|_| "any arguments pass, since records hold no values".into()),
            self.private.then(|| "it led to a private address, which only `private` opens".into()),
        ];
        let rule = match self.requests.clone() {
            Some(mut keys) => {
                keys.insert("host".into(), self.rule.as_str().into());
                Value::from(keys)
            }
            None => self.rule.as_str().into(),
        };
        remarks.into_iter().flatten().fold(DraftRule::new(rule), DraftRule::comment)
    }
}

/// Such as `every sandbox with the label team=data since 2026-12-25T10:00:00Z`.
fn describe(filter: &Filter) -> String {
    let sandbox = filter.sandbox.as_ref();
    let mut parts = vec![sandbox.map_or("every sandbox".into(), |name| format!("sandbox {name}"))];
    parts.extend(filter.label.iter().map(|(key, value)| format!("with the label {key}={value}")));
    parts.extend(filter.node.iter().map(|node| format!("on {node}")));
    parts.extend(filter.policy.iter().map(|policy| format!("under the policy {}", policy.text)));
    parts.extend(filter.since.map(|since| format!("since {since:.0}")));
    parts.extend(filter.until.map(|until| format!("until {until:.0}")));
    parts.join(" ")
}

/// The rules for the uses of one place: one for each port and protocol.
fn rules_for(uses: &[(&Use, u64)], tally: &Observations) -> Vec<Learned> {
    let mut rules = Vec::new();
    let is_stream = |used: &Use| used.protocol != Protocol::Udp;
    for alike in uses.chunk_by(|(a, _), (b, _)| (a.port, is_stream(a)) == (b.port, is_stream(b))) {
        // A `tls` or `http` rule would void a `tcp` one on its port, while `tcp` covers them both.
        match alike.iter().find(|(used, _)| used.protocol == Protocol::Tcp) {
            Some((used, _)) => {
                let sum = alike.iter().fold(0, |sum: u64, (_, count)| sum.saturating_add(*count));
                rules.push(rule_for(used, sum, tally));
            }
            None => rules.extend(alike.iter().map(|(used, count)| rule_for(used, *count, tally))),
        }
    }
    rules
}

fn rule_for(used: &Use, connections: u64, tally: &Observations) -> Learned {
    let Use { place, port, protocol } = used;
    let (target, name) = match place {
        Place::Name(name) => (format!("{}:{port}", name.in_rule()), Some(name)),
        Place::Address(ip) => (SocketAddr::new(*ip, *port).to_string(), None),
        Place::Peer(name) => (peer_rule(name, *port), None),
    };
    let is_usual = *protocol == Protocol::usual_on(*port) || matches!(place, Place::Peer(_));
    Learned {
        rule: if is_usual { target } else { format!("{protocol}://{target}") },
        connections,
        lookups: None,
        risk: name.and_then(risk).map(|risk| risk.message()),
        private: name.is_some_and(|name| tally.private.contains(name)),
        requests: name.and_then(|name| tally.requests.lists(name, *port, *protocol)),
    }
}

fn lookup_rule(name: &Hostname, lookups: u64) -> Learned {
    let rule = format!("{}:{}", name.in_rule(), Question::PORT);
    Learned {
        rule,
        connections: 0,
        lookups: Some(lookups),
        risk: None,
        private: false,
        requests: None,
    }
}

/// The most frequent first, and the rest as one.
fn notes<K: ToString>(tally: tally::Bounded<K>) -> Vec<Noted> {
    let noted = |(what, count): (K, u64)| Noted { what: what.to_string(), count };
    let mut notes: Vec<_> = tally.counts.into_iter().map(noted).collect();
    notes.sort_by_key(|note| std::cmp::Reverse(note.count));
    let rest = notes.split_off(notes.len().min(MAX_NOTES));
    let count = rest.iter().fold(tally.overflow, |sum, note| sum.saturating_add(note.count));
    notes.extend((count > 0).then(|| Noted { what: "others".into(), count }));
    notes
}

/// Nobody reads a longer list; `outgate log` has the rest.
const MAX_NOTES: usize = 200;
