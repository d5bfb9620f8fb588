//! Collects what the ring of events does not carry: counted refusals, and the state of direct flows.

use std::collections::BTreeSet;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use crate::event::{self, Event, EventHandler, FlowEnd};
use crate::gateway::Gateway;
use crate::refusal::Refusal;
use crate::sandbox_id::SandboxId;

impl Gateway {
    /// Passes on the news of every sandbox. To be called about once a second.
    pub fn collect(&mut self, handle: EventHandler) {
        self.sweep_flows(None, handle);
        for id in Vec::from_iter(self.guarded.keys().copied()) {
            self.unreported(id, handle);
        }
    }

    pub(crate) fn unreported(&mut self, id: SandboxId, handle: EventHandler) {
        let (Some(guarded), Ok(state)) =
            (self.guarded.get_mut(&id), self.datapath.states.get(&id.0, 0))
        else {
            return;
        };
        guarded.reported.resize(Refusal::ALL.len(), 0);
        let counters = state.unreported.into_iter().skip(1).zip(&mut guarded.reported);
        let news = counters.map(|(total, reported)| total - std::mem::replace(reported, total));
        let news = Refusal::ALL.iter().zip(news).filter(|&(_, count)| count > 0);
        news.for_each(|(&refusal, count)| handle(id, Event::Unreported(refusal, count)));
    }

    /// Counts the open flows, and takes those that are over out of the table: of one sandbox, or of all.
    pub(crate) fn sweep_flows(&mut self, only: Option<SandboxId>, handle: EventHandler) {
        let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
        let keys = Vec::from_iter(self.datapath.flows.keys().filter_map(Result::ok));
        // A flow's beginning is passed on before anything else of it.
        for _ in 0..MAX_BATCHES {
            if !self.events(handle) {
                break;
            }
        }
        let mut swept = BTreeSet::new();
        for key in keys.iter().filter(|key| only.is_none_or(|only| only.0 == key.id)) {
            let (id, Ok(flow)) = (SandboxId(key.id), self.datapath.flows.get(key, 0)) else {
                continue;
            };
            let guarded = self.guarded.get_mut(&id);
            let settings = guarded.as_ref().and_then(|guarded| guarded.settings.as_ref());
            let idle = now.saturating_sub(Duration::from_nanos(flow.seen));
            if settings.is_some_and(|settings| settings.covers(key, &flow))
                && idle < patience(event::end_of(&flow))
            {
                handle(id, event::counted(key, &flow));
                continue;
            }
            handle(id, event::closed(key, &flow));
            if self.datapath.flows.remove(key).is_ok() {
                guarded.into_iter().for_each(|g| g.flows_retired = g.flows_retired.wrapping_add(1));
                swept.insert(id);
            }
        }
        for id in swept {
            // On failure the sandbox has less room for flows until its next write.
            let _ = self.write(id);
        }
    }
}

/// How long a flow may be silent.
fn patience(end: FlowEnd) -> Duration {
    match end {
        // For the last acknowledgement.
        FlowEnd::Finished | FlowEnd::Reset => Duration::from_millis(500),
        FlowEnd::Unanswered => Duration::from_secs(30),
        FlowEnd::Cut => Duration::from_secs(24 * 60 * 60),
    }
}

/// More than the largest ring holds.
const MAX_BATCHES: usize = 32;
