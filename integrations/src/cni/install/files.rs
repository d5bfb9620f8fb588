//! Files that a runtime may read or run at any moment.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

pub(super) enum FileChange<'a> {
    CopyProgram(&'a Path),
    Write(&'a str),
    Remove,
}

impl FileChange<'_> {
    pub(super) fn verb(&self) -> &'static str {
        match self {
            Self::CopyProgram(_) => "install",
            Self::Write(_) => "write",
            Self::Remove => "remove",
        }
    }

    /// Makes the change in one step, which a crash of the node leaves done or undone.
    pub(super) fn make(&self, path: &Path) -> io::Result<()> {
        let folder = path.parent().unwrap_or(path);
        // Its name has no extension, so no runtime takes it for a config.
        let draft = || {
            fs::create_dir_all(folder)?;
            tempfile::NamedTempFile::with_prefix_in(".outgate-", folder)
        };
        let publish = |draft: tempfile::NamedTempFile, mode| {
            draft.as_file().set_permissions(Permissions::from_mode(mode))?;
            draft.as_file().sync_all()?;
            // Closed first: a program that is open for writing cannot be run.
            draft.into_temp_path().persist(path).map_err(io::Error::from)
        };
        match self {
            Self::CopyProgram(source) => {
                let mut draft = draft()?;
                io::copy(&mut File::open(source)?, draft.as_file_mut())?;
                publish(draft, 0o755)?;
            }
            Self::Write(text) => {
                let mut draft = draft()?;
                draft.write_all(text.as_bytes())?;
                // Some networks keep credentials in their config.
                publish(draft, 0o600)?;
            }
            Self::Remove => fs::remove_file(path)?,
        }
        File::open(folder)?.sync_all()
    }
}

/// Reads a config.
pub(super) fn read(path: &Path) -> io::Result<Vec<u8>> {
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() || metadata.len() > MAX_CONFIG_BYTES {
        return Err(io::Error::other("it is not a regular file of at most 1 MiB"));
    }
    fs::read(path)
}

/// Whether `copy` is a program of the size of `original`.
pub(super) fn is_like(copy: &Path, original: &Path) -> bool {
    let (Ok(copy), Ok(original)) = (fs::metadata(copy), fs::metadata(original)) else {
        return false;
    };
    copy.len() == original.len() && copy.permissions().mode() & 0o100 != 0
}

/// Whether both have the same bytes. Neither is held in memory.
pub(super) fn is_same(copy: &Path, original: &Path) -> bool {
    let next = |file: &File| {
        let mut piece = Vec::with_capacity(PIECE_BYTES as usize);
        file.take(PIECE_BYTES.into()).read_to_end(&mut piece).map(|_| piece)
    };
    let (Ok(copy), Ok(original)) = (File::open(copy), File::open(original)) else { return false };
    loop {
        match (next(&copy), next(&original)) {
            (Ok(left), Ok(right)) if left == right && left.is_empty() => return true,
            (Ok(left), Ok(right)) if left == right => {}
            _ => return false,
        }
    }
}

/// Real ones have a few kilobytes.
const MAX_CONFIG_BYTES: u64 = 1 << 20;
const PIECE_BYTES: u32 = 1 << 18;
