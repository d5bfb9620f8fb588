//! Judging one query and making its answer.

use std::net::IpAddr;
use std::sync::Arc;

use hickory_proto::op::{Query, ResponseCode};
use hickory_proto::rr::{RData, RecordType};
use outgate_api::record::{Direction, Entry, Event};
use outgate_policy::{Hostname, Reason, Ruling, Verdict, escape};

use super::message::{Reply, Transport, mnemonic};
use super::upstream::{self, Found};
use crate::sandbox::Sandbox;
use crate::shard::Shard;

/// What became of a query.
struct Outcome {
    code: ResponseCode,
    ruling: Ruling,
    shown: Vec<String>,
    withheld: Vec<IpAddr>,
    detail: Option<String>,
}

/// Records the query in `bytes`, and gives the reply if it deserves one.
pub(super) async fn answer(
    shard: &Shard,
    sandbox: &Arc<Sandbox>,
    bytes: &[u8],
    transport: Transport,
) -> Option<Vec<u8>> {
    let Some((mut reply, question)) = Reply::to(bytes, transport) else {
        record(
            shard,
            sandbox,
            None,
            Outcome::new(ResponseCode::FormErr, Reason::MalformedRequest.into()),
        );
        return None;
    };
    let (asked, outcome) = match question {
        Err(code) => (None, Outcome::new(code, Reason::MalformedRequest.into())),
        Ok(question) => match Hostname::from_labels(question.name.iter()) {
            Ok(name) => {
                let outcome = resolve(shard, sandbox, &question, &name, &mut reply).await;
                (
                    Some((name.to_string(), question.query_type)),
                    outcome.unwrap_or_else(Outcome::refused),
                )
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
    if outcome.ruling.verdict == Verdict::Deny {
        reply.explain(outcome.ruling.reason);
    }
    record(shard, sandbox, asked, outcome);
    reply.encode(code)
}

async fn resolve(
    shard: &Shard,
    sandbox: &Sandbox,
    question: &Query,
    name: &Hostname,
    reply: &mut Reply,
) -> Result<Outcome, Ruling> {
    let (world, kind) = (&shard.world, question.query_type);
    let clearance = sandbox.judge(world, |judge| judge.lookup(name))?;
    let mut outcome = Outcome::new(ResponseCode::NoError, clearance.ruling().clone());
    if let Some(address) = world.service_address(name) {
        if kind == RecordType::A {
            outcome.shown.push(address.to_string());
            reply.add(question, SERVICE_TTL, address.into());
        }
        return Ok(outcome);
    }
    // Other types could carry data in, or steer a client to QUIC or to an encrypted hello.
    let served = match kind {
        RecordType::A | RecordType::SRV => true,
        RecordType::AAAA => world.host.load().ipv6,
        _ => false,
    };
    if !served {
        return Ok(outcome);
    }

    sandbox.count_name(world, name, &clearance)?;
    let (data, ttl) = match upstream::look_up(shard, sandbox, name, kind).await? {
        Found::Records { data, ttl } => (data, ttl),
        Found::NoSuchName => return Ok(Outcome { code: ResponseCode::NXDomain, ..outcome }),
        Found::Fault(cause) => {
            return Ok(Outcome { code: ResponseCode::ServFail, detail: Some(cause), ..outcome });
        }
    };
    let mut refusal = None;
    for data in data {
        if let Some(address) = data.ip_addr() {
            if let Err(ruling) = sandbox.judge(world, |judge| judge.answer(name, address)) {
                outcome.withheld.push(address);
                refusal = Some(ruling);
                continue;
            }
            // The pin goes in first: a client may connect the instant it reads the answer.
            sandbox.pin(name, address);
        }
        outcome.shown.push(RData::to_string(&data));
        reply.add(question, ttl, data);
    }
    // The code stays NOERROR: NXDOMAIN would make clients discard the other family's answer too.
    outcome.ruling = refusal.filter(|_| outcome.shown.is_empty()).unwrap_or(outcome.ruling);
    Ok(outcome)
}

impl Outcome {
    fn new(code: ResponseCode, ruling: Ruling) -> Self {
        Self { code, ruling, shown: Vec::new(), withheld: Vec::new(), detail: None }
    }

    /// NXDOMAIN has no SOA, so that nobody caches it and a new rule works at once.
    fn refused(ruling: Ruling) -> Self {
        let passing = matches!(ruling.reason, Reason::QueryLimit | Reason::JournalUnavailable);
        Self::new(if passing { ResponseCode::ServFail } else { ResponseCode::NXDomain }, ruling)
    }
}

fn record(
    shard: &Shard,
    sandbox: &Arc<Sandbox>,
    asked: Option<(String, RecordType)>,
    outcome: Outcome,
) {
    let (host, kind) = asked.unzip();
    let query_type = kind.map(|kind| match kind {
        RecordType::Unknown(number) => format!("TYPE{number}"),
        known => known.to_string(),
    });
    let entry = Entry {
        direction: Some(Direction::Out),
        protocol: Some("dns".into()),
        host,
        query_type,
        rcode: Some(mnemonic(outcome.code).into()),
        answers: Some(outcome.shown).filter(|_| outcome.code == ResponseCode::NoError),
        withheld: Some(outcome.withheld).filter(|withheld| !withheld.is_empty()),
        detail: outcome.detail,
        ..sandbox.entry(Event::Dns, &outcome.ruling)
    };
    // One that went upstream is never folded, even if all its answers were withheld.
    if outcome.ruling.verdict == Verdict::Deny && entry.withheld.is_none() {
        shard.record_denial(sandbox, entry);
    } else {
        shard.record(&entry);
    }
}

const SERVICE_TTL: u32 = 60;
