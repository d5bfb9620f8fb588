//! What others must know of a gateway if it dies: above all, which sandboxes it had.
//!
//! Format version 1 is `manifest.json` in the gateway's folder of spools. Its modification time is
//! when the journal was last known to be complete. That folder does not outlive a power cut, so a
//! synced copy is kept as `running/ID.json` in the state folder, and is locked while the gateway runs.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use outgate_api::record::Identity;
use outgate_common::{boot, file};
use outgate_ebpf::{FlowMapIds, SandboxId};
use serde::{Deserialize, Serialize};
use tracing::error;

use super::Spools;
use crate::config::Config;
use crate::versioned;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub(super) version: u32,
    pub(super) boot: String,
    /// Where its journal is.
    pub(super) state_dir: PathBuf,
    /// Where its spools are.
    pub(super) spools: PathBuf,
    pub(super) flow_maps: FlowMapIds,
    pub(super) sandboxes: BTreeMap<SandboxId, Identity>,
}

/// A running gateway's manifest.
pub(crate) struct ManifestFile {
    manifest: Manifest,
    /// `None` while the file is out of date.
    saved: Option<File>,
    has_failed: bool,
    /// The thread that keeps the copy. A message ends it, and dropping the sender has it remove the copy too.
    copier: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Manifest {
    /// Also returns when the journal was last known to be complete.
    pub(super) fn read(path: &Path) -> io::Result<(Self, Timestamp)> {
        let alive = Timestamp::try_from(fs::metadata(path)?.modified()?).unwrap_or_default();
        Ok((versioned::read(path, VERSION)?, alive))
    }

    pub(super) fn write(&self) -> io::Result<File> {
        file::replace(&self.spools.join(NAME), &serde_json::to_vec(self)?, 0o600)
    }
}

impl ManifestFile {
    pub(crate) fn create(
        config: &Config,
        spools: &Spools,
        flow_maps: FlowMapIds,
        sandboxes: BTreeMap<SandboxId, Identity>,
    ) -> io::Result<Self> {
        let manifest = Manifest {
            version: VERSION,
            boot: boot::id()?,
            state_dir: fs::canonicalize(&config.state_dir)?,
            spools: spools.folder.clone(),
            flow_maps,
            sandboxes,
        };
        let (original, copy) = (spools.folder.join(NAME), copy_path(&config.state_dir, &spools.id));
        let saved = match manifest.write() {
            // After a take-over, the old daemon's serves until ours can be saved.
            Err(_) if original.exists() => None,
            saved => Some(saved?),
        };
        let (stop, stopped) = mpsc::channel();
        let thread = thread::Builder::new().name("manifest".into());
        let thread = thread.spawn(move || keep_copy(&original, &copy, &stopped))?;
        Ok(Self { manifest, saved, has_failed: false, copier: Some((stop, thread)) })
    }

    pub(crate) fn insert(&mut self, slot: SandboxId, sandbox: Identity) {
        if self.manifest.sandboxes.insert(slot, sandbox.clone()) != Some(sandbox) {
            self.saved = None;
        }
    }

    pub(crate) fn remove(&mut self, slot: SandboxId) {
        if self.manifest.sandboxes.remove(&slot).is_some() {
            self.saved = None;
        }
    }

    /// Writes the file if it is out of date.
    pub(crate) fn save(&mut self) {
        if self.saved.is_none() {
            let saved = self.manifest.write();
            if let Some(error) = saved.as_ref().err().filter(|_| !self.has_failed) {
                error!(%error, "cannot note which sandboxes a crash would leave with a gap");
            }
            (self.has_failed, self.saved) = (saved.is_err(), saved.ok());
        }
    }

    /// Notes that the journal is complete up to now.
    pub(crate) fn touch(&self) {
        // If this fails, a gap begins earlier than it need.
        let _ = self.saved.as_ref().map(|file| file.set_modified(SystemTime::now()));
    }

    /// Leaves the file and its copy to a successor, and does not wait for a sync.
    pub(crate) fn hand_over(&mut self) {
        self.save();
        let _ = self.copier.take().map(|(stop, _)| stop.send(()));
    }

    /// Saves it for the last time, and removes the copy.
    pub(crate) fn close(&mut self) {
        self.save();
        if let Some((stop, thread)) = self.copier.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

pub(super) fn copies(state_dir: &Path) -> PathBuf {
    state_dir.join("running")
}

pub(super) fn copy_path(state_dir: &Path, id: &str) -> PathBuf {
    copies(state_dir).join(format!("{id}.json"))
}

/// A sync can be slow, so this has a thread of its own. A short run never gets as far as one.
fn keep_copy(original: &Path, copy: &Path, stopped: &mpsc::Receiver<()>) {
    let mut kept: Option<(Vec<u8>, File)> = None;
    let mut update = || {
        let (alive, text) = (fs::metadata(original)?.modified()?, fs::read(original)?);
        if kept.as_ref().is_none_or(|(known, _)| *known != text) {
            kept = Some((text.clone(), write_synced(copy, &text)?));
        }
        kept.iter().try_for_each(|(_, file)| file.set_modified(alive))
    };
    loop {
        match stopped.recv_timeout(COPY_INTERVAL) {
            // The disk may be full, which the journal reports.
            Err(RecvTimeoutError::Timeout) => drop(update()),
            Err(RecvTimeoutError::Disconnected) => return drop(fs::remove_file(copy)),
            Ok(()) => return,
        }
    }
}

fn write_synced(path: &Path, text: &[u8]) -> io::Result<File> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    // Its parent is not made, so a state folder that was deleted stays so.
    let _ = DirBuilder::new().mode(0o700).create(folder);
    let file = file::replace(path, text, 0o600)?;
    file.lock()?;
    file.sync_all()?;
    File::open(folder)?.sync_all().map(|()| file)
}

pub(super) const NAME: &str = "manifest.json";
const VERSION: u32 = 1;
const COPY_INTERVAL: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_opens_whole() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/manifest-v1.json");
        let (manifest, _) = Manifest::read(&path).unwrap();
        let stored: serde_json::Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
        assert_eq!(serde_json::to_value(&manifest).unwrap(), stored);
        assert_eq!(manifest.sandboxes.len(), 1);
    }
}
