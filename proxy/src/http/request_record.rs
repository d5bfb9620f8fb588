//! The record of a request that is let through. It is stored before the request goes upstream.

use outgate_api::journal::{Journal, PendingRecord, Unavailable};
use outgate_api::record::{Entry, Event, RefUpdate};

use crate::git::PushSummary;

pub(super) struct RequestRecord {
    pub(super) entry: Entry,
    pending: PendingRecord,
}

impl RequestRecord {
    /// Stores `entry`, with the refs of a push. Those that it has no room for get records of their own.
    pub(super) fn begin(
        journal: &Journal,
        mut entry: Entry,
        push: Option<PushSummary>,
    ) -> Result<Self, Unavailable> {
        let PushSummary { updates, unread } = push.unwrap_or_default();
        let mut parts = in_parts(updates).into_iter().peekable();
        entry.ref_updates = parts.next();
        entry.detail = unread.map(|cause| format!("its refs could not all be read: {cause}"));
        let pending = journal.begin(&entry)?;
        if parts.peek().is_some() {
            entry.request_id = Some(pending.request_id());
            let (verdict, reason, rule) = (None, None, None);
            let push = Entry { event: Event::Push, verdict, reason, rule, ..entry.clone() };
            parts.try_for_each(|part| {
                journal.try_append(&Entry { ref_updates: Some(part), ..push.clone() })
            })?;
        }
        Ok(Self { entry, pending })
    }

    /// Records the outcome that has been added to the entry.
    pub(super) fn finish(self) {
        self.pending.finish(&self.entry);
    }
}

fn in_parts(updates: Vec<RefUpdate>) -> Vec<Vec<RefUpdate>> {
    let (mut parts, mut room) = (Vec::<Vec<_>>::new(), 0);
    for update in updates {
        let size = update.name.len() + update.old.len() + update.new.len() + UPDATE_OVERHEAD;
        if size > room {
            room = MAX_PART_BYTES;
            parts.push(Vec::new());
        }
        room = room.saturating_sub(size);
        parts.last_mut().into_iter().for_each(|part| part.push(update.clone()));
    }
    parts
}

/// About twenty refs, with which a record still fits in a syslog message.
const MAX_PART_BYTES: usize = 3000;
/// The keys and punctuation of one ref in JSON.
const UPDATE_OVERHEAD: usize = 30;
