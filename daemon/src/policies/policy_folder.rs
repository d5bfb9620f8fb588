//! The named policies, and the one hash of them by which a fleet's rollout is watched.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use outgate_api::control::Layer;
use outgate_policy::Source;
use sha2::{Digest, Sha256};

use super::{PolicyLoader, ceiling, file};
use crate::config::{Config, Kubernetes};
use crate::error::{Error, Step};

/// The hash that a daemon with this config reports once it runs the files as they are now.
pub fn hash_policies(config: &Config) -> Result<String, Error> {
    let (mut loader, mut folder) = (PolicyLoader::of(config), PolicyFolder::default());
    std::fs::read_dir(&config.policy_dir).step(format!("list {}", config.policy_dir.display()))?;
    folder.read_all(&mut loader);
    if let Some((_, errors)) = folder.errors(&Kubernetes::default()).pop_first() {
        return Err(Error::Config(errors));
    }
    let ceiling = ceiling::load(config, &mut loader)?;
    let ceiling = ceiling.as_ref().map(|ceiling| &**ceiling.compiled.policy.hash());
    Ok(folder.hash(ceiling, &config.kubernetes, BTreeSet::new()))
}

/// Each named policy or its errors, as last read, whether or not a sandbox has it.
#[derive(Clone, Default)]
pub(crate) struct PolicyFolder(BTreeMap<String, Result<Reading, String>>);

#[derive(Clone)]
struct Reading {
    hash: Arc<str>,
    sources: Arc<[Source]>,
}

impl PolicyFolder {
    /// The files to watch: those in the folder, and those that were.
    pub(crate) fn paths(&self, loader: &PolicyLoader) -> Vec<PathBuf> {
        self.files(loader).into_values().collect()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub(crate) fn read_all(&mut self, loader: &mut PolicyLoader) {
        self.read(loader, &self.paths(loader).into_iter().collect());
    }

    /// Reads those of its files that are among `paths`, and returns the names of the deleted ones.
    pub(crate) fn read(
        &mut self,
        loader: &mut PolicyLoader,
        paths: &HashSet<PathBuf>,
    ) -> Vec<String> {
        let mut deleted = Vec::new();
        for (name, path) in self.files(loader) {
            match (paths.contains(&path), path.exists()) {
                (false, _) => {}
                (true, false) => deleted.extend(self.0.remove(&name).map(|_| name)),
                (true, true) => {
                    let reading = loader.load(&[Layer::Name(name.clone())]).map(|it| Reading {
                        hash: Arc::clone(it.policy.hash()),
                        sources: it.sources.as_slice().into(),
                    });
                    self.0.insert(name, reading);
                }
            }
        }
        deleted
    }

    /// What is wrong with each policy that cannot be read, or that `kubernetes` names in vain.
    pub(crate) fn errors(&self, kubernetes: &Kubernetes) -> BTreeMap<String, String> {
        let broken =
            self.0.iter().filter_map(|(name, it)| Some((name, it.as_ref().err()?.clone())));
        let missing =
            kubernetes.namespaces.values().flatten().filter(|it| !self.0.contains_key(*it));
        let why =
            |name| format!("the config's `kubernetes` section names {name}, which has no file");
        let errors = broken.chain(missing.map(|name| (name, why(name))));
        errors.map(|(name, error)| (name.clone(), error)).collect()
    }

    /// The policy's name, if `source` came from a file in `folder` and differs from what that has now.
    pub(crate) fn outdated<'a>(&self, folder: &Path, source: &'a Source) -> Option<&'a str> {
        let path = Path::new(source.name());
        let name = path.file_stem().filter(|_| path.parent() == Some(folder))?.to_str()?;
        let is_current = matches!(self.0.get(name), Some(Ok(now)) if now.sources.contains(source));
        (!is_current).then_some(name)
    }

    /// A name that is refused, or `stale` in some sandbox, gives a hash that no good folder has.
    pub(crate) fn hash<'a>(
        &'a self,
        ceiling: Option<&str>,
        kubernetes: &Kubernetes,
        stale: BTreeSet<&'a str>,
    ) -> String {
        let read =
            self.0.iter().map(|(name, it)| (name.as_str(), it.as_ref().ok().map(|it| &*it.hash)));
        let named: BTreeMap<_, _> =
            read.chain(stale.into_iter().map(|name| (name, None))).collect();
        // A file's name has no slash.
        let mut digest = Sha256::new_with_prefix(format!("{}/", ceiling.unwrap_or("none")));
        for (name, hash) in named {
            digest.update(format!("{name}/{}/", hash.unwrap_or("refused")));
        }
        digest.update(kubernetes.canonical());
        format!("sha256:{}", hex::encode(digest.finalize()))
    }

    fn files(&self, loader: &PolicyLoader) -> BTreeMap<String, PathBuf> {
        let listed = file::named_in(&loader.folder).unwrap_or_default();
        let names = listed.into_iter().map(|(name, _)| name).chain(self.0.keys().cloned());
        names.filter_map(|name| Some((name.clone(), loader.path(&Layer::Name(name))?))).collect()
    }
}
