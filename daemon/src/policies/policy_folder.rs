//! One hash for the policy folder and the ceiling, by which a fleet's rollout is watched.

use std::collections::{BTreeMap, HashSet};
use std::path::{self, PathBuf};
use std::sync::Arc;

use outgate_api::control::Layer;
use sha2::{Digest, Sha256};

use super::{PolicyLoader, file};
use crate::config::Config;
use crate::error::{Error, Step};

/// The hash that a daemon with this config reports once it runs the files as they are now.
pub fn hash_policies(config: &Config) -> Result<String, Error> {
    let mut loader = PolicyLoader::new(config.policy_dir.clone(), config.preset_dir.clone());
    let folder = &config.policy_dir;
    std::fs::read_dir(folder).step(format!("list {}", folder.display()))?;
    let mut policy_folder = PolicyFolder::default();
    let paths = policy_folder.paths(&loader).into_iter().collect();
    policy_folder.read(&mut loader, &paths);
    if let Some(errors) = policy_folder.0.values().find_map(|reading| reading.as_ref().err()) {
        return Err(Error::Config(errors.clone()));
    }
    let ceiling = config.ceiling.as_deref().map(|path| {
        let layer = Layer::File(path::absolute(path).step("find the ceiling")?);
        loader.load(&[layer]).map_err(|errors| Error::Config(format!("the ceiling: {errors}")))
    });
    let ceiling = ceiling.transpose()?;
    Ok(policy_folder.hash(ceiling.as_ref().map(|ceiling| &**ceiling.policy.hash()), []))
}

/// Each named policy's hash or errors, as last read, whether or not a sandbox has it.
#[derive(Clone, Default)]
pub(crate) struct PolicyFolder(BTreeMap<String, Result<Arc<str>, String>>);

impl PolicyFolder {
    /// The files to watch: those in the folder, and those that were.
    pub(crate) fn paths(&self, loader: &PolicyLoader) -> Vec<PathBuf> {
        self.files(loader).into_values().collect()
    }

    /// Reads those of its files that are among `paths`.
    pub(crate) fn read(&mut self, loader: &mut PolicyLoader, paths: &HashSet<PathBuf>) {
        for (name, path) in self.files(loader) {
            match (paths.contains(&path), path.exists()) {
                (false, _) => {}
                (true, false) => drop(self.0.remove(&name)),
                (true, true) => {
                    let reading = loader.load(&[Layer::Name(name.clone())]);
                    self.0.insert(name, reading.map(|it| Arc::clone(it.policy.hash())));
                }
            }
        }
    }

    /// A name that is refused, or `stale` in some sandbox, gives a hash that no good folder has.
    pub(crate) fn hash<'a>(
        &'a self,
        ceiling: Option<&str>,
        stale: impl IntoIterator<Item = &'a str>,
    ) -> String {
        let read = self.0.iter().map(|(name, reading)| (name.as_str(), reading.as_deref().ok()));
        let named: BTreeMap<_, _> =
            read.chain(stale.into_iter().map(|name| (name, None))).collect();
        // A file's name has no slash.
        let mut digest = Sha256::new_with_prefix(format!("{}/", ceiling.unwrap_or("none")));
        for (name, hash) in named {
            digest.update(format!("{name}/{}/", hash.unwrap_or("refused")));
        }
        format!("sha256:{}", hex::encode(digest.finalize()))
    }

    fn files(&self, loader: &PolicyLoader) -> BTreeMap<String, PathBuf> {
        let listed = file::named_in(&loader.folder).unwrap_or_default();
        let names = listed.into_iter().map(|(name, _)| name).chain(self.0.keys().cloned());
        names.filter_map(|name| Some((name.clone(), loader.path(&Layer::Name(name))?))).collect()
    }
}
