//! The processes that a command has started, whatever process group they have moved to.

use std::collections::BTreeSet;
use std::time::Duration;
use std::{fs, thread};

use crate::sys;

/// The ids of a command's processes and sessions, as far as they have been seen.
///
/// A daemon that has left both its session and its parent is no longer the command's.
pub(crate) struct Descendants(BTreeSet<i32>);

/// A line of `/proc/PID/stat`.
struct Process {
    pid: i32,
    is_running: bool,
    parent: i32,
    session: i32,
}

impl Descendants {
    /// Those of the command `leader`, which has a session of its own.
    pub(crate) fn of(leader: i32) -> Self {
        Self([leader].into())
    }

    /// Signals each of them. A kill stops them all first, since a child that is born meanwhile and
    /// opens a session is known only by a living parent.
    pub(crate) fn signal(&mut self, signal: u8) {
        if signal == sys::SIGKILL {
            self.signal_until_still(sys::SIGSTOP);
            self.signal_until_still(sys::SIGKILL);
        } else {
            self.find().iter().for_each(|it| sys::send_signal(it.pid, signal));
        }
    }

    /// Goes on until none is new and none runs, since one that has its signal may yet finish a fork.
    /// That must hold twice, since it may do so after `/proc` is listed and before its state is read.
    fn signal_until_still(&mut self, signal: u8) {
        let (mut signalled, mut was_still) = (BTreeSet::new(), false);
        for _ in 0..MAX_ROUNDS {
            let mut moving = self.find();
            moving.retain(|it| signalled.insert(it.pid) || it.is_running);
            if moving.is_empty() && was_still {
                return;
            }
            was_still = moving.is_empty();
            moving.iter().for_each(|it| sys::send_signal(it.pid, signal));
            thread::sleep(ROUND);
        }
    }

    fn find(&mut self) -> Vec<Process> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let (mut others, mut found) = (Vec::from_iter(pids.filter_map(read)), Vec::new());
        loop {
            let is_ours =
                |it: &mut Process| self.0.contains(&it.session) || self.0.contains(&it.parent);
            let more: Vec<_> = others.extract_if(.., is_ours).collect();
            if more.is_empty() {
                return found;
            }
            // A session that one of them has yet to open will have its pid as its number.
            self.0.extend(more.iter().flat_map(|it| [it.session, it.pid]));
            found.extend(more);
        }
    }
}

fn read(pid: i32) -> Option<Process> {
    let line = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The name before them may hold anything.
    let fields = str::from_utf8(line.rsplit(|byte| *byte == b')').next()?).ok()?;
    let mut fields = fields.split_whitespace();
    let is_running = matches!(fields.next()?, "R" | "D");
    let mut numbers = fields.map(|field| field.parse().ok());
    Some(Process { pid, is_running, parent: numbers.next()??, session: numbers.nth(1)?? })
}

/// Only a fork bomb, or a process that waits in the kernel, lasts this many rounds.
const MAX_ROUNDS: usize = 64;
const ROUND: Duration = Duration::from_millis(1);
