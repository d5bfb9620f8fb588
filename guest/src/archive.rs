//! The format in which files cross the sandbox's boundary.
//!
//! An archive is [`MAGIC`] and one entry. An entry is a tag, a name, a mode and a time; then a
//! file's content in chunks, a link's target, or a folder's entries and a closing tag. Numbers are
//! big-endian. A name is one component, so no archive can spell a path that leaves its root.

#![warn(clippy::indexing_slicing)]

use std::ffi::{OsStr, OsString};
use std::fs::Metadata;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

/// A file, folder or link, without its name and content.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Its type.
    pub kind: Kind,
    /// The nine permission bits, and never a setuid, setgid or sticky one.
    pub mode: u32,
    /// When it was modified, in nanoseconds since 1970.
    pub modified: i64,
}

/// The type of an [`Entry`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A regular file.
    File,
    /// A directory.
    Folder,
    /// A symbolic link, with its target.
    Link(PathBuf),
    /// A device, socket or pipe. It does not travel.
    Special,
    /// The sender may not read it, which is not the same as its being gone.
    Unreadable,
}

/// Writes an archive.
pub struct Writer<W: Write>(BufWriter<W>);

/// Reads an archive from a sender who may be hostile.
pub struct Reader<R> {
    from: BufReader<R>,
    /// The name that the sender gave the root.
    pub name: OsString,
    /// The folder whose entries come next, from the root.
    folder: PathBuf,
    depth: usize,
    /// What the rest of the archive may hold.
    pub left: Limits,
}

/// How much one archive may hold.
#[derive(Clone, Copy)]
pub struct Limits {
    /// The content of all files together.
    pub bytes: u64,
    /// The number of entries.
    pub entries: u64,
    /// The length of all paths and link targets together, which the host keeps in memory.
    pub text: u64,
}

impl Entry {
    /// An entry with the mode and the time of `metadata`.
    pub fn new(kind: Kind, metadata: &Metadata) -> Self {
        let modified = metadata.mtime().saturating_mul(1_000_000_000);
        let modified = modified.saturating_add(metadata.mtime_nsec());
        Self { kind, mode: metadata.mode() & 0o777, modified }
    }

    /// When it was modified.
    pub fn time(&self) -> SystemTime {
        let distance = Duration::from_nanos(self.modified.unsigned_abs());
        let epoch = SystemTime::UNIX_EPOCH;
        if self.modified < 0 { epoch - distance } else { epoch + distance }
    }
}

impl<W: Write> Writer<W> {
    /// Starts an archive.
    pub fn new(to: W) -> io::Result<Self> {
        let mut to = BufWriter::with_capacity(CHUNK, to);
        to.write_all(MAGIC)?;
        Ok(Self(to))
    }

    /// Starts an entry. A file's goes on with [`Self::content`], a folder's ends with [`Self::close`].
    pub fn entry(&mut self, name: &OsStr, entry: &Entry) -> io::Result<()> {
        self.0.write_all(match entry.kind {
            Kind::File => b"f",
            Kind::Folder => b"d",
            Kind::Link(_) => b"l",
            Kind::Special => b"s",
            Kind::Unreadable => b"u",
        })?;
        self.chunk(name.as_bytes())?;
        self.0.write_all(&entry.mode.to_be_bytes())?;
        self.0.write_all(&entry.modified.to_be_bytes())?;
        match &entry.kind {
            Kind::Link(target) => self.chunk(target.as_os_str().as_bytes()),
            _ => Ok(()),
        }
    }

    /// Sends a file's content. It goes in chunks, since a file may change size as it is read.
    pub fn content(
        &mut self,
        mut from: impl Read,
        mut observe: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        let mut chunk = Vec::with_capacity(CHUNK);
        loop {
            chunk.clear();
            from.by_ref().take(CHUNK as u64).read_to_end(&mut chunk)?;
            observe(&chunk);
            self.chunk(&chunk)?;
            if chunk.is_empty() {
                return Ok(());
            }
        }
    }

    /// Ends the folder that was started last.
    pub fn close(&mut self) -> io::Result<()> {
        self.0.write_all(b")")
    }

    /// Writes what is still buffered.
    pub fn finish(mut self) -> io::Result<()> {
        self.0.flush()
    }

    fn chunk(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all(&u32::try_from(bytes.len()).map_err(io::Error::other)?.to_be_bytes())?;
        self.0.write_all(bytes)
    }
}

impl<R: Read> Reader<R> {
    /// Reads up to the root's entry, and gives that too.
    pub fn open(from: R, left: Limits) -> io::Result<(Self, Entry)> {
        let from = BufReader::with_capacity(CHUNK, from);
        let mut this = Self { from, name: OsString::new(), folder: PathBuf::new(), depth: 0, left };
        if this.array()? != *MAGIC {
            return Err(invalid("it is not an archive of this version"));
        }
        let [tag] = this.array()?;
        this.name = OsString::from_vec(this.chunk(MAX_NAME, "a name")?);
        let root = this.entry(tag)?;
        this.depth = usize::from(root.kind == Kind::Folder);
        Ok((this, root))
    }

    /// The next entry with its path from the root. A file's content must be read before the next.
    pub fn next_entry(&mut self) -> io::Result<Option<(PathBuf, Entry)>> {
        while self.depth > 0 {
            let [tag] = self.array()?;
            if tag == b')' {
                self.depth -= 1;
                self.folder.pop();
                continue;
            }
            let name = self.chunk(MAX_NAME, "a name")?;
            if matches!(&*name, b"" | b"." | b"..") || name.iter().any(|b| b"/\0".contains(b)) {
                return Err(invalid(format!("\"{}\" cannot be a name", name.escape_ascii())));
            }
            let path = self.folder.join(OsString::from_vec(name));
            check_path(&path)?;
            spend(&mut self.left.text, path.as_os_str().len(), TOO_MUCH_TEXT)?;
            let entry = self.entry(tag)?;
            if entry.kind == Kind::Folder {
                self.depth += 1;
                self.folder.clone_from(&path);
            }
            return Ok(Some((path, entry)));
        }
        Ok(None)
    }

    /// Hands a file's content to `take`, piece by piece.
    pub fn content(&mut self, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        loop {
            let chunk = self.chunk(CHUNK, "a chunk")?;
            if chunk.is_empty() {
                return Ok(());
            }
            spend(&mut self.left.bytes, chunk.len(), TOO_MANY_BYTES)?;
            take(&chunk)?;
        }
    }

    fn entry(&mut self, tag: u8) -> io::Result<Entry> {
        spend(&mut self.left.entries, 1, TOO_MANY_ENTRIES)?;
        let mode = u32::from_be_bytes(self.array()?) & 0o777;
        let modified = i64::from_be_bytes(self.array()?);
        let kind = match tag {
            b'f' => Kind::File,
            b'd' => Kind::Folder,
            b's' => Kind::Special,
            b'u' => Kind::Unreadable,
            b'l' => {
                let target = self.chunk(MAX_PATH, "a link's target")?;
                spend(&mut self.left.text, target.len(), TOO_MUCH_TEXT)?;
                Kind::Link(OsString::from_vec(target).into())
            }
            _ => return Err(invalid(format!("an entry has the unknown type {tag}"))),
        };
        Ok(Entry { kind, mode, modified })
    }

    fn chunk(&mut self, most: usize, what: &str) -> io::Result<Vec<u8>> {
        let length = u32::from_be_bytes(self.array()?) as usize;
        if length > most {
            return Err(invalid(format!("{what} is longer than {most} bytes")));
        }
        let mut bytes = vec![0; length];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn fill(&mut self, bytes: &mut [u8]) -> io::Result<()> {
        self.from.read_exact(bytes).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => {
                io::Error::new(error.kind(), "the transfer was cut short")
            }
            _ => error,
        })
    }
}

/// The name that a copy of `source` takes in a folder: none for `folder/.`, which means its contents.
pub fn name_of(source: &Path) -> Option<&OsStr> {
    source.file_name().filter(|_| !source.as_os_str().as_bytes().ends_with(b"/."))
}

/// Makes the folders that lead to `destination`, and that one too if it ends in a slash.
pub fn make_parents(destination: &Path) -> io::Result<()> {
    let is_folder = destination.as_os_str().as_bytes().ends_with(b"/");
    let parent = if is_folder { Some(destination) } else { destination.parent() };
    parent.map_or(Ok(()), std::fs::create_dir_all)
}

/// Refuses a path from the root that is too deep or too long.
pub fn check_path(path: &Path) -> io::Result<()> {
    if path.components().count() > MAX_DEPTH {
        Err(invalid(format!("folders are nested more than {MAX_DEPTH} deep")))
    } else if path.as_os_str().len() > MAX_PATH {
        Err(invalid(format!("a path is longer than {MAX_PATH} bytes")))
    } else {
        Ok(())
    }
}

fn spend(left: &mut u64, amount: usize, complaint: &str) -> io::Result<()> {
    *left = left.checked_sub(amount as u64).ok_or_else(|| invalid(complaint))?;
    Ok(())
}

fn invalid(complaint: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, complaint.into())
}

/// The last byte is the version.
const MAGIC: &[u8; 8] = b"outgate\x01";
/// Room for a large checkout with its dependencies, yet a bound on the host's disk and memory.
pub const LIMITS: Limits = Limits { bytes: 16 << 30, entries: 1_000_000, text: 128 << 20 };
const TOO_MANY_BYTES: &str = "a transfer may hold at most 16 GiB";
const TOO_MANY_ENTRIES: &str = "a transfer may hold at most 1,000,000 entries";
const TOO_MUCH_TEXT: &str = "a transfer's paths may be at most 128 MiB together";
/// The sender recurses, and holds a descriptor, for each level.
const MAX_DEPTH: usize = 128;
/// The kernel's `NAME_MAX`, and its `PATH_MAX` without the final zero.
const MAX_NAME: usize = 255;
const MAX_PATH: usize = 4095;
/// What a pipe holds.
const CHUNK: usize = 64 << 10;
