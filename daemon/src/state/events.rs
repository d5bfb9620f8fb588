//! Takes what the datapath reports to each sandbox's [`KernelLog`].

use outgate_api::denial::advise;
use outgate_api::record::{Entry, Event, Reason, Remedy};
use outgate_ebpf::{self as ebpf, EventHandler, Gateway};

use super::State;
use crate::kernel_log::KernelLog;

impl State {
    /// Runs `work`, and records the events that it passes on.
    pub(super) fn record_kernel_events<T>(
        &mut self,
        work: impl FnOnce(&mut Gateway, EventHandler) -> T,
    ) -> T {
        let Self { parts, names, desired, departures, kernel_logs, .. } = self;
        work(&mut parts.gateway, &mut |slot, event| {
            let leaving = || departures.iter().map(|it| &it.sandbox).find(|it| it.slot == slot);
            let attached = names.get(&slot).and_then(|name| desired.sandboxes.get(name));
            let Some(sandbox) = attached.or_else(leaving) else { return };
            if let ebpf::Event::Opened(flow, _) = &event {
                let direction = if flow.inbound { "in" } else { "out" };
                parts.metrics.direct_flows.with_label_values(&[direction]).inc();
            }
            let complete = |denial: &mut Entry| {
                let count = denial.count.unwrap_or(1);
                denial.reason.into_iter().for_each(|it| parts.metrics.count_drops(it, count));
                if (denial.event, denial.reason) == (Event::Packet, Some(Reason::Udp)) {
                    let how = Remedy::of(sandbox.state.attachment.one_command);
                    advise(denial, &desired.judge(&sandbox.effective.policy), how, false);
                }
            };
            let share = || parts.journal.with_share(desired.global.config.journal_share_bytes);
            let log = kernel_logs.entry(slot).or_insert_with(|| KernelLog::new(share()));
            log.record(event, |event| sandbox.entry(event), complete);
        })
    }

    /// Has the kernel refuse new direct flows while their sandbox's share of the journal is spent.
    pub(super) fn follow_shares(&mut self) {
        let mut changed = Vec::new();
        for (&slot, log) in &mut self.kernel_logs {
            log.flush_if_due();
            let has_changed = match log.is_share_spent() {
                true => self.spent_shares.insert(slot),
                false => self.spent_shares.remove(&slot),
            };
            changed.extend(self.names.get(&slot).filter(|_| has_changed).cloned());
        }
        changed.iter().for_each(|name| self.configure(name));
    }
}
