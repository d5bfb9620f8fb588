//! Answers the lookups of neighbours' names, none of which goes upstream.

use hickory_proto::op::{Query, ResponseCode};
use hickory_proto::rr::RecordType;
use outgate_policy::{Decision, Hostname, Judge, Reason, Verdict};

use super::message::DnsReply;
use super::outcome::QueryOutcome;
use crate::sandbox::SandboxState;
use crate::shared::SharedState;

/// Returns `None` unless a `peer` rule allows the name. The reply to any other name is then the same
/// whether or not a neighbour has it.
pub(super) fn resolve(
    shared: &SharedState,
    sandbox: &SandboxState,
    (question, name): (&Query, &Hostname),
    reply: &mut DnsReply,
) -> Result<Option<QueryOutcome>, Decision> {
    let Some(decision) = sandbox.judge(shared, |judge| Ok(decide(judge, name)))? else {
        let is_suffixed = has_search_suffix(shared, sandbox, name)?;
        return Ok(
            is_suffixed.then(|| QueryOutcome::local(ResponseCode::NXDomain, Reason::SearchSuffix))
        );
    };
    let member = sandbox.neighbours(shared).named(name);
    if member.is_none() && shared.service_address(name).is_some() {
        return Ok(None);
    }
    let (decision, member) = (decision?, member.ok_or(Reason::NoPeer)?);
    if sandbox.journal.is_share_spent() {
        return Err(Reason::JournalShare.into());
    }
    let mut outcome = match decision.reason {
        Reason::Ask => QueryOutcome::local(ResponseCode::NoError, Reason::Ask),
        _ => QueryOutcome::new(ResponseCode::NoError, decision),
    };
    outcome.peer = Some(member.sandbox.clone());
    if question.query_type != RecordType::A {
        outcome.detail = Some("a neighbour has only an IPv4 address".into());
    } else if let Some(address) = sandbox.stand_in_for(shared, name) {
        let data = address.into();
        outcome.show(&data);
        reply.add(question, TTL, data);
    } else {
        outcome.code = ResponseCode::ServFail;
        outcome.detail = Some("every address that can stand for a neighbour is in use".into());
    }
    Ok(Some(outcome))
}

/// Notes in a denial for want of a rule that a neighbour has the name, so that the advice fits.
pub(super) fn annotate(
    shared: &SharedState,
    sandbox: &SandboxState,
    name: &Hostname,
    outcome: &mut QueryOutcome,
) {
    if outcome.is_denial()
        && outcome.decision.reason == Reason::NoRule
        && let Some(member) = sandbox.neighbours(shared).named(name)
    {
        outcome.peer = Some(member.sandbox.clone());
    }
}

/// The decision of the `peer` rules, if one of them allows the name or asks about it.
fn decide(judge: &Judge, name: &Hostname) -> Option<Result<Decision, Decision>> {
    let decision = judge.names_peer(name).then(|| judge.peer_lookup(name))?;
    let ask = |denial| judge.ask_peer(name, None).map(|ask| ask.decision).ok_or(denial);
    Some(decision.or_else(ask))
        .filter(|it| !it.as_ref().is_err_and(|denial| denial.reason == Reason::NoRule))
}

/// Whether a stub resolver has made `name` from an allowed neighbour's and one of the host's search
/// domains. NXDOMAIN makes it go on to the bare name. A rule that spells the longer name out wins.
fn has_search_suffix(
    shared: &SharedState,
    sandbox: &SandboxState,
    name: &Hostname,
) -> Result<bool, Decision> {
    if sandbox.config.load().member.is_none() {
        return Ok(false);
    }
    let (search, neighbours) = (shared.search.load(), sandbox.neighbours(shared));
    let strip = |domain: &Hostname| name.as_str().strip_suffix(domain.as_str())?.strip_suffix('.');
    let stems = search.iter().filter_map(strip);
    let mut stems = stems.filter_map(|stem| Hostname::from_wire(stem.as_bytes()).ok());
    sandbox.judge(shared, |judge| {
        let is_neighbour = |stem: Hostname| {
            matches!(decide(judge, &stem), Some(Ok(_))) && neighbours.named(&stem).is_some()
        };
        let is_spelt_out = || {
            let found = judge.lookup(name);
            found.is_ok_and(|it| it.decision().verdict == Verdict::Allow && !it.by_wildcard())
        };
        Ok(stems.any(is_neighbour) && !is_spelt_out())
    })
}

/// The address stands for the name for as long as the sandbox lives, whoever has that name.
const TTL: u32 = 60;
