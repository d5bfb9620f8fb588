//! The journal as `learn` and `replay` read it: what each sandbox tried, and what came of it.

use std::collections::HashMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;

use outgate_api::record::{self, Direction, Entry, Event, Record};
use outgate_audit::query::Filter;
use outgate_common::text::escaped;
use outgate_policy::{Guard, Hostname, Judge, Outcome, Place, Policy, Protocol, Reason, Verdict};

use super::archive::Archive;
use super::join::Joiner;

/// Shows `visit` each record that `filter` chooses, a request or a lookup together with its outcome.
/// Returns how many lines are damaged or of a later release.
pub(super) fn read(
    filter: &Filter,
    journal: &Path,
    visit: impl FnMut(&Record),
) -> anyhow::Result<u64> {
    let (mut reader, mut joiner) = (filter.open(journal)?, Joiner::new(visit));
    let (mut found, mut unknown) = (false, 0);
    while let Some(line) = reader.next_line()? {
        if !filter.admits(line) {
            continue;
        }
        match serde_json::from_str::<Record>(line.text) {
            Ok(record) if record.v == record::VERSION => {
                // A gap that names no policy passes for any.
                found |= record.entry.event != Event::Gap || filter.policy.is_none();
                joiner.add(record, line.text.len());
            }
            Ok(_) | Err(_) => (found, unknown) = (true, unknown + 1),
        }
    }
    joiner.finish();
    // A misspelt name must not look like a sandbox that used nothing.
    anyhow::ensure!(found, "no record in {} matches; see `outgate log`", journal.display());
    Ok(unknown + reader.damaged_lines())
}

/// One outbound connection.
pub(super) struct PastFlow {
    pub(super) name: Option<Hostname>,
    /// What was dialled; in a denial, only what the sandbox aimed at.
    pub(super) address: SocketAddr,
    pub(super) protocol: Protocol,
    /// It went to one of the operator's `--service`s, whose address no policy judges.
    pub(super) is_service: bool,
}

impl PastFlow {
    /// `None` if the record lacks a part, or its name is not valid.
    pub(super) fn of(entry: &Entry) -> Option<Self> {
        let name = entry.host.as_ref().filter(|host| host.parse::<IpAddr>().is_err());
        let name = name.map(|host| Hostname::from_wire(host.as_bytes())).transpose().ok()?;
        let spelled = |protocol: &&Protocol| entry.protocol.as_deref() == Some(protocol.as_str());
        // What waited for a grant has aimed at a stand-in address, from the upper part of the same range.
        let last = if entry.grant.is_some() { 63 } else { 254 };
        let is_offered = |ip| matches!(ip, IpAddr::V4(ip) if matches!(ip.octets(), [192, 88, 99, n] if n <= last));
        Some(Self {
            is_service: name.is_some() && entry.original_address.is_some_and(is_offered),
            name,
            address: SocketAddr::new(entry.address?, entry.port?),
            protocol: *Protocol::ALL.iter().find(spelled)?,
        })
    }
}

/// Whether it went to the gateway's own `outgate.internal`, which no policy opens or closes.
pub(super) fn is_for_the_gateway(entry: &Entry) -> bool {
    entry.reason == Some(Reason::AgentApi) || entry.host.as_deref() == Some(Hostname::AGENT_API)
}

/// The name and the port that a connection to a neighbour asked for.
pub(super) fn past_peer(entry: &Entry) -> Option<(Hostname, u16)> {
    let name = Hostname::from_wire(entry.host.as_ref()?.as_bytes()).ok()?;
    Some((name, entry.port.filter(|&port| port != 0)?))
}

/// Where a record's attempt was bound, in printable ASCII.
pub(super) struct RecordTarget<'a>(pub(super) &'a Entry);

impl fmt::Display for RecordTarget<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.peer.is_some() && self.0.direction != Some(Direction::In) {
            f.write_str("peer:")?;
        }
        match (&self.0.host, self.0.address) {
            (Some(host), _) => write!(f, "{:.MAX_NAME_CHARS$}", escaped(host))?,
            (None, Some(IpAddr::V6(ip))) => write!(f, "[{ip}]")?,
            (None, Some(ip)) => write!(f, "{ip}")?,
            (None, None) => f.write_str("(no destination)")?,
        }
        self.0.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

/// Recovers what a record leaves unsaid, from the policy that judged it.
pub(super) struct PastPolicies {
    archive: Archive,
    policies: HashMap<Arc<str>, Option<Policy>>,
    /// The rules in `policies`.
    rules: usize,
    guard: Guard,
}

impl PastPolicies {
    pub(super) fn new(journal: &Path, guard: Guard) -> Self {
        Self { archive: Archive::beside(journal), policies: HashMap::new(), rules: 0, guard }
    }

    /// Whether a `cidr` rule let it pass, so that its name is only the client's claim.
    pub(super) fn went_by_address(&mut self, record: &Record, attempt: &PastFlow) -> bool {
        let Some(name) = &attempt.name else { return true };
        if record.entry.verdict != Some(Verdict::Allow) {
            return false;
        }
        match self.judge(record) {
            Some(judge) => !(judge.name(name, attempt.address.port(), attempt.protocol))
                .is_ok_and(|it| it.decision().verdict == Verdict::Allow),
            None => record.entry.rule.as_deref().is_some_and(spells_a_range),
        }
    }

    /// Whether the address passed though no rule opened it as private: the gateway took it for
    /// public, whatever `--public-range` says today.
    pub(super) fn passed_as_public(&mut self, record: &Record, attempt: &PastFlow) -> bool {
        match (record.entry.verdict, &attempt.name) {
            (Some(Verdict::WouldDeny), _) => record.entry.reason == Some(Reason::NoRule),
            (Some(Verdict::Allow), name) => self.judge(record).is_some_and(|judge| {
                let is_shut = |it: outgate_policy::Decision| it.reason == Reason::PrivateAddress;
                judge.address(attempt.address, attempt.protocol, None).is_err_and(is_shut)
                    && name
                        .iter()
                        .all(|it| judge.answer(it, attempt.address.ip()).is_err_and(is_shut))
            }),
            (Some(Verdict::Deny) | None, _) => false,
        }
    }

    /// What the policy of the time made of it. What a grant let through under `ask` was asked about.
    pub(super) fn outcome(&mut self, record: &Record) -> Option<Outcome> {
        let entry = &record.entry;
        let port = entry.port.filter(|_| entry.event != Event::Dns);
        let is_under_ask = |judge: Judge| {
            let name = entry.host.as_ref().and_then(|it| Hostname::from_wire(it.as_bytes()).ok());
            let name = name.map(if entry.peer.is_some() { Place::Peer } else { Place::Name });
            let mut places = name.into_iter().chain(entry.address.map(Place::Address));
            places.any(|place| judge.has_ask_entry(&place, port))
        };
        if entry.reason == Some(Reason::Ask)
            || entry.question.is_some()
            || entry.grant.is_some() && self.judge(record).is_some_and(is_under_ask)
        {
            return Some(Outcome::Ask);
        }
        Some(Outcome::new(entry.verdict?, entry.reason))
    }

    /// Whether the policy of the time had each request to this name recorded.
    pub(super) fn inspected(&mut self, record: &Record, name: &Hostname, port: u16) -> bool {
        self.judge(record).is_some_and(|judge| judge.reads_requests(name, port))
    }

    /// Whether the policy of the time made the same of any values as `new` does.
    pub(super) fn has_same_conditions(
        &mut self,
        record: &Record,
        new: Judge,
        name: &Hostname,
        port: u16,
    ) -> bool {
        let calls = record.entry.calls.as_deref().unwrap_or_default();
        let conditions = |judge: Judge| judge.conditions(name, port, calls);
        self.judge(record).is_some_and(|old| conditions(old) == conditions(new))
    }

    fn judge(&mut self, record: &Record) -> Option<Judge<'_>> {
        let hash = record.entry.policy.as_ref().filter(|hash| hash.len() < MAX_NAME_CHARS)?;
        if !self.policies.contains_key(hash) {
            if self.rules > MAX_RULES {
                (self.policies, self.rules) = Default::default();
            }
            let policy = self.archive.load(hash).ok();
            let (allows, denies) = policy.as_ref().map(Policy::rule_counts).unwrap_or_default();
            let asks = policy.as_ref().map_or(0, Policy::ask_count);
            self.rules += allows + asks + denies + RULES_PER_POLICY;
            self.policies.insert(Arc::clone(hash), policy);
        }
        let policy = self.policies.get(hash)?.as_ref()?;
        Some(Judge { policy, ceiling: None, guard: &self.guard, now: record.time })
    }
}

fn spells_a_range(rule: &str) -> bool {
    let target = rule.split_once("://").map_or(rule, |(_, target)| target);
    let first = target.split(['/', ':']).next().unwrap_or_default();
    first.starts_with('[') || first.parse::<IpAddr>().is_ok()
}

/// More than any valid name has.
const MAX_NAME_CHARS: usize = 300;
/// Room for a few of the largest policies. Past it they are read again as needed.
const MAX_RULES: usize = 500_000;
/// What an empty policy weighs.
const RULES_PER_POLICY: usize = 20;
