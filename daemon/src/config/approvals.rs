//! The `approvals` section of the config.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::values::Span;

/// The section as it is written.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Section {
    hold: Option<Span>,
    longest: Option<Span>,
}

/// How questions are put and answered.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Approvals {
    /// How long a connection waits for an answer.
    pub hold: Duration,
    /// The longest grant that an approver can give.
    pub longest: Duration,
}

impl Section {
    pub(super) fn resolve(self) -> Approvals {
        Approvals {
            hold: self.hold.map_or(Duration::from_secs(60), |span| span.0),
            longest: self.longest.map_or(Duration::from_hours(8), |span| span.0),
        }
    }
}
