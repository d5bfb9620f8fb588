//! Reading within a limit, and replacing a file in one step.

use std::fs::{File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use tempfile::NamedTempFile;

/// Reads a file or a pipe to its end, and refuses one that is longer than `limit`.
pub fn read(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    read_all(File::open(path)?, limit)
}

/// Like [`read`], for a stream that is open already. An endless one is refused too.
pub fn read_all(stream: impl Read, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if stream.take(limit as u64 + 1).read_to_end(&mut bytes)? <= limit {
        return Ok(bytes);
    }
    let (number, unit) = if limit < 1 << 20 { (limit, "bytes") } else { (limit >> 20, "MiB") };
    Err(io::Error::new(ErrorKind::FileTooLarge, format!("it is larger than {number} {unit}")))
}

/// Opens a regular file, for a caller that must not hang on a pipe or a device.
pub fn open_regular(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    let is_regular = file.metadata()?.is_file();
    is_regular.then_some(file).ok_or_else(|| io::Error::other("it is not a regular file"))
}

/// Puts a new file with this `mode` in place, so that readers see the old content or the new.
/// Returns the file, for a caller that wants it synced.
pub fn replace(path: &Path, content: &[u8], mode: u32) -> io::Result<File> {
    Ok(draft(path, content, mode)?.persist(path)?)
}

/// Like [`replace`], and returns once the file would outlive a power cut.
pub fn replace_synced(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    let draft = draft(path, content, mode)?;
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    path.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
}

fn draft(path: &Path, content: &[u8], mode: u32) -> io::Result<NamedTempFile> {
    let mut draft = NamedTempFile::new_in(path.parent().ok_or(ErrorKind::InvalidInput)?)?;
    draft.write_all(content)?;
    draft.as_file().set_permissions(Permissions::from_mode(mode)).map(|()| draft)
}

/// Turns "not found" into `None`.
pub fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Whether `path` still names the open `file`.
pub fn is_at(file: &File, path: &Path) -> io::Result<bool> {
    let (named, open) = (if_present(path.metadata())?, file.metadata()?);
    Ok(named.is_some_and(|named| (named.dev(), named.ino()) == (open.dev(), open.ino())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_may_be_as_long_as_its_limit_and_no_longer() {
        assert_eq!(read_all(&b"abc"[..], 3).unwrap(), b"abc");
        assert_eq!(
            read_all(io::repeat(0), 3).unwrap_err().to_string(),
            "it is larger than 3 bytes"
        );
    }
}
