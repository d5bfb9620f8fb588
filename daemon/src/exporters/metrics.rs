//! What the exporters report, as metrics.

use std::sync::{Mutex, PoisonError};

use jiff::Timestamp;
use outgate_api::exporter::Progress;
use prometheus::{
    IntCounter, IntGauge, Opts, Registry, register_int_counter_with_registry,
    register_int_gauge_with_registry,
};

/// One exporter's series. They outlive its processes.
pub(super) struct Series {
    delivered: IntCounter,
    refused: IntCounter,
    missing: IntCounter,
    failures: IntCounter,
    restarts: IntCounter,
    lag_bytes: IntGauge,
    lag_seconds: IntGauge,
    oldest: Mutex<Option<Timestamp>>,
}

impl Series {
    pub(super) fn new(registry: &Registry, exporter: &str) -> prometheus::Result<Self> {
        let opts = |name: &str, help: &str| {
            Opts::new(name, help).subsystem("export").const_label("exporter", exporter)
        };
        let counter = |name, help| register_int_counter_with_registry!(opts(name, help), registry);
        let gauge = |name, help| register_int_gauge_with_registry!(opts(name, help), registry);
        Ok(Self {
            delivered: counter("delivered_total", "Records that the receiver took.")?,
            refused: counter("refused_total", "Dead letters: lines that could not be delivered.")?,
            missing: counter("missing_total", "Records that the journal lacked.")?,
            failures: counter("failures_total", "Attempts that failed, whole or in part.")?,
            restarts: counter("restarts_total", "Times the exporter was replaced.")?,
            lag_bytes: gauge("lag_bytes", "The undelivered part of the journal.")?,
            lag_seconds: gauge("lag_seconds", "The age of the next record to be delivered.")?,
            oldest: Mutex::default(),
        })
    }

    pub(super) fn unregister(&self, registry: &Registry) {
        let counters =
            [&self.delivered, &self.refused, &self.missing, &self.failures, &self.restarts];
        // Each was registered, so none can fail.
        counters.into_iter().for_each(|it| drop(registry.unregister(Box::new(it.clone()))));
        for gauge in [&self.lag_bytes, &self.lag_seconds] {
            let _ = registry.unregister(Box::new(gauge.clone()));
        }
    }

    /// Takes a process's report, given its previous one.
    pub(super) fn update(&self, before: &Progress, now: &Progress) {
        self.delivered.inc_by(now.delivered.saturating_sub(before.delivered));
        self.refused.inc_by(now.refused.saturating_sub(before.refused));
        self.missing.inc_by(now.missing.saturating_sub(before.missing));
        self.failures.inc_by(now.failures.saturating_sub(before.failures));
        self.lag_bytes.set(now.lag_bytes.try_into().unwrap_or(i64::MAX));
        *self.oldest.lock().unwrap_or_else(PoisonError::into_inner) = now.oldest;
    }

    /// An exporter that keeps dying reports nothing, and must not look caught up.
    pub(super) fn count_death(&self, now: Timestamp) {
        self.restarts.inc();
        self.oldest.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(now);
    }

    /// The lag is reckoned here, so that it grows while an exporter hangs.
    pub(super) fn refresh(&self, now: Timestamp) {
        let oldest = *self.oldest.lock().unwrap_or_else(PoisonError::into_inner);
        self.lag_seconds.set(oldest.map_or(0, |it| now.duration_since(it).as_secs().max(0)));
    }
}
