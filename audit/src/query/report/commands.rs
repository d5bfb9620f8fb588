//! The latest commands, each start paired with its exit.

use std::collections::VecDeque;

use jiff::Timestamp;

use crate::query::fields::Fields;
use crate::query::tally::shown;

#[derive(Default)]
pub(super) struct CommandRuns {
    pub(super) latest: VecDeque<CommandRun>,
    /// How many records of a start there were.
    pub(super) started: u64,
}

pub(super) struct CommandRun {
    /// Of its start, or of its exit if the start is not among the records.
    pub(super) time: Timestamp,
    pub(super) sandbox: String,
    pub(super) program: String,
    pub(super) exit_status: Option<u8>,
    pub(super) duration_ms: Option<u64>,
    /// The sandbox's id and the step, until the exit is seen.
    awaited: Option<(String, Option<u64>)>,
}

impl CommandRuns {
    pub(super) fn add(&mut self, time: Timestamp, fields: &Fields<'_>) {
        if fields.event != "command" {
            return;
        }
        let Fields { exit_status, duration_ms, .. } = *fields;
        let key = Some((shown(&fields.sandbox_id), fields.step));
        let is_start = fields.action == "start";
        self.started += u64::from(is_start);
        if !is_start && let Some(start) = self.latest.iter_mut().rfind(|it| it.awaited == key) {
            (start.exit_status, start.duration_ms, start.awaited) =
                (exit_status, duration_ms, None);
            return;
        }
        if self.latest.len() == MAX_COMMANDS {
            self.latest.pop_front();
        }
        self.latest.push_back(CommandRun {
            time,
            sandbox: shown(&fields.sandbox),
            program: shown(&fields.command),
            exit_status,
            duration_ms,
            awaited: key.filter(|_| is_start),
        });
    }
}

/// More than anyone reads; `--sandbox` and `--until` reach the others.
const MAX_COMMANDS: usize = 200;
