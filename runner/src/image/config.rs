//! What an image says about how to run it.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::digest::Digest;
use super::manifest::Platform;

/// An image's configuration. Builders write `null` for what is not set.
#[derive(Deserialize)]
pub(super) struct ImageConfig {
    #[serde(flatten)]
    pub(super) platform: Platform,
    pub(super) rootfs: RootFs,
    config: Option<ProcessConfig>,
}

#[derive(Deserialize)]
pub(super) struct RootFs {
    /// The digest of each layer once it is decompressed.
    pub(super) diff_ids: Option<Vec<Digest>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct ProcessConfig {
    pub(super) env: Option<Vec<String>>,
    pub(super) entrypoint: Option<Vec<String>>,
    pub(super) cmd: Option<Vec<String>>,
    working_dir: Option<String>,
    pub(super) user: Option<String>,
}

impl ImageConfig {
    pub(super) fn process(&self) -> ProcessConfig {
        self.config.clone().unwrap_or_default()
    }
}

impl ProcessConfig {
    pub(super) fn workdir(&self) -> Option<&Path> {
        self.working_dir.as_deref().filter(|path| !path.is_empty()).map(Path::new)
    }
}
