//! The webhook's metrics. They appear once the config has one.

use prometheus::{IntCounter, IntGauge, Opts, Registry};

#[derive(Clone)]
pub(super) struct Metrics {
    pub(super) delivered: IntCounter,
    pub(super) failures: IntCounter,
    pub(super) dropped: IntCounter,
    pub(super) waiting: IntGauge,
    pub(super) answers: IntCounter,
    pub(super) refused_answers: IntCounter,
}

impl Metrics {
    pub(super) fn new() -> prometheus::Result<Self> {
        let opts = |name: &str, help: &str| Opts::new(name, help).subsystem("webhook");
        let counter = |name, help| IntCounter::with_opts(opts(name, help));
        Ok(Self {
            delivered: counter("delivered_total", "Messages that the receiver took.")?,
            failures: counter("failures_total", "Attempts that failed.")?,
            dropped: counter("dropped_total", "Ends of questions that were given up on.")?,
            waiting: IntGauge::with_opts(opts(
                "waiting",
                "Questions with an undelivered message.",
            ))?,
            answers: counter("answers_total", "Answers that were taken, or repeated.")?,
            refused_answers: counter("refused_answers_total", "Answers that were refused.")?,
        })
    }

    pub(super) fn register(&self, registry: &Registry) -> prometheus::Result<()> {
        let Self { delivered, failures, dropped, waiting, answers, refused_answers } = self.clone();
        for counter in [delivered, failures, dropped, answers, refused_answers] {
            registry.register(Box::new(counter))?;
        }
        registry.register(Box::new(waiting))
    }
}
