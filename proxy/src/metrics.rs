//! The worker's metrics. Every label comes from a closed list, never from a sandbox.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use outgate_api::record::{Entry, Reason, Verdict};
use outgate_api::worker::Usage;
use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts, Registry, TextEncoder,
    exponential_buckets,
};

use crate::host::HostState;

pub(crate) struct WorkerMetrics {
    registry: Registry,
    verdicts: IntCounterVec,
    connections: IntGauge,
    pub(crate) bytes_out: IntCounter,
    pub(crate) bytes_in: IntCounter,
    taken_bytes: [AtomicU64; 2],
    pub(crate) dial_seconds: Histogram,
    pub(crate) lookup_seconds: Histogram,
    pub(crate) commit_seconds: Histogram,
}

impl WorkerMetrics {
    pub(crate) fn new() -> prometheus::Result<Self> {
        let registry = Registry::new_custom(Some("outgate".into()), None)?;
        let histogram = |name: &str, help: &str| {
            let buckets = exponential_buckets(0.000_05, 4.0, 10)?;
            register(
                &registry,
                Histogram::with_opts(HistogramOpts::new(name, help).buckets(buckets)),
            )
        };
        let counters = |name: &str, help: &str, labels| {
            register(&registry, IntCounterVec::new(Opts::new(name, help), labels))
        };
        let bytes = counters("bytes_total", "Payload relayed, by direction.", &["direction"])?;
        Ok(Self {
            verdicts: counters(
                "verdicts_total",
                "Lookups, connections and requests judged by the proxy.",
                &["protocol", "verdict", "reason"],
            )?,
            connections: register(&registry, IntGauge::new("connections", "Open connections."))?,
            bytes_out: bytes.with_label_values(&["out"]),
            bytes_in: bytes.with_label_values(&["in"]),
            taken_bytes: Default::default(),
            dial_seconds: histogram("dial_seconds", "Time to connect upstream.")?,
            lookup_seconds: histogram("lookup_seconds", "Time to resolve an allowed name.")?,
            commit_seconds: histogram(
                "commit_seconds",
                "Time to record a connection, with any wait for the recorder.",
            )?,
            registry,
        })
    }

    /// Returns the bytes that were relayed out and in, and starts to count again.
    pub(crate) fn take_bytes(&self) -> [u64; 2] {
        let total = [self.bytes_out.get(), self.bytes_in.get()];
        let [out, into] = self.taken_bytes.each_ref();
        [(out, total[0]), (into, total[1])]
            .map(|(taken, total)| total - taken.swap(total, Ordering::Relaxed))
    }

    /// `old_workers` has their open connections, and the bytes that they have relayed since last time.
    pub(crate) fn render(&self, host_state: &HostState, old_workers: Usage) -> String {
        self.bytes_out.inc_by(old_workers.bytes_out);
        self.bytes_in.inc_by(old_workers.bytes_in);
        let open = host_state.open_flows.load(Ordering::Relaxed) as u64 + old_workers.connections;
        self.connections.set(open.try_into().unwrap_or(i64::MAX));
        TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap_or_default()
    }
}

/// One thread's cache of the verdict counters, since finding a counter by its labels takes a lock.
#[derive(Default)]
pub(crate) struct VerdictCounters(RefCell<Vec<(VerdictLabels, IntCounter)>>);

type VerdictLabels = (Arc<str>, Verdict, Reason);

impl VerdictCounters {
    pub(crate) fn count(&self, metrics: &WorkerMetrics, entry: &Entry) {
        let (Some(protocol), Some(verdict), Some(reason)) =
            (&entry.protocol, entry.verdict, entry.reason)
        else {
            return;
        };
        let mut known = self.0.borrow_mut();
        let is_it = |(p, v, r): &VerdictLabels| (*v, *r) == (verdict, reason) && p == protocol;
        if let Some((_, counter)) = known.iter().find(|(labels, _)| is_it(labels)) {
            return counter.inc();
        }
        let counter =
            metrics.verdicts.with_label_values(&[protocol, verdict.as_str(), reason.as_str()]);
        counter.inc();
        known.push(((Arc::clone(protocol), verdict, reason), counter));
    }
}

fn register<M: Collector + Clone + 'static>(
    registry: &Registry,
    metric: prometheus::Result<M>,
) -> prometheus::Result<M> {
    let metric = metric?;
    registry.register(Box::new(metric.clone()))?;
    Ok(metric)
}
