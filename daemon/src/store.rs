//! A daemon's saved state, from which its successor takes the sandboxes over. Format version 1:
//!
//! - `sandboxes/ID.json`: a sandbox's state, and the hash of its policy;
//! - `sandboxes/ID.ledger`: the worker's own file for it;
//! - `sandboxes/HASH.policy`: the text of a policy, with its presets, as it was when last good;
//! - `workloads/HASH`: a second name for the worker's file, under which a container or a pod finds it
//!   again when it comes back as a new sandbox.
//!
//! Files are replaced by renaming, and never synced: no sandbox outlives the machine's boot. While the
//! state folder's disk is full, a changed sandbox and its policy are saved in `fallback/` of the
//! runtime folder instead. A sandbox is never in both, so an outdated state cannot come back.

mod workloads;

use std::collections::{HashMap, HashSet};
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use outgate_common::boot;
use outgate_common::file::if_present;
use outgate_policy::Source;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tracing::error;

use self::workloads::Workloads;
use crate::error::{Error, Step};
use crate::policies::Compiled;
use crate::sandbox::SandboxState;
use crate::versioned;

pub(crate) struct Store {
    folder: PathBuf,
    fallback: PathBuf,
    boot: String,
    /// The saved sandboxes that could not be restored, by id, with their state if those can be read.
    unrestored: HashMap<String, Option<SandboxState>>,
    /// The policies that they may need. A record that we cannot read does not say which.
    reserved: HashSet<PathBuf>,
    /// A sandbox was saved or removed since the policies were last looked over.
    has_changed: bool,
    workloads: Workloads,
}

/// Why a sandbox is not saved in the state folder.
pub(crate) struct SaveError {
    pub(crate) cause: io::Error,
    /// A successor finds it in the runtime folder.
    pub(crate) has_fallback: bool,
}

/// A sandbox that an earlier daemon had.
pub(crate) struct SavedSandbox {
    pub(crate) state: SandboxState,
    pub(crate) sources: Vec<Source>,
    /// Otherwise its interface is certainly gone.
    pub(crate) same_boot: bool,
}

#[derive(Serialize, Deserialize)]
struct SandboxFile {
    version: u32,
    boot: String,
    policy: String,
    sandbox: SandboxState,
}

#[derive(Serialize, Deserialize)]
struct PolicyFile<S> {
    version: u32,
    sources: S,
}

impl Store {
    /// The caller must lock [`Self::folder`] before anything else.
    pub(crate) fn open(state_dir: &Path, runtime_dir: &Path) -> Result<Self, Error> {
        let (folder, fallback) = (state_dir.join("sandboxes"), runtime_dir.join("fallback"));
        fs::create_dir_all(state_dir).step(format!("create {}", state_dir.display()))?;
        create_private(&folder).step(format!("open {}", folder.display()))?;
        let (unrestored, reserved) = Default::default();
        Ok(Self {
            workloads: Workloads::new(state_dir),
            folder,
            fallback,
            boot: boot::id().step("read the boot id")?,
            unrestored,
            reserved,
            has_changed: true,
        })
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    /// If neither folder takes it, the old state is removed: a successor must find the sandbox closed
    /// rather than bring back what has since been withdrawn.
    pub(crate) fn save(&mut self, state: &SandboxState, base: &Compiled) -> Result<(), SaveError> {
        self.has_changed = true;
        self.supersede(state);
        let saved = SandboxFile {
            version: VERSION,
            boot: self.boot.clone(),
            policy: base.key.clone(),
            sandbox: state.clone(),
        };
        let write = |folder: &Path, other: &Path| {
            let policy = path(folder, &base.key, "policy");
            if !policy.exists() {
                let sources = &base.sources;
                fs::rename(draft(folder, &PolicyFile { version: VERSION, sources })?, policy)?;
            }
            let draft = draft(folder, &saved)?;
            if_present(fs::remove_file(path(other, &state.id, "json")))?;
            fs::rename(draft, path(folder, &state.id, "json"))
        };
        write(&self.folder, &self.fallback).map_err(|cause| {
            let has_fallback = create_private(&self.fallback)
                .and_then(|()| write(&self.fallback, &self.folder))
                .is_ok();
            if !has_fallback {
                self.remove_files(&state.id, "json");
            }
            SaveError { cause, has_fallback }
        })
    }

    /// A new sandbox of a known container or pod gets the file of the one before.
    pub(crate) fn state_file(&mut self, state: &SandboxState) -> io::Result<File> {
        let path = path(&self.folder, &state.id, STATE_FILE_EXTENSION);
        let open =
            || File::options().read(true).write(true).create(true).truncate(false).open(&path);
        match state.attachment.workload_interface() {
            Some(workload) => self.workloads.share(&workload, &path, open),
            None => open(),
        }
    }

    pub(crate) fn remove(&mut self, id: &str) {
        self.has_changed = true;
        self.remove_files(id, "json");
        self.remove_files(id, STATE_FILE_EXTENSION);
    }

    /// The saved sandboxes, oldest first. One that cannot be read is reported, kept, and stays closed.
    pub(crate) fn load(&self) -> Vec<SavedSandbox> {
        let load = |path: &Path| {
            let saved: SandboxFile = read(path)?;
            let PolicyFile { sources, .. } =
                read(&path.with_file_name(format!("{}.policy", saved.policy)))?;
            io::Result::Ok(SavedSandbox {
                state: saved.sandbox,
                sources,
                same_boot: saved.boot == self.boot,
            })
        };
        let report = |path: &Path, error: &io::Error| error!(path = %path.display(), %error, "cannot restore a sandbox");
        let mut sandboxes: Vec<_> = self
            .files("json")
            .filter_map(|path| load(&path).inspect_err(|e| report(&path, e)).ok())
            .collect();
        sandboxes.sort_by_key(|saved| saved.state.attached);
        sandboxes
    }

    /// Keeps all that the saved sandboxes other than the `restored` ids need, for a daemon that can
    /// take them over.
    pub(crate) fn keep_unrestored<'a>(&mut self, restored: impl Iterator<Item = &'a str>) {
        let restored: HashSet<_> = restored.collect();
        let unrestored_entry = |path: PathBuf| {
            let id = stem(&path).filter(|id| !restored.contains(id))?.to_owned();
            Some((id, read::<SandboxFile>(&path).ok().map(|saved| saved.sandbox)))
        };
        self.unrestored = self.files("json").filter_map(unrestored_entry).collect();
        if !self.unrestored.is_empty() {
            self.reserved = self.files("policy").collect();
        }
    }

    pub(crate) fn may_have_unused_policies(&self) -> bool {
        self.has_changed
    }

    /// Removes the policies that no sandbox has any longer.
    pub(crate) fn remove_policies_but<'a>(&mut self, used: impl Iterator<Item = &'a Compiled>) {
        self.has_changed = false;
        let used: HashSet<_> = used.map(|base| &*base.key).collect();
        let is_needed = |path: &PathBuf| {
            stem(path).is_some_and(|key| used.contains(key)) || self.reserved.contains(path)
        };
        for path in self.files("policy").filter(|path| !is_needed(path)) {
            let _ = fs::remove_file(path);
        }
    }

    /// Forgets an unrestored sandbox whose name or interface `successor` has taken. The next daemon
    /// might otherwise restore it in that one's place, under its old policy.
    fn supersede(&mut self, successor: &SandboxState) {
        let is_replaced = |_: &String, old: &mut Option<SandboxState>| {
            old.as_ref().is_some_and(|old| old.name == successor.name || old.key == successor.key)
        };
        for (id, _) in self.unrestored.extract_if(is_replaced).collect::<Vec<_>>() {
            self.remove(&id);
        }
        if self.unrestored.is_empty() {
            self.reserved.clear();
        }
    }

    fn remove_files(&self, id: &str, extension: &str) {
        for folder in [&self.folder, &self.fallback] {
            // What stays is harmless: its interface no longer matches, or has another record.
            let _ = fs::remove_file(path(folder, id, extension));
        }
    }

    fn files(&self, extension: &str) -> impl Iterator<Item = PathBuf> {
        let folders = [&self.folder, &self.fallback].map(fs::read_dir).into_iter().flatten();
        let paths = folders.flatten().flatten().map(|entry| entry.path());
        paths.filter(move |path| path.extension().is_some_and(|found| found == extension))
    }
}

fn path(folder: &Path, stem: &str, extension: &str) -> PathBuf {
    folder.join(format!("{stem}.{extension}"))
}

fn stem(path: &Path) -> Option<&str> {
    path.file_stem()?.to_str()
}

fn create_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Writes a file that is still to be renamed.
fn draft(folder: &Path, content: &impl Serialize) -> io::Result<PathBuf> {
    let draft = folder.join("draft");
    fs::write(&draft, serde_json::to_vec(content)?).map(|()| draft)
}

fn read<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    versioned::read(path, VERSION)
}

const VERSION: u32 = 1;
/// Format version 1 gives the sandbox state file this name.
const STATE_FILE_EXTENSION: &str = "ledger";

#[cfg(test)]
mod tests;
