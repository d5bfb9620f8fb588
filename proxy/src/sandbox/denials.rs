//! Keeps a flood of denials from flooding the journal, without losing count of any.
//!
//! Within an allowance, each denial is a record of its own. Past it, similar ones are folded into
//! one record with a `count` each second, or into a `gap` for each reason if there are many kinds.
//!
//! Entries without a verdict, such as unused connections, are folded too, but never into a `gap`.
//! They have an allowance of their own, so that they cannot cost a denial its record.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use outgate_api::journal::Journal;
use outgate_api::record::{Entry, Event};
use outgate_policy::Reason;
use tokio::time::Instant;

use super::SandboxState;
use crate::host::HostState;
use crate::lock;
use crate::rate::TokenBucket;

#[derive(Default)]
pub(crate) struct DenialLog(Mutex<Classes>);

#[derive(Default)]
struct Classes {
    denied: DenialClass,
    unjudged: DenialClass,
    flush_due: bool,
}

#[derive(Default)]
struct DenialClass {
    allowance: TokenBucket,
    folded: Vec<Entry>,
    gaps: BTreeMap<Reason, u64>,
}

impl DenialLog {
    pub(crate) fn record(
        &self,
        sandbox: &Arc<SandboxState>,
        host_state: &HostState,
        journal: &Journal,
        entry: Entry,
    ) {
        // Advice has to try out rules, so it is not computed for a denial that is only counted.
        let advise = |entry| sandbox.advise(host_state, entry);
        let mut state = lock(&self.0);
        let class = if entry.verdict.is_some() { &mut state.denied } else { &mut state.unjudged };
        if journal.is_available() && class.allowance.admit(PER_SECOND, BURST, Instant::now()) {
            drop(state);
            return journal.append(&advise(entry));
        }
        class.fold(entry, advise);
        if !std::mem::replace(&mut state.flush_due, true) {
            let (sandbox, journal) = (Arc::downgrade(sandbox), journal.clone());
            tokio::spawn(async move {
                tokio::time::sleep(FOLD_FOR).await;
                // Keep counting while the journal is unavailable, since queued records would use
                // memory.
                while !journal.is_available() && sandbox.strong_count() > 0 {
                    tokio::time::sleep(FOLD_FOR).await;
                }
                if let Some(sandbox) = sandbox.upgrade() {
                    sandbox.denials.flush(&sandbox, &journal);
                }
            });
        }
    }

    /// Writes out the counts so far.
    pub(crate) fn flush(&self, sandbox: &SandboxState, journal: &Journal) {
        let mut state = lock(&self.0);
        state.flush_due = false;
        state.denied.flush(sandbox, journal);
        state.unjudged.flush(sandbox, journal);
    }
}

impl DenialClass {
    fn flush(&mut self, sandbox: &SandboxState, journal: &Journal) {
        std::mem::take(&mut self.folded).iter().for_each(|entry| journal.append(entry));
        for (reason, count) in std::mem::take(&mut self.gaps) {
            journal
                .append(&Entry { count: Some(count), ..sandbox.entry(Event::Gap, &reason.into()) });
        }
    }

    fn fold(&mut self, mut entry: Entry, advise: impl FnOnce(Entry) -> Entry) {
        // A gap would read as lost denials. Without these fields, only a few kinds remain.
        if entry.verdict.is_none() && self.folded.len() >= MAX_KINDS {
            (entry.host, entry.address, entry.port) = (None, None, None);
            (entry.query_type, entry.rcode, entry.answers) = (None, None, None);
        }
        let alike = |other: &&mut Entry| {
            (other.event, other.reason, other.port, other.address)
                == (entry.event, entry.reason, entry.port, entry.address)
                && (&other.host, &other.protocol) == (&entry.host, &entry.protocol)
                && (&other.query_type, &other.policy) == (&entry.query_type, &entry.policy)
        };
        if let Some(other) = self.folded.iter_mut().find(alike) {
            other.count = Some(other.count.unwrap_or(1) + 1);
        } else if self.folded.len() < MAX_KINDS || entry.verdict.is_none() {
            // These fields differ among the denials that this record counts.
            self.folded.push(Entry {
                flow: None,
                method: None,
                path: None,
                refs: None,
                ..advise(entry)
            });
        } else {
            *self.gaps.entry(entry.reason.unwrap_or(Reason::NoRule)).or_default() += 1;
        }
    }
}

const BURST: u32 = 256;
const PER_SECOND: u32 = 16;
const MAX_KINDS: usize = 16;
const FOLD_FOR: Duration = Duration::from_secs(1);
