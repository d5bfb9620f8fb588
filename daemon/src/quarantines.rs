//! The standing quarantines, which every gateway of a host follows.
//!
//! Format version 1 is a file for each, `quarantines/ID.json`, which is never rewritten. The copy in
//! the state folder outlives a reboot, and the one in the runtime folder serves while the disk is full.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use outgate_api::control::StandingQuarantine;
use outgate_common::file::{if_present, replace_synced};
use outgate_common::random;
use serde::{Deserialize, Serialize};
use tracing::{error, warn};

use crate::config::Config;
use crate::versioned;

/// The files, and what they held when they were last listed.
#[derive(Serialize, Deserialize)]
pub struct Quarantines {
    folders: [PathBuf; 2],
    known: BTreeMap<String, StandingQuarantine>,
}

#[derive(Serialize, Deserialize)]
struct QuarantineFile {
    version: u32,
    quarantine: StandingQuarantine,
}

impl Quarantines {
    /// Knows of none until it is [refreshed](Self::refresh).
    pub fn new(config: &Config) -> Self {
        let folders = [&config.state_dir, &config.runtime_dir].map(|it| it.join("quarantines"));
        Self { folders, known: BTreeMap::new() }
    }

    /// All of them, the oldest first.
    pub fn all(&self) -> Vec<StandingQuarantine> {
        let mut all = Vec::from_iter(self.known.values().cloned());
        all.sort_by_key(|quarantine| quarantine.since);
        all
    }

    /// Takes in what other processes have added and removed. If that fails, nothing changes.
    pub fn refresh(&mut self) -> io::Result<()> {
        let mut found = BTreeMap::new();
        for folder in &self.folders {
            for entry in if_present(fs::read_dir(folder))?.into_iter().flatten() {
                let entry = entry?;
                let Ok(name) = entry.file_name().into_string() else { continue };
                let quarantine = match self.known.get(&name) {
                    Some(known) => Some(known.clone()),
                    None => read(&entry.path())?,
                };
                found.extend(quarantine.map(|it| (name, it)));
            }
        }
        self.known = found;
        Ok(())
    }

    /// Adds one, in place of any earlier one for the same sandboxes.
    pub fn add(&mut self, quarantine: StandingQuarantine) -> io::Result<()> {
        // Only those seen before ours is written are removed, so two processes never remove each other's.
        self.refresh()?;
        let earlier =
            self.names(|it| (&it.labels, &it.sandbox) == (&quarantine.labels, &quarantine.sandbox));
        let name = format!("{}.json", random::id::<8>());
        let text = serde_json::to_vec(&QuarantineFile {
            version: VERSION,
            quarantine: quarantine.clone(),
        })?;
        let [lasting, fallback] = self.folders.each_ref().map(|folder| {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            replace_synced(&folder.join(&name), &text, 0o600)
        });
        if let Err(error) = lasting {
            fallback?;
            warn!(%error, "a quarantine is saved in the runtime folder alone, so a reboot would end it");
        } else {
            self.remove_files(earlier)?;
        }
        self.known.insert(name, quarantine);
        Ok(())
    }

    /// Removes those that are `chosen`, and returns them.
    pub fn remove(
        &mut self,
        chosen: impl Fn(&StandingQuarantine) -> bool,
    ) -> io::Result<Vec<StandingQuarantine>> {
        self.refresh()?;
        let removed = self.known.values().filter(|it| chosen(it)).cloned().collect();
        self.remove_files(self.names(chosen)).map(|()| removed)
    }

    fn names(&self, chosen: impl Fn(&StandingQuarantine) -> bool) -> Vec<String> {
        self.known.iter().filter(|(_, it)| chosen(it)).map(|(name, _)| name.clone()).collect()
    }

    fn remove_files(&mut self, names: Vec<String>) -> io::Result<()> {
        for name in names {
            self.folders
                .iter()
                .try_for_each(|it| if_present(fs::remove_file(it.join(&name))).map(drop))?;
            self.known.remove(&name);
        }
        Ok(())
    }
}

/// Returns `None` for a draft, a folder, or a file that has just been removed. One that cannot be understood
/// covers every sandbox, until `release --all` removes it.
fn read(path: &Path) -> io::Result<Option<StandingQuarantine>> {
    if path.extension().is_none_or(|it| it != "json") || path.is_dir() {
        return Ok(None);
    }
    match if_present(versioned::read::<QuarantineFile>(path, VERSION)) {
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::InvalidData | ErrorKind::UnexpectedEof | ErrorKind::Unsupported
            ) =>
        {
            error!(path = %path.display(), %error, "cannot read a quarantine, so it covers every sandbox");
            let since = Timestamp::try_from(fs::metadata(path)?.modified()?).unwrap_or_default();
            Ok(Some(StandingQuarantine {
                labels: [].into(),
                sandbox: None,
                since,
                actor: Default::default(),
            }))
        }
        file => Ok(file?.map(|file| file.quarantine)),
    }
}

const VERSION: u32 = 1;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_opens_whole_and_a_damaged_file_covers_everything() {
        let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/quarantine-v1.json");
        let expected = StandingQuarantine {
            labels: [("docker.id".into(), "5e1c".into())].into(),
            sandbox: Some("job".into()),
            since: "2027-01-01T10:00:00Z".parse().unwrap(),
            actor: outgate_api::actor::Actor { uid: 1000, ..Default::default() },
        };
        assert_eq!(read(fixture.as_ref()).unwrap(), Some(expected));

        let folder = tempfile::tempdir().unwrap();
        for text in ["", "{", r#"{"version": 2}"#] {
            fs::write(folder.path().join("a.json"), text).unwrap();
            assert!(read(&folder.path().join("a.json")).unwrap().unwrap().covers(&[].into()));
        }
    }
}
