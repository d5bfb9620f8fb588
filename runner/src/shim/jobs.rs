//! The commands that go on without a client.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use jiff::Timestamp;
use outgate_guest::protocol::{Launch, Order, TO_GROUP};
use tokio::sync::Mutex;

use super::job_log::JobLog;
use super::requests::{Job, ProcessSpec, Selector};
use crate::error::Error;
use crate::exit::Exit;
use crate::mux::Sink;

/// By id.
#[derive(Default)]
pub(super) struct Jobs(RefCell<BTreeMap<u64, Rc<Entry>>>);

pub(super) struct Entry {
    pub(super) id: u64,
    command: Vec<String>,
    started: Timestamp,
    pub(super) log: JobLog,
    pub(super) order: Box<dyn Fn(Order)>,
    was_killed: Cell<bool>,
    /// Present if clients can attach to it: its pid in the sandbox, and how it was started.
    pub(super) process: Option<(u32, ProcessSpec)>,
    pub(super) stdin: Mutex<Option<Sink>>,
}

impl Jobs {
    /// Refuses another job of `--detach` if the most are running.
    pub(super) fn check_room(&self) -> Result<(), String> {
        let all = self.0.borrow();
        let running = all.values().filter(|it| it.is_running() && it.process.is_none()).count();
        let full =
            || format!("{running} jobs are running, which is the most; `outgate kill` ends one");
        if running < MAX_JOBS { Ok(()) } else { Err(full()) }
    }

    pub(super) fn add(&self, entry: Entry) {
        self.0.borrow_mut().insert(entry.id, entry.into());
    }

    /// Notes a job's end, and forgets the oldest of those that have ended.
    pub(super) fn end(&self, id: u64, exit: Exit) {
        let mut all = self.0.borrow_mut();
        all.get(&id).iter().for_each(|entry| entry.log.end(exit));
        let ended = all.values().rev().filter(|it| !it.is_running() && it.id != id);
        let forgotten = Vec::from_iter(ended.skip(MAX_JOBS - 1).map(|it| it.id));
        all.retain(|id, _| !forgotten.contains(id));
    }

    pub(super) fn forget(&self, id: u64) {
        self.0.borrow_mut().remove(&id);
    }

    pub(super) fn list(&self) -> Vec<Job> {
        let describe = |entry: &Rc<Entry>| Job {
            id: entry.id,
            command: entry.command.clone(),
            started: entry.started,
            exit_status: entry.log.exit().map(Exit::status),
        };
        self.0.borrow().values().map(describe).collect()
    }

    /// The running jobs that clients can attach to.
    pub(super) fn processes(&self) -> Vec<(u32, ProcessSpec)> {
        let all = self.0.borrow();
        all.values().filter(|it| it.is_running()).filter_map(|it| it.process.clone()).collect()
    }

    pub(super) fn get(&self, id: u64) -> Result<Rc<Entry>, Error> {
        let missing = || Error::Invalid(format!("there is no job {id}; `outgate jobs` lists them"));
        self.0.borrow().get(&id).cloned().ok_or_else(missing)
    }

    /// The latest that fits, and one that still runs before any other.
    pub(super) fn select(&self, selector: &Selector) -> Option<Rc<Entry>> {
        let fits = |(pid, spec): &(u32, ProcessSpec)| match selector {
            Selector::Pid(wanted) => pid == wanted,
            Selector::Tag(wanted) => spec.tag.as_ref() == Some(wanted),
        };
        let all = self.0.borrow();
        let found = all.values().filter(|it| it.process.as_ref().is_some_and(fits));
        found.max_by_key(|it| it.is_running()).cloned()
    }

    pub(super) fn was_killed(&self, id: u64) -> bool {
        self.get(id).is_ok_and(|entry| entry.was_killed.get())
    }
}

impl Entry {
    /// For a command that has just started.
    pub(super) fn new(
        id: u64,
        launch: &Launch,
        log: JobLog,
        order: impl Fn(Order) + 'static,
    ) -> Self {
        let word = |word: &std::ffi::OsString| {
            word.to_string_lossy().chars().take(MAX_WORD_CHARS).collect()
        };
        Self {
            id,
            command: launch.command.iter().take(MAX_WORDS).map(word).collect(),
            started: Timestamp::now(),
            log,
            order: Box::new(order),
            was_killed: false.into(),
            process: None,
            stdin: Mutex::default(),
        }
    }

    pub(super) fn is_running(&self) -> bool {
        self.log.exit().is_none()
    }

    /// Sends a signal to its process group. With none, it kills the job and waits for its end.
    pub(super) async fn kill(&self, signal: Option<u8>) -> Result<(), Error> {
        if let Some(exit) = self.log.exit() {
            let (id, status) = (self.id, exit.status());
            return Err(Error::Invalid(format!(
                "job {id} has already ended, with status {status}"
            )));
        }
        let order = signal.map_or(Order::KILL, |it| Order::Signal(it | TO_GROUP));
        (self.order)(order);
        self.was_killed.update(|before| before || order == Order::KILL);
        if signal.is_none() {
            self.log.ended().await;
        }
        Ok(())
    }
}

/// This many of `--detach` may run at once, and as many are remembered after their end.
const MAX_JOBS: usize = 64;
/// How much of a command is kept for the list.
const MAX_WORDS: usize = 32;
const MAX_WORD_CHARS: usize = 256;
