//! JSON files with a `version`, which a later release may have written.

use std::fs;
use std::io;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;

/// Fails with [`io::ErrorKind::Unsupported`] if its version is past `latest`, whatever else it holds.
pub(crate) fn read<T: DeserializeOwned>(path: &Path, latest: u32) -> io::Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let bytes = fs::read(path)?;
    let Versioned { version } = serde_json::from_slice(&bytes)?;
    if version > latest {
        let newer = format!("its version {version} needs a newer Outgate");
        return Err(io::Error::new(io::ErrorKind::Unsupported, newer));
    }
    Ok(serde_json::from_slice(&bytes)?)
}
