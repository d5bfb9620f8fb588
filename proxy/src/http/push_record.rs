//! The refs of a push, shared out among its `request` record and any `push` records before that.

use std::sync::Arc;

use outgate_api::journal::Journal;
use outgate_api::record::{Entry, Event, RefUpdate};
use outgate_common::random;
use outgate_policy::Reason;

use crate::git::PushSummary;

/// What the `request` record of a push says about its refs.
pub(super) struct PushRecord {
    updates: Option<Vec<RefUpdate>>,
    unread: Option<&'static str>,
    /// Joins it to its `push` records, if it has any.
    pub(super) request_id: Option<Arc<str>>,
}

impl PushRecord {
    /// Records the refs that `request` has no room for. A short body can hold very many, so each
    /// record waits its turn, and must fit in the sandbox's share.
    pub(super) async fn begin(
        journal: &Journal,
        request: Entry,
        PushSummary { updates, unread }: PushSummary,
    ) -> Result<Self, Reason> {
        let mut parts = in_parts(updates).into_iter();
        let updates = parts.next();
        let request_id = (parts.len() > 0).then(|| random::id::<8>().into());
        let push = Entry {
            event: Event::Push,
            request_id: request_id.clone(),
            verdict: None,
            reason: None,
            rule: None,
            ..request
        };
        for part in parts {
            journal.keep_pace().await;
            journal.check()?;
            let entry = Entry { ref_updates: Some(part), ..push.clone() };
            journal.try_append(&entry).map_err(|_| Reason::JournalUnavailable)?;
        }
        Ok(Self { updates, unread, request_id })
    }

    /// Adds the first refs to the record of a push that is let through.
    pub(super) fn describe(&mut self, entry: &mut Entry) {
        entry.ref_updates = self.updates.take();
        entry.detail = self.unread.map(|cause| format!("its refs could not all be read: {cause}"));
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

/// About twenty refs, with which an ordinary record still fits in a syslog message.
const MAX_PART_BYTES: usize = 3000;
/// The keys and punctuation of one ref in JSON.
const UPDATE_OVERHEAD: usize = 30;
