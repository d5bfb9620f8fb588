//! An image in the cache, and what it says about how to run it.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use outgate_common::lock::create_and_lock;
use serde::{Deserialize, Serialize};

use super::config::ProcessConfig;
use super::digest::Digest;
use crate::raw_path;

/// An unpacked image. It is not pruned while this value or a clone of it lives.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Image {
    pub(super) id: Digest,
    #[serde(with = "raw_path")]
    pub(super) folder: PathBuf,
    pub(super) process: ProcessConfig,
    /// A copy that was sent to another process has none until it is [kept](Self::keep).
    #[serde(skip)]
    pub(super) lock: Option<Arc<File>>,
}

impl Image {
    /// `sha256:` and the digest of its configuration, which fixes every file in it.
    pub fn id(&self) -> String {
        self.id.to_string()
    }

    /// Where it is kept. Whatever is derived from it and put here is pruned with it.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub(crate) fn root(&self) -> PathBuf {
        self.folder.join(ROOT)
    }

    /// Keeps it from being pruned for as long as this process uses it.
    pub(crate) fn keep(&mut self) -> io::Result<()> {
        self.lock = Some(Arc::new(create_and_lock(&self.folder, File::lock_shared)?));
        Ok(())
    }

    pub(crate) fn workdir(&self) -> Option<&Path> {
        self.process.workdir()
    }

    pub(crate) fn variables(&self) -> impl Iterator<Item = (OsString, OsString)> {
        let variables = self.process.env.iter().flatten().filter_map(|it| it.split_once('='));
        variables.map(|(name, value)| (name.into(), value.into()))
    }

    /// The entrypoint, followed by `given` or else by the image's own arguments. As in Docker,
    /// another `entrypoint` drops those arguments, and an empty one stands for none.
    pub fn command(&self, entrypoint: Option<OsString>, given: Vec<OsString>) -> Vec<OsString> {
        let words = |list: &Option<Vec<String>>| list.iter().flatten().map(Into::into).collect();
        let (mut command, arguments): (Vec<OsString>, _) = match entrypoint {
            Some(program) => (vec![program], given),
            None if given.is_empty() => (words(&self.process.entrypoint), words(&self.process.cmd)),
            None => (words(&self.process.entrypoint), given),
        };
        if command == [""] {
            command.clear();
        }
        [command, arguments].concat()
    }

    /// Who the image wants to run as: `USER[:GROUP]`.
    pub(crate) fn user(&self) -> &str {
        self.process.user.as_deref().filter(|user| !user.is_empty()).unwrap_or("0")
    }
}

pub(super) const ROOT: &str = "root";
