//! A daemon's saved state, from which its successor takes the sandboxes over. Format version 1:
//!
//! - `sandboxes/ID.json`: a sandbox's facts, and the hash of its policy;
//! - `sandboxes/ID.state_file`: the worker's own file for it;
//! - `sandboxes/HASH.policy`: the text of a policy, with its presets, as it was when last good.
//!
//! Files are replaced by renaming, and never synced: no sandbox outlives the machine's boot.

use std::collections::{HashMap, HashSet};
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use outgate_policy::Source;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tracing::error;

use crate::error::{Error, Step};
use crate::policies::Compiled;
use crate::sandbox::Facts;

pub(crate) struct Store {
    folder: PathBuf,
    boot: String,
    /// The saved sandboxes that could not be restored, by id, with their facts if those can be read.
    stranded: HashMap<String, Option<Facts>>,
    /// The policies that they may need. A record that we cannot read does not say which.
    reserved: HashSet<PathBuf>,
    _lock: File,
}

/// A sandbox that an earlier daemon had.
pub(crate) struct Survivor {
    pub(crate) facts: Facts,
    pub(crate) sources: Vec<Source>,
    /// Otherwise its interface is certainly gone.
    pub(crate) same_boot: bool,
}

#[derive(Serialize, Deserialize)]
struct SavedSandbox {
    version: u32,
    boot: String,
    policy: String,
    sandbox: Facts,
}

#[derive(Serialize, Deserialize)]
struct SavedPolicy<S> {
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
        let (stranded, reserved) = Default::default();
        Ok(Self { _lock: lock(&folder)?, folder, boot: boot.trim().into(), stranded, reserved })
    }

    /// If this fails, the old state is removed: a successor must find the sandbox closed rather than
    /// bring back what has since been withdrawn.
    pub(crate) fn save(&mut self, facts: &Facts, base: &Compiled) -> io::Result<()> {
        self.supersede(facts);
        let policy = base.key.clone();
        let (policy_path, path) = (self.path(&policy, "policy"), self.path(&facts.id, "json"));
        let saved = SavedSandbox {
            version: VERSION,
            boot: self.boot.clone(),
            policy,
            sandbox: facts.clone(),
        };
        let write = || {
            if !policy_path.exists() {
                replace(&policy_path, &SavedPolicy { version: VERSION, sources: &base.sources })?;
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

    pub(crate) fn remove(&self, id: &str) {
        for extension in ["json", "ledger"] {
            // What stays is harmless: its interface no longer matches, or has another record.
            let _ = fs::remove_file(self.path(id, extension));
        }
    }

    /// The saved sandboxes, oldest first. One that cannot be read is reported, kept, and stays closed.
    pub(crate) fn load(&self) -> Vec<Survivor> {
        let load = |path: &Path| {
            let saved: SavedSandbox = read(path)?;
            let SavedPolicy { sources, .. } = read(&self.path(&saved.policy, "policy"))?;
            io::Result::Ok(Survivor {
                facts: saved.sandbox,
                sources,
                same_boot: saved.boot == self.boot,
            })
        };
        let report = |path: &Path, error: &io::Error| error!(path = %path.display(), %error, "cannot restore a sandbox");
        let mut survivors: Vec<_> = self
            .files("json")
            .filter_map(|path| load(&path).inspect_err(|e| report(&path, e)).ok())
            .collect();
        survivors.sort_by_key(|survivor| survivor.facts.attached);
        survivors
    }

    /// Keeps all that the saved sandboxes other than the `restored` ids need, for a daemon that can
    /// take them over.
    pub(crate) fn strand_all_but<'a>(&mut self, restored: impl Iterator<Item = &'a str>) {
        let restored: HashSet<_> = restored.map(|id| self.path(id, "json")).collect();
        let strand = |path: PathBuf| {
            let facts = read::<SavedSandbox>(&path).ok().map(|saved| saved.sandbox);
            Some((path.file_stem()?.to_str()?.to_owned(), facts))
        };
        self.stranded =
            self.files("json").filter(|path| !restored.contains(path)).filter_map(strand).collect();
        if !self.stranded.is_empty() {
            self.reserved = self.files("policy").collect();
        }
    }

    /// Removes a policy that no sandbox has any longer.
    pub(crate) fn remove_policies_but<'a>(&self, used: impl Iterator<Item = &'a Compiled>) {
        let used: HashSet<_> = used.map(|base| self.path(&base.key, "policy")).collect();
        let is_needed = |path: &PathBuf| used.contains(path) || self.reserved.contains(path);
        for path in self.files("policy").filter(|path| !is_needed(path)) {
            let _ = fs::remove_file(path);
        }
    }

    /// Forgets a stranded sandbox whose name or interface `heir` has taken. A successor might
    /// otherwise restore it in the heir's place, under its old policy.
    fn supersede(&mut self, heir: &Facts) {
        let is_replaced = |_: &String, old: &mut Option<Facts>| {
            old.as_ref().is_some_and(|old| old.name == heir.name || old.key == heir.key)
        };
        for (id, _) in self.stranded.extract_if(is_replaced).collect::<Vec<_>>() {
            self.remove(&id);
        }
        if self.stranded.is_empty() {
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

/// Keeps a second daemon out of `folder` for as long as the file is held.
pub(crate) fn lock(folder: &Path) -> Result<File, Error> {
    let step = format!("lock {}", folder.display());
    let file =
        File::options().append(true).create(true).open(folder.join("daemon.lock")).step(&step)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => {
            Err(Error::Config(format!("another daemon is using {}", folder.display())))
        }
        Err(TryLockError::Error(error)) => Err(error).step(step),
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
