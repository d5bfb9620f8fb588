//! The `approvals` section of the config.

use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use serde::{Deserialize, Serialize};

use super::values::Span;
use super::webhook::{self, AnswerListener, Webhook};

/// The section as it is written.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Section {
    hold: Option<Span>,
    longest: Option<Span>,
    webhook: Option<webhook::Section>,
}

/// How questions are put and answered.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Approvals {
    /// How long a connection waits for an answer.
    pub hold: Duration,
    /// The longest grant that an approver can give.
    pub longest: Duration,
    /// The system that the daemon tells of each question.
    pub webhook: Option<Webhook>,
}

impl Section {
    pub(super) fn relative_to(&mut self, folder: &Path) {
        self.webhook.iter_mut().for_each(|webhook| webhook.relative_to(folder));
    }

    /// The webhook's listener is apart, since only a take-over changes it.
    pub(super) fn resolve(self) -> anyhow::Result<(Approvals, Option<AnswerListener>)> {
        let webhook = self.webhook.map(webhook::Section::resolve).transpose();
        let (webhook, listener) = webhook.context("cannot use `approvals.webhook`")?.unzip();
        let approvals = Approvals {
            hold: self.hold.map_or(Duration::from_secs(60), |span| span.0),
            longest: self.longest.map_or(Duration::from_hours(8), |span| span.0),
            webhook,
        };
        Ok((approvals, listener.flatten()))
    }
}
