//! The processes that a command has started, whatever process group they have moved to.

use std::collections::BTreeSet;
use std::fs;

use crate::sys;

/// The sessions of a command: its own, and those that its processes have opened.
///
/// A daemon that has left both its session and its parent is no longer the command's.
pub(crate) struct Descendants(BTreeSet<i32>);

/// A line of `/proc/PID/stat`.
struct Process {
    pid: i32,
    parent: i32,
    session: i32,
}

impl Descendants {
    /// Those of the command `leader`, which has a session of its own.
    pub(crate) fn of(leader: i32) -> Self {
        Self([leader].into())
    }

    /// Signals each of them once. A process may fork meanwhile, so a kill looks again.
    pub(crate) fn signal(&mut self, signal: u8) {
        let mut signalled = BTreeSet::new();
        for _ in 0..if signal == sys::SIGKILL { MAX_ROUNDS } else { 1 } {
            let fresh = &self.find() - &signalled;
            if fresh.is_empty() {
                return;
            }
            fresh.iter().for_each(|pid| sys::send_signal(*pid, signal));
            signalled.extend(fresh);
        }
    }

    fn find(&mut self) -> BTreeSet<i32> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let (mut others, mut found) = (Vec::from_iter(pids.filter_map(read)), BTreeSet::new());
        loop {
            let is_ours =
                |it: &mut Process| self.0.contains(&it.session) || found.contains(&it.parent);
            let more: Vec<_> = others.extract_if(.., is_ours).collect();
            if more.is_empty() {
                return found;
            }
            found.extend(more.iter().map(|it| it.pid));
            self.0.extend(more.iter().map(|it| it.session));
        }
    }
}

fn read(pid: i32) -> Option<Process> {
    let line = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The name before them may hold anything.
    let fields = str::from_utf8(line.rsplit(|byte| *byte == b')').next()?).ok()?;
    let mut numbers = fields.split_whitespace().skip(1).map(|field| field.parse().ok());
    Some(Process { pid, parent: numbers.next()??, session: numbers.nth(1)?? })
}

/// Each round kills all that the last one found, so only a fork bomb lasts this long.
const MAX_ROUNDS: usize = 16;
