//! Completes the records of the gateways that died with our journal, and marks what cannot be known.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use futures_util::future::join_all;
use jiff::{SignedDuration, Timestamp};
use outgate_api::journal::Journal;
use outgate_api::record::{Entry, Event, Identity};
use outgate_api::recorder::OpenSlots;
use outgate_api::spool::Spool;
use outgate_common::file::if_present;
use outgate_common::{boot, lock};
use outgate_ebpf::OrphanedFlows;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};
use tracing::{error, info};

use super::manifest::{self, Manifest};
use super::{SUPERVISOR, Spools, late_records};
use crate::config::Config;
use crate::kernel_log::recover_flows;

/// Recovers what has died so far, and from then on whatever dies beside this gateway.
///
/// The future is for the first round. It must end before any sandbox is restored, which frees what
/// the kernel knows of its flows. The handle ends the later rounds.
pub(crate) fn start(
    config: &Config,
    is_daemon: bool,
    spools: &Arc<Spools>,
    journal: &Journal,
) -> io::Result<(impl Future + use<>, AbortHandle)> {
    let recovery = Arc::new(Recovery {
        state_dir: fs::canonicalize(&config.state_dir)?,
        fallback_dir: is_daemon.then(|| config.runtime_dir.clone()),
        boot: boot::id()?,
        spools: Arc::clone(spools),
        journal: journal.clone(),
    });
    // What takes longer, as on a full disk, goes on in the background.
    let first = timeout(START_PATIENCE, recovery.run());
    let later = tokio::spawn(async move {
        loop {
            sleep(INTERVAL).await;
            drop(recovery.run());
        }
    });
    Ok((first, later.abort_handle()))
}

/// Whether a gateway with this journal has died, and no other has completed its records yet.
pub fn has_unrecovered_records(config: &Config) -> bool {
    let Ok(state_dir) = fs::canonicalize(&config.state_dir) else { return false };
    let is_ours = |path: &Path| Manifest::read(path).is_ok_and(|(it, _)| it.state_dir == state_dir);
    lock::unused(&config.spool_dir()).any(|(folder, _)| is_ours(&folder.join(manifest::NAME)))
        || lock::unused(&manifest::copies(&state_dir)).any(|(copy, _)| is_ours(&copy))
}

/// The gap of one sandbox whose gateway, or a part of it, was last known to be well at `alive`.
pub(crate) fn gap(sandbox: Option<&Identity>, alive: Timestamp, detail: &str) -> Entry {
    Entry {
        occurred: alive.checked_sub(UNCERTAINTY).ok(),
        detail: Some(detail.into()),
        ..sandbox.map_or(Entry::new(Event::Gap), |sandbox| sandbox.entry(Event::Gap))
    }
}

struct Recovery {
    state_dir: PathBuf,
    /// Where the shims of a daemon leave records while the disk is full.
    fallback_dir: Option<PathBuf>,
    boot: String,
    spools: Arc<Spools>,
    journal: Journal,
}

/// A gateway that died in this boot.
struct DeadGateway {
    manifest: Manifest,
    alive: Timestamp,
    flows: Option<OrphanedFlows>,
    _lock: File,
}

impl Recovery {
    /// Starts a task for each dead gateway, and returns a future that waits for them.
    fn run(self: &Arc<Self>) -> impl Future + use<> {
        let folders = lock::unused(self.spools.folder.parent().unwrap_or(&self.spools.folder));
        let dead = Vec::from_iter(folders.filter_map(|(folder, lock)| self.claim(&folder, lock)));
        let copies = lock::unused(&manifest::copies(&self.state_dir));
        let lost = copies.filter(|(path, _)| self.mark_lost(path));
        let lost = lost.map(|copy| tokio::spawn(Arc::clone(self).forget_lost(copy)));
        let recover = |dead| tokio::spawn(Arc::clone(self).recover(dead));
        let mut tasks = Vec::from_iter(lost.chain(dead.into_iter().map(recover)));
        for parent in self.fallback_dir.iter().chain([&self.state_dir]) {
            tasks.push(tokio::spawn(late_records::collect(parent, self.journal.clone())));
        }
        join_all(tasks)
    }

    /// Records the gaps of the gateway that left `folder`, if its journal is ours.
    fn claim(&self, folder: &Path, _lock: File) -> Option<DeadGateway> {
        let (manifest, alive) = match Manifest::read(&folder.join(manifest::NAME)) {
            Ok((manifest, alive))
                if manifest.boot == self.boot && !has_lost_its_journal(&manifest, alive) =>
            {
                (Manifest { spools: folder.into(), ..manifest }, alive)
            }
            Err(error) if !is_lost(&error) => return None,
            // It died before its first record, or its journal is gone. Or the machine stopped, and any
            // of its pages may be stale; the manifest's copy then stands for it.
            Ok(_) | Err(_) => return fs::remove_dir_all(folder).ok().and(None),
        };
        if manifest.state_dir != self.state_dir {
            return None;
        }
        info!(
            sandboxes = manifest.sandboxes.len(),
            "completing the records of a gateway that died"
        );
        let detail = "its gateway died; refusals from this time may have no record";
        manifest
            .sandboxes
            .values()
            .for_each(|it| self.journal.append(&gap(Some(it), alive, detail)));
        Some(DeadGateway { flows: OrphanedFlows::open(manifest.flow_maps), manifest, alive, _lock })
    }

    async fn recover(self: Arc<Self>, dead: DeadGateway) {
        let DeadGateway { mut manifest, alive, flows, _lock } = dead;
        let folder = manifest.spools.clone();
        let id = folder.file_name().unwrap_or_default().to_string_lossy();
        let _ = fs::remove_file(manifest::copy_path(&self.state_dir, &id));

        let supervisor = async {
            let Some((id, file, socket)) = self.adopt(folder.join(SUPERVISOR), alive).await? else {
                return Ok(());
            };
            let (journal, open) = Journal::open(&file, socket)?;
            recover_flows(&journal, &manifest.sandboxes, open, flows);
            journal.close();
            // So that the gaps are not recorded again, if the journal is too slow for this gateway.
            manifest.sandboxes.clear();
            manifest.write()?.set_modified(UNIX_EPOCH + alive.as_duration().unsigned_abs())?;
            self.spools.drained(id).await;
            Ok(())
        };
        let files = fs::read_dir(&folder).into_iter().flatten().flatten();
        let workers =
            files.filter(|file| file.file_name().as_encoded_bytes().starts_with(b"worker-"));
        let workers = workers.map(async |file| {
            if let Some((id, _, socket)) = self.adopt(file.path(), alive).await? {
                drop(socket);
                self.spools.drained(id).await;
            }
            io::Result::Ok(())
        });
        let (supervisor, workers) = tokio::join!(supervisor, join_all(workers));
        let recovered = workers.into_iter().chain([supervisor]).collect::<io::Result<()>>();
        if let Err(error) = recovered.and_then(|()| fs::remove_dir_all(&folder)) {
            error!(folder = %folder.display(), %error, "cannot recover a gateway's records");
            // It stays locked, and so is not tried again by this gateway.
            std::future::pending::<()>().await;
        }
    }

    /// Hands a spool to our recorder, once the dead gateway's children have let go of it.
    async fn adopt(
        &self,
        path: PathBuf,
        died: Timestamp,
    ) -> io::Result<Option<(u64, File, OwnedFd)>> {
        let opened = File::options().read(true).write(true).open(&path);
        let Some(file) = if_present(opened)? else { return Ok(None) };
        let mut pause = Duration::from_millis(2);
        while file.try_lock().is_err() {
            sleep(pause).await;
            pause = (2 * pause).min(LONGEST_PAUSE);
        }
        match Spool::map(&file) {
            // Its gateway died while making it.
            Err(error) if error.kind() == io::ErrorKind::InvalidData => return Ok(None),
            mapped => drop(mapped?),
        }
        let (id, socket) = self.spools.add(path, file.try_clone()?, OpenSlots::CloseAt(died))?;
        Ok(Some((id, file, socket)))
    }

    /// Records the gaps of a gateway of which only the manifest's copy is left, if `path` is one.
    fn mark_lost(&self, path: &Path) -> bool {
        let detail = "the machine stopped, or its runtime folder was emptied; records from this \
            time may be missing, and connections that were open have no close";
        if path.extension().is_none_or(|it| it != "json") {
            return false;
        }
        match Manifest::read(path) {
            Ok((manifest, _)) if manifest.boot == self.boot && manifest.spools.exists() => {
                return false;
            }
            Err(error) if !is_lost(&error) => return false,
            Ok((manifest, alive)) => {
                // Without a sandbox, it stands for any that came too late for the copy.
                let sandboxes = manifest.sandboxes.values().map(Some).chain([None]);
                sandboxes.for_each(|sandbox| self.journal.append(&gap(sandbox, alive, detail)));
            }
            Err(_) => {
                let written = fs::metadata(path).and_then(|file| file.modified()).ok();
                let alive = written.and_then(|time| time.try_into().ok()).unwrap_or_default();
                self.journal.append(&gap(None, alive, detail));
            }
        }
        true
    }

    /// Removes a copy once its gaps are in the journal.
    async fn forget_lost(self: Arc<Self>, (path, _lock): (PathBuf, File)) {
        while self.journal.flush().await.is_err() {
            sleep(LONGEST_PAUSE).await;
        }
        let _ = fs::remove_file(path);
    }
}

/// Whether a manifest is missing or damaged. Any other may yet be read, by us or by a later release.
fn is_lost(error: &io::Error) -> bool {
    use io::ErrorKind::{InvalidData, NotFound, UnexpectedEof};
    matches!(error.kind(), NotFound | InvalidData | UnexpectedEof)
}

/// Whether no gateway will come for its spools. Its state folder may only be out of our sight.
fn has_lost_its_journal(manifest: &Manifest, alive: Timestamp) -> bool {
    !manifest.state_dir.exists() && Timestamp::now().duration_since(alive) > KEEP_WITHOUT_JOURNAL
}

const KEEP_WITHOUT_JOURNAL: SignedDuration = SignedDuration::from_hours(24);
/// How long before a gateway's last sign of life a record may have been on its way to the disk.
const UNCERTAINTY: SignedDuration = SignedDuration::from_secs(5);
/// A dead supervisor's recorder needs no longer than this to finish.
const START_PATIENCE: Duration = Duration::from_secs(3);
const INTERVAL: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
