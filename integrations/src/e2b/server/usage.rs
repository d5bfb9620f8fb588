//! The last hour of a sandbox's metrics. They are this process's alone, and end with it.

use std::collections::VecDeque;
use std::time::Duration;

use jiff::Timestamp;
use outgate_runner::requests::Usage;
use serde_json::{Value, json};

use crate::e2b::messages::Resources;

#[derive(Default)]
pub(super) struct History(VecDeque<Sample>);

struct Sample {
    time: Timestamp,
    usage: Usage,
    /// The cores that were busy since the sample before, on average.
    cores: f64,
}

impl History {
    /// How often a sample is taken, unless a caller asks.
    pub(super) const INTERVAL: Duration = Duration::from_secs(5);

    /// Adds a sample of a sandbox that has run since `started`, unless there is one of this second.
    pub(super) fn add(&mut self, usage: Usage, time: Timestamp, started: Timestamp) {
        let last = self.0.back().map(|last| (last.time, last.usage.cpu));
        if last.is_some_and(|(last, _)| last.as_second() >= time.as_second()) {
            return;
        }
        let (since, spent) = last.unwrap_or((started, Duration::ZERO));
        let cores = usage.cpu.saturating_sub(spent).as_secs_f64()
            / time.duration_since(since).as_secs_f64();
        self.0.push_back(Sample { time, usage, cores });
        while self.0.front().is_some_and(|it| time.duration_since(it.time).as_secs() > KEPT_SECONDS)
        {
            self.0.pop_front();
        }
    }

    /// The samples in a span of Unix seconds.
    pub(super) fn show(&self, span: std::ops::RangeInclusive<i64>, of: Resources) -> Vec<Value> {
        let show = |Sample { time, usage, cores }: &Sample| {
            json!({
                "timestamp": format!("{time:.0}"),
                "timestampUnix": time.as_second(),
                "cpuCount": of.cpus,
                "cpuUsedPct": (1e4 * cores / f64::from(of.cpus)).round().clamp(0.0, 1e4) / 100.0,
                "memUsed": usage.memory,
                "memCache": usage.cache,
                "memTotal": of.memory,
                "diskUsed": usage.disk,
                "diskTotal": of.disk,
            })
        };
        self.0.iter().filter(|sample| span.contains(&sample.time.as_second())).map(show).collect()
    }
}

const KEPT_SECONDS: i64 = 3600;
