//! The measures. Each makes its own labs, checks that its work was done, and returns its rows.

mod approve;
mod bodies;
mod clients;
mod connect;
mod dns;
mod e2b;
mod exec;
mod fleet;
mod growth;
mod idle;
mod journal;
mod latency;
mod policy;
mod quarantine;
mod relay;
mod requests;
mod resume;
mod revoke;
mod runtimes;
mod scale;
mod snapshot;
mod start;
mod start_rate;
mod sustain;
mod take_over;

use anyhow::Result;

use crate::rig::Setup;
use crate::table::Row;

type Measure = fn(&Setup) -> Result<Vec<Row>>;

/// In the order they run. `fleet` and `scale` stay last: the kernel is slow to remove their links afterwards.
pub(crate) const ALL: &[(&str, Measure)] = &[
    ("connect", connect::measure),
    ("sustain", sustain::measure),
    ("relay", relay::measure),
    ("latency", latency::measure),
    ("clients", clients::measure),
    ("http", requests::plain),
    ("inspect", requests::inspected),
    ("bodies", bodies::measure),
    ("dns", dns::measure),
    ("idle", idle::measure),
    ("policy", policy::measure),
    ("start", start::measure),
    ("start-rate", start_rate::measure),
    ("runtimes", runtimes::measure),
    ("exec", exec::measure),
    ("resume", resume::measure),
    ("snapshot", snapshot::measure),
    ("e2b", e2b::measure),
    ("approve", approve::measure),
    ("revoke", revoke::measure),
    ("quarantine", quarantine::measure),
    ("take-over", take_over::measure),
    ("journal", journal::record),
    ("export", journal::export),
    ("query", journal::query),
    ("growth", growth::measure),
    ("fleet", fleet::measure),
    ("scale", scale::measure),
];
