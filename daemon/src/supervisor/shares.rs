//! The share of the journal that pays for what a person does to their sandboxes without sudo, or through
//! `outgate serve`.
//!
//! A sandbox's own share pays only for its traffic, and a new sandbox gets a new one.

use std::sync::PoisonError;

use outgate_api::actor::Actor;
use outgate_api::journal::Journal;
use outgate_api::record::Entry;
use outgate_api::roles::{KEY_LABEL, owner_of};

use super::Supervisor;
use crate::error::Refusal;
use crate::sandbox::AttachedSandbox;

#[derive(PartialEq, Eq, Hash)]
pub(super) enum Payer {
    Person(u32),
    Key(String),
}

impl Supervisor {
    /// Where to record what `actor` does to `sandbox`. Anyone but its owner is charged nothing.
    pub(crate) fn journal_for(&self, sandbox: &AttachedSandbox, actor: &Actor) -> Journal {
        let (labels, journal) = (&sandbox.state.attachment.labels, &self.recorder.journal);
        let payer = match (owner_of(labels), labels.get(KEY_LABEL)) {
            (Some(uid), _) if actor.login_uid == Some(uid) => Payer::Person(uid),
            (None, Some(key)) if actor.via.is_some() => Payer::Key(key.clone()),
            _ => return journal.clone(),
        };
        let share = || journal.with_share(self.snapshot().global.config.journal_share_bytes);
        let mut shares = self.user_shares.lock().unwrap_or_else(PoisonError::into_inner);
        shares.entry(payer).or_insert_with(share).clone()
    }

    /// Records something that must not happen unless this succeeds.
    pub(crate) async fn commit(&self, journal: &Journal, entry: &Entry) -> Result<(), Refusal> {
        if journal.is_share_spent() {
            return Err(Refusal::NotPermitted(
                "your commands have written all that the operator's `journal_share` allows for now; \
                 a sandbox can still be paused or removed"
                    .into(),
            ));
        }
        journal.commit(entry).await.map_err(|error| self.unrecorded(error))
    }
}
