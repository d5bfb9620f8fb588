//! Listing and reading files that may have been laid out to hang the reader.

use std::collections::VecDeque;
use std::fs;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use outgate_common::{file, text};

/// What is left of the bytes that one run may read.
pub(super) struct ReadBudget(u64);

impl ReadBudget {
    pub(super) fn new() -> Self {
        Self(MAX_TOTAL_BYTES)
    }

    /// The text of a regular file, or `None` if there is no such file.
    pub(super) fn read(&mut self, path: &Path) -> io::Result<Option<String>> {
        // Looking comes before opening, because opening a device can have effects.
        let found = match fs::metadata(path) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Ok(None);
            }
            found => found?,
        };
        if !found.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        if found.len() > MAX_FILE_BYTES {
            return Err(io::Error::other(format!("it is over {} MiB", MAX_FILE_BYTES >> 20)));
        }
        let spent = || io::Error::other(format!("{} MiB were read already", MAX_TOTAL_BYTES >> 20));
        self.0 = self.0.checked_sub(found.len().max(MIN_CHARGE)).ok_or_else(spent)?;
        let mut bytes = Vec::new();
        // Files of /proc claim to be empty, so none of them is read either.
        file::open_regular(path)?.take(found.len()).read_to_end(&mut bytes)?;
        Ok(Some(text::decode(&bytes).replace("\r\n", "\n")))
    }
}

/// Everything but folders below `root`, the nearest first. Links to folders are not followed.
pub(super) fn list(root: &Path, mut skipped: impl FnMut(&Path, String)) -> Vec<PathBuf> {
    let (mut files, mut left) = (Vec::new(), MAX_ENTRIES);
    let mut folders = VecDeque::from([(root.to_owned(), 0)]);
    while let Some((folder, depth)) = folders.pop_front() {
        let mut entries: Vec<_> = match fs::read_dir(&folder) {
            Ok(_) if depth > MAX_DEPTH => {
                skipped(&folder, format!("it is more than {MAX_DEPTH} folders deep"));
                continue;
            }
            Ok(entries) => entries.take(left).flatten().collect(),
            Err(error) => {
                skipped(&folder, error.to_string());
                continue;
            }
        };
        left -= entries.len();
        entries.sort_by_cached_key(fs::DirEntry::file_name);
        for entry in entries {
            let path = entry.path();
            let kind = entry.file_type().ok();
            if kind.is_some_and(|kind| kind.is_symlink()) && path.is_dir() {
                if !is_installed(&path) && !path.canonicalize().is_ok_and(|to| to.starts_with(root))
                {
                    skipped(&path, "it is a link to a folder outside the project".to_owned());
                }
                files.push(path);
            } else if !kind.is_some_and(|kind| kind.is_dir()) {
                files.push(path);
            } else if !is_installed(&path) {
                folders.push_back((path, depth + 1));
            }
        }
        if left == 0 {
            skipped(&folder, format!("the search ended here, after {MAX_ENTRIES} entries"));
            break;
        }
    }
    files
}

/// The last part of a path, or nothing if it is not UTF-8.
pub(super) fn name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

pub(super) fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// Whether a tool filled the folder, so that its lock files are other people's.
fn is_installed(folder: &Path) -> bool {
    INSTALLED.contains(&name(folder))
        || ["pyvenv.cfg", "CACHEDIR.TAG", "conda-meta"]
            .iter()
            .any(|mark| folder.join(mark).exists())
}

const INSTALLED: [&str; 7] = [".git", ".hg", ".pixi", ".tox", ".yarn", "node_modules", "vendor"];
/// The lock files of the largest monorepos have a few megabytes.
const MAX_FILE_BYTES: u64 = outgate_policy::MAX_FILE_BYTES as u64;
/// Bounds the time of a run, whatever the number of files.
const MAX_TOTAL_BYTES: u64 = 256 << 20;
/// Makes the budget bound the number of files too.
const MIN_CHARGE: u64 = 4096;
const MAX_ENTRIES: usize = 500_000;
const MAX_DEPTH: usize = 16;
