//! Looks up an allowed name for a sandbox, within that sandbox's limits.

use std::net::IpAddr;

use hickory_proto::rr::{RData, RecordType};
use outgate_api::journal::Unavailable;
use outgate_api::record::{Direction, Entry, Event};
use outgate_policy::{Decision, Hostname, Reason};

use crate::flow::Flow;
use crate::initiator::Initiator;
use crate::resolver::Resolution;
use crate::sandbox::SandboxState;
use crate::thread::ThreadState;

/// Resolves an allowed name on a sandbox's behalf. `record` is called before a server is asked,
/// since a query can carry data.
pub(crate) async fn look_up(
    thread: &ThreadState,
    sandbox: &SandboxState,
    name: &Hostname,
    kind: RecordType,
    record: impl FnOnce() -> Result<(), Unavailable>,
) -> Result<Resolution, Reason> {
    sandbox.journal.check()?;
    let _timer = thread.shared.metrics.lookup_seconds.start_timer();
    if let Some(found) = thread.shared.upstream.load().known(name, kind) {
        return Ok(found);
    }
    let _slot = sandbox.lookups.take().ok_or(Reason::QueryLimit)?;
    record().map_err(|Unavailable| Reason::JournalUnavailable)?;
    let lookup = thread.shared.upstream.load().fetch(name, kind);
    Ok(tokio::select! {
        biased;
        found = lookup => found,
        () = sandbox.cancel_lookups.notified() => {
            Resolution::Failed("no server had answered when the sandbox was cut off".into())
        }
    })
}

/// Returns the addresses of one family for an allowed name. The caller must still judge them.
///
/// The outer error is a denial of the lookup, and the inner one says why the lookup failed.
pub(crate) async fn addresses(
    flow: &Flow,
    name: &Hostname,
    v6: bool,
) -> Result<Result<Vec<IpAddr>, String>, Reason> {
    let kind = if v6 { RecordType::AAAA } else { RecordType::A };
    let record = || {
        flow.sandbox.journal.try_append(&Entry {
            flow: Some(flow.record_id()),
            verdict: None,
            ..query_entry(
                &flow.sandbox,
                &flow.initiator,
                &Reason::ConnectionLookup.into(),
                Some((name.to_string(), kind)),
            )
        })
    };
    Ok(match look_up(&flow.thread, &flow.sandbox, name, kind, record).await? {
        Resolution::Records { data, .. } => Ok(data.iter().filter_map(RData::ip_addr).collect()),
        Resolution::NoSuchName => Err("the name does not exist".into()),
        Resolution::Failed(cause) => Err(format!("the resolver failed: {cause}")),
    })
}

/// The record of a query for this name and type, without its outcome.
pub(crate) fn query_entry(
    sandbox: &SandboxState,
    initiator: &Initiator,
    decision: &Decision,
    asked: Option<(String, RecordType)>,
) -> Entry {
    let (host, kind) = asked.unzip();
    let mut entry = Entry {
        direction: Some(Direction::Out),
        protocol: Some("dns".into()),
        host,
        query_type: kind.map(|kind| match kind {
            RecordType::Unknown(number) => format!("TYPE{number}"),
            known => known.to_string(),
        }),
        ..sandbox.entry(Event::Dns, decision)
    };
    initiator.describe(&mut entry);
    entry
}
