//! The operator's own presets, a file each.

use std::path::PathBuf;

use outgate_policy::{Preset, PresetStore};

use super::file;
use crate::whole_file;

/// A folder of `NAME.yaml` and `NAME@N.yaml`. It need not exist.
pub struct PresetFolder(pub PathBuf);

impl PresetFolder {
    /// Each preset's name and file, sorted.
    fn files(&self) -> Result<Vec<(String, PathBuf)>, String> {
        let mut files = file::named_in(&self.0)
            .map_err(|error| format!("cannot list {}: {error}", self.0.display()))?;
        files.iter_mut().for_each(|(name, _)| name.make_ascii_lowercase());
        files.sort_unstable();
        Ok(files)
    }
}

impl PresetStore for PresetFolder {
    fn names(&self) -> Result<Vec<String>, String> {
        Ok(self.files()?.into_iter().map(|(name, _)| name).collect())
    }

    fn read(&self, name: &str) -> Result<Preset, String> {
        let mut files = self.files()?;
        files.retain(|(other, _)| other == name);
        let [(_, path)] = &files[..] else {
            return Err(format!("{} files in {} are named {name}", files.len(), self.0.display()));
        };
        let shown = path.display().to_string();
        let bytes =
            whole_file::read(path).map_err(|error| format!("cannot read {shown}: {error}"))?;
        Preset::new(name, &shown, &bytes).map_err(|errors| errors.to_string())
    }
}
