//! The ceiling, and the copy of its last good text from which a daemon starts if the file is invalid.
//!
//! Format version 1 of that copy is `last-good-ceiling.json` in the state folder.

use std::fs;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use jiff::Timestamp;
use outgate_api::control::Layer;
use outgate_common::file::{if_present, replace_synced};
use outgate_policy::Source;
use serde::{Deserialize, Serialize};

use super::{Compiled, PolicyLoader, Presets};
use crate::config::Config;
use crate::error::Error;
use crate::versioned;

#[derive(Clone)]
pub(crate) struct Ceiling {
    pub(crate) layers: [Layer; 1],
    pub(crate) compiled: Arc<Compiled>,
    /// Why the file, as it now is, was not taken.
    pub(crate) error: Option<String>,
    /// When one of its rules next runs out.
    pub(crate) expiry: Option<Timestamp>,
    /// Grows whenever open connections must be judged again.
    pub(crate) revision: u64,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct LastGood {
    version: u32,
    /// The ceiling's file. The copy stands for no other.
    path: PathBuf,
    sources: Vec<Source>,
}

/// Reads the ceiling of `config`, if it has one.
pub(crate) fn load(config: &Config, loader: &mut PolicyLoader) -> Result<Option<Ceiling>, Error> {
    let Some(path) = &config.ceiling else { return Ok(None) };
    let layers = [Layer::File(path.clone())];
    let compiled = loader.load(&layers).and_then(check);
    let compiled = compiled.map_err(|errors| Error::Config(format!("the ceiling: {errors}")))?;
    Ok(Some(Ceiling::new(layers, compiled, None)))
}

/// Like [`load`], but falls back on the last good text.
pub(crate) fn load_or_restore(
    config: &Config,
    loader: &mut PolicyLoader,
) -> Result<Option<Ceiling>, Error> {
    let saved = read_copy(config).ok().filter(|saved| Some(&saved.path) == config.ceiling.as_ref());
    let saved =
        saved.and_then(|it| Some(([Layer::File(it.path)], loader.compile(it.sources).ok()?)));
    let Some((layers, last_good)) = saved else { return load(config, loader) };
    Ok(Some(match loader.reload(&layers, &last_good, Presets::Refresh).and_then(check) {
        Ok(compiled) => Ceiling::new(layers, compiled, None),
        Err(error) => Ceiling::new(layers, last_good, Some(error)),
    }))
}

/// Refuses a policy that cannot be a ceiling.
pub(crate) fn check(compiled: Arc<Compiled>) -> Result<Arc<Compiled>, String> {
    compiled.policy.check_as_ceiling()?;
    Ok(compiled)
}

/// Notes the ceiling that is in force. If that fails, no older one is left to come back.
pub(crate) fn save(config: &Config, ceiling: Option<&Ceiling>) -> io::Result<()> {
    let remove = || if_present(fs::remove_file(copy_path(config))).map(drop);
    let Some((path, ceiling)) = config.ceiling.clone().zip(ceiling) else { return remove() };
    let copy = LastGood { version: VERSION, path, sources: ceiling.compiled.sources.clone() };
    if read_copy(config).is_ok_and(|saved| saved == copy) {
        return Ok(());
    }
    replace_synced(&copy_path(config), &serde_json::to_vec(&copy)?, 0o600)
        .inspect_err(|_| drop(remove()))
}

impl Ceiling {
    fn new(layers: [Layer; 1], compiled: Arc<Compiled>, error: Option<String>) -> Self {
        let expiry = compiled.policy.next_expiry(Timestamp::now());
        Self { layers, compiled, error, expiry, revision: 0 }
    }
}

fn read_copy(config: &Config) -> io::Result<LastGood> {
    versioned::read(&copy_path(config), VERSION)
}

fn copy_path(config: &Config) -> PathBuf {
    config.state_dir.join("last-good-ceiling.json")
}

const VERSION: u32 = 1;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_opens_whole() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/ceiling-v1.json");
        let LastGood { path, sources, .. } = versioned::read(path.as_ref(), VERSION).unwrap();
        assert_eq!(path.to_str(), Some("/etc/outgate/ceiling.yaml"));
        assert_eq!(
            sources,
            [Source::file("/etc/outgate/ceiling.yaml", b"allow: [a.test]\n").unwrap()]
        );
    }
}
