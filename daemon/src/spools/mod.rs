//! A gateway's folder of [spools](outgate_api::spool), from which its records can be completed after
//! any crash.
//!
//! It is `spool/ID/` in the runtime folder, and is locked while the gateway runs. Beside the spools
//! of the supervisor and of each worker it holds the [`manifest`]. An orderly stop removes it, and
//! otherwise another gateway [recovers](recovery) it.

mod late_records;
mod manifest;
pub(crate) mod recovery;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use outgate_api::recorder::OpenSlots;
use outgate_api::spool::Spool;
use outgate_common::descriptors::{Descriptors, Index};
use outgate_common::{lock, random};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

pub(crate) use self::manifest::ManifestFile;
use crate::config::Config;

/// The spools that the recorder has yet to drain.
pub(crate) struct Spools {
    /// Names the gateway.
    id: String,
    folder: PathBuf,
    lock: File,
    all: Mutex<BTreeMap<u64, Arc<SpoolFile>>>,
    next_id: AtomicU64,
    pub(crate) added: Notify,
    removed: Notify,
    /// The spool of the supervisor that we took over from.
    supervisor: Option<File>,
}

/// The folder, on its way to a successor.
#[derive(Serialize, Deserialize)]
pub(crate) struct SpoolsState {
    id: String,
    lock: Index,
    supervisor: Option<Index>,
    /// The path, the file, and the recorder's end of the socket.
    workers: Vec<(PathBuf, Index, Index)>,
}

/// What each recorder is given of one spool.
pub(crate) struct SpoolFile {
    pub(crate) file: File,
    /// The recorder's end. We keep it, so the writer never notices a change of recorders.
    pub(crate) socket: UnixStream,
    pub(crate) open_slots: OpenSlots,
    path: PathBuf,
}

impl Spools {
    pub(crate) fn create(config: &Config) -> io::Result<Self> {
        let id = random::id::<8>();
        let folder = config.spool_dir().join(&id);
        let lock = lock::create_and_lock(&folder, File::lock)?;
        let (all, next_id, added, removed) = Default::default();
        Ok(Self { id, folder, lock, all, next_id, added, removed, supervisor: None })
    }

    /// Gives the folder to a successor. No recorder may be reading it.
    pub(crate) fn hand_over(&self, descriptors: &mut Descriptors) -> io::Result<SpoolsState> {
        let (mut supervisor, mut workers) = (None, Vec::new());
        // The spools of a dead gateway are recovered again, once we have gone.
        for spool in self.all().values().filter(|spool| spool.path.starts_with(&self.folder)) {
            let file = descriptors.copy(&spool.file)?;
            if spool.path.ends_with(SUPERVISOR) {
                supervisor = Some(file);
            } else {
                workers.push((spool.path.clone(), file, descriptors.copy(&spool.socket)?));
            }
        }
        let (id, lock) = (self.id.clone(), descriptors.copy(&self.lock)?);
        Ok(SpoolsState { id, lock, supervisor, workers })
    }

    pub(crate) fn take_over(
        config: &Config,
        state: SpoolsState,
        descriptors: &mut Descriptors,
    ) -> io::Result<Self> {
        let (folder, lock) = (config.spool_dir().join(&state.id), descriptors.take(state.lock)?);
        let supervisor = state.supervisor.map(|file| descriptors.take(file)).transpose()?;
        let (all, next_id, added, removed) = Default::default();
        let spools = Self { id: state.id, folder, lock, all, next_id, added, removed, supervisor };
        for (path, file, socket) in state.workers {
            let (file, socket) = (descriptors.take(file)?, descriptors.take(socket)?);
            spools.insert(SpoolFile { file, socket, open_slots: OpenSlots::Close, path });
        }
        Ok(spools)
    }

    /// Returns the writer's two descriptors of the supervisor's spool.
    pub(crate) fn for_supervisor(&self) -> io::Result<(File, OwnedFd)> {
        let Some(file) = &self.supervisor else {
            return self.create_spool(SUPERVISOR, OpenSlots::Keep);
        };
        let (_, socket) =
            self.add(self.folder.join(SUPERVISOR), file.try_clone()?, OpenSlots::Keep)?;
        Ok((file.try_clone()?, socket))
    }

    /// The same of a new spool for a worker, which must be the only process to keep the socket.
    pub(crate) fn for_worker(&self) -> io::Result<(File, OwnedFd)> {
        self.create_spool(&format!("worker-{}", random::id::<4>()), OpenSlots::Close)
    }

    /// The spools from this id on.
    pub(crate) fn since(&self, first: u64) -> Vec<(u64, Arc<SpoolFile>)> {
        self.all().range(first..).map(|(&id, spool)| (id, Arc::clone(spool))).collect()
    }

    /// Deletes a spool that the recorder has drained.
    pub(crate) fn remove(&self, id: u64) {
        if let Some(spool) = self.all().remove(&id) {
            // If it stays, recovery finds nothing in it.
            let _ = fs::remove_file(&spool.path);
        }
        self.removed.notify_waiters();
    }

    /// Deletes the folder, unless records are left in it.
    pub(crate) fn remove_folder(&self) {
        if !self.all().values().any(|spool| spool.path.starts_with(&self.folder)) {
            let _ = fs::remove_dir_all(&self.folder);
        }
    }

    fn create_spool(&self, name: &str, open_slots: OpenSlots) -> io::Result<(File, OwnedFd)> {
        let path = self.folder.join(name);
        let file =
            File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
        // Every process that is given the file shares this lock, and recovery waits for the last.
        let add = || {
            file.lock()?;
            Spool::format(&file)?;
            self.add(path.clone(), file.try_clone()?, open_slots)
        };
        let (_, socket) = add().inspect_err(|_| drop(fs::remove_file(&path)))?;
        Ok((file, socket))
    }

    /// Has the recorder drain a spool. Returns its id, and the writer's end of its socket.
    fn add(&self, path: PathBuf, file: File, open_slots: OpenSlots) -> io::Result<(u64, OwnedFd)> {
        let (socket, writer) = UnixStream::pair()?;
        Ok((self.insert(SpoolFile { file, socket, open_slots, path }), writer.into()))
    }

    fn insert(&self, spool: SpoolFile) -> u64 {
        let mut all = self.all();
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        all.insert(id, Arc::new(spool));
        self.added.notify_one();
        id
    }

    async fn drained(&self, id: u64) {
        loop {
            let removed = self.removed.notified();
            if !self.all().contains_key(&id) {
                return;
            }
            removed.await;
        }
    }

    fn all(&self) -> MutexGuard<'_, BTreeMap<u64, Arc<SpoolFile>>> {
        self.all.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

const SUPERVISOR: &str = "supervisor";
