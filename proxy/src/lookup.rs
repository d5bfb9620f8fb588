//! Looks up an allowed name for a sandbox, within that sandbox's limits.

use std::net::IpAddr;

use hickory_proto::rr::{RData, RecordType};
use outgate_policy::{Hostname, Reason};

use crate::flow::Flow;
use crate::resolver::Resolution;
use crate::sandbox::SandboxState;
use crate::thread::ThreadState;

/// Resolves an allowed name on a sandbox's behalf.
pub(crate) async fn look_up(
    thread: &ThreadState,
    sandbox: &SandboxState,
    name: &Hostname,
    kind: RecordType,
) -> Result<Resolution, Reason> {
    // A query can carry data, so none is sent while it could not be recorded.
    if !thread.journal.is_available() {
        return Err(Reason::JournalUnavailable);
    }
    let _timer = thread.shared.metrics.lookup_seconds.start_timer();
    if let Some(found) = thread.shared.upstream.load().known(name, kind) {
        return Ok(found);
    }
    let _slot = sandbox.lookups.take().ok_or(Reason::QueryLimit)?;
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
    Ok(match look_up(&flow.thread, &flow.sandbox, name, kind).await? {
        Resolution::Records { data, .. } => Ok(data.iter().filter_map(RData::ip_addr).collect()),
        Resolution::NoSuchName => Err("the name does not exist".into()),
        Resolution::Failed(cause) => Err(format!("the resolver failed: {cause}")),
    })
}
