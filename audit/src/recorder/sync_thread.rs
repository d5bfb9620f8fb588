//! The helper thread, for what no acknowledgement should wait on: syncing and pruning.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, mem};

use super::leases::Leases;
use super::retention::{BLOCK_BYTES, Retention, SizeLimit};

/// How long writes gather before a sync; half of the second that is promised.
const SYNC_DELAY: Duration = Duration::from_millis(500);

/// Dropping it waits for the last sync.
pub(super) struct SyncThread {
    shared: Arc<SyncShared>,
    thread: Option<JoinHandle<()>>,
}

impl SyncThread {
    pub(super) fn start(dir: &Path, budget: SizeLimit) -> io::Result<Self> {
        let shared = Arc::new(SyncShared {
            dir: dir.into(),
            budget,
            state: Mutex::default(),
            wake: Condvar::new(),
        });
        let mut retention = Retention::new(dir, budget);
        // Or each short run would be over before it learnt that the journal is full.
        if Leases::exist(dir) {
            shared.tally(&mut retention, false);
        }
        let theirs = Arc::clone(&shared);
        let thread = thread::Builder::new().spawn(move || theirs.run(retention))?;
        Ok(Self { shared, thread: Some(thread) })
    }

    /// Notes a write; `is_new` if it was the file's first.
    pub(super) fn wrote(&self, file: &Arc<File>, bytes: u64, is_new: bool) {
        let mut state = self.shared.lock();
        let was_idle = state.unsynced.is_empty();
        if !state.unsynced.last().is_some_and(|last| Arc::ptr_eq(last, file)) {
            state.unsynced.push(Arc::clone(file));
        }
        let was_pressing = self.shared.is_pressing(&state);
        state.new_files |= is_new;
        state.untallied += bytes + if is_new { BLOCK_BYTES } else { 0 };
        if was_idle || was_pressing != self.shared.is_pressing(&state) {
            self.shared.wake.notify_one();
        }
    }

    /// The error of a sync that failed since the last call.
    pub(super) fn take_failure(&self) -> Option<io::Error> {
        self.shared.lock().failure.take()
    }

    /// Fails while an exporter's lease keeps the folder at its limit.
    pub(super) fn check_room(&self) -> io::Result<()> {
        let refusal = self.shared.lock().refusal.clone();
        refusal.map_or(Ok(()), |why| Err(io::Error::new(io::ErrorKind::StorageFull, why)))
    }

    pub(super) fn folder_bytes(&self) -> u64 {
        let state = self.shared.lock();
        state.tallied + state.untallied
    }

    pub(super) fn undelivered_percent(&self) -> u8 {
        self.shared.lock().undelivered_percent
    }
}

impl Drop for SyncThread {
    fn drop(&mut self) {
        self.shared.lock().stopping = true;
        self.shared.wake.notify_one();
        if let Some(thread) = self.thread.take() {
            // A panic has been reported already.
            let _ = thread.join();
        }
    }
}

struct SyncShared {
    dir: PathBuf,
    budget: SizeLimit,
    state: Mutex<SyncState>,
    wake: Condvar,
}

#[derive(Default)]
struct SyncState {
    unsynced: Vec<Arc<File>>,
    new_files: bool,
    /// The folder's size at the last tally, and what we have added since.
    tallied: u64,
    untallied: u64,
    failure: Option<io::Error>,
    /// Why nothing more may be written.
    refusal: Option<String>,
    undelivered_percent: u8,
    stopping: bool,
}

impl SyncShared {
    fn run(&self, mut retention: Retention) {
        loop {
            let (files, new_files, stopping) = {
                let mut state = self.lock();
                (mem::take(&mut state.unsynced), mem::take(&mut state.new_files), state.stopping)
            };
            if let Err(error) = self.sync(&files, new_files) {
                tracing::error!(%error, "cannot sync the journal");
                self.lock().failure = Some(error);
            }
            drop(files);
            self.tally(&mut retention, stopping);
            if stopping {
                return;
            }
            let undelivered_percent = retention.undelivered_percent();
            self.lock().undelivered_percent = undelivered_percent;
            self.await_work();
        }
    }

    fn sync(&self, files: &[Arc<File>], new_files: bool) -> io::Result<()> {
        files.iter().try_for_each(|file| file.sync_data())?;
        if new_files { File::open(&self.dir)?.sync_all() } else { Ok(()) }
    }

    fn tally(&self, retention: &mut Retention, is_last: bool) {
        let added = {
            let mut state = self.lock();
            state.tallied += state.untallied;
            mem::take(&mut state.untallied)
        };
        match retention.add(added, is_last) {
            Ok(total) => {
                let mut state = self.lock();
                (state.tallied, state.refusal) = (total, retention.refusal());
            }
            Err(error) => tracing::warn!(%error, "cannot hold the journal to its size limit"),
        }
    }

    fn await_work(&self) {
        // No write may wake us while an exporter is far behind, so then we keep looking.
        let is_idle = |state: &mut SyncState| {
            let is_behind = state.refusal.is_some() || state.undelivered_percent > 0;
            state.unsynced.is_empty() && !is_behind && !state.stopping
        };
        let state =
            self.wake.wait_while(self.lock(), is_idle).unwrap_or_else(PoisonError::into_inner);
        let can_wait = |state: &mut SyncState| !state.stopping && !self.is_pressing(state);
        drop(self.wake.wait_timeout_while(state, SYNC_DELAY, can_wait));
    }

    fn is_pressing(&self, state: &SyncState) -> bool {
        state.untallied >= self.budget.tally_bytes()
    }

    fn lock(&self) -> MutexGuard<'_, SyncState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
