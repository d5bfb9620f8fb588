//! What a container engine's driver needs beside attaching and detaching.

use std::sync::Arc;

use outgate_api::control::Layer;
use outgate_api::record::{Action, Entry, Event, Identity, Labels};

use super::{Supervisor, new_id};
use crate::error::Refusal;
use crate::sandbox::Facts;

impl Supervisor {
    pub(crate) fn check_layers(&mut self, layers: &[Layer]) -> Result<(), Refusal> {
        self.untidy = true;
        self.load(layers, 0).map(drop)
    }

    /// The name of a sandbox that matches.
    pub(crate) fn find(&self, matches: impl Fn(&Facts) -> bool) -> Option<String> {
        self.sandboxes.values().find(|it| matches(&it.facts)).map(|it| it.facts.name.clone())
    }

    /// Records a container that was turned away, as a sandbox's first and last record.
    pub(crate) fn record_refused(&self, name: &str, labels: Labels, why: &Refusal) {
        let identity =
            Identity { name: name.into(), id: new_id().into(), labels: Arc::new(labels) };
        self.journal.append(&Entry {
            action: Some(Action::Detach),
            detail: Some(format!("refused: {why}")),
            ..identity.entry(Event::Sandbox)
        });
    }

    /// Records that the sandboxes with this label had another way out.
    pub(crate) fn record_bypass(&self, key: &str, value: &str, detail: &str) {
        self.metrics.tamperings.inc();
        for sandbox in self.sandboxes.values() {
            if sandbox.facts.attachment.labels.get(key).is_some_and(|it| it == value) {
                self.journal.append(&sandbox.change(Action::Tamper, None, Some(detail.into())));
            }
        }
    }
}
