//! A daemon's saved state, from which its successor takes the sandboxes over. Format version 1:
//!
//! - `sandboxes/ID.json`: a sandbox's state, and the hash of its policy;
//! - `sandboxes/ID.ledger`: the worker's own file for it;
//! - `sandboxes/HASH.policy`: the text of a policy, with its presets, as it was when last good.
//!
//! Files are replaced by renaming, and never synced: no sandbox outlives the machine's boot.

use std::collections::{HashMap, HashSet};
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use outgate_common::lock;
use outgate_policy::Source;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tracing::error;

use crate::error::{Error, Step};
use crate::policies::Compiled;
use crate::sandbox::SandboxState;

pub(crate) struct Store {
    folder: PathBuf,
    boot: String,
    /// The saved sandboxes that could not be restored, by id, with their state if those can be read.
    unrestored: HashMap<String, Option<SandboxState>>,
    /// The policies that they may need. A record that we cannot read does not say which.
    reserved: HashSet<PathBuf>,
    /// A sandbox was saved or removed since the policies were last looked over.
    has_changed: bool,
    _lock: File,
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
    pub(crate) fn open(state_dir: &Path) -> Result<Self, Error> {
        let folder = state_dir.join("sandboxes");
        let open = format!("open {}", folder.display());
        fs::create_dir_all(state_dir).step(&open)?;
        DirBuilder::new().recursive(true).mode(0o700).create(&folder).step(&open)?;
        let boot =
            fs::read_to_string("/proc/sys/kernel/random/boot_id").step("read the boot id")?;
        let (unrestored, reserved) = Default::default();
        Ok(Self {
            _lock: lock::try_lock_for_daemon(&folder).map_err(Error::Lock)?,
            folder,
            boot: boot.trim().into(),
            unrestored,
            reserved,
            has_changed: true,
        })
    }

    /// If this fails, the old state is removed: a successor must find the sandbox closed rather than
    /// bring back what has since been withdrawn.
    pub(crate) fn save(&mut self, state: &SandboxState, base: &Compiled) -> io::Result<()> {
        self.has_changed = true;
        self.supersede(state);
        let policy = base.key.clone();
        let (policy_path, path) = (self.path(&policy, "policy"), self.path(&state.id, "json"));
        let saved = SandboxFile {
            version: VERSION,
            boot: self.boot.clone(),
            policy,
            sandbox: state.clone(),
        };
        let write = || {
            if !policy_path.exists() {
                replace(&policy_path, &PolicyFile { version: VERSION, sources: &base.sources })?;
            }
            replace(&path, &saved)
        };
        write().inspect_err(|_| drop(fs::remove_file(&path)))
    }

    pub(crate) fn state_file(&self, id: &str) -> io::Result<File> {
        File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(self.path(id, "ledger"))
    }

    pub(crate) fn remove(&mut self, id: &str) {
        self.has_changed = true;
        for extension in ["json", "ledger"] {
            // What stays is harmless: its interface no longer matches, or has another record.
            let _ = fs::remove_file(self.path(id, extension));
        }
    }

    /// The saved sandboxes, oldest first. One that cannot be read is reported, kept, and stays closed.
    pub(crate) fn load(&self) -> Vec<SavedSandbox> {
        let load = |path: &Path| {
            let saved: SandboxFile = read(path)?;
            let PolicyFile { sources, .. } = read(&self.path(&saved.policy, "policy"))?;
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
        let restored: HashSet<_> = restored.map(|id| self.path(id, "json")).collect();
        let unrestored_entry = |path: PathBuf| {
            let state = read::<SandboxFile>(&path).ok().map(|saved| saved.sandbox);
            Some((path.file_stem()?.to_str()?.to_owned(), state))
        };
        self.unrestored = self
            .files("json")
            .filter(|path| !restored.contains(path))
            .filter_map(unrestored_entry)
            .collect();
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
        let used: HashSet<_> = used.map(|base| self.path(&base.key, "policy")).collect();
        let is_needed = |path: &PathBuf| used.contains(path) || self.reserved.contains(path);
        for path in self.files("policy").filter(|path| !is_needed(path)) {
            let _ = fs::remove_file(path);
        }
    }

    /// Forgets a unrestored sandbox whose name or interface `successor` has taken. A successor might
    /// otherwise restore it in the heir's place, under its old policy.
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

    fn files(&self, extension: &str) -> impl Iterator<Item = PathBuf> {
        let paths =
            fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|entry| entry.path());
        paths.filter(move |path| path.extension().is_some_and(|found| found == extension))
    }

    fn path(&self, stem: &str, extension: &str) -> PathBuf {
        self.folder.join(format!("{stem}.{extension}"))
    }
}

fn replace(path: &Path, content: &impl Serialize) -> io::Result<()> {
    let draft = path.with_file_name("draft");
    fs::write(&draft, serde_json::to_vec(content)?)?;
    fs::rename(draft, path)
}

fn read<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let bytes = fs::read(path)?;
    let Versioned { version } = serde_json::from_slice(&bytes)?;
    if version > VERSION {
        return Err(io::Error::other(format!("its version {version} needs a newer Outgate")));
    }
    Ok(serde_json::from_slice(&bytes)?)
}

const VERSION: u32 = 1;

#[cfg(test)]
mod tests;
