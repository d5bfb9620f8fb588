//! Judging one query and making its answer.

use std::sync::Arc;

use hickory_proto::op::{Query, ResponseCode};
use hickory_proto::rr::rdata::PTR;
use hickory_proto::rr::{Name, RData, RecordType};
use outgate_policy::{Decision, Hostname, Lookup, NameDecision, Question, Reason, Verdict, escape};

use super::cache::Found;
use super::message::{Reply, Transport};
use super::outcome::{Outcome, Source};
use super::upstream;
use crate::sandbox::{Sandbox, Way};
use crate::shard::Shard;

/// Records the query in `bytes`, and gives the reply if it deserves one.
pub(super) async fn answer(
    shard: &Shard,
    sandbox: &Arc<Sandbox>,
    bytes: &[u8],
    transport: Transport,
) -> Option<Vec<u8>> {
    let Some((mut reply, question)) = Reply::to(bytes, transport) else {
        Outcome::new(ResponseCode::FormErr, Reason::MalformedRequest.into())
            .record(shard, sandbox, None);
        return None;
    };
    let (asked, outcome) = match question {
        Err(code) => (None, Outcome::new(code, Reason::MalformedRequest.into())),
        Ok(question) => match Hostname::from_labels(question.name.iter()) {
            Ok(name) => {
                let asked = Asked { shard, sandbox, question: &question, name: &name };
                let outcome = asked.resolve(&mut reply).await.unwrap_or_else(Outcome::refused);
                (Some((name.to_string(), question.query_type)), outcome)
            }
            Err(_) => {
                let spelling =
                    question.name.iter().map(|label| escape(label).replace('.', "\\x2e"));
                let spelling = spelling.collect::<Vec<_>>().join(".");
                (
                    Some((spelling, question.query_type)),
                    Outcome::refused(Reason::MalformedName.into()),
                )
            }
        },
    };
    let code = outcome.code;
    if outcome.is_denial() {
        reply.explain(outcome.decision.reason);
    }
    outcome.record(shard, sandbox, asked);
    reply.encode(code)
}

/// A well-formed question, and who asked it.
struct Asked<'a> {
    shard: &'a Shard,
    sandbox: &'a Sandbox,
    question: &'a Query,
    name: &'a Hostname,
}

impl Asked<'_> {
    async fn resolve(&self, reply: &mut Reply) -> Result<Outcome, Decision> {
        let Self { sandbox, name, .. } = *self;
        let (shared, kind) = (&self.shard.shared, self.question.query_type);
        let lookup = sandbox.judge(shared, |judge| {
            let search = &shared.search.load();
            judge.question(Question { name, wants_address: kind.is_ip_addr(), search })
        })?;
        let decision = match lookup {
            Lookup::Upstream(decision) => decision,
            Lookup::Local(reason) => return Ok(self.answer_locally(reason, reply)),
        };
        // These steer a client to QUIC or to an encrypted hello, and carry addresses in their hints.
        if matches!(kind, RecordType::HTTPS | RecordType::SVCB) {
            return Ok(Outcome::local(ResponseCode::NoError, Reason::QueryType));
        }
        if !is_ordinary(kind) {
            return Err(Reason::QueryType.into());
        }
        let mut outcome = Outcome::new(ResponseCode::NoError, decision.decision().clone());
        if let Some(address) = shared.service_address(name) {
            if kind == RecordType::A {
                self.give(address.into(), LOCAL_TTL, &mut outcome, reply);
            } else {
                outcome.detail = Some("a service of the host has only an IPv4 address".into());
            }
        } else if kind == RecordType::AAAA && !shared.host.load().ipv6 {
            outcome.detail = Some(Reason::NoIpv6.message().into());
        } else {
            return self.ask_upstream(&decision, reply).await;
        }
        Ok(outcome)
    }

    /// No such name exists, but for the reverse of an address that we gave out. That gets the name
    /// it was given for, which passes a client's forward check where the real one would be denied.
    fn answer_locally(&self, reason: Reason, reply: &mut Reply) -> Outcome {
        let owner = self.name.reversed_address().and_then(|address| {
            let service =
                self.shard.shared.service_at(address).filter(|name| self.is_allowed(name));
            let owner = service.or_else(|| self.sandbox.names_for(address).into_iter().next())?;
            Name::from_labels(owner.as_str().split('.').map(str::as_bytes)).ok()
        });
        let Some(owner) = owner else { return Outcome::local(ResponseCode::NXDomain, reason) };
        let mut outcome = Outcome::local(ResponseCode::NoError, reason);
        if self.question.query_type == RecordType::PTR {
            self.give(RData::PTR(PTR(owner)), LOCAL_TTL, &mut outcome, reply);
        }
        outcome
    }

    async fn ask_upstream(
        &self,
        decision: &NameDecision,
        reply: &mut Reply,
    ) -> Result<Outcome, Decision> {
        let Self { shard, sandbox, name, .. } = *self;
        sandbox.count_name(&shard.shared, name, decision)?;
        let found = upstream::look_up(shard, sandbox, name, self.question.query_type).await?;
        let mut outcome = Outcome::new(ResponseCode::NoError, decision.decision().clone());
        match (self.pay_for(&found), found) {
            (Err(reason), _) => outcome = Outcome::refused(reason.into()),
            (Ok(()), Found::Records { data, ttl }) => self.filter(&data, ttl, &mut outcome, reply),
            (Ok(()), Found::NoSuchName) => outcome.code = ResponseCode::NXDomain,
            (Ok(()), Found::Fault(cause)) => {
                (outcome.code, outcome.detail) = (ResponseCode::ServFail, Some(cause))
            }
        }
        outcome.source = Source::Upstream;
        Ok(outcome)
    }

    /// Text must not be a way round a `download` limit.
    fn pay_for(&self, found: &Found) -> Result<(), Reason> {
        if self.question.query_type.is_ip_addr() {
            return Ok(());
        }
        let limits = self.sandbox.limits(&self.shard.shared);
        if limits.download.is_some() {
            self.sandbox.budget.spend(Way::In, found.bytes() as u64, &limits)?;
        }
        Ok(())
    }

    /// Gives the sandbox those records that it may see.
    fn filter(&self, records: &[RData], ttl: u32, outcome: &mut Outcome, reply: &mut Reply) {
        let Self { shard, sandbox, name, .. } = *self;
        let mut refusal = None;
        for data in records {
            if let Some(address) = data.ip_addr() {
                if let Err(decision) =
                    sandbox.judge(&shard.shared, |judge| judge.answer(name, address))
                {
                    outcome.withheld.push(address);
                    refusal = Some(decision);
                    continue;
                }
                // The pin goes in first: a client may connect the instant it reads the answer.
                sandbox.pin(name, address);
            }
            if let RData::SRV(service) = data
                && name.is_web_service()
                && !Hostname::from_labels(service.target.iter())
                    .is_ok_and(|it| self.is_allowed(&it))
            {
                outcome.detail = Some("targets that no rule allows are left out".into());
                continue;
            }
            self.give(data.clone(), ttl, outcome, reply);
        }
        // The code stays NOERROR: NXDOMAIN would make clients discard the other family's answer too.
        if let Some(refusal) = refusal.filter(|_| outcome.is_empty()) {
            outcome.decision = refusal;
        }
    }

    fn is_allowed(&self, name: &Hostname) -> bool {
        let lookup = self.sandbox.judge(&self.shard.shared, |judge| judge.lookup(name));
        lookup.is_ok_and(|decision| decision.decision().verdict == Verdict::Allow)
    }

    fn give(&self, data: RData, ttl: u32, outcome: &mut Outcome, reply: &mut Reply) {
        outcome.show(&data);
        reply.add(self.question, ttl, data);
    }
}

/// Whether queries of this type go upstream. ANY and zone transfers would bring addresses that the
/// guard has not judged; NULL and the private types are of use only to tunnels.
fn is_ordinary(kind: RecordType) -> bool {
    use RecordType::*;
    const LOC: u16 = 29;
    const SPF: u16 = 99;
    const URI: u16 = 256;
    matches!(
        kind,
        A | AAAA
            | CAA
            | CDNSKEY
            | CDS
            | CERT
            | CNAME
            | DNSKEY
            | DS
            | HINFO
            | MX
            | NAPTR
            | NS
            | OPENPGPKEY
            | PTR
            | SMIMEA
            | SOA
            | SRV
            | SSHFP
            | TLSA
            | TXT
    ) || matches!(kind.into(), LOC | SPF | URI)
}

/// For the answers that the gateway makes itself.
const LOCAL_TTL: u32 = 60;
