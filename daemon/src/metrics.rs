//! The supervisor's metrics. The worker renders its own.

use outgate_api::record::Reason;
use prometheus::{
    Histogram, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Registry, TextEncoder,
    exponential_buckets, register_histogram_with_registry, register_int_counter_vec_with_registry,
    register_int_counter_with_registry, register_int_gauge_vec_with_registry,
    register_int_gauge_with_registry,
};

use crate::desired::Desired;

pub(crate) struct Metrics {
    pub(crate) registry: Registry,
    kernel_drops: IntCounterVec,
    pub(crate) direct_flows: IntCounterVec,
    pub(crate) restarts: IntCounterVec,
    pub(crate) attach_seconds: Histogram,
    pub(crate) tamperings: IntCounter,
    pub(crate) worker_fenced: IntGauge,
    pub(crate) old_workers: IntGauge,
    sandboxes: IntGaugeVec,
    pending_questions: IntGauge,
    standing_quarantines: IntGauge,
    policies: IntGaugeVec,
    rejected_policies: IntGauge,
    journal_writable: IntGauge,
    journal_bytes: IntGauge,
    journal_records: IntCounter,
}

impl Metrics {
    pub(crate) fn new() -> prometheus::Result<Self> {
        let registry = Registry::new_custom(Some("outgate".into()), None)?;
        let counters = |name: &str, help: &str, label, values: &[&str]| {
            let counters = register_int_counter_vec_with_registry!(name, help, &[label], registry)?;
            // A series that appears only with its first event defeats `increase`.
            values.iter().for_each(|value| counters.with_label_values(&[value]).reset());
            prometheus::Result::Ok(counters)
        };
        let gauges = |name: &str, help: &str, label| {
            register_int_gauge_vec_with_registry!(name, help, &[label], registry)
        };
        let gauge =
            |name: &str, help: &str| register_int_gauge_with_registry!(name, help, registry);
        let counter =
            |name: &str, help: &str| register_int_counter_with_registry!(name, help, registry);

        gauges("build_info", "Always 1.", "version")?
            .with_label_values(&[env!("CARGO_PKG_VERSION")])
            .set(1);
        Ok(Self {
            kernel_drops: counters(
                "kernel_drops_total",
                "Packets refused in the kernel.",
                "reason",
                &[],
            )?,
            direct_flows: counters(
                "direct_flows_total",
                "Inbound and passthrough flows.",
                "direction",
                &["in", "out"],
            )?,
            restarts: counters(
                "restarts_total",
                "Child processes replaced.",
                "process",
                &["worker", "recorder"],
            )?,
            attach_seconds: register_histogram_with_registry!(
                "attach_seconds",
                "Time to attach a sandbox.",
                exponential_buckets(0.000_5, 2.0, 12)?,
                registry
            )?,
            tamperings: counter("tamperings_total", "Times another program got in front of ours.")?,
            worker_fenced: gauge("worker_fenced", "1 if the kernel bounds what the worker dials.")?,
            old_workers: gauge("old_workers", "Workers from before a take-over that still run.")?,
            pending_questions: gauge("pending_questions", "Questions that wait for a person.")?,
            standing_quarantines: gauge(
                "standing_quarantines",
                "Quarantines of all sandboxes, or of a label.",
            )?,
            sandboxes: gauges("sandboxes", "Attached sandboxes.", "state")?,
            policies: gauges(
                "policies_info",
                "The policy folder, the ceiling and the `kubernetes` section in force.",
                "hash",
            )?,
            rejected_policies: gauge(
                "rejected_policies",
                "Sandboxes, unused policies and the ceiling whose files were not taken.",
            )?,
            journal_writable: gauge("journal_writable", "1 while the journal can be written.")?,
            journal_bytes: gauge("journal_bytes", "The size of the journal.")?,
            journal_records: counter(
                "journal_records_total",
                "Records written by the present recorder.",
            )?,
            registry,
        })
    }

    pub(crate) fn count_drops(&self, reason: Reason, count: u64) {
        self.kernel_drops.with_label_values(&[reason.as_str()]).inc_by(count);
    }

    /// Sets the gauges that describe a snapshot. `hash` is that of the policies in force.
    pub(crate) fn show_desired(&self, desired: &Desired, hash: Option<String>) {
        let gauge = |count: usize| count.try_into().unwrap_or(i64::MAX);
        for (state, quarantined) in [("active", false), ("quarantined", true)] {
            let alike = desired.sandboxes.values().filter(|it| it.is_quarantined == quarantined);
            self.sandboxes.with_label_values(&[state]).set(gauge(alike.count()));
        }
        let errors = desired.sandboxes.values().map(|sandbox| &sandbox.policy_error);
        let errors = errors.chain(desired.global.ceiling.iter().map(|ceiling| &ceiling.error));
        let (errors, named) = (Vec::from_iter(errors.flatten()), desired.policy_errors());
        let unused = named.values().filter(|error| !errors.contains(error));
        self.rejected_policies.set(gauge(errors.len() + unused.count()));
        let standing = desired.global.quarantines.iter().filter(|it| it.sandbox.is_none());
        self.standing_quarantines.set(gauge(standing.count()));
        let pending = desired.sandboxes.values().flat_map(|it| it.state.pending());
        self.pending_questions.set(gauge(pending.count()));
        self.policies.reset();
        hash.inspect(|hash| self.policies.with_label_values(&[hash]).set(1));
    }

    pub(crate) fn show_journal(&self, is_writable: bool, records: u64, bytes: u64) {
        self.journal_writable.set(is_writable.into());
        self.journal_bytes.set(bytes.try_into().unwrap_or(i64::MAX));
        self.journal_records.reset();
        self.journal_records.inc_by(records);
    }

    pub(crate) fn render(&self) -> String {
        TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap_or_default()
    }
}
