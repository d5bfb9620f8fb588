//! The latest gaps: when the journal lacks records, and whose.

use std::collections::VecDeque;

use jiff::Timestamp;

use crate::query::fields::Fields;
use crate::query::tally::shown;

#[derive(Default)]
pub(super) struct Gaps(pub(super) VecDeque<Gap>);

pub(super) struct Gap {
    /// Empty if it may concern any.
    pub(super) sandbox: String,
    pub(super) began: Option<Timestamp>,
    pub(super) ended: Timestamp,
    pub(super) count: Option<u64>,
    pub(super) detail: String,
}

impl Gaps {
    pub(super) fn add(&mut self, time: Timestamp, fields: &Fields<'_>) {
        if !fields.is_loss() {
            return;
        }
        if self.0.len() == MAX_GAPS {
            self.0.pop_front();
        }
        self.0.push_back(Gap {
            sandbox: shown(&fields.sandbox),
            began: fields.occurred,
            ended: time,
            count: fields.count,
            detail: shown(&fields.detail),
        });
    }
}

/// More than anyone reads; `--sandbox` and `--until` reach the others.
const MAX_GAPS: usize = 200;
